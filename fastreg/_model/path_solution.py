"""The options and the output of a regularisation path."""

from typing import NamedTuple

import numpy as np

from fastreg._model.solution import Solution
from fastreg._model.specification import ModelSpec
from fastreg._utils.array_types import Floats


class PathSpec(NamedTuple):
    """`model.penalty` has all options but the strengths. `penalties` lists those, or is the length of a grid."""

    model: ModelSpec
    l1_ratio: float
    penalties: Floats | int
    min_ratio: float | None = None

    def get_model_at(self, strength: float) -> ModelSpec:
        l1, l2 = float(strength * self.l1_ratio), float(strength * (1 - self.l1_ratio))
        return self.model._replace(penalty=self.model.penalty._replace(l1=l1, l2=l2))


class PathSolution(NamedTuple):
    """The first axis of the arrays is the strength. Without cross-validation there are no folds.

    `null_solution` holds the shift and the statistics that are the same for all strengths.
    """

    strengths: Floats
    coef: Floats  # of [1, X - shift], for y minus its shift
    deviances: Floats
    pearson_chi2: Floats | None  # None for least squares
    n_iter: Floats
    kkt_violations: Floats
    fold_deviances: Floats  # held out, with a column for each fold
    fold_weights: Floats
    null_solution: Solution
    stop_reason: str | None = None

    def compute_params(self) -> Floats:
        """Return the coefficients of the unshifted columns of [1, X]."""
        params, shift = np.array(self.coef), self.null_solution.shift
        params[:, 0] += shift[-1] - np.einsum("kj,j->k", params[:, 1:], shift[1:-1])
        return params
