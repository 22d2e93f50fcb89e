"""The cluster keys or the periods of each group, as codes that start from 0 within it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg._batch.group_clusters import GroupClusters
from fastreg._design.dataset import Dataset
from fastreg._design.key_columns import KeyColumn, Keys, combine_keys, make_numbered_key
from fastreg._engine.group_index import GroupIndex
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._model.covariance_types import CovarianceSpec
lazy from fastreg._design.periods import number_rows, sort_periods
lazy from fastreg._inference.hac import compute_default_max_lag


class GroupKeys:
    """`codes` has each row's cell within its group: its cluster, its combination of clusters, or its period.

    For each group, `counts` has the number of cells, and `min_counts` the fewest levels of any key. For HAC,
    the periods are in chronological order, and `windows` has each group's max_lag + 1.
    """

    def __init__(
        self,
        dataset: Dataset,
        covariance: CovarianceSpec,
        group_codes: NDArray[Any],
        group_index: GroupIndex,
        context: ExecutionContext,
    ) -> None:
        table, self.keys = dataset.table, dataset.keys
        self.windows: NDArray[np.intp] | None = None
        self.is_multiway = len(self.keys.clusters) > 1

        def number_in_groups(key: KeyColumn) -> GroupClusters:
            return GroupClusters(table, group_index, key.codes, key.n_levels, context)

        if len(self.keys.clusters) == 1:
            cells = number_in_groups(self.keys.clusters[0])
            self.codes, self.counts, self.min_counts = cells.codes, cells.counts, cells.counts
            return
        kept_mask = table.compute_active_mask() & (group_codes < group_index.n_groups)
        if not self.is_multiway:
            time = self.keys.time
            self.keys = Keys(time=number_rows(table.n_rows, None) if time is None else sort_periods(time))
        cells = number_in_groups(combine_keys(self.keys.list_score_keys(), kept_mask))
        self.codes, self.counts = cells.codes, cells.counts
        self.min_counts = np.min(
            [self.counts, *(number_in_groups(key).counts for key in self.keys.clusters)], axis=0
        )
        # The cells of all groups in sequence, with one row of each.
        self.starts = np.r_[0, self.counts.cumsum()]
        rows = np.flatnonzero(kept_mask)
        row_cells = self.starts[group_codes[rows]] + self.codes[rows]
        self.cell_rows = np.empty(self.starts[-1], np.intp)
        self.cell_rows[row_cells] = rows
        if (periods := self.keys.time) is None:
            return
        order = np.argsort(
            group_codes[self.cell_rows] * periods.n_levels + periods.codes[self.cell_rows], kind="stable"
        )
        self.cell_rows = self.cell_rows[order]
        ranks = np.empty(len(order), np.int32)
        ranks[order] = np.arange(len(order)) - np.repeat(self.starts[:-1], self.counts)
        self.codes[rows] = ranks[row_cells]
        lengths, length_codes = np.unique(self.counts, return_inverse=True)
        max_lags = [
            compute_default_max_lag(n) if covariance.max_lag is None else covariance.max_lag
            for n in lengths.tolist()
        ]
        self.windows = 1 + np.array(max_lags, np.intp)[length_codes]

    def select_group(self, group: int) -> Keys[KeyColumn]:
        """The keys of `group`, with an entry for each of its cells. One cluster key needs only its count."""
        if len(self.keys.clusters) == 1:
            return self.keys
        rows = self.cell_rows[self.starts[group] : self.starts[group + 1]]

        def select_rows(_: str, key: KeyColumn) -> KeyColumn:
            levels, codes = np.unique(key.codes[rows], return_inverse=True)
            return make_numbered_key(key.name, codes.astype(np.int32), len(levels))

        return self.keys.transform(select_rows)
