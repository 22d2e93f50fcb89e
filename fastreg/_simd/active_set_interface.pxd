# The function table of the kernels that update a Cholesky factor, for the active-set solver.

from fastreg._simd.interface cimport Matrix

cdef enum:
    ROW_BLOCK = 4  # rows that the kernels process together


cdef struct UpperFactor:
    # The upper triangular R with A = R' R. Every row has PAD zeros after column `size` - 1, and the memory holds
    # ROW_BLOCK more rows. The entries below the diagonal are arbitrary.
    Matrix matrix
    Py_ssize_t size


cdef struct ActiveSetKernels:
    # The columns from `first` hold those of A's upper triangle, and become those of R. Row i of R is zero if its
    # pivot is at most min_pivots[i].
    void (*extend_factor)(UpperFactor factor, Py_ssize_t first, const double* min_pivots) noexcept nogil
    # Remove row and column `position` of A. The caller then decrements `size`.
    void (*delete_column)(UpperFactor factor, Py_ssize_t position) noexcept nogil
    # x = R'^-1 x and x = R^-1 x. `x` is followed by PAD zeros.
    void (*substitute_forward)(UpperFactor factor, double* x) noexcept nogil
    void (*substitute_backward)(UpperFactor factor, double* x) noexcept nogil
    # out[:n] -= sum_k weights[k] * matrix[rows[k], :n], with n rounded up to a multiple of PAD.
    void (*subtract_rows)(Matrix matrix, const Py_ssize_t* rows, const double* weights, Py_ssize_t n_rows, double* out,
                          Py_ssize_t n) noexcept nogil
