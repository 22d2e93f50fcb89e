"""The weighted sums over rows of a change in the mean, each followed by its gradient in the shifted coefficients."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastreg._engine.linear_operator import apply_inverse_link
from fastreg._engine.pass_request import PassSpec
from fastreg._engine.predictor import Predictor
from fastreg._engine.reductions import OutputKind, ReductionKind
from fastreg._engine.table import Table
from fastreg._engine.table_source import TableSource
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._model.families import LINEAR, Family
from fastreg._results.fit_statistics import FitStatistics
from fastreg._utils.array_types import Floats

# The powers of eta that are the means of the links with a pole.
_LINK_POWERS = {"inverse": -1.0, "inverse_squared": -0.5}


class MeanDerivatives(NamedTuple):
    """The mean of each row, and its first two derivatives by eta."""

    mean: Floats
    slope: Floats
    curvature: Floats


def compute_mean_derivatives(family: Family, eta: Floats) -> MeanDerivatives:
    """The derivatives are 0 where `eta` is infinite, as in a separated row."""
    link = family.code[1]
    mean = apply_inverse_link(eta, link)[0]
    with np.errstate(all="ignore"):
        if family.link == "identity":
            slope, ratio = np.ones(len(eta)), np.zeros(len(eta))
        elif family.link == "log":
            slope, ratio = mean, np.ones(len(eta))
        elif family.link == "logit":
            complement = apply_inverse_link(-eta, link)[0]
            slope, ratio = mean * complement, complement - mean
        elif family.link == "probit":
            slope, ratio = np.exp(-eta * eta / 2) / np.sqrt(2 * np.pi), -eta
        elif family.link == "cloglog":
            slope, ratio = np.exp(eta - np.exp(eta)), -np.expm1(eta)
        else:
            power = _LINK_POWERS[family.link]
            slope, ratio = power * mean / eta, (power - 1) / eta
        slope = np.where(np.isinf(eta), 0, slope)
        return MeanDerivatives(mean, slope, np.where(slope == 0, 0, slope * ratio))


class EffectSummer:
    """Sums effects over the rows of `table`, which have `weights`.

    For the identity link only the gradient is summed, since the effect is its product with the coefficients.
    """

    def __init__(
        self, fit: FitStatistics, family: Family, table: Table, weights: Floats, threads: int | None
    ) -> None:
        solution = fit._solution
        self.table, self.weights, self.threads = table, weights, threads
        self.family, self.is_linear = family, family.link == "identity"
        self.shift = solution.shift[: len(solution.params)]
        directions = () if self.is_linear else solution.get_separating_directions()
        self.vectors = np.vstack([solution.get_shifted_coefficients(True)[:1], *directions])
        self.coefficients = self.vectors[0]
        self.eta, self.has_invalid_value = self._predict_eta(
            table.parts, table.offset, self.shift, self.vectors
        )
        self.derivatives = compute_mean_derivatives(self.family, self.eta)

    def multiply(self, parts: Sequence[Any], vector: Floats) -> Floats:
        """The product of the unshifted columns `parts` and `vector`."""
        return self._predict_eta(parts, None, np.zeros(1 + len(vector)), np.append(0, vector)[None])[0]

    def _predict_eta(
        self, parts: Sequence[Any], offset: Any, shift: Floats, vectors: Floats
    ) -> tuple[Floats, bool]:
        """An excluded row gets the eta 1, at which every link is finite."""
        table = Table(len(self.weights), parts, (), self.weights, offset)
        predictor = Predictor(LINEAR.code, shift, vectors, 1, len(vectors) - 1)
        eta, has_invalid_value, _ = predictor.predict_table(
            table, OutputKind.LINEAR_PREDICTOR, True, self.threads
        )
        return np.where(self.weights > 0, eta, 1), has_invalid_value

    def project(self, parts: Sequence[Any], multipliers: Floats, shift: Floats | None = None) -> Floats:
        """The weighted sum of `multipliers` times the rows of [1, parts], less `shift`."""
        table = Table(len(self.weights), parts, [multipliers], self.weights)
        n_columns = 1 + table.width
        # The score of least squares at coefficients of 0 is X' W y.
        pass_spec = PassSpec(
            ReductionKind.NEWTON, n_columns, False, family=LINEAR.code, vectors=np.zeros((1, n_columns)),
            shift=np.zeros(1 + n_columns) if shift is None else np.append(shift, 0),
        )  # fmt: skip
        return TableSource(table, ExecutionContext(self.threads)).compute_sums(pass_spec).gradient

    def create_sums(self) -> Floats:
        return np.zeros(1 + len(self.shift))

    def sum_column_slopes(self, column: int) -> Floats:
        """The sums for `column` of [1, X], which is in no other term. Only its coefficient is its own."""
        sums = self.create_sums() if self.is_linear else self._unit_sums * self.coefficients[column]
        sums[1 + column] += self._unit_sums[0]
        return sums

    @cached_property
    def _unit_sums(self) -> Floats:
        """The sums for a variable that changes eta by 1 in every row, through no coefficient."""
        return self.sum_slopes([], np.empty(0, np.intp), np.ones(len(self.weights)))

    def sum_slopes(self, parts: Sequence[Any], columns: np.ndarray, offset_slopes: Floats | None) -> Floats:
        """The sums for a variable by which the `columns` of [1, X] have the derivatives `parts`."""
        eta_slopes = self.multiply(parts, self.coefficients[columns]) if parts else 0
        eta_slopes = eta_slopes + (
            0 if offset_slopes is None else np.where(self.weights > 0, offset_slopes, 0)
        )
        sums, (_, slope, curvature) = self.create_sums(), self.derivatives
        if not self.is_linear:
            sums[0] = (self.weights * slope * eta_slopes).sum()
            sums[1:] = self.project(self.table.parts, curvature * eta_slopes, self.shift)
        elif offset_slopes is not None:
            sums[0] = (self.weights * offset_slopes).sum(where=self.weights > 0)
        if parts:
            sums[1 + columns] += self.project(parts, slope)[1:]
        return sums

    def sum_means(self, parts: Sequence[Any], offset_change: Floats) -> Floats:
        """The sums of the mean with the counterfactual `parts` and offset, up to a term that is the same for any."""
        if self.is_linear:
            offset_sum = (self.weights * offset_change).sum()
            return np.append(offset_sum, self.project(parts, self.derivatives.slope, self.shift))
        eta = self._predict_eta(parts, self.table.offset, self.shift, self.vectors)[0]
        return self._sum_means_at(eta + offset_change, parts)

    def sum_plain_step(self, column: int, values: Floats) -> Floats:
        """The sums for a change from 0 to 1 of `column` of [1, X], which has `values` and is in no other term."""
        sums = self.create_sums()
        for value, sign in ((0, -1), (1, 1)):
            level_sums = self._sum_means_at(self._change_column(column, value - values), self.table.parts)
            level_sums[1 + column] = level_sums[1] * (value - self.shift[column])
            sums += sign * level_sums
        return sums

    def _change_column(self, column: int, changes: Floats) -> Floats:
        """The eta of each row after `changes` are added to `column` of [1, X]."""
        return np.where(self.weights > 0, self.eta + changes * self.coefficients[column], 1)

    def _sum_means_at(self, eta: Floats, parts: Sequence[Any]) -> Floats:
        mean, slope, _ = compute_mean_derivatives(self.family, eta)
        with np.errstate(invalid="ignore"):
            change = (self.weights * (mean - self.derivatives.mean)).sum()
        return np.append(change, self.project(parts, slope, self.shift))
