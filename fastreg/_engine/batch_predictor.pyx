"""Predict each row from its own fit of a batch."""

cimport cython
from libc.math cimport INFINITY, NAN, copysign, fabs, isfinite, isnan
from libc.stdint cimport int64_t

from fastreg._engine.arena cimport Arena, get_pointer
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.group_index cimport GroupIndex
from fastreg._engine.reductions cimport MEAN, PEARSON_RESIDUAL, RESPONSE_RESIDUAL, OutputKind
from fastreg._engine.row_residuals cimport convert_to_residuals
from fastreg._engine.table cimport Table
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._engine.tile cimport ColumnLayout, LoadOptions, Tile, allocate_tile, load_tile, plan_layout
from fastreg._simd.interface cimport Columns, FamilyConfig, RowSelection

import numpy as np

from fastreg._engine.reductions import SEPARATION_TOLERANCE

cdef extern from "simd.h" nogil:
    void prefetch(const void*)

cdef enum:
    TASK_VALUES = 1 << 16  # short enough to balance the load and to poll for Ctrl-C
    CYCLES_PER_VALUE = 3
    PREFETCH_DISTANCE = 16  # rows between prefetching the estimates of a fit and using them

cdef double C_SEPARATION_TOLERANCE = SEPARATION_TOLERANCE


cdef struct BatchRequest:
    FamilyConfig family
    OutputKind output_kind
    Py_ssize_t n_rows, width, n_targets, task_rows
    bint intercept, checks_dependencies
    const Py_ssize_t* fit_indices  # for each row, or -1
    const double* params  # n_fits x n_params x n_targets
    const double* deviance  # NaN for a target without a fit
    const double* records
    const Py_ssize_t* record_starts  # for each fit and after the last, or NULL if there are no records
    double* output
    void** workers


@cython.final
cdef class BatchPredictionWorker:
    """The scratch memory of one thread."""

    cdef const BatchRequest* request
    cdef Arena arena
    cdef ColumnLayout layout
    cdef Tile tile, shifted_row
    cdef double* etas  # a column of the tile's stride for each target
    cdef double* shift
    cdef bint has_invalid_value

    def __cinit__(self, Table table, Py_ssize_t n_targets):
        self.arena = Arena()
        plan_layout(&self.layout, &table.view, False, self.arena)
        allocate_tile(&self.tile, &self.layout, False, self.arena)
        allocate_tile(&self.shifted_row, &self.layout, False, self.arena)
        self.etas = self.arena.allocate_zeros(n_targets * self.tile.x.stride)
        self.shift = self.arena.allocate_zeros(self.layout.n_dense)

    cdef void predict_tile(self, RowSelection rows) noexcept nogil:
        cdef BatchRequest request = self.request[0]
        cdef Tile* tile = &self.tile
        load_tile(tile, &self.layout, rows, LoadOptions(NULL, True, False, False))
        cdef Py_ssize_t stride = tile.x.stride, n_targets = request.n_targets, fit, target, i, j
        cdef Py_ssize_t n_params = request.width + request.intercept
        cdef const Py_ssize_t* fit_indices = request.fit_indices + rows.start
        cdef const double* x = tile.x.data + (not request.intercept) * stride
        cdef const double* params
        cdef double* eta
        cdef double total
        tile.has_invalid_value |= simd.find_non_finite(tile.x, tile.row_buffers[0])
        for i in range(rows.n_rows):
            fit = fit_indices[i]
            prefetch(request.params + max(fit_indices[min(i + PREFETCH_DISTANCE, rows.n_rows - 1)], 0) * n_params
                     * n_targets)
            if fit >= 0 and request.record_starts and request.record_starts[fit] < request.record_starts[fit + 1]:
                self.predict_with_records(i, fit)
                continue
            for target in range(n_targets):
                total = NAN
                if fit >= 0 and (n_params or not isnan(request.deviance[fit * n_targets + target])):
                    params, total = request.params + fit * n_params * n_targets + target, 0
                    for j in range(n_params):
                        total += params[j * n_targets] * x[j * stride + i]
                self.etas[target * stride + i] = total
        if tile.offset:
            tile.has_invalid_value |= simd.find_non_finite(Columns(tile.offset, 1, tile.x.n_rows, 0, 0),
                                                           tile.row_buffers[0])
        for target in range(n_targets):
            eta = self.etas + target * stride
            for i in range(rows.n_rows if tile.offset else 0):
                eta[i] += tile.offset[i]
            if request.output_kind == MEAN:
                simd.apply_inverse_link(request.family.link, eta, tile.x.n_rows)
            elif request.output_kind >= RESPONSE_RESIDUAL:
                convert_to_residuals(&request.family, request.output_kind == RESPONSE_RESIDUAL,
                                     request.output_kind == PEARSON_RESIDUAL, tile,
                                     tile.x.data + (1 + request.width + target) * stride, eta)
            for i in range(rows.n_rows):
                request.output[(rows.start + i) * n_targets + target] = eta[i]
        self.has_invalid_value |= tile.has_invalid_value

    cdef void predict_with_records(self, Py_ssize_t i, Py_ssize_t fit) noexcept nogil:
        """Set the linear predictors of row `i` of the tile, without the offset."""
        cdef const BatchRequest* request = self.request
        cdef Py_ssize_t n_columns = 1 + request.width, n_targets = request.n_targets, stride = self.tile.x.stride
        cdef Py_ssize_t first_column = not request.intercept, n_params = n_columns - first_column, index, target, j
        cdef const double* record = request.records + request.record_starts[fit] * (RECORD_HEADER + n_columns)
        cdef const double* params = request.params + fit * n_params * n_targets
        cdef const double* x = self.tile.x.data + i
        cdef const double* vector
        cdef double total, magnitude, limit = 0
        if record[1] == FINITE_PARAMS and n_targets == 1:
            params = record + RECORD_HEADER + first_column
        for target in range(n_targets):
            self.etas[target * stride + i] = sum_terms(params + target, n_targets, x + first_column * stride, stride,
                                                       n_params)
        for index in range(request.record_starts[fit], request.record_starts[fit + 1]):
            record = request.records + index * (RECORD_HEADER + n_columns)
            vector = record + RECORD_HEADER
            if 0 <= record[1] < n_targets and request.intercept:
                # Loading the row again subtracts the centre before a 64-bit integer is rounded.
                target = <Py_ssize_t>record[1]
                for j in range(1, n_columns):
                    self.shift[j] = vector[j]
                load_tile(&self.shifted_row, &self.layout, RowSelection(self.tile.rows.start + i, 1, NULL),
                          LoadOptions(self.shift, True, False, False))
                self.etas[target * stride + i] = vector[0] + sum_terms(
                    params + n_targets + target, n_targets, self.shifted_row.x.data + stride, stride, request.width
                )
                continue
            total = magnitude = 0
            for j in range(n_columns):
                total += vector[j] * x[j * stride]
                magnitude += fabs(vector[j] * x[j * stride])
            if record[1] == DIRECTION and not limit and fabs(total) > C_SEPARATION_TOLERANCE:
                limit = copysign(INFINITY, total)
            elif record[1] == DEPENDENCY and request.checks_dependencies and not (
                fabs(total) <= 1 + DEPENDENCY_ROUNDOFF * magnitude < INFINITY
            ):
                limit = NAN
        for target in range(n_targets):
            self.etas[target * stride + i] += NAN if isnan(request.deviance[fit * n_targets + target]) else limit


cdef inline double sum_terms(const double* params, Py_ssize_t params_stride, const double* x, Py_ssize_t x_stride,
                             Py_ssize_t n_terms) noexcept nogil:
    """An aliased parameter counts as 0, which still propagates a missing value of `x`."""
    cdef double total = 0
    cdef Py_ssize_t j
    for j in range(n_terms):
        total += (params[j * params_stride] if isfinite(params[j * params_stride]) else 0) * x[j * x_stride]
    return total


cdef void run_prediction_task(void* task_data, Py_ssize_t task, int worker) noexcept nogil:
    cdef const BatchRequest* request = <const BatchRequest*>task_data
    cdef Py_ssize_t tile_rows = (<BatchPredictionWorker>request.workers[worker]).layout.tile_rows, start
    cdef Py_ssize_t stop = min((task + 1) * request.task_rows, request.n_rows)
    for start from task * request.task_rows <= start < stop by tile_rows:
        (<BatchPredictionWorker>request.workers[worker]).predict_tile(
            RowSelection(start, min(tile_rows, stop - start), NULL)
        )


def predict_batch(Table table not None, fit_indices, params, deviance, records, spec, int output_kind,
                  bint checks_dependencies, ExecutionContext context not None):
    """Return the output for each row and target, and whether `table` may have an invalid value.

    Row i uses ``params[fit_indices[i]]``, and is NaN for an index of -1. `params` and `deviance` have a last axis for
    the targets. `records` is sorted by fit.
    """
    cdef BatchRequest request
    cdef Py_ssize_t n_fits = len(params), n_rows = table.view.n_rows, width = table.view.width, i
    cdef Py_ssize_t n_targets = params.shape[2]
    fit_indices = np.require(fit_indices, np.intp, ["C", "A"])
    params, deviance, records = [np.require(array, np.float64, ["C", "A"]) for array in (params, deviance, records)]
    cdef tuple shapes = (fit_indices.shape, params.shape[1], deviance.shape, records.shape[1:], table.view.n_targets)
    cdef tuple expected_shapes = ((n_rows,), width + spec.intercept, (n_fits, n_targets), (RECORD_HEADER + 1 + width,),
                                  n_targets if output_kind >= RESPONSE_RESIDUAL else 0)
    if shapes != expected_shapes or fit_indices.max(initial=-1) >= n_fits:
        raise ValueError(f"expected fit_indices below {n_fits} and the shapes {expected_shapes}; got {shapes}")
    output = np.empty((n_rows, n_targets))
    record_starts = None
    if len(records):
        record_starts = np.bincount(records[:, 0].astype(np.intp) + 1, minlength=n_fits + 1).cumsum()
    request.family.distribution, request.family.link, request.family.parameter = spec.family.code
    request.output_kind = <OutputKind>output_kind
    request.n_rows, request.width, request.n_targets = n_rows, width, n_targets
    request.intercept, request.checks_dependencies = spec.intercept, checks_dependencies
    request.fit_indices = <Py_ssize_t*>get_pointer(fit_indices)
    request.params, request.deviance, request.records = get_pointer(params), get_pointer(deviance), get_pointer(records)
    request.record_starts = NULL if record_starts is None else <Py_ssize_t*>get_pointer(record_starts)
    request.output = get_pointer(output)
    request.task_rows = TASK_VALUES // ((1 + width) * n_targets) + 1
    cdef Py_ssize_t n_tasks = (n_rows + request.task_rows - 1) // request.task_rows
    cdef int n_workers = min(context.choose_worker_count(<double>CYCLES_PER_VALUE * TASK_VALUES * n_tasks),
                             max(n_tasks, 1))
    cdef Arena arena = Arena()
    cdef BatchPredictionWorker worker
    workers = [BatchPredictionWorker(table, n_targets) for _ in range(n_workers)]
    request.workers = <void**>arena.allocate(n_workers * sizeof(void*))
    for i, worker in enumerate(workers):
        worker.request, request.workers[i] = &request, <void*>worker
    with nogil:
        context.run_tasks(run_prediction_task, &request, n_tasks, n_workers)
    context.check_status()
    return output, any([worker.has_invalid_value for worker in workers])


def find_lagged_rows(GroupIndex group_index not None, Py_ssize_t lag):
    """Return the row that is `lag` rows before each row in its group, or -1."""
    if lag < 0:
        raise ValueError(f"lag must be at least 0, got {lag}")
    lagged_rows = np.full(group_index.n_rows, -1, np.intp)
    cdef Py_ssize_t* output = <Py_ssize_t*>get_pointer(lagged_rows)
    cdef const int64_t* order = group_index.order
    cdef Py_ssize_t group, position
    with nogil:
        for group in range(group_index.n_groups):
            for position in range(group_index.starts[group], group_index.starts[group + 1] - lag):
                output[order[position + lag] if order else position + lag] = order[position] if order else position
    return lagged_rows
