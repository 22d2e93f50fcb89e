# fastreg's solvers for compiled code: `from fastreg.cython_api cimport fit_least_squares`.
#
# The functions need no GIL, run on the calling thread, and may be called from many threads at once. Each returns a
# Status. X[i, j] is X[i * row_stride + j * column_stride], and every other array is contiguous. `weights` holds
# precision weights. `params` and `std_errors` have column_count + 1 entries, the intercept first.

cpdef enum Status:
    STATUS_OK = 0
    STATUS_INVALID_ARGUMENT = 1  # a required pointer is NULL, or a count, family or link is out of range
    STATUS_INVALID_VALUES = 2  # not finite, outside the family's range, a negative weight, or too large to square
    STATUS_NO_ROWS = 3  # no row has a positive weight
    STATUS_OUT_OF_MEMORY = 4
    STATUS_SINGULAR = 5  # the columns are collinear, or a matrix is not positive definite
    STATUS_INACCURATE = 6  # the accuracy guarantee needs a method that only the Python functions have
    STATUS_SEPARATED = 7  # an estimate is infinite
    STATUS_NOT_CONVERGED = 8


cpdef enum Family:
    FAMILY_GAUSSIAN = 0
    FAMILY_BINOMIAL = 1
    FAMILY_POISSON = 2
    FAMILY_GAMMA = 3
    FAMILY_INVERSE_GAUSSIAN = 4
    FAMILY_NEGATIVE_BINOMIAL = 5  # `family_parameter` is theta
    FAMILY_TWEEDIE = 6  # `family_parameter` is the power


cpdef enum Link:
    LINK_IDENTITY = 0
    LINK_LOG = 1
    LINK_LOGIT = 2
    LINK_PROBIT = 3
    LINK_CLOGLOG = 4
    LINK_INVERSE = 5
    LINK_INVERSE_SQUARED = 6


# gram = X'WX, with both triangles, and cross_products = X'Wy. `weights` may be NULL, and so may both `y` and
# `cross_products`.
cdef int compute_gram(const double* X, Py_ssize_t row_count, Py_ssize_t column_count, Py_ssize_t row_stride,
                      Py_ssize_t column_stride, const double* y, const double* weights, double* gram,
                      double* cross_products) noexcept nogil

# Solve A x = b for the symmetric positive definite size x size matrix A, of which both triangles are read.
cdef int solve_cholesky(const double* A, Py_ssize_t size, const double* b, double* x) noexcept nogil

# `weights` and `std_errors` may be NULL.
cdef int fit_least_squares(const double* X, Py_ssize_t row_count, Py_ssize_t column_count, Py_ssize_t row_stride,
                           Py_ssize_t column_stride, const double* y, const double* weights, double* params,
                           double* std_errors) noexcept nogil

# `weights`, `offset` and `std_errors` may be NULL.
cdef int fit_glm(const double* X, Py_ssize_t row_count, Py_ssize_t column_count, Py_ssize_t row_stride,
                 Py_ssize_t column_stride, const double* y, const double* weights, const double* offset, int family,
                 int link, double family_parameter, double* params, double* std_errors) noexcept nogil
