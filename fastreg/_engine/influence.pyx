"""The leverage, studentised residual and Cook's distance of each row, from its linear predictor."""

from libc.math cimport NAN, copysign, isfinite, sqrt

from fastreg._engine.arena cimport Arena, get_pointer
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._simd.interface cimport INVERSE, INVERSE_SQUARED, FamilyConfig, GlmRowBuffers, pad_length

import numpy as np

cdef enum:
    TILE_ROWS = 256
    TASK_ROWS = 64 * TILE_ROWS
    N_BUFFERS = 7  # the arrays of GlmRowBuffers
    CYCLES_PER_ROW = 30

# Closer to 1, a leverage leaves the residual fewer than six digits, and the row determines a parameter alone.
cdef double MIN_LEVERAGE_COMPLEMENT = 1e-10


cdef struct InfluencePass:
    const FamilyConfig* family
    Py_ssize_t n_rows
    double* rows  # three values each
    const double* y
    const double* weight  # or NULL
    bint has_frequency_weights, estimates_dispersion
    double y_shift, deviance, df_resid, dispersion, rank
    double* totals  # the row count and the deviance of each task
    double* scratch
    void* context


cdef void run_tile(const InfluencePass* task, Py_ssize_t first, Py_ssize_t n_rows, double* scratch,
                   double* totals) noexcept nogil:
    cdef double* eta = scratch
    cdef double* y = scratch + TILE_ROWS
    cdef double* weight = scratch + 2 * TILE_ROWS
    cdef GlmRowBuffers terms = GlmRowBuffers(eta, y, weight, scratch + 3 * TILE_ROWS, scratch + 4 * TILE_ROWS,
                                             scratch + 5 * TILE_ROWS, scratch + 6 * TILE_ROWS, False, 0, 0, False, NULL)
    cdef double* row = task.rows + 3 * first
    cdef double count, leverage, inflation, deviance, pearson, variance, n_obs = 0
    cdef double inverse_df = 1 / (task.df_resid - 1) if task.df_resid > 1 else NAN
    cdef double distance_scale = 1 / (task.dispersion * task.rank)
    # The score has the sign of y - mu unless the mean decreases in eta.
    cdef double sign = -1 if task.family.link == INVERSE or task.family.link == INVERSE_SQUARED else 1
    cdef Py_ssize_t i
    for i in range(n_rows):
        eta[i], y[i] = row[3 * i], task.y[first + i] - task.y_shift
        weight[i] = task.weight[first + i] if task.weight else 1
        n_obs += weight[i] if task.has_frequency_weights else 1.0 if weight[i] > 0 else 0.0
        if not isfinite(eta[i]):
            weight[i] = 0
    for i in range(n_rows, pad_length(n_rows)):
        eta[i] = y[i] = weight[i] = 0
    simd.compute_row_derivatives(task.family, &terms, pad_length(n_rows))
    totals[0] += n_obs
    totals[1] += terms.total_deviance
    for i in range(n_rows):
        leverage = terms.curvature[i] * row[2]
        deviance, pearson = terms.deviance[i], terms.pearson[i]
        if task.has_frequency_weights:
            count = weight[i]
            leverage, deviance, pearson = leverage / count, deviance / count, pearson / count
        inflation = 1 / (1 - leverage) if 1 - leverage > MIN_LEVERAGE_COMPLEMENT and weight[i] > 0 else NAN
        variance = task.dispersion
        if task.estimates_dispersion:
            variance = max(task.deviance - deviance * inflation, 0) * inverse_df
        row[0] = min(leverage, 1) if weight[i] > 0 else NAN
        row[1] = copysign(sqrt((max(deviance, 0) + leverage * pearson * inflation) / variance), sign * terms.score[i])
        row[2] = pearson * leverage * inflation * inflation * distance_scale
        row += 3


cdef void run_task(void* task_data, Py_ssize_t index, int worker) noexcept nogil:
    cdef const InfluencePass* task = <const InfluencePass*>task_data
    cdef Py_ssize_t stop = min((index + 1) * TASK_ROWS, task.n_rows), first
    for first from index * TASK_ROWS <= first < stop by TILE_ROWS:
        run_tile(task, first, min(<Py_ssize_t>TILE_ROWS, stop - first), task.scratch + worker * N_BUFFERS * TILE_ROWS,
                 task.totals + 2 * index)
    (<ExecutionContext>task.context).poll_cancellation(worker, TASK_ROWS * CYCLES_PER_ROW)


def convert_to_influence(rows, family, y, double y_shift, weight, bint has_frequency_weights, double deviance,
                         double df_resid, double dispersion, bint estimates_dispersion, double rank,
                         ExecutionContext context not None):
    """Overwrite each of `rows` with the three measures, and return the rows' n_obs and deviance.

    A row starts with the linear predictor of y - `y_shift`, and ends with x' (X' W X)^-1 x. One of weight 0, or with
    an infinite predictor, gets NaN. With frequency weights, the measures are those of one of its observations.
    """
    vectors = [np.ascontiguousarray(vector, np.float64) for vector in (y, y if weight is None else weight)]
    cdef Py_ssize_t n_rows = len(y), n_tasks = (n_rows + TASK_ROWS - 1) // TASK_ROWS
    if rows.shape != (n_rows, 3) or rows.dtype != np.float64 or any([v.shape != (n_rows,) for v in vectors]):
        raise ValueError(f"expected float64 rows of shape (n, 3), and y and weight of shape (n,); got {rows.dtype}, "
                         f"{rows.shape}, {vectors[0].shape} and {vectors[1].shape}")
    if not n_rows:
        return 0.0, 0.0
    totals = np.zeros((n_tasks, 2))
    cdef int n_workers = context.choose_worker_count(<double>CYCLES_PER_ROW * n_rows)
    cdef Arena arena = Arena()
    cdef FamilyConfig config
    config.distribution, config.link, config.parameter = family
    cdef InfluencePass task = InfluencePass(
        &config, n_rows, get_pointer(rows), get_pointer(vectors[0]), NULL, has_frequency_weights, estimates_dispersion,
        y_shift, deviance, df_resid, dispersion, rank, get_pointer(totals),
        arena.allocate_zeros(n_workers * N_BUFFERS * TILE_ROWS), <void*>context,
    )
    if weight is not None:
        task.weight = get_pointer(vectors[1])
    with nogil:
        context.run_tasks(run_task, &task, n_tasks, n_workers)
    context.check_status()
    return tuple(totals.sum(axis=0).tolist())
