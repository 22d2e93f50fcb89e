"""A least squares path and its cross-validation, from one Gram matrix for each fold."""

from collections.abc import Sequence
from functools import cached_property
from itertools import batched, chain

import numpy as np

from fastreg._linalg.double_double import matmul_double_double
from fastreg._model.path_solution import PathSolution, PathSpec
from fastreg._model.solution import NullModel
from fastreg._solvers.elastic_net.column_penalty import resolve_penalty
from fastreg._solvers.gram_problem import GramProblem
from fastreg._solvers.gram_statistics import GramStatistics
from fastreg._solvers.path.folds import NO_FOLD, FoldedProblem
from fastreg._solvers.path.kkt_test import KktTest
from fastreg._solvers.path.moments import Moments, iterate_training_moments
from fastreg._solvers.path.quadratic_batch import QuadraticBatch
from fastreg._solvers.path.training_set import (
    Estimator,
    TrainingSet,
    build_grid,
    build_training_set,
    choose_group_size,
)
from fastreg._utils.array_types import Floats
from fastreg._utils.progress import ProgressCallback

_MATRICES_PER_SET = 4  # the moments, the quadratic, the solver's copy and its factor
# Where the scores' rounding error exceeds this fraction of the KKT tolerance, float64 could leave a slope with an
# error above 1e-10 of the largest, so the single fit solves the model of all rows in double-double.
_MAX_ROUNDING_FRACTION = 0.01


class _Quadratic:
    """The residual sum of squares of one training set, on columns that are centred if there is an intercept."""

    def __init__(self, training: TrainingSet, moments: Moments, intercept: bool) -> None:
        self.training, self.moments, self.intercept = training, moments, intercept
        products = moments.scatter
        if not intercept:
            means = moments.shift + moments.mean
            products = products + moments.weight * np.outer(means, means)
        self.gram = np.zeros_like(products)
        self.gram[0, 0], self.gram[1:, 1:] = moments.weight, products[:-1, :-1]
        self.scores = np.append(0, products[-1, :-1])
        self.null_deviance = max(float(products[-1, -1]), 0)

    def load(self, batch: QuadraticBatch, index: int, tol: float) -> None:
        norm = self.null_deviance**0.5
        training, shift = self.training, np.zeros(len(self.scores))
        batch.set_penalty(index, KktTest(training.columns, training.scales, shift, tol, norm, norm))
        batch.set_matrix(index, self.gram, self.gram, 0)

    def compute_intercepts(self, coef: Floats, shift: Floats) -> Floats:
        """Return the intercept that goes with the slopes in each row of `coef`, for [X, y] - `shift`."""
        center = self.moments.get_mean_from(shift) if self.intercept else -shift
        intercepts: Floats = center[-1] - np.einsum("kj,j->k", coef[:, 1:], center[:-1])
        return intercepts


class LeastSquaresPath:
    def __init__(self, folded: FoldedProblem, spec: PathSpec, estimate: Estimator) -> None:
        self.folded, self.spec, self.estimate = folded, spec, estimate
        self.context, self.size = folded.problem.context, 1 + folded.problem.width

    @cached_property
    def _total(self) -> GramStatistics:
        return self.folded.merge_statistics(NO_FOLD)

    def solve(self, advance: ProgressCallback) -> PathSolution:
        folded, model = self.folded, self.spec.model
        columns, total_weight = (
            resolve_penalty(model.penalty, folded.problem.schema),
            self._total.high_low[0, 0, 0],
        )
        quadratics = (
            _Quadratic(
                build_training_set(
                    fold, moments.weight / total_weight, columns, moments.compute_std_devs(), model
                ),
                moments,
                model.intercept,
            )
            for fold, moments in zip(
                folded.held_out_folds, iterate_training_moments(folded.statistics), strict=True
            )
        )
        full = next(quadratics)
        strengths, stop_reason = self._choose_strengths(full)
        fold_deviances = []
        for group in batched(
            chain([full], quadratics), choose_group_size(self.size, _MATRICES_PER_SET), strict=False
        ):
            for quadratic, coef, violations in zip(
                group, *self._solve_group(group, strengths, advance), strict=True
            ):
                if quadratic is full:
                    full_coef, full_violations = coef.copy(), violations
                else:
                    held_out = folded.statistics[quadratic.training.held_out_fold]
                    fold_deviances.append(self._compute_deviances(quadratic, coef, held_out))
        shift = self._total.shift * model.intercept
        full_coef[:, 0] = full.compute_intercepts(full_coef, shift[1:])
        null_model = build_linear_null_model(
            full.null_deviance,
            self._total.n_rows,
            total_weight,
            self._total.log_weight,
            model.has_frequency_weights,
        )
        return PathSolution(
            strengths=strengths,
            coef=full_coef,
            deviances=self._compute_deviances(full, full_coef, self._total),
            pearson_chi2=None,
            n_iter=np.ones(len(strengths)),
            kkt_violations=full_violations,
            fold_deviances=np.reshape(fold_deviances, (-1, len(strengths))).T,
            fold_weights=np.array(
                [part.high_low[0, 0, 0] for part in folded.statistics[: len(fold_deviances)]]
            ),
            null_solution=null_model.build_solution(np.zeros(self.size), 0.0, shift, null_model.deviance, 0),
            stop_reason=stop_reason,
        )

    def _create_batch(self, group: Sequence[_Quadratic]) -> QuadraticBatch:
        batch = QuadraticBatch(len(group), self.size, self.context)
        for index, quadratic in enumerate(group):
            quadratic.load(batch, index, self.spec.model.tol)
        return batch

    def _choose_strengths(self, full: _Quadratic) -> tuple[Floats, str | None]:
        max_l1, origin = np.full(1, np.finfo(float).max), np.zeros((1, self.size))
        _, scores = self._create_batch([full]).solve(
            np.arange(1), max_l1, np.zeros(1), origin, full.scores[None]
        )
        return build_grid(
            self.spec, full.training.columns, scores[0], full.gram.diagonal(), self._total.n_rows
        )

    def _solve_group(
        self, group: Sequence[_Quadratic], strengths: Floats, advance: ProgressCallback
    ) -> tuple[Floats, Floats]:
        """Return the coefficients and the KKT violations, by training set and strength."""
        batch, indices = self._create_batch(group), np.arange(len(group))
        scaled = np.outer(strengths, [quadratic.training.share for quadratic in group])
        l1, l2 = scaled * self.spec.l1_ratio, scaled * (1 - self.spec.l1_ratio)
        max_rounding = np.where(
            [q.training.held_out_fold == NO_FOLD for q in group], _MAX_ROUNDING_FRACTION, np.inf
        )
        all_coef, violations = np.empty((len(group), len(strengths), self.size)), np.empty(scaled.shape)
        origin: tuple[Floats, ...] = np.zeros((len(group), self.size)), np.array([q.scores for q in group])
        for k in range(len(strengths)):
            coef, scores = batch.solve(indices, l1[k], l2[k], *origin)
            violations[k], excess, rounding = batch.measure_violations(indices, l1[k], l2[k], coef, scores)
            for i in np.flatnonzero((excess > 1) | (rounding > max_rounding)).tolist():
                coef[i, 1:] = self._fit_slopes(group[i].training.held_out_fold, scaled[k, i])
                scores[i] = group[i].scores - np.einsum("jk,k->j", group[i].gram, coef[i])
                violations[k] = batch.measure_violations(indices, l1[k], l2[k], coef, scores)[0]
            all_coef[:, k], origin = coef, ()
            advance(len(group))
        return all_coef, violations.T

    def _fit_slopes(self, held_out_fold: int, strength: float) -> Floats:
        statistics = self._total if held_out_fold == NO_FOLD else self.folded.merge_statistics(held_out_fold)
        problem = GramProblem(statistics, self.spec.model.intercept, self.context)
        return self.estimate(problem, self.spec.get_model_at(strength), None).params.ravel()[1:]

    def _compute_deviances(self, quadratic: _Quadratic, coef: Floats, statistics: GramStatistics) -> Floats:
        """Evaluate the quadratic forms in double-double, since their terms cancel where the residuals are small."""
        intercepts = quadratic.compute_intercepts(coef, statistics.shift[1:])
        vectors = np.column_stack([intercepts, coef[:, 1:], np.full(len(coef), -1.0)])
        products = matmul_double_double(vectors, statistics.high_low, self.context)
        return np.maximum(matmul_double_double(products, vectors.T, self.context)[0].diagonal(), 0)


def build_linear_null_model(
    deviance: float, n_rows: float, total_weight: float, log_weight: float, has_frequency_weights: bool
) -> NullModel:
    n_obs = float(total_weight if has_frequency_weights else n_rows)
    return NullModel(deviance, 0.0, 0.0, 1.0, 0.0, float(n_rows), n_obs, float(total_weight), log_weight, 0.0)
