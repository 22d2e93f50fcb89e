"""The passes of a GLM path over one chunk. Each evaluates the models of several training sets."""

from collections.abc import Sequence
from operator import add
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import ReductionKind
from fastreg._engine.table_source import TableSource
from fastreg._model.families import FamilyCode
from fastreg._solvers.path.folds import NO_FOLD, FoldedTable
from fastreg._solvers.path.model_batch import ModelBatch
from fastreg._solvers.path.moments import iterate_complements
from fastreg._utils.array_types import Floats


class GlmPasses(NamedTuple):
    """Coefficients are those of ``[1, X - shift]``."""

    family: FamilyCode
    shift: Floats
    use_observed_hessian: bool

    def compute_scores(self, coef: Floats, held_out_folds: NDArray[np.intp], rows: FoldedTable) -> Floats:
        """Return the score of each row of `coef` on its training set."""
        batch = ModelBatch(rows.select_rows(NO_FOLD), self.family, self.shift, coef)
        return batch.compute_scores(rows.codes, held_out_folds)

    def compute_deviances(self, coef: Floats, folds: Sequence[int], rows: FoldedTable) -> Floats:
        """Return the deviances and Pearson statistics of each matrix in `coef` on its fold, or on all rows."""
        return np.array(
            [
                ModelBatch(rows.select_rows(fold), self.family, self.shift, fold_coef).compute_deviances()
                for fold, fold_coef in zip(folds, coef, strict=True)
            ]
        )

    def compute_hessians(self, coef: Floats, held_out_folds: Sequence[int], rows: FoldedTable) -> Floats:
        """Return the Hessian at `coef` for each of the consecutive `held_out_folds`, from one reading of the rows."""
        pass_spec = self._create_pass_spec(coef)
        folds = [fold for fold in held_out_folds if fold != NO_FOLD]
        if not folds:
            return rows.select_rows(NO_FOLD).compute_sums(pass_spec).matrix[None]
        parts = [rows.select_rows(fold).compute_sums(pass_spec).matrix for fold in folds]
        rest = np.zeros_like(parts[0])
        for others in filter(None, [range(folds[0]), range(folds[-1] + 1, rows.n_folds)]):
            rest += rows.select_folds(others).compute_sums(pass_spec).matrix
        totals = [sum(parts, rest)] if NO_FOLD in held_out_folds else []
        return np.array([*totals, *iterate_complements(parts, add, rest)])

    def compute_node_hessians(
        self, coef: Floats, positions: Sequence[int], held_out_folds: Sequence[int], rows: FoldedTable
    ) -> Floats:
        """Return the Hessians at the first row of `coef`, but those at `positions` at their own rows."""
        hessians = self.compute_hessians(coef[0], held_out_folds, rows)
        for position, own_coef in zip(positions[1:], coef[1:], strict=True):
            source = TableSource(rows.exclude_fold(held_out_folds[position]), rows.context)
            hessians[position] = source.compute_sums(self._create_pass_spec(own_coef)).matrix
        return hessians

    def _create_pass_spec(self, coef: Floats) -> PassSpec:
        return PassSpec(
            ReductionKind.NEWTON, len(coef), use_observed_hessian=self.use_observed_hessian,
            shift=np.append(self.shift, 0), family=self.family, vectors=coef[None],
        )  # fmt: skip
