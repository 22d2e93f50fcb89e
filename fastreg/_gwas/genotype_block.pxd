# Declarations that the scans share: genotype blocks, the variant filter, result buffers and the aliasing test.

from libc.stdint cimport int64_t

from fastreg._engine.table cimport Table
from fastreg._simd.interface cimport StridedBlock
from fastreg._simd.tolerances cimport MIN_SCAN_PIVOT, SCAN_ALIASING_MARGIN, compute_rounding_noise


cpdef enum:
    NEEDS_FALLBACK = -1  # the status of a test that the single-fit solver must compute


cdef enum:
    N_SHIFT_ROWS = 8  # the number of rows from which a variant's shift is chosen


cdef class GenotypeBlock:
    cdef Table table
    cdef StridedBlock block
    cdef bint is_bed
    cdef readonly Py_ssize_t n_samples, n_variants
    cdef readonly bint may_have_negative_calls  # set by the tests that read the block, and never cleared
    cdef double missing_value, unit_roundoff
    cdef StridedBlock slice_variants(self, Py_ssize_t first_variant, Py_ssize_t n_variants) noexcept nogil
    cdef void choose_shifts(self, const StridedBlock* block, const int64_t* shift_rows, double* scratch,
                            double* shift) noexcept nogil
    cdef void read_variant(self, Py_ssize_t variant, double* out) noexcept nogil


cdef class VariantFilter:
    cdef double min_frequency, min_minor_sum, max_missing_fraction, n_samples
    cpdef bint excludes(self, double n_called, double call_sum) noexcept nogil


cdef struct AssociationResult:
    int status
    double coef, std_error, n_obs, df, mean_call


cdef class ScanResultBuffer:
    cdef readonly object values, status_codes, score_statistics
    cdef double* value_data
    cdef signed char* status_data
    cdef Py_ssize_t n_variants, n_traits
    cdef void store_result(self, Py_ssize_t variant, Py_ssize_t trait, AssociationResult result) noexcept nogil


cdef inline bint is_above_aliasing_threshold(double pivot, double explained_ss, double raw_ss, double unit_roundoff,
                                             double covariate_noise) noexcept nogil:
    """Whether a variant's `pivot` is well above the threshold at which a single fit would report it as aliased.

    `explained_ss` is the part of the variant's centred sum of squares that the covariates explain, and `raw_ss`
    is its sum of squares about 0.
    """
    return pivot > MIN_SCAN_PIVOT + SCAN_ALIASING_MARGIN * (
        compute_rounding_noise(unit_roundoff) * raw_ss + covariate_noise * explained_ss
    )
