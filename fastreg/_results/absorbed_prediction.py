"""Prediction from a fit with absorbed effects, which enter as further columns with the coefficient 1."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np

from fastreg._columns.frame_adapters import as_frame
from fastreg._columns.index_levels import list_index_levels
from fastreg._columns.series_adapters import is_series
from fastreg._design.encoder import encode_dataset
from fastreg._design.key_arguments import KeyNames
from fastreg._design.schema import Schema
from fastreg._engine.predictor import Predictor
from fastreg._engine.table import Table
from fastreg._model.solution import Solution
from fastreg._model.specification import ModelSpec
from fastreg._results.fixed_effect_lookup import FixedEffectLookup
from fastreg._results.prediction import FitPredictor, UnseenPolicy
from fastreg._utils.array_types import Floats
from fastreg._utils.formula_threads import FORMULA_THREADS


class AbsorbedPredictor(FitPredictor):
    """Each of the solution's vectors has one such column: see `FactorEffects.effects`."""

    def __init__(self, solution: Solution, spec: ModelSpec, schema: Schema) -> None:
        super().__init__(solution, spec, schema)
        assert solution.fixed_effects is not None
        self.lookup, self.absorb = FixedEffectLookup(solution.fixed_effects), None
        degeneracy, n_outputs = self.solution.degeneracy, len(self.coefficients)
        directions = self.solution.get_separating_directions()
        vectors = np.vstack(
            [self.coefficients, directions, *([degeneracy.dependencies] if degeneracy else [])]
        )
        vectors, self.shift = (
            np.hstack([vectors, np.eye(len(vectors))]),
            np.pad(self.shift, (0, len(vectors))),
        )
        self.predictor = Predictor(spec.family.code, self.shift, vectors, n_outputs, len(directions))
        if degeneracy is not None:
            degeneracy = degeneracy._replace(dependencies=vectors[n_outputs + len(directions) :])
            self.solution = replace(self.solution, degeneracy=degeneracy)

    def bind_absorb(self, absorb: Any) -> Self:
        bound = copy(self)
        bound.absorb = absorb
        return bound

    def predict(
        self, output_kind: int, X: Any, offset: Any, unseen: UnseenPolicy, threads: int | None
    ) -> Floats:
        with FORMULA_THREADS.set(threads):
            table = self.encode_table(X, None, None, offset, unseen)
        return self.compute_output(output_kind, table, unseen, threads)

    def _encode_rows(
        self, schema: Schema, X: Any, y: Any, weights: Any, offset: Any, unseen: UnseenPolicy
    ) -> Table:
        absorb = self._get_stored_keys(X) if self.absorb is None else self.absorb
        dataset = encode_dataset(schema, X, y, weights, offset, unseen, self.spec.missing, absorb=absorb)
        return self.lookup.append_effects(dataset.table, dataset.keys.absorbed, unseen)

    def _get_stored_keys(self, X: Any) -> KeyNames:
        """The columns of the fitted factors. Raises ValueError if `X` cannot supply them."""
        keys, frame = KeyNames(factor.columns for factor in self.lookup.factors), as_frame(X, "X")
        # An expression, unlike a plain name, reports its own absent columns.
        names = [name for key in keys for name in key if frame is None or name.isidentifier()]
        absent = [
            name for name in names if frame is None or name not in (*frame.names, *list_index_levels(X))
        ]
        # `encode_dataset` also finds names in records and in a Series.
        has_records = (
            isinstance(X, list) and len(X) and (isinstance(X[0], Mapping) or hasattr(X[0], "_asdict"))
        )
        if absent and not (frame is None and (is_series(X) or has_records)):
            raise ValueError(
                f"absorb is None, but this fit has absorbed effects, and X has no column {absent[0]!r}; "
                "pass the labels of each row as absorb="
            )
        return keys
