"""Sums of squares and products about the columns' means."""

cimport cython
from libc.math cimport NAN, sqrt
from libc.string cimport memset

from fastreg._engine.reductions cimport (
    COLUMN_MOMENTS, INVALID, MOMENTS, STANDARDIZE, PassRequest, SumsView, get_sums_length, view_sums,
)
from fastreg._engine.arena cimport Arena, get_pointer
from fastreg._engine.table_source cimport TableSource
from fastreg._engine.row_source cimport RowSource
from fastreg._simd.interface cimport Matrix, pad_length

import numpy as np

cdef object empty = np.empty
# Outside this range, a sum of squares may have underflowed, or its products may overflow.
cdef double MIN_SUM_OF_SQUARES = 1e-280, MAX_SUM_OF_SQUARES = 1e300
# If centring leaves less than this fraction of a sum of squares, it cancels two digits or more.
cdef double MIN_CENTERED_FRACTION = 0.01


@cython.final
cdef class CenteredMoments:
    """Centred products of X with itself if `needs_matrix`, and otherwise of each column with y, if there is one.

    `invalid_column` is the index in [1, X, y] of a column whose sums are non-finite or out of range, or -1.
    """

    cdef Arena arena
    cdef RowSource source
    cdef PassRequest request
    cdef SumsView sums
    cdef double* shift
    cdef double* means  # of the shifted columns
    cdef double* squares  # about the means
    cdef readonly double n_rows
    cdef readonly Py_ssize_t invalid_column

    def __cinit__(self, RowSource source not None, bint needs_matrix):
        cdef Py_ssize_t n_columns = 1 + source.width + source.n_targets, ld = pad_length(n_columns), j
        cdef bint needs_new_shift
        self.arena = Arena.__new__(Arena)
        self.source = source
        self.sums = view_sums(self.arena.allocate_doubles(2 * get_sums_length(ld, needs_matrix)), ld, False)
        self.shift = self.arena.allocate_zeros(3 * ld)
        self.means = self.shift + ld
        self.squares = self.shift + 2 * ld
        self.request.kind = MOMENTS if needs_matrix else COLUMN_MOMENTS
        self.request.n_columns = n_columns
        self.request.needs_matrix = needs_matrix
        self.request.shift = self.shift
        with nogil:
            source.find_center(False, self.shift)
            needs_new_shift = self.accumulate_moments()
            if needs_new_shift:
                for j in range(1, n_columns):
                    self.shift[j] += self.means[j]
                self.request.needs_max_abs = True
                self.accumulate_moments()
        source.context.check_status()

    cdef bint accumulate_moments(self) noexcept nogil:
        """Run the pass, and return whether to repeat it with the means as the shift.

        A shift far from the mean causes cancellation, and a zero sum of squares may be an underflow.
        """
        cdef Matrix gram = self.sums.matrix
        cdef bint is_inaccurate = False
        cdef double total, square
        cdef Py_ssize_t j
        if not self.source.run(&self.request, self.sums.maxima):
            return False
        self.n_rows = gram.data[0] if self.request.needs_matrix else self.sums.gradient[0]
        self.invalid_column = 0 if self.sums.maxima[<int>INVALID] or self.n_rows != self.n_rows else -1
        for j in range(self.request.n_columns - 1, 0, -1):
            total = gram.data[j * gram.ld] if self.request.needs_matrix else self.sums.gradient[j]
            square = gram.data[j * gram.ld + j] if self.request.needs_matrix else self.sums.squares[j]
            if not square < MAX_SUM_OF_SQUARES or (
                self.request.needs_max_abs and square < MIN_SUM_OF_SQUARES and self.sums.max_abs[j] > 0
            ):
                self.invalid_column = j
            self.means[j] = total / self.n_rows
            self.squares[j] = max(square - total * self.means[j], 0)
            is_inaccurate |= not self.squares[j] > MIN_CENTERED_FRACTION * square + MIN_SUM_OF_SQUARES
        return is_inaccurate and self.invalid_column < 0 and self.n_rows > 1

    cdef inline double normalize_product(self, double product, Py_ssize_t i, Py_ssize_t j,
                                         bint as_correlation) noexcept:
        product = self.squares[i] if i == j else product - self.means[i] * self.means[j] * self.n_rows
        if not as_correlation:
            return product / (self.n_rows - 1)
        if not (self.squares[i] and self.squares[j]):
            return NAN
        return 1 if i == j else min(max(product / (sqrt(self.squares[i]) * sqrt(self.squares[j])), -1), 1)

    def compute_covariances(self, bint as_correlation):
        cdef Py_ssize_t width = self.source.width, i, j
        cdef Matrix gram = self.sums.matrix
        if not (self.request.needs_matrix or self.source.n_targets == 1):
            raise ValueError(f"covariances require needs_matrix=True or n_targets=1, not {self.source.n_targets}")
        result = empty((width, width)) if self.request.needs_matrix else empty(width)
        cdef double* out = get_pointer(result)
        for i in range(width):
            if not self.request.needs_matrix:
                out[i] = self.normalize_product(self.sums.products[1 + i], 1 + i, 1 + width, as_correlation)
                continue
            for j in range(i + 1):
                out[i * width + j] = out[j * width + i] = self.normalize_product(
                    gram.data[(1 + i) * gram.ld + 1 + j], 1 + i, 1 + j, as_correlation
                )
        return result

    def standardize_columns(self):
        cdef TableSource source = <TableSource?>self.source
        cdef Py_ssize_t n_columns = 1 + source.width, ld = pad_length(self.request.n_columns), j
        cdef double* vectors = self.arena.allocate_zeros(2 * ld)
        for j in range(1, n_columns):
            vectors[j] = self.means[j]
            vectors[ld + j] = sqrt(self.n_rows - 1) / sqrt(self.squares[j]) if self.squares[j] else 0
        result = empty((source.n_rows, source.width))
        cdef PassRequest request
        memset(&request, 0, sizeof(PassRequest))
        request.kind = STANDARDIZE
        request.n_columns = n_columns
        request.shift = self.shift
        request.vectors = Matrix(vectors, ld, 0)
        request.output = get_pointer(result)
        with nogil:
            source.run(&request, self.sums.maxima)
        source.context.check_status()
        return result
