"""Sum the scores of a fit by the levels of any of its keys, and return the Gram matrix of those sums."""

from typing import Protocol

import numpy as np

from fastreg._design.key_columns import KeptMask, KeyColumn, Keys
from fastreg._engine.cluster_scores import add_double_double_matrices
from fastreg._engine.group_index import GroupIndex
from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import ReductionKind
from fastreg._engine.table_source import TableSource
from fastreg._inference.meat import get_meat_parts
from fastreg._inference.window_gram import sum_scores_by_code, sum_sorted_window_products, sum_window_products
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats

# Up to this many scores in all levels, a pass has a buffer for each of several threads, in any row order.
_MAX_BUFFERED_SCORES = 1 << 16
# Above this many, storing the scores costs more than a second pass that takes the levels of one row apart.
_MAX_STORED_SCORES = 1 << 21


class KeyedScores(Protocol):
    """`keys` and `kept_mask` have an entry for each unit, which is a row or a cell of rows."""

    keys: Keys[KeyColumn]
    kept_mask: KeptMask

    def sum_products(self, pass_spec: PassSpec, key: KeyColumn, window: int = 1) -> Floats:
        """The `sum_window_products` of the scores of the levels of `key`. `pass_spec` is for CLUSTER_SCORES."""
        ...


def open_keyed_scores(problem: Problem) -> KeyedScores:
    return CellScores(problem) if problem.has_cell_keys else RowScores(problem)


class CellScores:
    """The clusters of the problem's source are cells, within which every key is constant: one pass serves all."""

    kept_mask: KeptMask = None

    def __init__(self, problem: Problem) -> None:
        self.problem, self.keys = problem, problem.keys
        self.pass_spec: PassSpec | None = None

    def sum_products(self, pass_spec: PassSpec, key: KeyColumn, window: int = 1) -> Floats:
        if pass_spec is not self.pass_spec:
            self.pass_spec, self.scores = pass_spec, self.problem.source.compute_sums(pass_spec).output
        # The source of a group has as many clusters as the largest group.
        scores = sum_scores_by_code(self.scores[: len(key.codes)], key.codes, key.n_levels)
        return sum_window_products(scores, window, self.problem.context)


class RowScores:
    """The rows are in memory, so each key takes a pass of its own."""

    def __init__(self, problem: Problem) -> None:
        self.table = table = problem.table
        self.context, self.keys = problem.context, problem.keys
        self.kept_mask: KeptMask = None
        self.n_active = table.n_rows
        if (table.weights is not None or table.drop_missing) and not (
            mask := table.compute_active_mask()
        ).all():
            self.kept_mask, self.n_active = mask, int(np.count_nonzero(mask))

    def sum_products(self, pass_spec: PassSpec, key: KeyColumn, window: int = 1) -> Floats:
        n_scores = key.n_levels * pass_spec.n_columns * max(pass_spec.n_classes - 1, 1)
        # The pass for sorted rows has one score for each row.
        may_stream = n_scores > _MAX_BUFFERED_SCORES and not pass_spec.n_classes
        if window == 1 and key.n_levels == self.n_active:
            return _sum_row_products(TableSource(self.table, self.context), pass_spec)
        if may_stream and (codes := self._get_sorted_codes(key)) is not None:
            return sum_sorted_window_products(
                self.table, codes, key.n_levels, pass_spec, window, self.context
            )
        if window == 1 and n_scores > _MAX_STORED_SCORES and 3 * key.n_levels > 2 * self.n_active:
            return self._sum_mostly_single_rows(pass_spec, key)
        source = TableSource(self.table, self.context, key.codes, key.n_levels)
        return sum_window_products(source.compute_sums(pass_spec).output, window, self.context)

    def _get_sorted_codes(self, key: KeyColumn) -> np.ndarray | None:
        """Non-decreasing codes that equal those of `key` in the active rows, or None if there are none."""
        active_codes = key.codes if self.kept_mask is None else key.codes[self.kept_mask]
        if (active_codes[1:] < active_codes[:-1]).any():
            return None
        return key.codes if self.kept_mask is None else np.maximum.accumulate(key.codes * self.kept_mask)

    def _sum_mostly_single_rows(self, pass_spec: PassSpec, key: KeyColumn) -> Floats:
        """Store scores only for the levels that have several rows, which are at most half of the levels."""
        counts = np.bincount(key.codes if self.kept_mask is None else key.codes[self.kept_mask])
        is_shared = (counts > 1)[key.codes]
        shared_key = key.restrict(is_shared)
        row_index = GroupIndex(is_shared, 2, len(is_shared), self.context)
        source = TableSource(self.table, self.context, shared_key.codes, shared_key.n_levels)
        row_index.select_positions(source, *row_index.get_positions(0))
        products = _sum_row_products(source, pass_spec)
        row_index.select_positions(source, *row_index.get_positions(1))
        shared_products = sum_window_products(source.compute_sums(pass_spec).output, 1, self.context)
        return add_double_double_matrices(products, shared_products)


def _sum_row_products(source: TableSource, pass_spec: PassSpec) -> Floats:
    """The copies that a frequency weight stands for share their level, so their scores add before squaring."""
    row_spec = pass_spec._replace(kind=ReductionKind.SANDWICH, needs_matrix=True, has_frequency_weights=False)
    return get_meat_parts(source.compute_sums(row_spec), row_spec)
