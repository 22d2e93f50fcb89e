# The complete fit of a well-conditioned GLM, without the GIL.

from fastreg._engine.reductions cimport SumsView
from fastreg._engine.arena cimport Arena
from fastreg._engine.model_config cimport ModelConfig
from fastreg._solvers.glm.multistart cimport MultistartSearch
from fastreg._solvers.glm.newton cimport Newton, Status
from fastreg._engine.row_source cimport RowSource
from fastreg._simd.interface cimport Matrix

cdef enum:
    SUBSAMPLE_GROWTH = 8  # the ratio of the row counts of successive subsamples


cdef class GlmSolver:
    cdef Arena arena
    cdef ModelConfig model
    cdef readonly Newton newton
    cdef Newton null_newton  # for the null model
    cdef MultistartSearch search  # None if there is one maximum, or the user chose the start
    cdef bint is_suggested_start  # `start` comes from Problem.suggest_start, not from the user
    cdef readonly bint can_separate  # some estimates may be infinite
    cdef double* shift
    cdef double* roundoff
    cdef double* start  # NULL, or coefficients of the raw columns
    cdef double* params  # these three are filled by `undo_shift`
    cdef double* intercept_factor_row
    cdef double* unscaled_std_errors
    # The fields of NullModel.
    cdef readonly double mean_outcome
    cdef double n_rows, n_obs, total_weight, log_weight, loglik_constant
    cdef double null_deviance, null_intercept, null_curvature, null_start
    cdef int configure(self, ModelConfig model, Py_ssize_t width, Arena arena) except -1 nogil
    cdef Status fit_null_model(self, RowSource source) noexcept nogil
    cdef bint solve_null_model_iteratively(self, RowSource source) noexcept nogil
    cdef bint solve_null_model_from_totals(self, SumsView sums) noexcept nogil
    cdef void start_from_null_model(self) noexcept nogil
    cdef double fit_subsamples(self, RowSource source) noexcept nogil
    cdef Status fit(self, RowSource source) noexcept nogil
    cdef bint needs_refinement(self) noexcept nogil


cdef Py_ssize_t choose_first_tile_step(Py_ssize_t n_rows, Py_ssize_t n_params) noexcept nogil
cdef void undo_shift(const double* coef, Matrix inverse_factor, const double* shift, Py_ssize_t n_params,
                     double* params, double* intercept_factor_row, double* unscaled_std_errors) noexcept nogil
