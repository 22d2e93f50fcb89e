# The fit of one group with its standard errors, without the GIL.

from fastreg._batch.group_glm_solver cimport GroupGlmSolver
from fastreg._batch.prediction_records cimport RecordList
from fastreg._batch.result_buffer cimport BatchResultBuffer
from fastreg._engine.table_source cimport TableSource
from fastreg._inference.sandwich cimport Sandwich, SandwichStatus
from fastreg._simd.interface cimport RowSelection
from fastreg._solvers.elastic_net.gram_solver cimport ElasticNetSolver
from fastreg._solvers.least_squares.cholesky_solver cimport LeastSquaresSolver


cdef class GroupFitter:
    cdef TableSource source
    cdef BatchResultBuffer results
    cdef RecordList records
    cdef LeastSquaresSolver linear
    cdef GroupGlmSolver solver
    cdef ElasticNetSolver elastic_net  # replaces the two above, unless the penalty is a uniform ridge
    cdef Sandwich sandwich  # None for classical errors
    cdef object clusters
    cdef const Py_ssize_t* windows  # max_lag + 1 of each group, or NULL without HAC
    cdef const Py_ssize_t* cluster_counts  # for each group, or NULL without clusters
    cdef TableSource cluster_scores  # over the score buffer `sandwich.request.output`, or None
    cdef void fit_group(self, Py_ssize_t group, RowSelection rows) noexcept nogil
    cdef bint fit_elastic_net(self, Py_ssize_t group) noexcept nogil
    cdef bint fit_least_squares(self, Py_ssize_t group) noexcept nogil
    cdef bint fit_glm(self, Py_ssize_t group) noexcept nogil
    cdef bint is_exact_glm_fit(self) noexcept nogil
    cdef void add_glm_records(self, Py_ssize_t group) noexcept nogil
    cdef void record_glm(self, Py_ssize_t group) noexcept nogil
    cdef bint compute_glm_robust_errors(self, Py_ssize_t group) noexcept nogil
    cdef SandwichStatus compute_robust_errors(self, Py_ssize_t group, Py_ssize_t target, bint is_exact) noexcept nogil
    cdef bint sum_cluster_scores(self, Py_ssize_t n_clusters, Py_ssize_t window) noexcept nogil
    cdef bint sum_cluster_scores_in_parallel(self) noexcept with gil
