"""Robust covariances in double-double, for the fits whose float64 sandwich may miss the accuracy guarantee.

One pass sums the information at the estimates and gives a step that corrects them. A second sums the meat M at
the corrected estimates. The result is a factor of the covariance, so that a variance is a sum of squares and
keeps its digits however small it is beside the others.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import ReductionKind
from fastreg._inference.meat import CovarianceEstimator, Meat
from fastreg._inference.meat_factor import MeatFactorizer
from fastreg._inference.sandwich import (
    get_leverage_power,
)
from fastreg._linalg.double_double import factor_double_double, matmul_double_double
from fastreg._model.covariance_types import compute_factor_std_errors
from fastreg._model.solution import Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats


class _Bread(NamedTuple):
    """Double-double results of the information pass. Coefficients are those of the columns in the pass's basis."""

    inverse_factor: Floats
    step: Floats  # one column


class DoubleDoubleSandwich:
    """If `whitens_columns`, the passes multiply each row by the solution's inverse factor, and are dense."""

    def __init__(
        self,
        problem: Problem,
        spec: ModelSpec,
        solution: Solution,
        estimator: CovarianceEstimator,
        whitens_columns: bool,
    ) -> None:
        self.estimator = estimator
        self.problem, self.spec, self.solution, self.context = problem, spec, solution, problem.context
        self.n_params = n_params = len(solution.params)
        self.excluded = np.diag(solution.get_inverse_factor()) == 0
        self.directions = solution.get_separating_directions()
        self.basis: Floats | None = None
        if whitens_columns:
            self.basis = solution.get_inverse_factor().T.copy()
            self.basis[0, 0] = 1
        self.unshift_row = np.r_[1, -solution.shift[1:n_params]]
        self.coefficients = solution.get_shifted_coefficients(with_target_shift=False)

    def solve(self) -> Solution:
        """Return the solution with corrected estimates and their covariance, or raise SandwichError."""
        solution, n_params = self.solution, self.n_params
        factorizer = MeatFactorizer(self.spec, solution, self.estimator)
        estimates, meats, factors = [], [], []
        for target in range(len(self.coefficients)):
            if not self.spec.family.is_linear:
                # Under a non-canonical link, only the observed information gives a step to the optimum.
                step = self._compute_bread(target, use_observed_hessian=True).step
                self.coefficients[target] += self._map_to_shifted(step)[0, :, 0]
            bread = self._compute_bread(target, use_observed_hessian=False)
            inverse_factor = self._prepend_intercept_row(self._map_to_shifted(bread.inverse_factor))
            meat, factor = factorizer.factor_covariance(
                target, self._sum_meat(target, bread), bread.inverse_factor, inverse_factor
            )
            estimates.append(self._apply_step(target, bread.step))
            meats.append(meat)
            factors.append(factor)
        intercepts, centered_intercepts, *slopes = np.transpose(estimates)
        params = np.array([intercepts, *slopes]).reshape(solution.params.shape)
        params.flags.writeable = False
        factor, inverse_factor = np.array(factors), inverse_factor[0]
        std_errors = compute_factor_std_errors(factor).reshape(params.shape)
        return replace(
            solution,
            params=params,
            centered_intercept=centered_intercepts if params.ndim == 2 else float(centered_intercepts[0]),
            inverse_cholesky_factor=inverse_factor[-n_params:],
            intercept_factor_row=inverse_factor[0],
            unscaled_std_errors=compute_factor_std_errors(inverse_factor[None])[:, 0],
            robust_covariance=self.estimator.build_covariance(np.array(meats), std_errors, factor),
        )

    def _build_pass_spec(self, kind: int, target: int, step: Floats) -> PassSpec:
        return PassSpec(
            kind,
            self.n_params,
            needs_matrix=kind != ReductionKind.CLUSTER_SCORES,
            use_double_double=True,
            has_frequency_weights=self.spec.has_frequency_weights,
            shift=self.solution.shift,
            family=self.spec.family.code,
            target=target,
            vectors=np.vstack([self.coefficients[target], step[..., 0], self.directions]),
            n_directions=len(self.directions),
            basis=self.basis,
        )

    def _compute_bread(self, target: int, use_observed_hessian: bool) -> _Bread:
        pass_spec = self._build_pass_spec(ReductionKind.INFORMATION, target, np.zeros((2, self.n_params, 1)))
        sums = self.problem.source.compute_sums(pass_spec._replace(use_observed_hessian=use_observed_hessian))
        information = sums.get_double_double_matrix()
        information[:, self.excluded] = information[:, :, self.excluded] = 0
        inverse_factor = factor_double_double(information, np.zeros(self.n_params), self.context)[1]
        gradient = sums.get_double_double_gradient()[..., None]
        return _Bread(
            inverse_factor, self._multiply(inverse_factor, self._multiply(inverse_factor.mT, gradient))
        )

    def _sum_meat(self, target: int, bread: _Bread) -> Meat:
        pass_spec = self._build_pass_spec(self.estimator.kind, target, bread.step)
        if leverage_power := get_leverage_power(self.spec):
            pass_spec = pass_spec._replace(
                inverse_cholesky_factor=bread.inverse_factor.mT, leverage_power=leverage_power
            )
        return self.estimator.sum_meat(pass_spec)

    def _apply_step(self, target: int, step: Floats) -> Floats:
        """Return the raw intercept, then the coefficients of the shifted columns, after `step`."""
        coefficients, step = self.coefficients[target], self._map_to_shifted(step)[..., 0]
        # Undoing the shift may cancel many digits, so it is one double-double dot product.
        terms = np.r_[coefficients, step.ravel(), self.solution.shift[self.n_params + target]]
        intercept = self._multiply(np.r_[np.tile(self.unshift_row, 3), 1][None], terms[:, None])[0, 0, 0]
        return np.r_[intercept, coefficients + step[0] + step[1]]

    def _map_to_shifted(self, columns: Floats) -> Floats:
        return columns if self.basis is None else self._multiply(self.basis.T, columns)

    def _prepend_intercept_row(self, factor: Floats) -> Floats:
        return np.concatenate([self._multiply(self.unshift_row[None], factor), factor], axis=1)

    def _multiply(self, left: Floats, right: Floats) -> Floats:
        return matmul_double_double(left, right, self.context)
