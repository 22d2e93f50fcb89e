# The search for the highest maximum of a likelihood that is not concave.

from libc.stdint cimport uint64_t

from fastreg._engine.arena cimport Arena
from fastreg._engine.model_config cimport ModelConfig
from fastreg._engine.row_source cimport RowSource
from fastreg._solvers.glm.newton cimport Newton, Status

cdef enum:
    # Several maxima are rare in larger samples, and a search costs about as much as one fit for each start.
    MAX_SEARCH_ROWS = 1000
    MAX_SEARCH_PARAMS = 64


cdef struct SamplingRegion:
    # Starts are center + radius * factor @ z for unit vectors z.
    double* center
    double* factor  # upper triangular, scaled so that the weighted root mean square change of eta is 1 per radius
    bint is_defined


cdef class MultistartSearch:
    cdef Newton newton  # runs from each start, with a loose tolerance
    cdef SamplingRegion null_region, best_region
    cdef double* direction
    cdef double best_objective, eta_scale
    cdef uint64_t random_state
    cdef int configure(self, ModelConfig model, Py_ssize_t n_params, Arena arena) except -1 nogil
    cdef Status improve_fit(self, Newton fit, RowSource source, double n_rows, double null_intercept,
                            double mean_outcome) noexcept nogil
    cdef bint find_better_start(self, Newton fit, RowSource source, double n_rows, double null_intercept,
                                double mean_outcome) noexcept nogil
    cdef void measure_null_region(self, RowSource source, double null_intercept) noexcept nogil
    cdef void set_region_factor(self, SamplingRegion* region, Newton newton) noexcept nogil
    cdef void record_best(self, Newton newton) noexcept nogil
    cdef void draw_direction(self, const SamplingRegion* region) noexcept nogil
    cdef bint run_from_start(self, RowSource source, const double* center, double radius) noexcept nogil


cdef bint needs_multistart_search(const ModelConfig* model, Py_ssize_t n_params) noexcept nogil
cdef MultistartSearch create_multistart_search(ModelConfig model, Py_ssize_t n_params, Arena arena)
