"""The functions that Cython modules cimport, and that Numba finds in ``__pyx_capi__``. See cython_api.pxd.

The solvers are Python objects, which cannot be created without the GIL. The module therefore creates a pool of them on
import, and a call locks one set and configures it for its problem.
"""

cimport cython
from cpython.pythread cimport (
    NOWAIT_LOCK, WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_release_lock, PyThread_type_lock,
)
from cpython.ref cimport PyObject
from libc.math cimport INFINITY, NAN, fabs, sqrt
from libc.string cimport memcpy, memset

from fastreg._engine.arena cimport AllocatingFunction, Arena, run_allocating
from fastreg._engine.model_config cimport ModelConfig
from fastreg._engine.raw_sums cimport sum_raw_gram
from fastreg._engine.table cimport Table
from fastreg._engine.table_source cimport TableSource
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._engine.tile cimport DENSE, ChunkedArray, TablePart, TableView
from fastreg._linalg.positive_definite cimport NOT_SYMMETRIC, SOLUTION_FOUND, solve_system
from fastreg._simd.interface cimport FLOAT64, Distribution, FamilyConfig, LeastSquares, StridedBlock
from fastreg._simd.interface cimport Link as EngineLink
from fastreg._solvers.glm cimport newton
from fastreg._solvers.glm.multistart cimport needs_multistart_search
from fastreg._solvers.glm.newton_driver cimport GlmSolver
from fastreg._solvers.least_squares cimport cholesky_solver
from fastreg._solvers.least_squares.cholesky_solver cimport LeastSquaresSolver
from fastreg._solvers.least_squares.gram_accuracy cimport is_gram_sufficient

import os

from fastreg._model.families import resolve_family
from fastreg._model.specification import DEFAULT_MAX_ITER, DEFAULT_TOL, ModelSpec
from fastreg._solvers.glm.driver import MAX_MEAN

cdef extern from "pythread.h" nogil:
    unsigned long PyThread_get_thread_ident()

cdef enum:
    # With more concurrent callers than solver sets, a call waits for one.
    SOLVER_SETS_PER_CPU = 2
    MIN_SOLVER_SETS = 16
    MAX_SOLVER_SETS = 1024
    MAX_COLUMNS = 20_000  # as in the Python functions
    # The identifiers of threads are addresses that differ by a power of 2, so they are reduced by a prime first.
    THREAD_HASH_PRIME = 65_521

cdef double TOL = DEFAULT_TOL, MAX_OUTCOME_MEAN = MAX_MEAN
cdef Py_ssize_t MAX_ITER = DEFAULT_MAX_ITER


cdef struct Call:
    # The arguments of one call. For `solve_cholesky`, X is A, y is b and `result` is x.
    const double* X
    Py_ssize_t row_count, column_count, row_stride, column_stride
    const double* y
    const double* weights
    const double* offset
    double* result
    double* second_result
    FamilyConfig family
    PyObject* solvers


cdef StridedBlock describe_doubles(const double* data, Py_ssize_t row_count, Py_ssize_t column_count,
                                   Py_ssize_t row_stride, Py_ssize_t column_stride) noexcept nogil:
    cdef StridedBlock block
    memset(&block, 0, sizeof(StridedBlock))
    block.data, block.dtype, block.itemsize = <const char*>data, FLOAT64, sizeof(double)
    block.n_rows, block.n_columns = row_count, column_count
    block.row_stride, block.column_stride = row_stride * block.itemsize, column_stride * block.itemsize
    return block


@cython.final
@cython.internal
cdef class SolverSet:
    """The objects of one call at a time. They hold memory only during the call."""

    cdef PyThread_type_lock lock
    cdef Arena arena
    cdef TableSource source
    cdef LeastSquaresSolver least_squares
    cdef GlmSolver glm, searching_glm  # the second has a search over starts
    cdef TablePart[2] parts
    cdef StridedBlock[4] blocks

    def __cinit__(self):
        self.lock = PyThread_allocate_lock()
        if not self.lock:
            raise MemoryError("could not allocate a lock")
        cdef ExecutionContext context = ExecutionContext(1)
        context.polls_signals = False
        self.source = TableSource(Table(0, ()), context)
        self.source.arena.avoids_gil = True
        self.arena = Arena()
        self.arena.avoids_gil = True
        self.least_squares = LeastSquaresSolver(0, 1, True)
        self.least_squares.arena = self.arena
        self.glm = GlmSolver(ModelSpec(resolve_family("poisson", "log"), "IRLS"), 0)
        self.searching_glm = GlmSolver(ModelSpec(resolve_family("gaussian", "log"), "IRLS"), 0)

    cdef ChunkedArray describe_vector(self, int index, const double* data, Py_ssize_t row_count) noexcept nogil:
        self.blocks[index] = describe_doubles(data, row_count, 1, 1, 1)
        return ChunkedArray(&self.blocks[index], data != NULL)

    cdef int load_rows(self, const Call* call) except -1 nogil:
        cdef TableView* view = &self.source.table.view
        cdef TablePart* part = &self.parts[0]
        memset(part, 0, sizeof(self.parts))
        view.n_rows, view.width, view.n_targets = call.row_count, call.column_count, call.y != NULL
        view.parts, view.n_parts = part, (call.column_count > 0) + view.n_targets
        if call.column_count:
            self.blocks[0] = describe_doubles(call.X, call.row_count, call.column_count, call.row_stride,
                                              call.column_stride)
            part.kind, part.position, part.width = DENSE, 1, call.column_count
            part.values = ChunkedArray(&self.blocks[0], 1)
            part += 1
        part.kind, part.position, part.width = DENSE, 1 + call.column_count, 1
        part.values = self.describe_vector(1, call.y, call.row_count)
        view.weights = self.describe_vector(2, call.weights, call.row_count)
        view.offset = self.describe_vector(3, call.offset, call.row_count)
        return self.source.configure()

    cdef int compute_gram(self, const Call* call) except -1 nogil:
        self.load_rows(call)
        cdef Py_ssize_t invalid_column = sum_raw_gram(self.source, self.arena, call.result, call.second_result)
        return STATUS_OK if invalid_column < 0 else STATUS_INVALID_VALUES

    cdef int solve_cholesky(self, const Call* call) except -1 nogil:
        cdef StridedBlock A = describe_doubles(call.X, call.row_count, call.row_count, call.row_count, 1)
        cdef StridedBlock b = describe_doubles(call.y, call.row_count, 1, 1, 1)
        cdef Py_ssize_t outcome = solve_system(&A, &b, call.result, self.arena, self.source.context)
        if outcome == SOLUTION_FOUND:
            return STATUS_OK
        return STATUS_INVALID_VALUES if outcome == NOT_SYMMETRIC else STATUS_SINGULAR

    cdef int fit_least_squares(self, const Call* call) except -1 nogil:
        self.load_rows(call)
        self.least_squares.configure(call.column_count, 1, True, 0, False)
        cdef const LeastSquares* problem = &self.least_squares.problem
        cdef cholesky_solver.LeastSquaresStatus status = self.least_squares.fit(self.source)
        if status != cholesky_solver.SOLVED:
            return STATUS_NO_ROWS if status == cholesky_solver.NO_ROWS else STATUS_INVALID_VALUES
        if problem.rank[0] <= call.column_count:
            return STATUS_SINGULAR
        if self.least_squares.use_double_double and not is_gram_sufficient(problem, 0):
            return STATUS_INACCURATE
        return write_estimates(call, problem.params, problem.unscaled_std_errors,
                               estimate_dispersion(call, problem.residual_ss[0], self.least_squares.n_obs))

    cdef int fit_glm(self, const Call* call, bint has_dispersion) except -1 nogil:
        cdef ModelConfig model
        memset(&model, 0, sizeof(ModelConfig))
        model.family, model.tol, model.max_iter, model.intercept = call.family, TOL, MAX_ITER, True
        model.penalty.n_unpenalized = 1
        self.load_rows(call)
        if needs_multistart_search(&model, 1 + call.column_count):
            return self.run_glm_solver(self.searching_glm, &model, call, has_dispersion)
        return self.run_glm_solver(self.glm, &model, call, has_dispersion)

    cdef int run_glm_solver(self, GlmSolver solver, const ModelConfig* model, const Call* call,
                            bint has_dispersion) except -1 nogil:
        solver.configure(model[0], call.column_count, self.arena)
        cdef newton.Status status = solver.fit(self.source)
        cdef bint is_separation_suspected = status == newton.SEPARATING
        if is_separation_suspected:
            # Without the early stop, the iteration converges only if every estimate is finite.
            solver.can_separate = False
            status = solver.fit(self.source)
        cdef double magnitude = fabs(solver.mean_outcome)
        if status == newton.EMPTY:
            return STATUS_NO_ROWS
        if status == newton.INVALID_ROWS or (magnitude and not 1 / MAX_OUTCOME_MEAN < magnitude < MAX_OUTCOME_MEAN):
            return STATUS_INVALID_VALUES
        if status == newton.CONVERGED:
            return write_estimates(
                call, solver.params, solver.unscaled_std_errors,
                estimate_dispersion(call, solver.newton.pearson, solver.n_obs) if has_dispersion else 1,
            )
        return self.diagnose_glm(call, is_separation_suspected or status == newton.CONSTANT_OUTCOME,
                                 status == newton.SINGULAR)

    cdef int diagnose_glm(self, const Call* call, bint is_separated, bint is_singular) except -1 nogil:
        """Return the Status of a failed fit. The Gram matrix of X shows invalid values and collinear columns."""
        self.least_squares.configure(call.column_count, 0, True, 0, False)
        if self.least_squares.fit(self.source) != cholesky_solver.SOLVED:
            return STATUS_INVALID_VALUES
        if self.least_squares.problem.rank[0] <= call.column_count:
            return STATUS_SINGULAR
        return STATUS_SEPARATED if is_separated else STATUS_INACCURATE if is_singular else STATUS_NOT_CONVERGED


cdef inline double estimate_dispersion(const Call* call, double residual_ss, double n_obs) noexcept nogil:
    cdef double df_resid = n_obs - 1 - call.column_count
    return residual_ss / df_resid if df_resid > 0 else NAN


cdef int write_estimates(const Call* call, const double* params, const double* unscaled_std_errors,
                         double dispersion) noexcept nogil:
    cdef Py_ssize_t j
    memcpy(call.result, params, (1 + call.column_count) * sizeof(double))
    for j in range(1 + call.column_count if call.second_result else 0):
        call.second_result[j] = sqrt(dispersion) * unscaled_std_errors[j]
    return STATUS_OK


cdef list solver_sets = [
    SolverSet() for _ in range(min(max(SOLVER_SETS_PER_CPU * (os.cpu_count() or 1), MIN_SOLVER_SETS), MAX_SOLVER_SETS))
]
cdef Py_ssize_t n_solver_sets = len(solver_sets)
cdef PyObject* solver_set_pointers[MAX_SOLVER_SETS]
for _index, _solvers in enumerate(solver_sets):
    solver_set_pointers[_index] = <PyObject*>_solvers


cdef PyObject* lock_solver_set() noexcept nogil:
    """A thread starts its search at the same set each time, which keeps that set in its cache."""
    cdef Py_ssize_t first = PyThread_get_thread_ident() % THREAD_HASH_PRIME % n_solver_sets, i
    cdef PyObject* solvers = NULL
    for i in range(n_solver_sets + 1):
        solvers = solver_set_pointers[(first + i) % n_solver_sets]
        if PyThread_acquire_lock((<SolverSet>solvers).lock, NOWAIT_LOCK if i < n_solver_sets else WAIT_LOCK):
            break
    return solvers


cdef int run_call(AllocatingFunction function, Call* call) noexcept nogil:
    if not (call.row_count >= 0 and 0 <= call.column_count <= MAX_COLUMNS and call.result
            and (call.X or not call.column_count)):
        return STATUS_INVALID_ARGUMENT
    if not call.row_count:
        return STATUS_NO_ROWS
    call.solvers = lock_solver_set()
    cdef int status = run_allocating(function, call)
    # A pass that cannot allocate its buffers cancels the context, and nothing else does.
    if status < 0 or (<SolverSet>call.solvers).source.context.is_canceled:
        status = STATUS_OUT_OF_MEMORY
    (<SolverSet>call.solvers).source.context.is_canceled = False
    (<SolverSet>call.solvers).arena.release()
    (<SolverSet>call.solvers).source.arena.release()
    PyThread_release_lock((<SolverSet>call.solvers).lock)
    return status


cdef int run_gram(void* call) except -1 nogil:
    return (<SolverSet>(<Call*>call).solvers).compute_gram(<Call*>call)


cdef int run_cholesky(void* call) except -1 nogil:
    return (<SolverSet>(<Call*>call).solvers).solve_cholesky(<Call*>call)


cdef int run_model(void* arguments) except -1 nogil:
    cdef Call* call = <Call*>arguments
    cdef int family = call.family.distribution
    cdef bint has_dispersion = family not in (FAMILY_BINOMIAL, FAMILY_POISSON, FAMILY_NEGATIVE_BINOMIAL)
    if family == FAMILY_TWEEDIE:
        call.family.distribution = find_tweedie_distribution(call.family.parameter)
    if <int>call.family.distribution == FAMILY_GAUSSIAN and <int>call.family.link == LINK_IDENTITY:
        return (<SolverSet>call.solvers).fit_least_squares(call)
    return (<SolverSet>call.solvers).fit_glm(call, has_dispersion)


cdef inline Distribution find_tweedie_distribution(double power) noexcept nogil:
    if power == 0 or power == 1:
        return <Distribution>(FAMILY_POISSON if power else FAMILY_GAUSSIAN)
    return <Distribution>(FAMILY_GAMMA if power == 2 else FAMILY_INVERSE_GAUSSIAN if power == 3 else FAMILY_TWEEDIE)


cdef inline bint is_valid_family(int family, int link, double parameter) noexcept nogil:
    if family == FAMILY_NEGATIVE_BINOMIAL and not 0 < parameter < INFINITY:
        return False
    if family == FAMILY_TWEEDIE and not (parameter == 0 or 1 <= parameter < INFINITY):
        return False
    return FAMILY_GAUSSIAN <= family <= FAMILY_TWEEDIE and LINK_IDENTITY <= link <= LINK_INVERSE_SQUARED


cdef int compute_gram(const double* X, Py_ssize_t row_count, Py_ssize_t column_count, Py_ssize_t row_stride,
                      Py_ssize_t column_stride, const double* y, const double* weights, double* gram,
                      double* cross_products) noexcept nogil:
    cdef Call call
    if (y == NULL) != (cross_products == NULL):
        return STATUS_INVALID_ARGUMENT
    call.X, call.row_count, call.column_count = X, row_count, column_count
    call.row_stride, call.column_stride, call.y, call.weights, call.offset = row_stride, column_stride, y, weights, NULL
    call.result, call.second_result = gram, cross_products
    return run_call(run_gram, &call)


cdef int solve_cholesky(const double* A, Py_ssize_t size, const double* b, double* x) noexcept nogil:
    cdef Call call
    call.X, call.row_count, call.column_count, call.y, call.result = A, size, size, b, x
    return run_call(run_cholesky, &call) if b else STATUS_INVALID_ARGUMENT


cdef int fit_least_squares(const double* X, Py_ssize_t row_count, Py_ssize_t column_count, Py_ssize_t row_stride,
                           Py_ssize_t column_stride, const double* y, const double* weights, double* params,
                           double* std_errors) noexcept nogil:
    return fit_glm(X, row_count, column_count, row_stride, column_stride, y, weights, NULL, FAMILY_GAUSSIAN,
                   LINK_IDENTITY, 0, params, std_errors)


cdef int fit_glm(const double* X, Py_ssize_t row_count, Py_ssize_t column_count, Py_ssize_t row_stride,
                 Py_ssize_t column_stride, const double* y, const double* weights, const double* offset, int family,
                 int link, double family_parameter, double* params, double* std_errors) noexcept nogil:
    if not (y and is_valid_family(family, link, family_parameter)):
        return STATUS_INVALID_ARGUMENT
    cdef Call call = Call(X, row_count, column_count, row_stride, column_stride, y, weights, offset, params, std_errors,
                          FamilyConfig(<Distribution>family, <EngineLink>link, family_parameter), NULL)
    return run_call(run_model, &call)
