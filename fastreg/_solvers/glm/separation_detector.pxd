# The search for a direction that predicts some rows perfectly, callable without the GIL.

from fastreg._engine.arena cimport Arena
from fastreg._engine.reductions cimport PassRequest, ReductionKind
from fastreg._engine.row_source cimport RowSource
from fastreg._simd.interface cimport CholeskySystem, FamilyConfig, LeastSquares, Matrix

cdef enum:
    NO_DEVIANCE_THRESHOLD = -1  # for `add_direction`, where the step itself is the first candidate


cdef struct NullSpace:
    # The null space of a subset of the rows. Its vectors follow those of SeparationDetector.null_vectors.
    Py_ssize_t nullity
    double n_rows
    bint has_only_zero_columns  # each column that depends on earlier ones is zero on these rows


cdef class SeparationDetector:
    cdef Arena arena
    cdef Py_ssize_t n_params, ld, max_directions
    cdef PassRequest request  # the caller sets `shift`, and `basis` if there is one
    # The state, which the caller sets and `add_direction` updates. Vectors refer to the columns in `request.basis`.
    cdef double* coef
    cdef double* excluded  # not 0 for the coefficients that are held fixed
    cdef Matrix directions, null_vectors
    cdef Py_ssize_t n_directions, n_null_vectors
    cdef readonly double n_active_rows
    # Scratch memory.
    cdef double* tested_direction  # follows `coef` in memory, and precedes `directions`
    cdef double* projected_step
    cdef Py_ssize_t* null_columns  # the dependent column of each vector of the latest NullSpace
    cdef double* sums
    cdef Matrix unwhitened_vectors
    cdef CholeskySystem system
    cdef LeastSquares rank_problem
    cdef bint add_direction(self, RowSource source, const double* step, double deviance_threshold) noexcept nogil
    cdef bint run_pass(self, RowSource source, ReductionKind kind, Py_ssize_t n_directions) noexcept nogil
    cdef NullSpace compute_null_space(self, RowSource source, ReductionKind kind) noexcept nogil
    cdef void project_on_null_space(self, const double* vector, Py_ssize_t nullity, double* out) noexcept nogil
    cdef bint is_orthogonal_to_active_rows(self, RowSource source, NullSpace null_space) noexcept nogil
    cdef double compute_active_rank(self, RowSource source, double n_rows) noexcept nogil


cdef double* allocate_column_sums(Py_ssize_t width, Arena arena) except NULL
cdef bint guess_direction(RowSource source, FamilyConfig family, double* column_sums, double* direction) noexcept nogil
cdef void find_infinite_limits(Matrix directions, Py_ssize_t n_directions, Matrix null_vectors,
                               Py_ssize_t n_null_vectors, const double* shift, const double* unscaled_std_errors,
                               Py_ssize_t n_params, double* limits) noexcept nogil
