"""A pass over Dask collections: one task for each partition, and a tree of merges on the workers."""

from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from math import isnan
from typing import Any
from uuid import uuid4

import dask
import numpy as np
from dask.base import get_scheduler
from dask.callbacks import Callback
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from fastreg._columns.data_arguments import DataArguments
from fastreg._design.auxiliary_columns import check_row_count
from fastreg._streaming.dask_graph import build_collection_graph
from fastreg._streaming.level_count import PossibleIdError
from fastreg._streaming.local_stream import PartialResult, count_rows, get_per_row_arguments, slice_rows
from fastreg._utils.optional_imports import import_optional_dependency, is_library_instance
from fastreg._utils.progress import open_progress_bar

# The number of partial results that one merge task takes, which bounds its memory and keeps the tree shallow.
_MERGE_FAN_IN = 16

# The name of the argument that a block belongs to, and the start and stop of the rows to take from it.
type _BlockSlice = tuple[str, int, int | None]


class DaskStream:
    """The partitions of `source` supply `stream_argument`, and the other arguments are sliced to match."""

    # The scheduler already runs one task on each of its threads.
    threads: int | None = 1

    def __init__(
        self,
        source: Any,
        stream_argument: str,
        other_arguments: DataArguments,
        progress: bool,
        is_ordered: bool,
    ) -> None:
        self.stream_argument, self.progress = stream_argument, progress
        per_row_arguments = {stream_argument: source} | get_per_row_arguments(other_arguments)
        self.other_arguments = other_arguments._replace(**dict.fromkeys(per_row_arguments))
        self.in_memory_arguments = {
            name: value for name, value in per_row_arguments.items() if not dask.is_dask_collection(value)
        }
        self.graph, collections, self.has_rounding_noise = build_collection_graph(
            {
                name: value
                for name, value in per_row_arguments.items()
                if name not in self.in_memory_arguments
            },
            [*self.in_memory_arguments, *["the result"] * is_ordered],
        )
        self.compute_graph: Any = get_scheduler(collections=list(collections.values()))
        self.block_keys = {name: list(flatten(value.__dask_keys__())) for name, value in collections.items()}
        # The first row of each block and then the row count, for the collections whose lengths are known.
        self.row_bounds = {
            name: list(accumulate(value.chunks[0], initial=0))
            for name, value in collections.items()
            if hasattr(value, "chunks") and not isnan(value.shape[0])
        }
        # Counting rows takes a pass, so equal numbers of blocks are assumed to align until a task fails.
        if (
            self._has_known_lengths()
            or self.in_memory_arguments
            or len(set(map(len, self.block_keys.values()))) > 1
        ):
            self._compute_row_bounds()

    def map_reduce[T: PartialResult](
        self, task: Callable[[DataArguments, int], T], result_type: type[T]
    ) -> T:
        total = self._run_pass(task, result_type)
        if (
            isinstance(total, Exception)
            and not isinstance(total, PossibleIdError)
            and not self._has_known_lengths()
        ):
            # Known lengths either align the blocks or give the error its row index in the whole stream.
            self._compute_row_bounds()
            total = self._run_pass(task, result_type)
        if isinstance(total, Exception):
            raise total
        return total

    def _has_known_lengths(self) -> bool:
        return len(self.row_bounds) == len(self.block_keys)

    def _compute_row_bounds(self) -> None:
        token = f"fastreg-rows-{uuid4().hex}"
        unknown_length_names = [name for name in self.block_keys if name not in self.row_bounds]
        tasks = [
            [Task((token, name, i), count_rows, TaskRef(key)) for i, key in enumerate(self.block_keys[name])]
            for name in unknown_length_names
        ]
        if unknown_length_names:
            graph = HighLevelGraph.merge(self.graph, {task.key: task for group in tasks for task in group})
            lengths = self.compute_graph(graph, [[task.key for task in group] for group in tasks])
            self.row_bounds |= {
                name: [0, *accumulate(counts)]
                for name, counts in zip(unknown_length_names, lengths, strict=True)
            }
        row_counts = {name: bounds[-1] for name, bounds in self.row_bounds.items()}
        row_counts |= {name: count_rows(value) for name, value in self.in_memory_arguments.items()}
        for name, n_rows in row_counts.items():
            check_row_count(name, n_rows, row_counts[self.stream_argument])

    def _run_pass[T: PartialResult](
        self, task: Callable[[DataArguments, int], T], result_type: type[T]
    ) -> T | Exception:
        token = uuid4().hex
        tasks: dict[Any, Task] = {}
        leaves = [(f"fastreg-pass-{token}", i) for i in range(len(self.block_keys[self.stream_argument]))]
        for i, key in enumerate(leaves):
            other_arguments, first_row, blocks = self._plan_partition(i)
            slices = [block_slice for _, block_slice in blocks]
            map_partition = partial(_map_partition, task, result_type, other_arguments, first_row, slices)
            tasks[key] = Task(key, map_partition, *[TaskRef(block) for block, _ in blocks])
        level, depth = leaves, 0
        while len(level) > 1:
            groups = [level[start : start + _MERGE_FAN_IN] for start in range(0, len(level), _MERGE_FAN_IN)]
            depth += 1
            level = [(f"fastreg-merge{depth}-{token}", i) for i in range(len(groups))]
            for key, group in zip(level, groups, strict=True):
                tasks[key] = Task(key, partial(_merge_results, result_type), *map(TaskRef, group))
        graph = HighLevelGraph.merge(self.graph, tasks)
        return (
            self._compute_with_progress(graph, leaves, level[0])
            if self.progress
            else self.compute_graph(graph, level[0])
        )

    def _plan_partition(self, index: int) -> tuple[DataArguments, int, list[tuple[Any, _BlockSlice]]]:
        """Return the in-memory arguments of partition `index`, its first row, and the blocks to read."""
        blocks: list[tuple[Any, _BlockSlice]]
        if not self._has_known_lengths():
            blocks = [(keys[index], (name, 0, None)) for name, keys in self.block_keys.items()]
            return self.other_arguments, 0, blocks
        start, stop = self.row_bounds[self.stream_argument][index : index + 2]
        blocks = []
        for name, bounds in self.row_bounds.items():
            first_block = bisect_right(bounds, start) - 1
            stop_block = bisect_right(bounds, stop - 1)
            for key, (block_start, block_stop) in zip(
                self.block_keys[name][first_block:stop_block],
                pairwise(bounds[first_block : stop_block + 1]),
                strict=False,
            ):
                overlap_start, overlap_stop = max(start, block_start), min(stop, block_stop)
                if overlap_start < overlap_stop:
                    blocks.append((key, (name, overlap_start - block_start, overlap_stop - block_start)))
        in_memory_slices = {
            name: slice_rows(value, start, stop) for name, value in self.in_memory_arguments.items()
        }
        return self.other_arguments._replace(**in_memory_slices), start, blocks

    def _compute_with_progress(self, graph: HighLevelGraph, leaves: list[Any], root: Any) -> Any:
        with open_progress_bar(True, len(leaves), "partition") as advance:
            client: Any = getattr(self.compute_graph, "__self__", None)
            if is_library_instance(client, "distributed", "Client"):
                *futures, result = self.compute_graph(graph, [*leaves, root], sync=False)
                for _ in import_optional_dependency("distributed", "A cluster").as_completed(
                    futures, loop=client.loop
                ):
                    advance(1)
                return result.result()
            leaf_keys = set(leaves)
            with Callback(posttask=lambda key, *_: advance(key in leaf_keys)):
                return self.compute_graph(graph, root)


def _map_partition[T: PartialResult](
    task: Callable[[DataArguments, int], T],
    result_type: type[T],
    other_arguments: DataArguments,
    first_row: int,
    block_slices: list[_BlockSlice],
    *blocks: Any,
) -> T | Exception:
    """Input errors are returned, so that the lowest partition's error is raised in any execution order."""
    blocks_by_argument: dict[str, list[Any]] = {}
    for (name, start, stop), block in zip(block_slices, blocks, strict=True):
        blocks_by_argument.setdefault(name, []).append(
            block if stop is None else slice_rows(block, start, stop)
        )
    if not any(count_rows(block) for group in blocks_by_argument.values() for block in group):
        return result_type()
    try:
        arguments = {name: _concatenate_blocks(group) for name, group in blocks_by_argument.items()}
        return task(other_arguments._replace(**arguments), first_row)
    except (TypeError, ValueError) as error:
        return error.with_traceback(None)


def _concatenate_blocks(blocks: list[Any]) -> Any:
    if len(blocks) == 1:
        return blocks[0]
    if is_library_instance(blocks[0], "pandas", "Series", "DataFrame"):
        return import_optional_dependency("pandas", "A Dask DataFrame").concat(blocks)
    return (np.ma if any(map(np.ma.isMaskedArray, blocks)) else np).concatenate(blocks)


def _merge_results[T: PartialResult](result_type: type[T], *parts: T | Exception) -> T | Exception:
    """Must not mutate `parts`, since Dask may rerun this task after losing a worker."""
    total = result_type()
    for part in parts:
        if isinstance(part, Exception):
            return part
        try:
            total.merge_from(part)
        except ValueError as error:
            return error
    return total
