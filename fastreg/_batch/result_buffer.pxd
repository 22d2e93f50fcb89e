# The output arrays of a batch of group or window fits.

from libc.stdint cimport int8_t

from fastreg._batch.prediction_records cimport RecordList
from fastreg._simd.interface cimport LeastSquares


# Internal status codes, which are replaced before the result is returned.
cpdef enum:
    PENDING = -1  # not fitted yet, or left to a more accurate solver
    OUT_OF_RANGE = -2  # the sums are not finite, or outside the safe range of float64


cdef class BatchResultBuffer:
    cdef readonly dict fields
    cdef readonly Py_ssize_t n_fits, n_params, n_targets
    cdef readonly list record_lists
    cdef bint intercept
    cdef double dispersion  # 0 if it is estimated from the residuals
    cdef bint requires_residual_df
    cdef bint detects_aliasing  # False if the rank counts only the nonzero estimates
    cdef bint errors_depend_on_residuals
    cdef double exact_fit_fraction  # of the null deviance, as in Solution.is_exact_fit
    cdef int8_t* status_codes
    cdef double* n_obs
    cdef double* df_resid
    cdef double* estimates
    cdef double* std_errors  # NULL for penalised fits
    cdef double* deviance
    cdef double* r2  # NULL for GLMs
    cpdef RecordList create_record_list(self)
    cdef void record_failure(self, Py_ssize_t fit_index, int status_code, double n_obs) noexcept nogil
    cdef double record_rank(self, Py_ssize_t fit_index, double n_rows, double n_obs, double rank) noexcept nogil
    cdef bint is_exact_fit(self, double residual_ss, double null_deviance) noexcept nogil
    cdef void record_least_squares(self, Py_ssize_t fit_index, const LeastSquares* problem, Py_ssize_t lane,
                                   double n_rows) noexcept nogil
