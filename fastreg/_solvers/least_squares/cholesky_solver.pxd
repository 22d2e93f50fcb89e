# The Cholesky solver of least squares, and the status of a run.

from fastreg._engine.arena cimport Arena
from fastreg._engine.row_source cimport RowSource
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._simd.interface cimport LeastSquares


cpdef enum LeastSquaresStatus:
    SOLVED, CANCELED, INVALID_VALUES, NO_ROWS, OUT_OF_RANGE
    ERROR_BOUND_EXCEEDED  # solved in float64, but the error bound exceeds the tolerance


cdef LeastSquares allocate_least_squares(Py_ssize_t n_params, Py_ssize_t n_targets, bint is_batch, Arena arena) except *
cdef bint solve_least_squares(LeastSquares* problem, bint use_double_double, ExecutionContext context) noexcept nogil


cdef class LeastSquaresSolver:
    cdef LeastSquares problem
    cdef Arena arena
    cdef double* sums
    cdef double* shift
    cdef double* roundoff
    cdef Py_ssize_t max_source_columns  # the length of `shift` and of `roundoff`
    cdef bint has_frequency_weights
    # For n rows and p columns of [1, X, y]: if n p (p + 1) / 2 is at most this, skip float64 and sum in double-double.
    cdef public double max_direct_double_double_products
    # If the float64 error bound fails and n p^2 exceeds this, return ERROR_BOUND_EXCEEDED instead of repeating the
    # pass in double-double.
    cdef public double min_refinement_products
    cdef public bint needs_only_gram  # solve only to test whether the float64 Gram matrix is accurate enough
    cdef readonly double n_obs, n_rows, log_weight
    cdef readonly bint use_double_double  # the precision of the last run
    cdef readonly Py_ssize_t invalid_column  # the column of [1, X, y] that caused INVALID_VALUES or OUT_OF_RANGE
    cdef int configure(self, Py_ssize_t width, Py_ssize_t n_targets, bint intercept, double l2,
                       bint has_frequency_weights) except -1 nogil
    cdef LeastSquaresStatus fit(self, RowSource source) noexcept nogil
    cdef LeastSquaresStatus read_sums(self) noexcept nogil
    cpdef object get_solution(self, bint is_single_target)
    cpdef double compute_term_squares(self, Py_ssize_t target)
    cpdef bint needs_residual_pass(self)
