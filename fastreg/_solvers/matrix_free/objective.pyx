"""The deviance of a GLM or a multinomial model, its score, and products with its Hessian.

The pass for the score caches each row's curvature, or its class probabilities, for the Hessian products that follow.
"""

cimport cython
from libc.math cimport fabs
from libc.string cimport memset

from fastreg._engine.reductions cimport DEVIANCE, LARGEST_ETA_CHANGE, PEARSON, PassRequest, SumsView, view_sums
from fastreg._engine.linear_operator cimport FusedProduct
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._simd.interface cimport PAD, Columns, GlmRowBuffers, RowSelection, pad_length

import numpy as np


cdef void compute_glm_scores(void* callback_data, RowSelection rows, Columns eta, double* totals) noexcept nogil:
    cdef const double* offset = (<Likelihood>callback_data).offset
    cdef Py_ssize_t i
    cdef double* eta_with_offset = eta.data + 2 * eta.stride
    for i in range(eta.n_rows):
        eta_with_offset[i] = eta.data[i] + offset[rows.start + i] if offset else eta.data[i]
    cdef GlmRowBuffers buffers
    memset(&buffers, 0, sizeof(GlmRowBuffers))
    buffers.eta = eta_with_offset
    buffers.score = eta.data
    buffers.y = (<Likelihood>callback_data).y + rows.start
    buffers.weight = (<Likelihood>callback_data).weight + rows.start
    buffers.curvature = (<Likelihood>callback_data).row_cache + rows.start
    buffers.pearson = eta.data + eta.stride
    buffers.observed = True
    buffers.unit_weights = (<Likelihood>callback_data).unit_weights
    simd.compute_row_derivatives(&(<Likelihood>callback_data).family, &buffers, eta.n_rows)
    totals[<int>DEVIANCE] += buffers.total_deviance
    totals[<int>PEARSON] += buffers.total_pearson


cdef void compute_multinomial_scores(void* callback_data, RowSelection rows, Columns eta,
                                     double* totals) noexcept nogil:
    cdef const double* label = (<Likelihood>callback_data).y + rows.start
    cdef const double* weight = (<Likelihood>callback_data).weight + rows.start
    cdef double* probability
    cdef double* score
    cdef double* own_score = eta.data + eta.n_columns * eta.stride
    cdef Py_ssize_t c, i
    totals[<int>DEVIANCE] += simd.softmax(eta, label, weight)
    # For a row's own class, 1 - p would cancel near p = 1, so it is summed from the other classes.
    memset(own_score, 0, eta.n_rows * sizeof(double))
    for c in range(eta.n_columns):
        probability = (<Likelihood>callback_data).row_cache + c * (<Likelihood>callback_data).stride + rows.start
        score = eta.data + c * eta.stride
        for i in range(eta.n_rows):
            probability[i] = score[i]
            score[i] *= -weight[i] * (label[i] != c)
            own_score[i] -= score[i]
    for i in range(rows.n_rows):
        eta.data[<Py_ssize_t>label[i] * eta.stride + i] = own_score[i]


cdef void apply_curvature(void* callback_data, RowSelection rows, Columns eta_change, double* totals) noexcept nogil:
    cdef double* row_cache = (<Likelihood>callback_data).row_cache + rows.start
    cdef Py_ssize_t i
    if eta_change.n_columns > 1:
        simd.apply_softmax_hessian(
            eta_change,
            Columns(row_cache, eta_change.n_columns, eta_change.n_rows, (<Likelihood>callback_data).stride, 0),
            (<Likelihood>callback_data).weight + rows.start,
        )
    else:
        for i in range(eta_change.n_rows):
            eta_change.data[i] *= row_cache[i]


cdef void copy_curvature(void* callback_data, RowSelection rows, Columns out, double* totals) noexcept nogil:
    cdef Py_ssize_t c
    for c in range(out.n_columns):
        (<Likelihood>callback_data).compute_curvature(c, rows.start, out.n_rows, out.data + c * out.stride)


@cython.final
cdef class Likelihood(RowSource):
    """With several outputs, `y` holds class indices. In inactive rows `y`, `weight` and `offset` must be 0."""

    def __cinit__(self, LinearOperator linear_operator not None, family, y, weight, offset):
        self.linear_operator = linear_operator
        self.context = linear_operator.context
        self.width = linear_operator.n_coefficients - 1
        self.n_targets = 1
        self.n_outputs = linear_operator.n_outputs
        self.n_rows = n_rows = linear_operator.table.view.n_rows
        if any([values is not None and np.shape(values) != (n_rows,) for values in (y, weight, offset)]):
            raise ValueError(f"y, weight and offset must have shape {(n_rows,)}; "
                             f"got {np.shape(y)}, {np.shape(weight)} and {np.shape(offset)}")
        if self.n_outputs > 1 and not 0 <= np.min(y) <= np.max(y) < self.n_outputs:
            raise ValueError(f"y must hold class indices from 0 to {self.n_outputs - 1}; "
                             f"got {np.min(y)} to {np.max(y)}")
        self.family.distribution, self.family.link, self.family.parameter = family
        self.arena = Arena()
        self.stride = pad_length(n_rows) | PAD
        self.y = self.arena.copy_vector(y)
        self.weight = self.arena.copy_vector(weight)
        self.unit_weights = ((weight == 0) | (weight == 1)).all()
        if offset is not None:
            self.offset = self.arena.copy_vector(offset)
        self.row_cache = self.arena.allocate_doubles(self.n_outputs * self.stride)

    cdef bint run(self, const PassRequest* request, double* sums_data) noexcept nogil:
        cdef SumsView sums = view_sums(sums_data, pad_length(request.n_columns), False)
        cdef FusedProduct product = FusedProduct(request.vectors.data, compute_glm_scores, <void*>self, sums.gradient,
                                                 False, self.linear_operator.use_double_double)
        if self.n_outputs > 1:
            product.row_callback = compute_multinomial_scores
        self.n_passes += 1
        if not self.linear_operator.apply_fused_product(product):
            return False
        memset(sums.maxima, 0, PAD * sizeof(double))
        sums.maxima[<int>LARGEST_ETA_CHANGE] = self.eta_change
        sums.totals[<int>DEVIANCE] = self.linear_operator.totals[<int>DEVIANCE]
        sums.totals[<int>PEARSON] = self.linear_operator.totals[<int>PEARSON]
        return True

    cdef bint multiply_by_hessian(self, const double* vector, double* out) noexcept nogil:
        self.n_passes += 1
        return self.linear_operator.apply_fused_product(
            FusedProduct(vector, apply_curvature, <void*>self, out, False, False)
        )

    cdef bint sum_columns(self, bint squared, double* out) noexcept nogil:
        """The sums of the columns, or of their squares, weighted by each output's curvature."""
        self.n_passes += 1
        return self.linear_operator.apply_fused_product(
            FusedProduct(NULL, copy_curvature, <void*>self, out, squared, False)
        )

    cdef void compute_curvature(self, Py_ssize_t output, Py_ssize_t first_row, Py_ssize_t n_rows,
                                double* out) noexcept nogil:
        """Write the absolute second derivatives with respect to the eta of `output`, for `n_rows` rows."""
        cdef const double* row_cache = self.row_cache + output * self.stride + first_row
        cdef const double* weight = self.weight + first_row
        cdef Py_ssize_t i
        if self.n_outputs > 1:
            for i in range(n_rows):
                out[i] = weight[i] * row_cache[i] * (1 - row_cache[i])
        else:
            for i in range(n_rows):
                out[i] = fabs(row_cache[i])

    cdef bint flip_negative_curvature(self) noexcept nogil:
        """Replace each negative observed curvature by its absolute value. Return False if there is none."""
        cdef bint has_flipped = False
        cdef Py_ssize_t i
        for i in range(self.n_rows):
            has_flipped |= self.row_cache[i] < 0
            self.row_cache[i] = fabs(self.row_cache[i])
        return has_flipped
