# The solver of a convex quadratic q(b) plus an elastic net penalty, within bounds:
#
#     minimise q(b) + sum_j (l1 * l1_factors[j] * |b_j| + l2 / 2 * l2_factors[j] * b_j^2),  lower <= b <= upper.
#
# q has the Hessian `gram`, and minus its gradient at `origin` is `origin_score`. An intercept has factors of 0.

from fastreg._engine.arena cimport Arena
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._simd.active_set_interface cimport ActiveSetKernels, UpperFactor
from fastreg._simd.interface cimport Matrix


cdef class ActiveSet:
    cdef Arena arena
    cdef const ActiveSetKernels* kernels
    cdef Py_ssize_t size, capacity, n_active
    cdef Matrix gram
    cdef double l1, l2

    # One value for each coefficient. The caller writes the first four, and calls `set_matrix` if `l2_factors` changes.
    cdef double* l1_factors
    cdef double* l2_factors
    cdef double* lower
    cdef double* upper
    cdef double* coef  # the start and the result of `solve`
    cdef double* score  # minus the gradient of q at `coef`, after `solve`
    cdef double* origin
    cdef double* origin_score
    cdef double* norms  # the square roots of the diagonal of `gram`
    cdef double* priorities  # the scaled violations, and -1 for an active coefficient
    cdef double* is_stalled  # not 0 if the violation of a dependent column is rounding error

    # One value for each active coefficient, in the order of the factor's columns.
    cdef Py_ssize_t* active
    cdef double* signs  # of the orthant in which the coefficient moves
    cdef double* residuals  # minus the gradient of the objective within that orthant
    cdef double* direction
    cdef Matrix factor  # of the active block of the penalised Hessian

    cdef Py_ssize_t* scratch_indices
    cdef double* scratch_values
    cdef double term_magnitude  # sum_k norms[k] |coef[k] - origin[k]|, which scales the rounding error of `score`
    cdef double work  # cycles since the last test for cancellation

    cdef int reserve(self, Py_ssize_t capacity) except -1
    cdef void set_matrix(self, Matrix gram, Py_ssize_t size) noexcept nogil
    cdef void extend_matrix(self, Matrix gram, Py_ssize_t size) noexcept nogil
    cdef void set_origin(self, const double* coef, const double* score) noexcept nogil
    cdef bint solve(self, double l1, double l2, ExecutionContext context) noexcept nogil
    cdef double find_min_relative_pivot(self) noexcept nogil

    cdef UpperFactor get_factor(self) noexcept nogil
    cdef double get_diagonal(self, Py_ssize_t j) noexcept nogil
    cdef double get_penalized_score(self, Py_ssize_t j) noexcept nogil
    cdef double choose_sign(self, Py_ssize_t j) noexcept nogil
    cdef bint is_free(self, Py_ssize_t j) noexcept nogil
    cdef double get_breakpoint(self, Py_ssize_t j, double sign, double direction) noexcept nogil
    cdef void update_score(self) noexcept nogil
    cdef void activate_free_coefficients(self) noexcept nogil
    cdef bint compute_priorities(self) noexcept nogil
    cdef Py_ssize_t select_violators(self) noexcept nogil
    cdef Py_ssize_t append_columns(self, Py_ssize_t n_columns) noexcept nogil
    cdef void delete_column(self, Py_ssize_t position) noexcept nogil
    cdef double find_step_length(self, double max_length) noexcept nogil
    cdef void move_active(self, double length) noexcept nogil
    cdef bint minimize_active(self, ExecutionContext context) noexcept nogil
    cdef bint exchange_dependent(self, Py_ssize_t j) noexcept nogil


cdef ActiveSet create_active_set(Py_ssize_t capacity)
cdef void symmetrize(Matrix matrix, Py_ssize_t first, Py_ssize_t size) noexcept nogil


cdef inline double compute_violation(double score, double coef, double threshold, double lower,
                                     double upper) noexcept nogil:
    """The KKT violation: the rate at which a feasible change of `coef` decreases the objective, or 0.

    `score` is minus the gradient of the smooth part, and `threshold` is the coefficient's L1 strength.
    """
    cdef double upward = score - (threshold if coef >= 0 else -threshold) if coef < upper else 0
    cdef double downward = -score - (threshold if coef <= 0 else -threshold) if coef > lower else 0
    return max(upward, downward, 0.0)
