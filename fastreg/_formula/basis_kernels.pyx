"""Threaded evaluation of spline and polynomial bases. Each function returns a matrix with contiguous columns."""

from libc.string cimport memset

from fastreg._engine.arena cimport get_pointer
from fastreg._engine.thread_pool cimport ExecutionContext

import numpy as np

cdef enum:
    # The scratch of a tile fits in the L1 cache.
    TILE_ROWS = 128
    # Large enough that two threads rarely fault in the same huge page of a column.
    TASK_ROWS = 1 << 16
    MAX_DEGREE = 7  # of a B-spline
    # Up to this many knots, counting with vector comparisons is faster than a binary search.
    MAX_COUNTED_KNOTS = 32
    # The work of writing one entry, in multiply-adds.
    ENTRY_WORK = 20

MAX_SPLINE_DEGREE = MAX_DEGREE


cdef struct BasisTask:
    void (*evaluate_tile)(const BasisTask* task, const double* x, Py_ssize_t n_rows, double* out) noexcept nogil
    const double* x
    double* out
    Py_ssize_t n_rows, n_columns
    const double* knots
    const double* coefficients
    Py_ssize_t n_knots, degree, first_column
    void* context


cdef void run_task(void* task_data, Py_ssize_t index, int worker) noexcept nogil:
    cdef const BasisTask* task = <const BasisTask*>task_data
    cdef Py_ssize_t start, stop = min((index + 1) * TASK_ROWS, task.n_rows)
    for start from index * TASK_ROWS <= start < stop by TILE_ROWS:
        task.evaluate_tile(task, task.x + start, min(TILE_ROWS, stop - start), task.out + start)
    (<ExecutionContext>task.context).poll_cancellation(worker, ENTRY_WORK * TASK_ROWS * task.n_columns)


cdef object evaluate_basis(BasisTask task, x, knots, coefficients, ExecutionContext context):
    x, knots = np.ascontiguousarray(x, np.float64), np.ascontiguousarray(knots, np.float64)
    coefficients = np.ascontiguousarray(coefficients, np.float64)
    out = np.empty((task.n_columns, len(x)))
    if not out.size:
        return out.T
    task.x, task.out, task.n_rows = get_pointer(x), get_pointer(out), len(x)
    task.knots, task.n_knots, task.coefficients = get_pointer(knots), len(knots), get_pointer(coefficients)
    task.context = <void*>context
    with nogil:
        context.run_tasks(run_task, &task, (task.n_rows + TASK_ROWS - 1) // TASK_ROWS,
                          context.choose_worker_count(<double>ENTRY_WORK * task.n_rows * task.n_columns))
    context.check_status()
    return out.T


cdef inline void count_knots(const double* knots, Py_ssize_t n_knots, const double* x, Py_ssize_t n_rows,
                             int* counts) noexcept nogil:
    """For each x, count the sorted `knots` that are at most x."""
    cdef double[TILE_ROWS] totals
    cdef Py_ssize_t low, length, half, i, k
    if n_knots <= MAX_COUNTED_KNOTS:
        memset(totals, 0, sizeof(totals))
        for k in range(n_knots):
            for i in range(n_rows):
                totals[i] += 1.0 if knots[k] <= x[i] else 0.0
        for i in range(n_rows):
            counts[i] = <int>totals[i]
        return
    for i in range(n_rows):
        low, length = 0, n_knots
        while length > 1:
            half = length >> 1
            low += half * (knots[low + half] <= x[i])
            length -= half
        counts[i] = <int>(low + (knots[low] <= x[i]))


cdef void evaluate_b_spline_tile(const BasisTask* task, const double* x, Py_ssize_t n_rows, double* out) noexcept nogil:
    """The Cox-de Boor recurrence on the degree + 1 functions that are nonzero in each row's knot interval."""
    cdef double[MAX_DEGREE + 1][TILE_ROWS] values
    cdef int[TILE_ROWS] first  # index of the first nonzero function
    cdef const double* knots
    cdef const double* widths
    cdef double fraction
    cdef Py_ssize_t degree = task.degree, level, column, i, j
    count_knots(task.knots + degree + 1, task.n_knots - 2 * degree - 2, x, n_rows, first)
    for i in range(n_rows):
        values[0][i] = 1
    for level in range(1, degree + 1):
        memset(values[level], 0, n_rows * sizeof(double))
        for j in range(level - 1, -1, -1):
            knots = task.knots + degree - level + 1 + j
            widths = task.coefficients + (level - 1) * task.n_knots + degree - level + 1 + j
            for i in range(n_rows):
                fraction = (x[i] - knots[first[i]]) / widths[first[i]]
                values[j + 1][i] += fraction * values[j][i]
                values[j][i] *= 1 - fraction
    for column in range(task.n_columns):
        memset(out + column * task.n_rows, 0, n_rows * sizeof(double))
    for j in range(degree + 1):
        for i in range(n_rows):
            column = first[i] + j - task.first_column
            if column >= 0:
                out[column * task.n_rows + i] = values[j][i]


def evaluate_b_splines(x, knots, Py_ssize_t degree, bint include_intercept, ExecutionContext context not None):
    """The B-splines of the sorted `knots`, whose ends are repeated. Beyond them, the end polynomials continue."""
    knots = np.asarray(knots, np.float64)
    if not 0 <= degree <= MAX_DEGREE or knots.ndim != 1 or len(knots) < 2 * degree + 2:
        raise ValueError(f"degree={degree} must be 0 to {MAX_DEGREE}, with at least 2 * degree + 2 knots")
    widths = np.ones((max(degree, 1), len(knots)))
    for level in range(1, degree + 1):
        widths[level - 1, :len(knots) - level] = knots[level:] - knots[:len(knots) - level]
    # As in formulaic, the fraction of an empty interval is 0.
    widths[widths == 0] = np.inf
    cdef BasisTask task
    task.evaluate_tile, task.degree, task.first_column = evaluate_b_spline_tile, degree, not include_intercept
    task.n_columns = len(knots) - degree - 1 - task.first_column
    return evaluate_basis(task, x, knots, widths, context)


cdef void evaluate_cubic_tile(const BasisTask* task, const double* x, Py_ssize_t n_rows, double* out) noexcept nogil:
    """Each function is given by its values and its second derivatives at the two ends of a knot interval."""
    cdef double[4][TILE_ROWS] weights
    cdef int[TILE_ROWS] interval
    cdef const double* knots = task.knots
    cdef const double* values
    cdef const double* curvatures
    cdef double width, right, left
    cdef Py_ssize_t column, i, k
    count_knots(knots + 1, task.n_knots - 2, x, n_rows, interval)
    for i in range(n_rows):
        k = interval[i]
        width, right, left = knots[k + 1] - knots[k], knots[k + 1] - x[i], x[i] - knots[k]
        weights[0][i] = right / width
        weights[1][i] = left / width
        # Beyond the end knots the cubic term is omitted, which makes the spline linear.
        weights[2][i] = (max(right, 0.0) * right * weights[0][i] - width * right) / 6
        weights[3][i] = (max(left, 0.0) * left * weights[1][i] - width * left) / 6
    for column in range(task.n_columns):
        values = task.coefficients + 2 * column * task.n_knots
        curvatures = values + task.n_knots
        for i in range(n_rows):
            k = interval[i]
            out[column * task.n_rows + i] = (weights[0][i] * values[k] + weights[1][i] * values[k + 1]
                                             + weights[2][i] * curvatures[k] + weights[3][i] * curvatures[k + 1])


def evaluate_cubic_splines(x, knots, values, curvatures, ExecutionContext context not None):
    """Cubic splines whose `values` and second derivatives `curvatures` have a row for each of the sorted `knots`."""
    if not 2 <= len(knots) == len(values) or np.shape(curvatures) != np.shape(values):
        raise ValueError(f"values and curvatures need a row for each of at least 2 knots; got {len(knots)} knots")
    cdef BasisTask task
    task.evaluate_tile, task.n_columns = evaluate_cubic_tile, values.shape[1]
    return evaluate_basis(task, x, knots, np.stack([values.T, curvatures.T], axis=1), context)


cdef void evaluate_polynomial_tile(const BasisTask* task, const double* x, Py_ssize_t n_rows,
                                   double* out) noexcept nogil:
    cdef double[TILE_ROWS] previous, current
    cdef double alpha, beta, norm, value
    cdef Py_ssize_t column, i
    for i in range(n_rows):
        previous[i], current[i] = 0, 1
    for column in range(task.n_columns):
        alpha, beta, norm = task.knots[column], task.coefficients[2 * column], task.coefficients[2 * column + 1]
        for i in range(n_rows):
            value = (x[i] - alpha) * current[i] - beta * previous[i]
            previous[i] = current[i]
            current[i] = value
            out[column * task.n_rows + i] = value / norm


def evaluate_polynomials(x, alphas, squared_norms, ExecutionContext context not None):
    """Orthonormal polynomials of degrees 1 to len(alphas), by the three-term recurrence."""
    cdef BasisTask task
    task.evaluate_tile, task.n_columns = evaluate_polynomial_tile, len(alphas)
    if len(squared_norms) != task.n_columns + 1:
        raise ValueError(f"expected {task.n_columns + 1} squared_norms, got {len(squared_norms)}")
    norms = np.asarray(squared_norms, np.float64)
    betas = np.r_[0, norms[1:] / norms[:task.n_columns]][:task.n_columns]
    return evaluate_basis(task, x, alphas, np.c_[betas, np.sqrt(norms[1:])], context)
