"""The output arrays of a batch of group or window fits."""

cimport cython
from libc.math cimport NAN, sqrt

from fastreg._engine.arena cimport get_pointer
from fastreg._model.fit_status cimport STATUS_ALIASED, STATUS_OK, STATUS_TOO_FEW_ROWS
from fastreg._engine.cpu_dispatch cimport simd

import numpy as np

from fastreg._model.solution import EXACT_GLM_FRACTION, EXACT_LEAST_SQUARES_FRACTION


@cython.final
cdef class BatchResultBuffer:
    """`fields` holds the arrays by name. Those that depend on y have a last axis for the targets."""

    def __cinit__(self, Py_ssize_t n_fits, Py_ssize_t width, Py_ssize_t n_targets, spec):
        self.n_fits = n_fits
        self.intercept = spec.intercept
        self.n_params = width + self.intercept
        self.n_targets = n_targets
        self.dispersion = 0 if spec.estimates_dispersion else spec.dispersion or 1
        self.errors_depend_on_residuals = spec.errors_depend_on_residuals
        self.requires_residual_df = not spec.penalty
        self.detects_aliasing = spec.penalty.is_uniform_ridge
        self.exact_fit_fraction = EXACT_LEAST_SQUARES_FRACTION if spec.family.is_linear else EXACT_GLM_FRACTION
        self.fields = {}
        self.record_lists = [RecordList(width)]
        self.status_codes = <int8_t*>allocate_field(self.fields, "codes", n_fits, np.int8)
        self.n_obs = allocate_field(self.fields, "n_obs", n_fits)
        self.df_resid = allocate_field(self.fields, "df_resid", n_fits)
        self.estimates = allocate_field(self.fields, "estimates", (n_fits, self.n_params, n_targets))
        self.deviance = allocate_field(self.fields, "deviance", (n_fits, n_targets))
        if not spec.penalty:
            self.std_errors = allocate_field(self.fields, "std_errors", (n_fits, self.n_params, n_targets))
        if spec.family.is_linear:
            self.r2 = allocate_field(self.fields, "r2", (n_fits, n_targets))

    cpdef RecordList create_record_list(self):
        """Return a list to which one thread appends the records of its fits."""
        self.record_lists.append(RecordList(self.n_params - self.intercept))
        return self.record_lists[len(self.record_lists) - 1]

    def collect_records(self):
        """Remove all the records from their lists, and return them in the order of their fits."""
        if not any([record_list.n_records for record_list in self.record_lists]):
            return self.record_lists[0].export_records()
        records = np.concatenate([record_list.export_records() for record_list in self.record_lists])
        return records[np.argsort(records[:, 0], kind="stable")]

    cdef void record_failure(self, Py_ssize_t fit_index, int status_code, double n_obs) noexcept nogil:
        cdef Py_ssize_t n_targets = self.n_targets, n_estimates = self.n_params * n_targets, i
        self.status_codes[fit_index] = status_code
        self.n_obs[fit_index] = n_obs
        self.df_resid[fit_index] = NAN
        for i in range(fit_index * n_estimates, (fit_index + 1) * n_estimates):
            self.estimates[i] = NAN
            if self.std_errors:
                self.std_errors[i] = NAN
        for i in range(fit_index * n_targets, (fit_index + 1) * n_targets):
            self.deviance[i] = NAN
            if self.r2:
                self.r2[i] = NAN

    cdef double record_rank(self, Py_ssize_t fit_index, double n_rows, double n_obs, double rank) noexcept nogil:
        """Store n_obs, df_resid and the status that `rank` implies. Return df_resid, or NaN if it is not positive."""
        cdef bint is_rank_deficient = rank < self.n_params and self.detects_aliasing
        cdef double df = n_obs - rank
        if (self.requires_residual_df and df <= 0) or (is_rank_deficient and n_rows < self.n_params):
            self.status_codes[fit_index] = STATUS_TOO_FEW_ROWS
        else:
            self.status_codes[fit_index] = STATUS_ALIASED if is_rank_deficient else STATUS_OK
        self.n_obs[fit_index] = n_obs
        self.df_resid[fit_index] = df
        return df if df > 0 else NAN

    cdef inline bint is_exact_fit(self, double residual_ss, double null_deviance) noexcept nogil:
        """Whether the standard errors are only rounding error. They are then stored as 0, which gives no test."""
        return self.errors_depend_on_residuals and residual_ss <= self.exact_fit_fraction * null_deviance

    cdef void record_least_squares(self, Py_ssize_t fit_index, const LeastSquares* problem, Py_ssize_t lane,
                                   double n_rows) noexcept nogil:
        cdef Py_ssize_t lanes = simd.lanes if problem.system.is_batch else 1, n_targets = self.n_targets
        cdef Py_ssize_t first_param = not self.intercept, target, j, index
        cdef double df = self.record_rank(fit_index, n_rows, problem.n_obs[lane], problem.rank[lane])
        cdef double residual_ss, explained_ss, sigma
        cdef bint is_estimable
        for target in range(n_targets):
            residual_ss = problem.residual_ss[target * lanes + lane]
            explained_ss = problem.explained_ss[target * lanes + lane]
            self.deviance[fit_index * n_targets + target] = residual_ss
            self.r2[fit_index * n_targets + target] = explained_ss / (explained_ss + residual_ss)
            if self.is_exact_fit(residual_ss, explained_ss + residual_ss):
                residual_ss = 0
            sigma = sqrt(self.dispersion if self.dispersion else residual_ss / df)
            index = fit_index * self.n_params * n_targets + target
            for j in range(first_param, problem.system.size):
                is_estimable = problem.system.pivot[j * lanes + lane] > 0
                self.estimates[index] = problem.params[(j * n_targets + target) * lanes + lane] if is_estimable else NAN
                if self.std_errors:
                    self.std_errors[index] = sigma * problem.unscaled_std_errors[j * lanes
                                                                                 + lane] if is_estimable else NAN
                index += n_targets

    def get_min_status_code(self):
        """Return OUT_OF_RANGE if any fit has that code, else PENDING if any has that one, else 0."""
        cdef int8_t min_code = 0
        cdef Py_ssize_t fit_index
        for fit_index in range(self.n_fits):
            min_code = min(min_code, self.status_codes[fit_index])
        return min_code

    def set_rank(self, Py_ssize_t fit_index, double n_rows, double rank):
        """Store the status and df_resid that `rank` implies for a PENDING fit, whose n_obs is already recorded."""
        if not 0 <= fit_index < self.n_fits:
            raise IndexError(f"fit_index must be in [0, {self.n_fits}), got {fit_index}")
        self.record_rank(fit_index, n_rows, self.n_obs[fit_index], rank)


cdef double* allocate_field(dict fields, str name, shape, dtype=np.float64) except? NULL:
    fields[name] = np.empty(shape, dtype)
    return get_pointer(fields[name])
