# Cholesky factorisation, and products with its inverse factor.

from fastreg._engine.arena cimport Arena
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._simd.interface cimport PAD, CholeskySystem, Matrix, pad_length

cdef CholeskySystem allocate_system(Py_ssize_t size, Py_ssize_t n_right, bint use_double_double, bint batch,
                                    Arena arena, bint has_inverse=*) except *
cdef int allocate_system_memory(CholeskySystem* system, bint use_double_double, Arena arena) except -1 nogil
cdef Py_ssize_t get_low_offset(const CholeskySystem* system) noexcept nogil
cdef void load_system(const CholeskySystem* system, Matrix lower) noexcept nogil
cdef bint multiply_transposed(Matrix b, Py_ssize_t n_rows, Matrix a, Py_ssize_t n_columns, Matrix out,
                              ExecutionContext context) noexcept nogil
cdef bint factor_system(const CholeskySystem* system, ExecutionContext context) noexcept nogil
cdef void apply_inverse(const CholeskySystem* system, const double* b, double* scratch, double* x) noexcept nogil
cdef object extract_dependencies(const CholeskySystem* system)


cdef inline CholeskySystem describe_system(Py_ssize_t size, Py_ssize_t n_rhs, bint is_batch,
                                           bint has_inverse) noexcept nogil:
    """Return a system without memory."""
    return CholeskySystem(Matrix(NULL, size if is_batch else pad_length(size) | PAD, 0), size, n_rhs, is_batch,
                          has_inverse, NULL, NULL, NULL)


cdef inline Py_ssize_t count_system_rows(const CholeskySystem* system) noexcept nogil:
    return system.size + system.n_rhs + (system.size if system.has_inverse else 0)


cdef inline Matrix get_inverse_factor(const CholeskySystem* system) noexcept nogil:
    """Return U = L^-T, the upper triangular matrix with A^-1 = U U'."""
    cdef Matrix a = system.matrix
    return Matrix(a.data + (system.size + system.n_rhs) * a.ld, a.ld, 0)
