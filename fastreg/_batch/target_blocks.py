"""Fit the groups or windows of many targets in blocks, so that time and memory are linear in their number."""

from collections.abc import Callable

import numpy as np

from fastreg._batch.result_buffer import BatchResultBuffer
from fastreg._design.dataset import Dataset
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._model.specification import ModelSpec
lazy from fastreg._solvers.column_subsets import SubsetFactory
lazy from fastreg._solvers.in_memory_problem import InMemoryProblem

# For p columns and k targets, a Gram matrix has (p + k)^2 / k entries for each target, which is least at k = p.
# A larger block shares the factorisation and the loading of X among more targets.
_MAX_BLOCK_TARGETS = 32
_BLOCK_TARGETS_PER_COLUMN = 2


def fit_target_blocks(
    dataset: Dataset,
    spec: ModelSpec,
    context: ExecutionContext,
    fit_block: Callable[[Dataset], BatchResultBuffer],
) -> BatchResultBuffer:
    """Join the results of `fit_block` for datasets that have the same active rows and some of the targets."""
    width, n_targets = dataset.table.width, dataset.table.n_targets
    n_blocks = -(-n_targets // max(_MAX_BLOCK_TARGETS, _BLOCK_TARGETS_PER_COLUMN * width))
    if n_blocks <= 1:
        return fit_block(dataset)
    factory, joined = SubsetFactory(InMemoryProblem(dataset, context)), None
    for targets in np.array_split(np.arange(n_targets), n_blocks):
        try:
            results = fit_block(factory.create_subset(np.arange(1 + width), targets).dataset)
        except ValueError:
            # Only the full dataset names an invalid target correctly.
            try:
                dataset.check_values()
            except ValueError as error:
                raise error from None
            raise
        fields = results.fields
        if joined is None:
            joined = BatchResultBuffer(len(fields["codes"]), width, n_targets, spec)
            for name, values in fields.items():
                if values.ndim == 1:
                    joined.fields.setdefault(name, values)[:] = values
        joined.create_record_list().add_block(results.collect_records(), int(targets[0]))
        for name, values in fields.items():
            joined_values = joined.fields[name]
            if values.ndim > 1:
                joined_values[..., targets[0] : targets[-1] + 1] = values
            else:
                # A failure in any block prevails: a negative or a higher status code, or a NaN.
                lowest = np.minimum(joined_values, values)
                joined_values[:] = np.where(lowest < 0, lowest, np.maximum(joined_values, values))
    assert joined is not None
    return joined
