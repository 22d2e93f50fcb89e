"""Multinomial logistic regression by Newton's method with the full Hessian. Class 0 is the reference."""

from typing import NamedTuple

import numpy as np

from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import MaxStatistic, ReductionKind, SumStatistic
from fastreg._exceptions import SeparationError
from fastreg._linalg.cholesky import matmul_transposed
from fastreg._model.families import LOGIT
from fastreg._model.solution import Degeneracy, NotConvergedError, NullModel, Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.coefficient_shift import unshift_coefficients
from fastreg._solvers.glm.driver import WHITENING_CONDITION, SeparationSolver
from fastreg._solvers.glm.newton import Newton, Status
from fastreg._solvers.glm.newton_driver import get_slope_tolerance
from fastreg._solvers.glm.reparameterization import Reparameterization, back_substitute
from fastreg._solvers.glm.separation_detector import compute_infinite_limits
from fastreg._solvers.glm.subsample import view_subsample
from fastreg._solvers.least_squares.driver import read_aliasing, run_least_squares
from fastreg._solvers.multinomial.pair_source import PairView
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats

# A block's weight is a product of two probabilities, so it changes twice as fast as a binary model's.
_TOLERANCE_FRACTION = 0.5
# The classes multiply the condition number of X by their own, so dense columns are whitened sooner than in a GLM.
_DENSE_WHITENING_CONDITION = 1e4
# Above this condition number of the float64 information, standard errors have fewer than six digits.
_MAX_INFORMATION_CONDITION = 1e10
# Newton tests for separation once its decrement is below this fraction of the null deviance per pair.
_RELATIVE_SEPARATION_THRESHOLD = 0.01
# The ratio of the row counts of successive subsamples. A smaller one than the minimum gives too noisy a start.
_SUBSAMPLE_GROWTH, _MIN_SUBSAMPLE_ROWS_PER_PARAM = 8, 30
# A subsample's fit ends once its steps are within its own sampling error. More steps show that it is separated.
_SUBSAMPLE_TOLERANCE, _MAX_SUBSAMPLE_ITERATIONS = 2.0, 8
# The rounding error of a block's score, in unit roundoffs of the norm of its terms, as in newton_driver.pyx.
_SCORE_ROUNDOFF = 32 * 2.0**-53
# If a class outweighs the reference by more than exp of this, 1e8, their log-odds are lost to rounding error.
_MAX_REFERENCE_LOG_RATIO = 18.4


class MultinomialMaximum(NamedTuple):
    """A solution, with what a further pass at it needs. `vectors` and `inverse_factor` refer to `view`."""

    solution: Solution
    view: PairView
    vectors: Floats  # the coefficients, then the separating directions
    inverse_factor: Floats | None


def fit_null_classes(problem: Problem, n_classes: int) -> tuple[NullModel, Floats]:
    """Return the model of the intercepts alone, and those intercepts. Its `n_rows` counts pairs."""
    sums = problem.source.compute_sums(
        PassSpec(ReductionKind.RESPONSE_STATISTICS, 1, needs_matrix=False, n_classes=n_classes)
    )
    if sums.maxima[MaxStatistic.INVALID]:
        problem.raise_invalid_column(0)
    class_weights = np.append(sums.totals[SumStatistic.OUTCOME], sums.gradient)
    if not class_weights.all():
        raise SeparationError(f"class {class_weights.argmin()} has no weight, so its intercept is infinite")
    total_weight, n_rows = class_weights.sum(), sums.totals[SumStatistic.N_ACTIVE]
    log_proportions = np.log(
        class_weights / total_weight if problem.intercept else np.full(n_classes, 1 / n_classes)
    )
    null_model = NullModel(
        deviance=float(-2 * (class_weights * log_proportions).sum()),
        intercept=0.0,
        start=0.0,
        curvature=1 / n_classes,
        mean_outcome=np.nan,
        n_rows=float(n_rows) * (n_classes - 1),
        n_obs=float(n_rows),
        total_weight=float(total_weight),
        log_weight=float(sums.totals[SumStatistic.LOG_WEIGHT]),
        loglik_constant=0.0,
    )
    return null_model, log_proportions[1:] - log_proportions[0]


def build_class_solution(
    null_model: NullModel, spec: ModelSpec, coef: Floats, shift: Floats, deviance: float, rank: int
) -> Solution:
    """A Solution without standard errors. `coef` has a row for each shifted column of [1, X]."""
    n_columns, n_equations = coef.shape
    if spec.has_frequency_weights:
        null_model = null_model._replace(n_obs=null_model.total_weight)
    shift = shift[:n_columns]
    return null_model.build_solution(
        unshift_coefficients(coef, shift), coef[0].copy(), np.append(shift, np.zeros(n_equations)), deviance,
        rank * n_equations,
    )  # fmt: skip


def maximize_multinomial(
    problem: Problem, n_classes: int, spec: ModelSpec, start: Floats | None
) -> MultinomialMaximum:
    """The target holds class indices, each in some active row. `start` has the shape of the solution's `params`.

    `l2` penalises the coefficients of all classes less their mean, or with two classes the log-odds.
    """
    gram_solver = run_least_squares(problem, 0, spec.penalty, spec.has_frequency_weights)
    gram_solution, degeneracy = gram_solver.get_solution(False), read_aliasing(gram_solver, spec.intercept)
    null_model, null_intercepts = fit_null_classes(problem, n_classes)
    excluded, basis = degeneracy.aliased.copy(), None
    excluded[0] = not spec.intercept
    whitening = gram_solution.get_inverse_factor() + np.diag(excluded)
    if gram_solution.condition >= (
        WHITENING_CONDITION if problem.prefers_scatter else _DENSE_WHITENING_CONDITION
    ):
        basis = whitening.T
    view = PairView(problem.source, n_classes, np.append(gram_solution.shift, 0), basis, excluded)

    coef = np.zeros((view.n_columns, view.n_equations))
    coef[0] = null_intercepts
    if start is not None:
        coef = unshift_coefficients(np.where(excluded[:, None], 0, start), -gram_solution.shift)
    pair_spec = spec._replace(family=LOGIT, intercept=True, tol=_TOLERANCE_FRACTION * spec.tol)
    source = view.create_source()

    def create_coordinates(coef: Floats) -> Reparameterization:
        coordinates = Reparameterization(source, pair_spec, np.zeros(view.n_params + 1), view.excluded)
        coordinates.coef = (coef if basis is None else back_substitute(whitening, coef.T).T).ravel()
        return coordinates

    coordinates = create_coordinates(coef)
    if spec.penalty:
        newton = _minimize_penalized(view, coordinates)
        n_iter = newton.n_iter
    else:
        threshold = _RELATIVE_SEPARATION_THRESHOLD * null_model.deviance / null_model.n_rows
        if start is None:
            _start_from_subsamples(coordinates)
        attempt = SeparationSolver(coordinates, null_model, threshold)
        try:
            attempt.resume_iteration(_check_start(coordinates.run_newton(threshold, spec.max_iter)))
            if attempt.newton.status != Status.CONVERGED:
                coef[0], coef[1:] = null_intercepts, 0
                coordinates = create_coordinates(coef)
                if basis is None:
                    coordinates.change_basis(
                        _expand_matrix(gram_solution.get_inverse_factor(), np.eye(view.n_equations))
                    )
                second_attempt = SeparationSolver(coordinates, null_model, threshold)
                if second_attempt.run_penalty_continuation():
                    attempt = second_attempt
        except SeparationError:
            raise SeparationError(
                "the columns predict every class perfectly, so no estimate is finite; pass l2 > 0"
            ) from None
        coordinates, newton, n_iter = attempt.coordinates, attempt.newton, attempt.n_iter

    vectors = coordinates.map_to_shifted(np.vstack([coordinates.coef, coordinates.directions]))
    shifted = view.map_to_shifted(vectors)
    solution = build_class_solution(
        null_model, spec, shifted[0].reshape(coef.shape), view.shift, newton.deviance, gram_solution.rank
    )
    solution.pearson_chi2, solution.n_iter = newton.pearson, n_iter
    if degeneracy.aliased.any() or len(vectors) > 1:
        assert gram_solution.unscaled_std_errors is not None
        solution.degeneracy = _add_limits(degeneracy, view, coordinates, gram_solution.unscaled_std_errors)
    if newton.status != Status.CONVERGED:
        has_light_reference = bool(null_intercepts.max() > _MAX_REFERENCE_LOG_RATIO)
        raise NotConvergedError(format_iteration_error(spec, n_iter, has_light_reference), solution)
    if spec.penalty:
        _check_penalty_strength(spec, gram_solution, solution)
        return MultinomialMaximum(solution, view, vectors, None)
    inverse_factor = coordinates.map_to_shifted(newton.export_inverse_factor().T).T
    if coordinates.basis is not None:
        _check_information_condition(view, vectors, inverse_factor, solution)
    factor = solution.inverse_cholesky_factor = np.ascontiguousarray(view.map_to_shifted(inverse_factor.T).T)
    raw_factor = _unshift_vectors(view, factor.T).T
    solution.intercept_factor_row = raw_factor[: view.n_equations].copy()
    solution.unscaled_std_errors = np.hypot.reduce(raw_factor, axis=1).reshape(coef.shape)
    return MultinomialMaximum(solution, view, vectors, inverse_factor)


def format_iteration_error(spec: ModelSpec, n_iter: int, has_light_reference: bool = False) -> str:
    advice = f"increase max_iter={spec.max_iter}" if n_iter >= spec.max_iter else "try a larger l2"
    if has_light_reference:
        advice = (
            "the reference class has almost no weight, so choose another with C(y, contr.treatment(label))"
        )
    return f"the fit did not converge in {n_iter} iterations: {advice}. The last iterate is this error's .fit"


def _start_from_subsamples(coordinates: Reparameterization) -> None:
    """Move `coordinates.coef` to the approximate fits of growing subsamples. One that diverges is skipped."""
    n_params = len(coordinates.coef)
    spec = coordinates.spec._replace(tol=_SUBSAMPLE_TOLERANCE, max_iter=_MAX_SUBSAMPLE_ITERATIONS)
    sizes = [coordinates.source.n_resident_rows // _SUBSAMPLE_GROWTH]
    while sizes[-1] >= _MIN_SUBSAMPLE_ROWS_PER_PARAM * n_params:
        sizes.append(sizes[-1] // _SUBSAMPLE_GROWTH)
    for n_rows in reversed(sizes[:-1]):
        source, newton = view_subsample(coordinates.source, n_rows), Newton(spec, n_params)
        assert source is not None
        newton.run(
            source,
            coordinates.shift,
            coordinates.coef,
            coordinates.excluded,
            None,
            None,
            coordinates.directions,
        )
        if newton.status == Status.CONVERGED:
            coordinates.coef = newton.get_params()


def _expand_matrix(column_matrix: Floats, class_matrix: Floats) -> Floats:
    """The Kronecker product, which acts on the parameters of a PairView."""
    return np.asarray(np.kron(column_matrix, class_matrix), np.float64)


def _check_start(newton: Newton) -> Newton:
    if newton.status == Status.INVALID_START:
        raise ValueError("the deviance at `start` overflows float64; pass smaller values, or no start")
    return newton


def _minimize_penalized(view: PairView, coordinates: Reparameterization) -> Newton:
    slopes = (np.eye(view.n_columns) if view.basis is None else view.basis)[:, 1:]
    class_metric = np.eye(view.n_equations) - (view.n_classes > 2) / view.n_classes
    metric = _expand_matrix(matmul_transposed(slopes, slopes, view.rows.context), class_metric)
    newton = Newton(coordinates.spec, view.n_params)
    newton.run(
        coordinates.source,
        coordinates.shift,
        coordinates.coef,
        view.excluded,
        None,
        metric,
        coordinates.directions,
    )
    coordinates.coef = newton.get_params()
    return _check_start(newton)


def _check_penalty_strength(spec: ModelSpec, gram_solution: Solution, solution: Solution) -> None:
    """Along dependent columns only `l2` holds the slopes against the rounding error of the score."""
    assert gram_solution.unscaled_std_errors is not None
    largest_error = (
        _SCORE_ROUNDOFF * gram_solution.unscaled_std_errors[1:].max(initial=0) * gram_solution.condition**0.5
    )
    if largest_error > get_slope_tolerance(spec.tol) * np.abs(solution.params[1:]).max(initial=0) > 0:
        raise ValueError(
            f"l2={spec.penalty.l2:g} is too small to determine the slopes of nearly dependent columns from a "
            "stream's float64 sums; pass a larger l2, or the rows in memory"
        )


def _unshift_vectors(view: PairView, vectors: Floats) -> Floats:
    """Convert each row of `vectors` from the shifted to the raw columns."""
    by_column = vectors.reshape(len(vectors), view.n_columns, view.n_equations).transpose(1, 0, 2)
    raw = unshift_coefficients(by_column.reshape(view.n_columns, -1), view.shift[: view.n_columns])
    return raw.reshape(by_column.shape).transpose(1, 0, 2).reshape(vectors.shape)


def _add_limits(
    degeneracy: Degeneracy, view: PairView, coordinates: Reparameterization, column_scales: Floats
) -> Degeneracy:
    directions, null_space = (
        view.map_to_shifted(coordinates.map_to_shifted(vectors))
        for vectors in (coordinates.directions, coordinates.null_space)
    )
    limits = compute_infinite_limits(
        _unshift_vectors(view, directions),
        _unshift_vectors(view, null_space),
        coordinates.shift,
        np.repeat(column_scales, view.n_equations),
    )
    return degeneracy._replace(directions=directions, limits=limits.reshape(view.n_columns, view.n_equations))


def _check_information_condition(
    view: PairView, vectors: Floats, inverse_factor: Floats, solution: Solution
) -> None:
    """Newton's method accepts any pivot in a basis that whitens the information, whose sums are float64."""
    pass_spec = PassSpec(ReductionKind.NEWTON, view.n_params, vectors=vectors, n_directions=len(vectors) - 1)
    diagonal = view.compute_sums(pass_spec).matrix.diagonal()
    if not (condition := (inverse_factor**2 * diagonal[:, None]).sum()) <= _MAX_INFORMATION_CONDITION:
        raise NotConvergedError(
            f"the information has a condition number of {condition:.1e}, too large for accurate standard errors: "
            "a few rows decide some estimates, as when classes are almost separated or the reference class has "
            "almost no weight. Pass l2 > 0, or choose another reference. The last iterate is this error's .fit",
            solution,
        )
