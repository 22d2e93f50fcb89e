"""Fit two-stage least squares to the accuracy guarantee, with its covariance and its tests of the instruments.

Every score is a residual times a column of [1, X], so the ordinary passes sum the meat of all columns, and
`TwoStageSystem.whitening` reduces it to that of the projected regressors. The first attempt sums in float64. If an
error estimate exceeds the tolerance, the second sums everything in double-double.
"""

import math
from contextlib import suppress

import numpy as np

from fastreg._engine.pass_request import NO_TARGET, PassSpec
from fastreg._engine.reductions import ReductionKind
from fastreg._inference.covariance import (
    create_covariance_estimator,
    raise_scores_out_of_range,
    raise_undefined_covariance,
)
from fastreg._inference.meat import CovarianceEstimator, Meat
from fastreg._inference.meat_factor import (
    MeatFactorizer,
    SandwichError,
    check_meat,
    factor_positive_part,
    whiten_meat,
)
from fastreg._inference.robust_std_errors import is_score_in_range
from fastreg._inference.sandwich import SandwichStatus, compute_meat_scale, get_leverage_power, get_tolerance
from fastreg._inference.wald import compute_quadratic_form
from fastreg._model.covariance_types import compute_factor_std_errors
from fastreg._model.solution import EXACT_LEAST_SQUARES_FRACTION, InstrumentTests, Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.gram_problem import GramProblem
from fastreg._solvers.least_squares.cholesky_solver import LeastSquaresSolver, get_refinement_tolerances
from fastreg._solvers.least_squares.driver import run_least_squares
from fastreg._solvers.least_squares.two_stage import TwoStageSystem
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats

_UNIT_ROUNDOFF = 2.0**-53
# The relative error of a Gram matrix, in float64 (see tolerances.pxd) and in double-double.
_FLOAT64_EPSILON = 16 * _UNIT_ROUNDOFF
_DOUBLE_DOUBLE_EPSILON = 4 * _UNIT_ROUNDOFF**2
_ESTIMATE_TOLERANCE = get_refinement_tolerances()["ESTIMATE_STD_ERROR_TOLERANCE"]
# Up to this many products, double-double passes cost less than the algebra of a float64 attempt.
_MAX_DIRECT_PRODUCTS = 3e5
# Up to this many, the error of the estimates is assumed to fall on the few residuals that determine a variance.
_MAX_WORST_CASE_PRODUCTS = 1e8
# A double-double Gram matrix resolves a residual sum of squares down to this fraction of the terms in it.
_MIN_RESOLVED_RESIDUAL_FRACTION = 1e-20


class _ToleranceExceededError(Exception):
    """A float64 attempt may miss the accuracy guarantee."""


def solve_two_stage(problem: Problem, spec: ModelSpec) -> Solution:
    """Return the Solution for the leading columns of `problem`, which are all but the instruments."""
    solver = run_least_squares(problem, problem.n_targets, spec.penalty, spec.has_frequency_weights)
    gram, shift, _ = solver.export_gram()
    # A float64 matrix cannot tell which columns are aliased.
    is_usable = solver.use_double_double or not solver.export_aliasing()[0][1:].any()
    if is_usable and solver.n_rows * len(shift) ** 2 > _MAX_DIRECT_PRODUCTS:
        with suppress(_ToleranceExceededError, SandwichError):
            return _TwoStageFit(problem, spec, solver, gram, False).solve()
    # The chunks of a stream may have been summed in float64.
    if not solver.use_double_double or isinstance(problem, GramProblem):
        pass_spec = PassSpec(ReductionKind.MOMENTS, len(shift), use_double_double=True, shift=shift)
        gram = problem.source.compute_sums(pass_spec).get_double_double_matrix()
    fit = _TwoStageFit(problem, spec, solver, gram, True)
    try:
        return fit.solve()
    except SandwichError as error:
        status, target = error.status, error.target
    raise_undefined_covariance(problem, spec, fit.solution, status, target)


class _TwoStageFit:
    def __init__(
        self,
        problem: Problem,
        spec: ModelSpec,
        solver: LeastSquaresSolver,
        gram: Floats,
        use_double_double: bool,
    ) -> None:
        self.problem, self.spec, self.context = problem, spec, problem.context
        self.use_double_double, self.tolerance = use_double_double, get_tolerance(spec)
        self.epsilon = _DOUBLE_DOUBLE_EPSILON if use_double_double else max(solver.epsilon, _FLOAT64_EPSILON)
        self.system = system = TwoStageSystem(problem, spec, solver, gram)
        # An error E of the Gram matrix changes the second stage through the whitened instruments, and through
        # the residuals of the first stage, which weak instruments make large.
        self.instrument_norm = system.compute_term_norm(system.instrument_factor[0])
        first_stage_residuals = -system.whitening[0]
        first_stage_residuals[: system.n_regressors] += system.inverse_factor[0]
        self.weakness = system.compute_term_norm(first_stage_residuals)
        self.bread_error = self.epsilon * self.instrument_norm * (self.instrument_norm + 2 * self.weakness)
        self._check_error(self.bread_error)
        if self.bread_error > self.tolerance:
            raise ValueError(
                "two-stage least squares cannot be computed accurately, because the instruments are both nearly "
                "collinear and weak; centre the variables before taking their powers or products"
            )
        targets = range(problem.n_targets)
        self.residuals = [
            system.build_residual_vector(system.n_columns + target, system.coefficients[..., target])
            for target in targets
        ]
        # The moment conditions at the estimates, in the orthonormal basis of the instruments.
        self.moments = [system.multiply(system.coordinates, vector)[0, :, 0] for vector in self.residuals]
        self.solution = system.build_solution(np.array(list(map(self._compute_residual_ss, targets))))

    def solve(self) -> Solution:
        system, solution = self.system, self.solution
        n_restrictions = len(system.kept_instruments) - solution.rank
        estimator = None
        if self.spec.covariance.is_robust:
            estimator = create_covariance_estimator(self.problem, self.spec, solution)
        if solution.df_resid <= 0:
            statistics = np.full(self.problem.n_targets, np.nan)
        elif estimator is None:
            with np.errstate(divide="ignore", invalid="ignore"):
                statistics = solution.n_obs * np.square(self.moments).sum(axis=1) / solution.deviance
        else:
            statistics = self._add_covariance(estimator, n_restrictions)
        first_stage_f = [self._compute_first_stage_f(column, estimator) for column in system.endogenous]
        solution.instrument_tests = InstrumentTests(
            self.problem.schema.names[system.n_regressors - 1 :],
            np.array(first_stage_f),
            np.where(solution.is_exact_fit, np.nan, statistics),
            n_restrictions,
        )
        return solution

    def _check_error(self, error: float, tolerance: float | None = None) -> None:
        if not (self.use_double_double or error <= (self.tolerance if tolerance is None else tolerance)):
            raise _ToleranceExceededError

    def _estimate_coefficient_error(self, target: int) -> float:
        """The error of the whitened estimates, whose standard errors are those of one residual."""
        system = self.system
        term_norm = system.compute_term_norm(self.residuals[target][0])
        moment_norm = system.compute_term_norm(system.instrument_factor[0] @ self.moments[target][:, None])
        return self.epsilon * (self.instrument_norm * (term_norm + moment_norm) + self.weakness * moment_norm)

    def _compute_residual_ss(self, target: int) -> float:
        system = self.system
        residual_ss = system.compute_square(self.residuals[target])
        term_norm = system.compute_term_norm(self.residuals[target][0])
        error, norm = self._estimate_coefficient_error(target), math.sqrt(residual_ss)
        self._check_error(
            self.epsilon * term_norm**2 + (1 + self.weakness) * error * norm, self.tolerance * residual_ss
        )
        self._check_error(error, _ESTIMATE_TOLERANCE * norm / math.sqrt(system.ordinary.n_obs))
        if residual_ss >= _MIN_RESOLVED_RESIDUAL_FRACTION * term_norm**2:
            return residual_ss
        # With frequency weights, the meat's entry for the column of ones is the weighted sum of squares.
        pass_spec = self._build_pass_spec(ReductionKind.SANDWICH, target, system.coefficients[..., target])
        sums = self.problem.source.compute_sums(pass_spec._replace(has_frequency_weights=True))
        return float(sums.get_double_double_matrix()[0, 0, 0])

    def _build_pass_spec(self, kind: int, target: int, coefficients: Floats) -> PassSpec:
        return PassSpec(
            kind,
            self.system.n_columns,
            needs_matrix=kind == ReductionKind.SANDWICH,
            use_double_double=self.use_double_double,
            has_frequency_weights=self.spec.has_frequency_weights,
            shift=self.system.shift,
            family=self.spec.family.code,
            target=target,
            vectors=np.pad(coefficients, ((0, 1), (0, 0))) if self.use_double_double else coefficients[:1],
        )

    def _check_score_range(self, outcome_column: int, residual_ss: float) -> None:
        """A squared score is a squared residual times a squared instrument, a wider range than the Gram matrix's."""
        squares, n_obs = np.diag(self.system.gram[0]), self.solution.n_obs
        for column in self.system.kept_instruments.tolist() if residual_ss else ():
            if not is_score_in_range(
                math.log10(residual_ss) + math.log10(squares[column]) - 2 * math.log10(n_obs)
            ):
                raise_scores_out_of_range(self.problem, self.spec, self.solution, column, outcome_column)

    def _sum_meat(
        self, estimator: CovarianceEstimator, target: int, coefficients: Floats, basis: Floats | None
    ) -> Meat:
        """Leverages are those of the orthonormal columns `basis`. If it is None, no score is divided by them."""
        pass_spec = self._build_pass_spec(estimator.kind, target, coefficients)
        if basis is not None and (leverage_power := get_leverage_power(self.spec)):
            factor = _compute_triangular_factor(basis[0].T)
            pass_spec = pass_spec._replace(
                inverse_cholesky_factor=np.array([factor, 0 * factor]) if self.use_double_double else factor,
                leverage_power=leverage_power,
            )
        meat = estimator.sum_meat(pass_spec)
        check_meat(meat, target)
        # The rounded factor and, in float64, the error of the basis reach each 1 - leverage.
        leverage_error = self.bread_error + _UNIT_ROUNDOFF * self.instrument_norm
        if leverage_error * meat.max_leverage > self.tolerance * (1 - meat.max_leverage):
            raise SandwichError(SandwichStatus.LEVERAGE_UNRESOLVED, target)
        return meat

    def _check_meat_error(self, meat: Meat, residual_error: float, coefficient_error: float = 0.0) -> None:
        """Bound the relative error of the variance of every combination of the instruments' scores."""
        if self.use_double_double:
            return
        factor = self.system.instrument_factor[..., self.system.kept_instruments]
        magnitude = meat.total if meat.magnitude is None else meat.magnitude
        smallest = np.linalg.eigvalsh(whiten_meat(meat.total, factor, self.context)[0])[0]
        largest = np.linalg.eigvalsh(whiten_meat(magnitude, factor, self.context)[0])[-1]
        rounding = self.epsilon * (np.diag(magnitude[0]) @ np.square(factor[0])).sum()
        error = rounding + self.bread_error * largest + residual_error * math.sqrt(max(largest, 0))
        self._check_error(error / (1 - meat.max_leverage), self.tolerance * smallest)
        self._check_error(coefficient_error, _ESTIMATE_TOLERANCE * math.sqrt(smallest))

    def _add_covariance(self, estimator: CovarianceEstimator, n_restrictions: int) -> Floats:
        """Set the solution's `robust_covariance`, and return Hansen's statistic for each target."""
        system, solution = self.system, self.solution
        factorizer, reported_factor = (
            MeatFactorizer(self.spec, solution, estimator),
            system.build_reported_factor(),
        )
        is_small = solution.n_obs * system.n_columns**2 <= _MAX_WORST_CASE_PRODUCTS
        n_terms = 1 if is_small else estimator.n_clusters or solution.n_obs
        meats, factors, statistics = [], [], []
        for target, residuals in enumerate(self.residuals):
            coefficients, error = system.coefficients[..., target], self._estimate_coefficient_error(target)
            self._check_score_range(system.n_columns + target, np.ravel(solution.deviance)[target])
            meat = self._sum_meat(estimator, target, coefficients, system.whitening)
            residual_error = self.epsilon / 2 * system.compute_term_norm(residuals[0])
            self._check_meat_error(
                meat, residual_error + (1 + self.weakness) * error / math.sqrt(n_terms), error
            )
            whitened_meat, factor = factorizer.factor_covariance(
                target, meat, system.whitening, reported_factor
            )
            meats.append(whitened_meat)
            factors.append(factor)
            if n_restrictions and get_leverage_power(self.spec):
                meat = self._sum_meat(estimator, target, coefficients, None)
            statistics.append(self._compute_hansen_statistic(target, meat) if n_restrictions else math.nan)
        std_errors = compute_factor_std_errors(np.array(factors)).reshape(solution.params.shape)
        solution.robust_covariance = estimator.build_covariance(
            np.array(meats), std_errors, np.array(factors)
        )
        return np.array(statistics)

    def _compute_hansen_statistic(self, target: int, meat: Meat) -> float:
        """The minimum of the two-step GMM criterion, which involves only the moments that no estimate changes."""
        system, kept = self.system, self.system.kept_instruments
        basis = system.projected_basis[0][kept][:, np.diag(system.inverse_factor[0]) != 0]
        complement = np.linalg.qr(basis, mode="complete").Q[:, basis.shape[1] :]
        whitening = system.multiply(system.instrument_factor[..., kept], complement)
        factor = factor_positive_part(whiten_meat(meat.total, whitening, self.context), self.context)
        return compute_quadratic_form(factor, self.moments[target][kept] @ complement, self.context)

    def _compute_first_stage_f(self, column: int, estimator: CovarianceEstimator | None) -> float:
        """The Wald F of the excluded instruments in the least squares fit of `column` on all the instruments."""
        system, solution, excluded = self.system, self.solution, self.system.excluded_instruments
        n_further_params = len(system.kept_instruments) - solution.rank
        is_aliased = not system.inverse_factor[0, column, column]
        if is_aliased or solution.df_resid <= n_further_params:
            return math.nan
        coefficients = system.compute_first_stage(column)
        residuals = system.build_residual_vector(column, coefficients)
        residual_ss, term_norm = system.compute_square(residuals), system.compute_term_norm(residuals[0])
        self._check_error(self.epsilon * term_norm**2, self.tolerance * residual_ss)
        if residual_ss <= EXACT_LEAST_SQUARES_FRACTION * term_norm**2:
            return math.inf
        # The instruments come last, so these coordinates are 0 exactly if their coefficients are.
        coordinates = system.coordinates[0, excluded, column]
        if estimator is None:
            dispersion = residual_ss / (solution.df_resid - n_further_params)
            return float(np.square(coordinates).sum() / dispersion / len(excluded))
        self._check_score_range(column, residual_ss)
        try:
            meat = self._sum_meat(
                estimator, NO_TARGET, -residuals[:, : system.n_columns, 0], system.instrument_factor
            )
        except SandwichError:
            self._check_error(math.inf)
            return math.nan
        self._check_meat_error(meat, self.epsilon / 2 * term_norm)
        factor = factor_positive_part(
            whiten_meat(meat.total, system.instrument_factor, self.context), self.context
        )
        df_resid = estimator.df_resid - n_further_params
        scale = compute_meat_scale(self.spec, solution.n_obs, df_resid, estimator.n_clusters)
        if 0 < estimator.n_clusters <= len(excluded):
            return math.nan
        return compute_quadratic_form(factor[excluded], coordinates, self.context) / scale / len(excluded)


def _compute_triangular_factor(rows: Floats) -> Floats:
    """Return a square lower triangular L with L'L = rows' rows."""
    triangle = np.zeros((rows.shape[1],) * 2)
    triangle[: len(rows)] = np.linalg.qr(rows[:, ::-1], mode="r")
    return triangle[::-1, ::-1].copy()
