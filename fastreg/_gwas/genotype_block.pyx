"""The input and output buffers of a scan, which hold genotype calls and association results, and its variant filter."""

cimport cython
from libc.math cimport NAN, isfinite
from libc.stdint cimport int8_t, uint32_t, uint8_t
from libc.string cimport memchr, memcpy

from fastreg._engine.column_shift cimport median_of_three
from fastreg._engine.arena cimport get_pointer
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._simd.interface cimport INT8, MISSING_INT8, RowSelection

import numpy as np

# The four calls in each byte of a .bed, from its low bits up. Codes 0 to 3 are 2 copies, missing, 1 copy and none.
cdef double[256][4] BED_DECODE_TABLE
for _byte in range(256):
    for _index in range(4):
        BED_DECODE_TABLE[_byte][_index] = (2, NAN, 1, 0)[_byte >> 2 * _index & 3]


def encode_bed_rows(const int8_t[:, ::1] calls, uint8_t[:, ::1] out):
    """Write each row of `calls` as the bytes of a .bed. A call whose two low bits are set, as in -9, is missing."""
    cdef Py_ssize_t n_bytes = out.shape[1], i, j
    cdef const uint8_t* source
    cdef uint8_t* destination
    cdef uint32_t codes
    if calls.shape[0] != out.shape[0] or calls.shape[1] != 4 * n_bytes:
        raise ValueError(f"expected calls of shape {(out.shape[0], 4 * n_bytes)}; "
                         f"got {(calls.shape[0], calls.shape[1])}")
    with nogil:
        for j in range(out.shape[0]):
            source, destination = <const uint8_t*>&calls[j, 0], &out[j, 0]
            for i in range(n_bytes):
                codes = ((source[4 * i] & 3) | (source[4 * i + 1] & 3) << 2 | (source[4 * i + 2] & 3) << 4
                         | source[4 * i + 3] << 6)
                destination[i] = ~(codes ^ (codes >> 1 & 0x55))


@cython.final
cdef class GenotypeBlock:
    """Consecutive variants, one in each column of `array`: numbers, or with `is_bed` the bytes of a .bed file.

    NaN is a missing call, and so is `missing_value` in a floating-point array and MISSING_INT8 in int8.
    """

    def __cinit__(self, array, Py_ssize_t n_samples, bint is_bed, double missing_value=NAN):
        self.table = Table((n_samples + 3) // 4 if is_bed else n_samples, [array])
        self.block = self.table.view.parts.values.blocks[0]
        if is_bed and self.block.n_rows > 1 and self.block.row_stride != 1:
            raise ValueError(f"is_bed=True requires an array with a row stride of 1; got {self.block.row_stride}")
        self.is_bed = is_bed
        self.n_samples = n_samples
        self.n_variants = self.block.n_columns
        self.missing_value = <double>MISSING_INT8 if self.block.dtype == INT8 else missing_value
        self.unit_roundoff = np.finfo(array.dtype).eps / 2 if array.dtype.kind == "f" else 0

    cdef StridedBlock slice_variants(self, Py_ssize_t first_variant, Py_ssize_t n_variants) noexcept nogil:
        cdef StridedBlock block = self.block
        block.data += first_variant * block.column_stride
        block.n_columns = n_variants
        if block.mask:
            block.mask += first_variant * block.mask_column_stride
        return block

    cdef void choose_shifts(self, const StridedBlock* block, const int64_t* shift_rows, double* scratch,
                            double* shift) noexcept nogil:
        """Set `shift` to a median of each variant's calls in `shift_rows`, so that a constant variant becomes 0."""
        cdef double* calls
        cdef double previous_call
        cdef Py_ssize_t j
        cdef int i
        simd.pack_block(block, RowSelection(0, N_SHIFT_ROWS, shift_rows), NULL, scratch, N_SHIFT_ROWS, NULL)
        for j in range(block.n_columns):
            # Replace each missing call by the previous call, cyclically.
            calls, previous_call = scratch + j * N_SHIFT_ROWS, 0
            for i in range(2 * N_SHIFT_ROWS):
                if isfinite(calls[i % N_SHIFT_ROWS]) and calls[i % N_SHIFT_ROWS] != self.missing_value:
                    previous_call = calls[i % N_SHIFT_ROWS]
                elif i >= N_SHIFT_ROWS:
                    calls[i % N_SHIFT_ROWS] = previous_call
            shift[j] = median_of_three(median_of_three(calls[0], calls[3], calls[6]),
                                       median_of_three(calls[1], calls[4], calls[7]),
                                       median_of_three(calls[2], calls[5], calls[0]))

    cdef void read_variant(self, Py_ssize_t variant, double* out) noexcept nogil:
        """Write one variant to `out` as float64. The padding of `out` may be overwritten, but never with infinity."""
        cdef StridedBlock block = self.slice_variants(variant, 1)
        cdef Py_ssize_t i
        if not self.is_bed:
            simd.pack_block(&block, RowSelection(0, self.n_samples, NULL), NULL, out, 0, NULL)
            return
        for i in range(block.n_rows):
            memcpy(out + 4 * i, BED_DECODE_TABLE[<uint8_t>block.data[i]], 4 * sizeof(double))

    def read_masked_column(self, Py_ssize_t variant):
        """Return one variant with its missing calls masked, as input for the single-fit solver."""
        if not 0 <= variant < self.n_variants:
            raise IndexError(f"variant={variant} is out of range for n_variants={self.n_variants}")
        values = np.empty(self.n_samples + 3)
        self.read_variant(variant, get_pointer(values))
        values = values[:self.n_samples]
        self.may_have_negative_calls |= ((values < 0) & (values != self.missing_value)).any()
        return np.ma.MaskedArray(values if self.is_bed else np.asarray(self.table.parts[0])[:, variant],
                                 np.isnan(values) | (values == self.missing_value))


@cython.final
cdef class VariantFilter:
    """Limits on a variant's calls among the `n_samples` samples of a trait. The minor allele's calls sum to less."""

    def __cinit__(self, double min_frequency, double min_minor_sum, double max_missing_fraction, double n_samples):
        self.min_frequency, self.min_minor_sum = min_frequency, min_minor_sum
        self.max_missing_fraction, self.n_samples = max_missing_fraction, n_samples

    cpdef bint excludes(self, double n_called, double call_sum) noexcept nogil:
        """Whether a variant fails a limit. An infinite call does not, so that the single-fit solver reports it."""
        cdef double minor_sum = max(min(call_sum, 2 * n_called - call_sum), 0)
        return isfinite(call_sum) and (
            minor_sum < self.min_minor_sum
            or minor_sum / (2 * max(n_called, 1)) < self.min_frequency
            or (self.n_samples - n_called) / self.n_samples > self.max_missing_fraction
        )


@cython.final
cdef class ScanResultBuffer:
    """Results by variant and trait. The first axis of `values` is coef, std_error, n_obs, df and mean_call.

    `score_statistics` is None, or for a score test the signed normal quantile of each p-value.
    """

    def __cinit__(self, Py_ssize_t n_variants, Py_ssize_t n_traits, bint is_score_test):
        self.score_statistics = np.full((n_variants, n_traits), np.nan) if is_score_test else None
        self.values = np.empty((5, n_variants, n_traits))
        self.status_codes = np.zeros((n_variants, n_traits), np.int8)
        self.value_data = get_pointer(self.values)
        self.status_data = <signed char*>get_pointer(self.status_codes)
        self.n_variants = n_variants
        self.n_traits = n_traits

    cdef void store_result(self, Py_ssize_t variant, Py_ssize_t trait, AssociationResult result) noexcept nogil:
        cdef Py_ssize_t index = variant * self.n_traits + trait, field_stride = self.n_variants * self.n_traits
        self.status_data[index] = result.status
        self.value_data[index] = result.coef
        self.value_data[index + field_stride] = result.std_error
        self.value_data[index + 2 * field_stride] = result.n_obs
        self.value_data[index + 3 * field_stride] = result.df
        self.value_data[index + 4 * field_stride] = result.mean_call

    def find_fallback_tests(self, Py_ssize_t first_variant, Py_ssize_t stop_variant):
        """Return each (variant, trait) with status NEEDS_FALLBACK and first_variant <= variant < stop_variant."""
        cdef Py_ssize_t index = max(first_variant, 0) * self.n_traits
        cdef Py_ssize_t stop_index = min(stop_variant, self.n_variants) * self.n_traits
        cdef const signed char* next_status
        fallback_tests = []
        while index < stop_index:
            next_status = <const signed char*>memchr(self.status_data + index, NEEDS_FALLBACK, stop_index - index)
            if not next_status:
                break
            index = next_status - self.status_data
            fallback_tests.append((index // self.n_traits, index % self.n_traits))
            index += 1
        return fallback_tests
