"""Validate and solve a symmetric positive definite system, without the inverse factor where that is safe."""

from libc.math cimport fabs, isfinite, sqrt
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

from fastreg._engine.arena cimport get_pointer
from fastreg._engine.table cimport describe_array
from fastreg._linalg.cholesky cimport (
    allocate_system_memory, count_system_rows, describe_system, factor_system, get_inverse_factor, multiply_transposed,
)
from fastreg._simd.interface cimport FLOAT64, PAD, CholeskySystem, Matrix, pad_length

import numpy as np

cdef object empty = np.empty

cdef enum:
    LOAD_TASK_ROWS = 32  # the transposed entries of these rows fill whole cache lines
    LOAD_CYCLES_PER_ENTRY = 3
    # Back substitution costs less than the inverse factor with at least this many columns for each right-hand side.
    MIN_COLUMNS_PER_SUBSTITUTION = 12
    N_PROBES = 4

# Relative to sqrt(A[i, i] * A[j, j]). It admits the rounding errors of a matrix computed in float32.
cdef double SYMMETRY_TOLERANCE = 1e-6
# The noise of a column, relative to its diagonal entry. A pivot within 4 machine epsilons of 0 is rounding error.
cdef double PIVOT_TOLERANCE = 2.0 ** -50
# Pivot j is rounding error if R_j = sum_k U[k, j]^2 noise_k reaches 1. A probe is a right-hand side of pseudo-random
# multiples of sqrt(noise), and the squares of entry j of the solved probes sum to N_PROBES R_j / 3 on average. The
# chance that they stay below this limit although R_j >= 1 is about 1e-12.
cdef double MAX_PROBE_SQUARES = 1e-6


cdef struct MatrixLoad:
    const StridedBlock* source
    const CholeskySystem* system
    const double* scales  # sqrt(|A[j, j]|)
    bint is_invalid
    void* context


cdef inline double read_entry(const StridedBlock* block, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    cdef double value
    memcpy(&value, block.data + row * block.row_stride + column * block.column_stride, sizeof(double))
    return value


cdef void load_rows(void* task_data, Py_ssize_t task, int worker) noexcept nogil:
    """Copy rows of the lower triangle, and compare them with the upper. A non-finite entry fails that test too."""
    cdef MatrixLoad* load = <MatrixLoad*>task_data
    cdef StridedBlock source = load.source[0]
    cdef Matrix a = load.system.matrix
    cdef Py_ssize_t first = task * LOAD_TASK_ROWS, last = min(first + LOAD_TASK_ROWS, source.n_rows), i, j
    cdef const double* scales = load.scales
    cdef double* row
    cdef double tolerance
    cdef bint is_invalid = False
    for i in range(first, last):
        row = a.data + i * a.ld
        for j in range(i + 1):
            row[j] = read_entry(&source, i, j)
        memset(row + i + 1, 0, (a.ld - i - 1) * sizeof(double))
    for j in range(last):
        tolerance = SYMMETRY_TOLERANCE * scales[j]
        for i in range(max(first, j), last):
            is_invalid |= not fabs(a.data[i * a.ld + j] - read_entry(&source, j, i)) <= tolerance * scales[i]
    if is_invalid:
        load.is_invalid = True
    (<ExecutionContext>load.context).poll_cancellation(worker, LOAD_CYCLES_PER_ENTRY * LOAD_TASK_ROWS * last)


cdef bint load_inputs(const CholeskySystem* system, const StridedBlock* A, const StridedBlock* b, double* scales,
                      ExecutionContext context) noexcept nogil:
    """Fill `system` with A, b and any probes. Return False if they are invalid, or if `context` was cancelled."""
    cdef Py_ssize_t size = system.size, ld = system.matrix.ld, i, j
    cdef double* rows = system.matrix.data + size * ld
    cdef MatrixLoad load = MatrixLoad(A, system, scales, False, <void*>context)
    cdef uint64_t random_state = 0
    memset(rows, 0, (count_system_rows(system) + PAD - size) * ld * sizeof(double))
    for j in range(size):
        system.noise[j] = PIVOT_TOLERANCE * fabs(read_entry(A, j, j))
        scales[j] = sqrt(fabs(read_entry(A, j, j)))
        for i in range(b.n_columns):
            rows[i * ld + j] = read_entry(b, j, i)
            load.is_invalid |= not isfinite(rows[i * ld + j])
        for i in range(b.n_columns, system.n_rhs):
            # Knuth's 64-bit linear congruential generator, mapped to [-1, 1).
            random_state = random_state * 6364136223846793005ULL + 1442695040888963407ULL
            rows[i * ld + j] = sqrt(PIVOT_TOLERANCE) * scales[j] * ((random_state >> 11) * 2.0 ** -52 - 1)
        if system.has_inverse:
            rows[(system.n_rhs + j) * ld + j] = 1
    return context.run_tasks(
        load_rows, &load, (size + LOAD_TASK_ROWS - 1) // LOAD_TASK_ROWS,
        context.choose_worker_count(LOAD_CYCLES_PER_ENTRY * size * size // 2),
    ) and not load.is_invalid


cdef Py_ssize_t find_suspect_pivot(const CholeskySystem* system) noexcept nogil:
    """Return the first column that was dropped or that the probes cannot certify, or -1."""
    cdef Matrix a = system.matrix
    cdef const double* probes
    cdef double squares
    cdef Py_ssize_t i, j
    for j in range(system.size):
        squares = 0
        for i in range(0 if system.has_inverse else N_PROBES):
            probes = a.data + (system.size + system.n_rhs - 1 - i) * a.ld
            squares += probes[j] * probes[j]
        if not (system.pivot[j] and squares < MAX_PROBE_SQUARES):
            return j
    return -1


cdef void substitute_backward(const CholeskySystem* system, Py_ssize_t n_rhs) noexcept nogil:
    """Replace each of the first `n_rhs` right-hand sides z by L^-T z."""
    cdef Matrix a = system.matrix
    cdef const double* factor_row
    cdef double* z
    cdef double value
    cdef Py_ssize_t i, j, k
    for j in range(system.size - 1, -1, -1):
        factor_row = a.data + j * a.ld
        for i in range(n_rhs):
            z = a.data + (system.size + i) * a.ld
            value = z[j] / factor_row[j]
            z[j] = value
            for k in range(j):
                z[k] -= value * factor_row[k]


cdef Py_ssize_t factor_and_solve(const StridedBlock* A, const StridedBlock* b, double* x, bint has_inverse, Arena arena,
                                 ExecutionContext context) except -1 nogil:
    cdef Py_ssize_t size = A.n_rows, n_rhs = b.n_columns, suspect_pivot, i, j
    cdef CholeskySystem system = describe_system(size, n_rhs + (0 if has_inverse else N_PROBES), False, has_inverse)
    allocate_system_memory(&system, False, arena)
    cdef Matrix solved = Matrix(system.matrix.data + size * system.matrix.ld, system.matrix.ld, 0), result = solved
    if not (load_inputs(&system, A, b, arena.allocate_doubles(size), context) and factor_system(&system, context)):
        return NOT_SYMMETRIC
    suspect_pivot = find_suspect_pivot(&system)
    if suspect_pivot >= 0:
        return suspect_pivot
    if has_inverse:
        result = Matrix(arena.allocate_zeros(pad_length(n_rhs) * pad_length(size)), pad_length(size), 0)
        multiply_transposed(solved, n_rhs, get_inverse_factor(&system), size, result, context)
    else:
        substitute_backward(&system, n_rhs)
    for j in range(size):
        for i in range(n_rhs):
            x[j * n_rhs + i] = result.data[i * result.ld + j]
    return SOLUTION_FOUND


cdef Py_ssize_t solve_system(const StridedBlock* A, const StridedBlock* b, double* x, Arena arena,
                             ExecutionContext context) except -1 nogil:
    """`x` is row-major. This may release `arena`."""
    cdef bint has_inverse = b.n_columns > 1 and b.n_columns * MIN_COLUMNS_PER_SUBSTITUTION > A.n_rows
    cdef Py_ssize_t outcome = factor_and_solve(A, b, x, has_inverse, arena, context)
    if outcome < 0 or has_inverse:
        return outcome
    arena.release()
    return factor_and_solve(A, b, x, True, arena, context)


def solve_positive_definite(A, b, threads):
    """Return x with A x = b for float64 arrays, or None if A is not symmetric or a value is not finite."""
    cdef StridedBlock matrix, right
    describe_array(&matrix, A)
    describe_array(&right, b)
    if not matrix.n_rows == matrix.n_columns == right.n_rows or not matrix.dtype == right.dtype == FLOAT64 or (
        matrix.is_byte_swapped or right.is_byte_swapped
    ):
        raise ValueError("expected a square A and a b with as many rows, both of native float64; "
                         f"got shapes {A.shape} and {b.shape}, and dtypes {A.dtype} and {b.dtype}")
    cdef ExecutionContext context = ExecutionContext.__new__(ExecutionContext, threads)
    cdef Arena arena = Arena.__new__(Arena)
    x = empty(b.shape)
    cdef double* out = get_pointer(x)
    cdef Py_ssize_t outcome
    with nogil:
        outcome = solve_system(&matrix, &right, out, arena, context)
    context.check_status()
    if outcome >= 0:
        raise np.linalg.LinAlgError(
            f"the matrix is not positive definite: pivot {outcome} is negative or at rounding level"
        )
    return x if outcome == SOLUTION_FOUND else None
