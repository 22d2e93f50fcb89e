"""The sums of effect_sums.py for a multinomial fit, whose means are the probabilities of its classes."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from fastreg._engine.predictor import Predictor
from fastreg._engine.reductions import OutputKind
from fastreg._engine.table import Table
from fastreg._inference.linear_hypothesis import FactoredEstimates, LinearCombinations
from fastreg._model.families import LINEAR
from fastreg._results.class_prediction import compute_probabilities, list_class_vectors
from fastreg._results.fit_statistics import FitStatistics
from fastreg._results.post_estimation.effect_sums import EffectSummer
from fastreg._utils.array_types import Floats


class ClassEffectSummer(EffectSummer):
    """Sums have two more axes: the class c + 1 of a coefficient, and the class k whose probability changes.

    The effects themselves are ``sums[0, 0]``.
    """

    def __init__(self, fit: FitStatistics, table: Table, weights: Floats, threads: int | None) -> None:
        solution = fit._solution
        self.table, self.weights, self.threads, self.is_linear = table, weights, threads, False
        self.shift, self.n_classes = solution.shift[: len(solution.params)], 1 + solution.params.shape[1]
        self.vectors = list_class_vectors(solution)
        self.coefficients = self.vectors[: self.n_classes].T
        self.outputs, self.has_invalid_value = self._predict_outputs(table.parts, self.shift, self.vectors)
        self.probabilities = self._compute_probabilities(self.outputs)

    def _predict_outputs(self, parts: Sequence[Any], shift: Floats, vectors: Floats) -> tuple[Floats, bool]:
        """An excluded row gets outputs of 0."""
        outputs, has_invalid_value, _ = Predictor(LINEAR.code, shift, vectors, len(vectors), 0).predict_table(
            Table(len(self.weights), parts, (), self.weights),
            OutputKind.LINEAR_PREDICTOR,
            False,
            self.threads,
        )
        return np.where(self.weights[:, None] > 0, outputs, 0), has_invalid_value

    def _compute_probabilities(self, outputs: Floats) -> Floats:
        """A row for each class."""
        return np.ascontiguousarray(compute_probabilities(outputs, self.n_classes, self.threads).T)

    def _project_pairs(
        self, parts: Sequence[Any], shift: Floats | None, compute_multipliers: Callable[[int, int], Floats]
    ) -> Floats:
        """`project` for each pair of classes (c, k). The multipliers must be symmetric and sum to 0 over k."""
        width = Table(len(self.weights), parts).width
        sums = np.zeros((1 + width, self.n_classes, self.n_classes))
        for c, k in product(range(self.n_classes), repeat=2):
            if k < c:
                sums[:, c, k] = sums[:, k, c] = self.project(parts, compute_multipliers(c, k), shift)
        sums[:, *np.diag_indices(self.n_classes)] = -sums.sum(axis=2)
        return sums[:, 1:]

    def _project_jacobian(self, parts: Sequence[Any], shift: Floats | None, p: Floats) -> Floats:
        """The derivative of probability k by the eta of another class c is -p[c] p[k]."""
        return self._project_pairs(parts, shift, lambda c, k: -p[c] * p[k])

    def create_sums(self) -> Floats:
        return np.zeros((1 + len(self.shift), self.n_classes - 1, self.n_classes))

    def _sum_eta_slopes(self, eta_slopes: Floats) -> Floats:
        """The sums for a variable by which the etas, a row for each class, change through no coefficient."""
        sums, p = self.create_sums(), self.probabilities
        centered = eta_slopes - (p * eta_slopes).sum(axis=0)
        sums[0, 0] = (self.weights * p * centered).sum(axis=1)
        sums[1:] = self._project_pairs(
            self.table.parts, self.shift, lambda c, k: -p[c] * p[k] * (centered[c] + centered[k])
        )
        return sums

    @cached_property
    def _unit_sums(self) -> Floats:
        """For each class after the first, the sums for a change of 1 in its eta."""
        return np.array([self._sum_eta_slopes(unit[:, None]) for unit in np.eye(self.n_classes)[1:]])

    def sum_column_slopes(self, column: int) -> Floats:
        sums: Floats = np.einsum("c,c...->...", self.coefficients[column, 1:], self._unit_sums)
        sums[1 + column] += self._unit_sums[:, 0, 0]
        return sums

    def sum_slopes(self, parts: Sequence[Any], columns: np.ndarray, offset_slopes: Floats | None) -> Floats:
        if not parts:
            return self.create_sums()
        vectors = np.insert(self.coefficients[columns], 0, 0, axis=0).T
        sums = self._sum_eta_slopes(self._predict_outputs(parts, np.zeros(1 + len(columns)), vectors)[0].T)
        sums[1 + columns] += self._project_jacobian(parts, None, self.probabilities)[1:]
        return sums

    def sum_means(self, parts: Sequence[Any], offset_change: Floats) -> Floats:
        return self._sum_means_at(self._predict_outputs(parts, self.shift, self.vectors)[0], parts)

    def _change_column(self, column: int, changes: Floats) -> Floats:
        return self.outputs + np.outer(np.where(self.weights > 0, changes, 0), self.vectors[:, column])

    def _sum_means_at(self, eta: Floats, parts: Sequence[Any]) -> Floats:
        sums, p = self.create_sums(), self._compute_probabilities(eta)
        sums[0, 0] = (self.weights * (p - self.probabilities)).sum(axis=1)
        sums[1:] = self._project_jacobian(parts, self.shift, p)
        return sums


def compute_class_std_errors(fit: FitStatistics, gradients: Floats) -> Floats:
    """The standard error of each effect on each class, from `gradients` that are ordered like the sums."""
    solution, robust = fit._solution, fit._solution.robust_covariance
    n_effects, n_columns, n_equations, n_classes = gradients.shape
    factor = solution.get_inverse_factor().reshape(n_columns, n_equations, -1)
    factor = np.insert(factor, 0, np.asarray(solution.intercept_factor_row), axis=0).transpose(1, 0, 2)
    values = np.insert(
        solution.get_shifted_coefficients(with_target_shift=False), 0, solution.params[0], axis=1
    )
    estimates = FactoredEstimates(
        values.ravel(),
        solution.shift[:n_columns],
        0,
        factor.reshape(values.size, -1),
        1,
        robust and robust.meat[0],
    )
    matrix = gradients.transpose(0, 3, 2, 1).reshape(n_effects * n_classes, solution.params.size)
    errors = LinearCombinations.from_shifted(estimates, matrix).compute_std_errors()
    return errors.reshape(n_effects, n_classes) * (np.nan if fit._has_undefined_errors else 1)
