"""Changes of basis for a scan's covariates and traits."""

from libc.string cimport memset

from fastreg._linalg.cholesky cimport get_inverse_factor
from fastreg._solvers.least_squares.cholesky_solver cimport LeastSquaresSolver
from fastreg._engine.arena cimport Arena, get_pointer
from fastreg._engine.table cimport Table
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._engine.tile cimport ColumnLayout, LoadOptions, Tile, allocate_tile, load_tile, plan_layout
from fastreg._simd.interface cimport Columns, LeastSquares, Matrix, RowSelection

import numpy as np

# If sums of squares cancel by less than this factor, float64 preserves the span of the columns to 14 digits.
cdef double MAX_FLOAT64_CANCELLATION = 1e3


cdef struct CombinationTaskData:
    const ColumnLayout* layout
    Tile* tiles
    const double* shift
    Matrix vectors
    Columns out
    bint use_double_double
    void* context


cdef void combine_tile(void* task_data, Py_ssize_t task, int worker) noexcept nogil:
    cdef const CombinationTaskData* data = <const CombinationTaskData*>task_data
    cdef Tile* tile = &data.tiles[worker]
    cdef Py_ssize_t first_row = task * data.layout.tile_rows, j
    cdef Py_ssize_t n_rows = min(data.layout.tile_rows, data.out.n_rows - first_row)
    cdef double* high
    load_tile(tile, data.layout, RowSelection(first_row, n_rows, NULL),
              LoadOptions(data.shift, True, data.use_double_double, False))
    if not data.use_double_double:
        simd.multiply(tile.x, data.vectors,
                      Columns(data.out.data + first_row, data.out.n_columns, tile.x.n_rows, data.out.stride, 0),
                      False, NULL)
        return
    simd.recover_low_parts(tile.x, data.shift)
    for j in range(data.out.n_columns):
        high = data.out.data + j * data.out.stride + first_row
        memset(high, 0, tile.x.n_rows * sizeof(double))
        memset(tile.row_buffers[0], 0, tile.x.n_rows * sizeof(double))
        simd.add_linear_combination(high, tile.row_buffers[0], tile.x,
                                    Matrix(data.vectors.data + j * data.vectors.ld, 0, 0), 1)
    (<ExecutionContext>data.context).poll_cancellation(worker, tile.x.n_rows * tile.x.n_columns * data.out.n_columns)


cdef object compute_combinations(Table table, const double* shift, Matrix vectors, Py_ssize_t n_vectors,
                                 bint use_double_double, ExecutionContext context):
    cdef Arena arena = Arena()
    cdef ColumnLayout layout
    plan_layout(&layout, &table.view, False, arena)
    cdef Py_ssize_t n_rows = table.view.n_rows, n_tiles = (n_rows + layout.tile_rows - 1) // layout.tile_rows, i
    cdef int n_workers = context.choose_worker_count(<double>n_rows * layout.n_dense * n_vectors)
    out = np.empty((n_vectors, n_tiles * layout.tile_rows))
    cdef CombinationTaskData data = CombinationTaskData(
        &layout, <Tile*>arena.allocate(n_workers * sizeof(Tile)), shift, vectors,
        Columns(get_pointer(out), n_vectors, n_rows, n_tiles * layout.tile_rows, 0), use_double_double, <void*>context,
    )
    for i in range(n_workers):
        allocate_tile(&data.tiles[i], &layout, use_double_double, arena)
    with nogil:
        context.run_tasks(combine_tile, &data, n_tiles, n_workers)
    context.check_status()
    return out[:, :n_rows].T


def combine_columns(Table table not None, shift, vectors, ExecutionContext context not None):
    """Return ([1, X, y] - shift) @ vectors.T in Fortran order, with 0 in dropped rows."""
    cdef Arena arena = Arena()
    cdef Py_ssize_t n_columns = 1 + table.view.width + table.view.n_targets
    if len(shift) != n_columns or np.shape(vectors)[1:] != (n_columns,):
        raise ValueError(f"expected len(shift) and vectors.shape[1] to be {n_columns}, the columns of [1, X, y]; "
                         f"got len(shift)={len(shift)} and vectors.shape={np.shape(vectors)}")
    return compute_combinations(table, arena.copy_vector(shift), arena.copy_matrix(vectors), len(vectors), False,
                                context)


def orthonormalize_columns(Table table not None, LeastSquaresSolver solver not None, ExecutionContext context not None):
    """Return (basis, covariate_noise, is_orthonormal), from a `solver` that has fitted `table`.

    The columns of `basis` are 1, the orthonormalised covariates and the residuals of the targets. `covariate_noise`
    is the fraction of a sum of squares explained by the covariates that may be rounding error. `is_orthonormal` says
    whether `basis` is orthonormal to working precision. If not, it was computed in double-double, which preserves
    the span.
    """
    cdef const LeastSquares* problem = &solver.problem
    cdef Py_ssize_t n_params = problem.system.size, n_targets = problem.system.n_rhs, n_vectors = 1, i, j
    if (n_params, n_targets) != (1 + table.view.width, table.view.n_targets) or not solver.n_rows:
        raise ValueError(f"solver must have fitted table, with {1 + table.view.width} parameters and "
                         f"{table.view.n_targets} targets; got {n_params}, {n_targets} and n_rows={solver.n_rows}")
    cdef Arena arena = Arena()
    cdef Matrix inverse_factor = get_inverse_factor(&problem.system)
    cdef Matrix vectors = arena.allocate_matrix(n_params + n_targets, n_params + n_targets)
    cdef bint is_well_conditioned = problem.condition[0] < MAX_FLOAT64_CANCELLATION
    cdef double covariate_noise = 0
    cdef double* vector
    memset(vectors.data, 0, (n_params + n_targets) * vectors.ld * sizeof(double))
    vectors.data[0] = 1
    for j in range(1, n_params):
        if problem.system.pivot[j]:
            vector = vectors.data + n_vectors * vectors.ld
            for i in range(j + 1):
                vector[i] = inverse_factor.data[i * inverse_factor.ld + j]
                covariate_noise += problem.system.noise[i] * vector[i] * vector[i] if i else 0
            n_vectors += 1
    for j in range(n_targets):
        vector = vectors.data + (n_vectors + j) * vectors.ld
        vector[0], vector[n_params + j] = -problem.centered_intercept[j], 1
        for i in range(1, n_params):
            vector[i] = -problem.params[i * n_targets + j]
        is_well_conditioned &= solver.compute_term_squares(j) <= MAX_FLOAT64_CANCELLATION * problem.residual_ss[j]
    basis = compute_combinations(table, solver.shift, vectors, n_vectors + n_targets, not is_well_conditioned, context)
    return basis, covariate_noise, is_well_conditioned
