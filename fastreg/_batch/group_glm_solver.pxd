# The fit of one group's GLM without the GIL, which includes aliased columns and separated rows.

from fastreg._engine.arena cimport Arena
from fastreg._engine.row_source cimport RowSource
from fastreg._solvers.glm.newton cimport Status
from fastreg._solvers.glm.newton_driver cimport GlmSolver
from fastreg._solvers.glm.separation_detector cimport SeparationDetector
from fastreg._solvers.least_squares.cholesky_solver cimport LeastSquaresSolver


cdef class GroupGlmSolver:
    cdef GlmSolver glm  # holds the finite part of the estimates, and its `newton` the separating directions
    cdef LeastSquaresSolver gram_solver
    cdef SeparationDetector detector
    cdef Arena arena
    cdef double* column_sums  # NULL unless each fit first guesses a separating direction
    cdef double* guessed_direction
    cdef double rank
    cdef bint is_separated  # some parameter is infinite
    cdef double* limits  # for each column of [1, X]: NaN if it is aliased, +inf or -inf if separated, and otherwise 0
    cdef Status fit(self, RowSource source) noexcept nogil
    cdef Status fit_degenerate(self, RowSource source, Status status) noexcept nogil
    cdef Status start_from_guess(self, RowSource source) noexcept nogil
    cdef bint mask_separated_rows(self, RowSource source, const double* step, double deviance_threshold) noexcept nogil
    cdef Status restart_until_converged(self, RowSource source) noexcept nogil
    cdef bint restart_newton(self, RowSource source, Py_ssize_t max_iter) noexcept nogil
