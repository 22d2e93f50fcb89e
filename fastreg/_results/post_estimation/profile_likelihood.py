"""Profile-likelihood intervals of a GLM. The searches for all bounds advance together, and share each pass."""

import math
from collections.abc import Callable, Generator, Sequence
from functools import partial
from itertools import batched, product
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from fastreg._columns.data_arguments import DataArguments
from fastreg._design.dataset import Dataset
from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import ReductionKind, SumStatistic
from fastreg._engine.row_source import PassSums
from fastreg._engine.table_source import TableSource
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._inference.distributions import compute_critical_value
from fastreg._linalg.cholesky import factor_matrix, matmul_transposed
from fastreg._results.fit_statistics import FitStatistics
from fastreg._results.post_estimation.fit_estimates import is_exact_fit
from fastreg._results.post_estimation.profile_search import ProfileError, QuadraticModel, search_bound
from fastreg._results.post_estimation.row_reading import (
    RowEncoder,
    check_training_rows,
    read_row_weights,
)
from fastreg._solvers.glm.driver import WHITENING_CONDITION
from fastreg._streaming.stream_types import check_repeatable
from fastreg._utils.array_types import Floats
from fastreg._utils.validation import check_flag

# Bounds the matrices of the searches that share a pass: each has about four.
_MAX_BATCH_ENTRIES = 1 << 19
# The relative rounding error of a deviance that is summed over many rows.
_DEVIANCE_ROUNDOFF = 1e-14
# Added to the whitened Hessian, which is the identity at the estimate, so that it stays positive definite where
# rows saturate.
_HESSIAN_DAMPING = 1e-13


class _PassResults:
    """The sums of several passes over the same chunks."""

    def __init__(self, sums: Sequence[PassSums] = (), n_obs: float = 0.0) -> None:
        self.sums, self.n_obs = list(sums), n_obs

    def merge_from(self, other: _PassResults) -> None:
        self.sums = self.sums or [PassSums(sums.n_columns, True) for sums in other.sums]
        for total, sums in zip(self.sums, other.sums, strict=bool(other.sums)):
            total.merge(sums)
        self.n_obs += other.n_obs


type PassRunner = Callable[[Sequence[PassSpec]], _PassResults]


class _EncodedRows(NamedTuple):
    dataset: Dataset
    source: TableSource
    n_obs: float

    @classmethod
    def from_chunk(cls, encoder: RowEncoder, chunk: DataArguments, first_row: int) -> _EncodedRows:
        dataset, spec = encoder.encode_chunk(chunk, first_row), encoder.fit._spec
        weights = read_row_weights(dataset.table)
        n_obs = weights.sum() if spec.has_frequency_weights else np.count_nonzero(weights)
        return cls(dataset, TableSource(dataset.table, ExecutionContext(encoder.threads)), float(n_obs))

    def run_passes(self, pass_specs: Sequence[PassSpec]) -> _PassResults:
        results = _PassResults([self.source.compute_sums(pass_spec) for pass_spec in pass_specs], self.n_obs)
        if any(math.isnan(sums.totals[SumStatistic.DEVIANCE]) for sums in results.sums):
            self.dataset.check_values()
        return results


def _run_chunk_passes(
    encoder: RowEncoder, pass_specs: Sequence[PassSpec], chunk: DataArguments, first_row: int
) -> _PassResults:
    return _EncodedRows.from_chunk(encoder, chunk, first_row).run_passes(pass_specs)


def _open_rows(encoder: RowEncoder, arguments: DataArguments) -> PassRunner:
    """Rows in memory are encoded once, and a stream's chunks in each pass."""
    if (stream := encoder.open_stream(arguments)) is None:
        return _EncodedRows.from_chunk(encoder, arguments, 0).run_passes
    check_repeatable(None, arguments.X)
    return lambda pass_specs: stream.map_reduce(partial(_run_chunk_passes, encoder, pass_specs), _PassResults)


class _Objective:
    """The deviance over the dispersion, with Firth's penalty, at coefficients ``estimate + U @ point``.

    U is scaled so that the points have the identity as their covariance.
    """

    def __init__(self, fit: FitStatistics, run_passes: PassRunner) -> None:
        solution = fit._solution
        self.fit, self.run_passes, self.context = fit, run_passes, ExecutionContext()
        self.dispersion, inverse_factor = float(fit.dispersion), solution.get_inverse_factor()
        self.is_free = inverse_factor.diagonal() != 0
        self.vectors = np.vstack(
            [solution.get_shifted_coefficients(True), solution.get_separating_directions()]
        )
        self.factor = inverse_factor[:, self.is_free]
        self.pass_spec = PassSpec(
            ReductionKind.NEWTON, len(solution.params), shift=np.append(solution.shift[:-1], 0),
            family=fit._spec.family.code, n_directions=len(self.vectors) - 1,
        )  # fmt: skip
        results = run_passes([self.pass_spec._replace(vectors=self.vectors)])
        deviance = results.sums[0].totals[SumStatistic.DEVIANCE] if results.sums else 0.0
        check_training_rows(fit, 0, results.n_obs, deviance, "compute_profile_intervals", allows_subset=False)
        self.n_obs = results.n_obs
        condition = (results.sums[0].matrix.diagonal() * np.square(inverse_factor).sum(axis=1)).max()
        if not condition < WHITENING_CONDITION:
            # The passes whiten each row, since the Hessian of the raw columns would have too few digits.
            basis = inverse_factor + np.diag(~self.is_free)
            self.pass_spec = self.pass_spec._replace(basis=basis.T)
            self.vectors = np.array([solve_triangular(basis, vector) for vector in self.vectors])
            self.factor = np.eye(len(basis))[:, self.is_free]

    def evaluate(self, points: Sequence[Floats]) -> list[QuadraticModel | None]:
        """The model at each of `points`, or None where a mean is outside the family's range."""
        pass_specs = []
        for point in points:
            vectors = self.vectors.copy()
            vectors[0] += (self.factor * point).sum(axis=1) * math.sqrt(self.dispersion)
            pass_specs.append(self.pass_spec._replace(vectors=vectors))
        all_sums = self._run_checked_passes([spec._replace(use_observed_hessian=True) for spec in pass_specs])
        models = list(map(self._build_model, all_sums))
        # Where the likelihood is not concave, the expected Hessian still gives a direction of descent.
        retried = [
            i
            for i, sums in enumerate(all_sums)
            if not models[i] and math.isfinite(sums.totals[SumStatistic.DEVIANCE])
        ]
        for i, sums in zip(retried, self._run_checked_passes([pass_specs[i] for i in retried]), strict=True):
            models[i] = self._build_model(sums)
        if self.fit.method != "Firth":
            return models
        # Firth's score needs the leverages, and so a second pass with the factor of the first one's information.
        firth_specs = [
            pass_spec._replace(inverse_cholesky_factor=self._build_leverage_factor(model))
            for pass_spec, model in zip(pass_specs, models, strict=True)
        ]
        firth_models = map(self._build_model, self._run_checked_passes(firth_specs))
        return [
            model and firth_model
            and firth_model._replace(value=model.value + 2 * np.log(model.inverse_factor.diagonal()).sum())
            for model, firth_model in zip(models, firth_models, strict=True)
        ]  # fmt: skip

    def _run_checked_passes(self, pass_specs: Sequence[PassSpec]) -> list[PassSums]:
        if not pass_specs:
            return []
        results = self.run_passes(pass_specs)
        if not math.isclose(results.n_obs, self.n_obs):
            raise ValueError(
                f"data changed between passes, from n_obs={self.n_obs:.15g} to {results.n_obs:.15g}; "
                "compute_profile_intervals reads its rows several times and needs the same ones"
            )
        return results.sums

    def _build_model(self, sums: PassSums) -> QuadraticModel | None:
        deviance, transposed = sums.totals[SumStatistic.DEVIANCE], self.factor.T
        hessian = matmul_transposed(
            matmul_transposed(transposed, sums.matrix, self.context), transposed, self.context
        )
        if not (math.isfinite(deviance) and np.isfinite(hessian).all()):
            return None
        hessian = hessian + np.diag(_HESSIAN_DAMPING * (1 + hessian.diagonal()))
        pivots, inverse_factor, _ = factor_matrix(hessian, np.zeros(len(hessian)), self.context)
        score = (transposed * sums.gradient).sum(axis=1) / math.sqrt(self.dispersion)
        return QuadraticModel(deviance / self.dispersion, score, inverse_factor) if pivots.all() else None

    def _build_leverage_factor(self, model: QuadraticModel | None) -> Floats:
        """The lower triangular F for which |F x|^2 is x' information^-1 x."""
        factor = np.zeros((len(self.factor),) * 2)
        if model is not None:
            factor[self.is_free] = matmul_transposed(model.inverse_factor.T, self.factor, self.context)
        return factor


def compute_profile_intervals(
    fit: FitStatistics, arguments: DataArguments, level: float, exponentiate: bool, threads: int | None
) -> Floats:
    """See `Fit.compute_profile_intervals`."""
    exponentiate = check_flag(exponentiate, "exponentiate")
    bounds = _compute_bounds(fit, arguments, level, threads)
    with np.errstate(over="ignore", under="ignore"):
        return np.exp(bounds) if exponentiate else bounds


def _compute_bounds(
    fit: FitStatistics, arguments: DataArguments, level: float, threads: int | None
) -> Floats:
    fit._check_has_errors()
    critical_value = compute_critical_value(level, math.inf)
    if fit._spec.covariance.is_robust:
        raise ValueError(
            f"a profile likelihood assumes independent rows with the family's variance, but this fit has "
            f"cov_type={fit.cov_type!r}; use conf_int, or fit with classical errors"
        )
    if fit._spec.family.is_linear or fit._has_undefined_errors or is_exact_fit(fit).any():
        return fit.conf_int(level)
    objective = _Objective(
        fit, _open_rows(RowEncoder(fit, "compute_profile_intervals", True, threads), arguments)
    )
    rows = fit._unshifted_inverse_factor[:, objective.is_free]
    [optimum] = objective.evaluate([np.zeros(rows.shape[1])])
    assert optimum is not None
    noise = _DEVIANCE_ROUNDOFF * (
        abs(optimum.value) + fit._solution.total_weight * (not fit._spec.estimates_dispersion)
    )
    bounds, signs = np.full((len(rows), 2), np.nan), (-1, 1)
    keys = product(np.flatnonzero(~fit._non_finite_mask).tolist(), range(2))
    for batch in batched(keys, max(_MAX_BATCH_ENTRIES // len(objective.factor) ** 2, 1), strict=False):
        searches = {
            (j, side): search_bound(
                signs[side] * rows[j] / np.hypot.reduce(rows[j], initial=0.0), optimum, critical_value, noise
            )
            for j, side in batch
        }
        for (j, side), distance in _run_searches(objective, searches).items():
            bounds[j, side] = fit.params[j] + signs[side] * distance * fit.std_errors[j]
    return bounds


def _run_searches(
    objective: _Objective, searches: dict[tuple[int, int], Generator[Floats, QuadraticModel | None, float]]
) -> dict[tuple[int, int], float]:
    """Run the `searches`, whose keys are a parameter and a side, with one pass for a step of all."""
    points, distances = {key: next(search) for key, search in searches.items()}, {}
    while points:
        for key, model in zip(list(points), objective.evaluate(list(points.values())), strict=True):
            try:
                points[key] = searches[key].send(model)
            except StopIteration as stop:
                distances[key] = stop.value
                del points[key]
            except ProfileError:
                fit = objective.fit
                raise ValueError(
                    f"the {('lower', 'upper')[key[1]]} profile bound of {fit.names[key[0]]!r} was not found: the "
                    f"likelihood has no interior maximum there for family={fit.family!r} with link={fit.link!r}; "
                    "use conf_int, or a lower level"
                ) from None
    return distances
