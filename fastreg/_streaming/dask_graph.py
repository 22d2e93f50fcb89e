"""One task graph for the Dask collections of a fit, in which their rows stay aligned."""

from collections.abc import Mapping
from math import isnan
from typing import Any, NamedTuple

import dask
from dask.core import flatten, get_dependencies
from dask.highlevelgraph import HighLevelGraph

from fastreg._utils.optional_imports import import_optional_dependency

# Disk and peer-to-peer shuffles append rows in the order in which tasks finish, and then wait at a barrier
# task. Task-based shuffles are deterministic, and have no barrier.
_BARRIER_PREFIXES = ("barrier-", "shuffle-barrier-")


class CollectionGraph(NamedTuple):
    """`collections` maps each argument name to a collection whose blocks hold whole rows and are in `graph`."""

    graph: HighLevelGraph
    collections: dict[str, Any]
    has_shuffle: bool


def build_collection_graph(collections: dict[str, Any], in_memory_names: list[str]) -> CollectionGraph:
    """Optimise and merge the graphs of `collections`, keeping their annotations.

    Raises ValueError unless their rows match each other and the arguments `in_memory_names` by position.
    """
    arrays = {name: _merge_column_blocks(name, c) for name, c in collections.items() if hasattr(c, "chunks")}
    frames = {name: value for name, value in collections.items() if name not in arrays}
    # The optimiser pushes each column selection below a shuffle, which turns one shared shuffle into several.
    for prepare_frame in (lambda frame: frame.optimize(), _lower_frame):
        prepared = {name: prepare_frame(frame) for name, frame in frames.items()} | arrays
        graphs = {name: prepared[name].__dask_graph__() for name in collections}
        shuffles = {name: _find_unordered_shuffles(graph) for name, graph in graphs.items()}
        if len(set(shuffles.values())) == 1:
            break
    if in_memory_names or len(set(shuffles.values())) > 1:
        for name in filter(shuffles.get, shuffles):
            if name in arrays or not _is_sorted_by_unique_key(collections[name]):
                other_name = next((n for n in shuffles if shuffles[n] != shuffles[name]), None)
                raise _make_alignment_error(name, other_name or in_memory_names[0])
    array_graphs = [_optimize_arrays(list(arrays.values()))] if arrays else []
    graph = HighLevelGraph.merge(*[graphs[name] for name in frames], *array_graphs)
    return CollectionGraph(graph, prepared, any(shuffles.values()))


def _merge_column_blocks(argument_name: str, array: Any) -> Any:
    if array.ndim not in (1, 2):
        raise ValueError(f"{argument_name} must have 1 or 2 dimensions, but its shape is {array.shape}")
    if array.ndim == 1 or array.numblocks[1] == 1:
        return array
    return (array.copy().compute_chunk_sizes() if isnan(array.shape[1]) else array).rechunk({1: -1})


def _lower_frame(frame: Any) -> Any:
    """The executable form of `frame`, without the rewrites that depend on which columns are selected."""
    dataframe = import_optional_dependency("dask.dataframe", "A Dask DataFrame")
    return dataframe.dask_expr.new_collection(frame.expr.lower_completely())


def _optimize_arrays(arrays: list[Any]) -> Mapping[Any, Any]:
    """One graph for `arrays`, so that they share common tasks. `dask.optimize` would drop its annotations."""
    graph = HighLevelGraph.merge(*[array.__dask_graph__() for array in arrays])
    keys = list(flatten([array.__dask_keys__() for array in arrays]))
    # Annotations belong to layers, which the fusion of individual tasks discards.
    is_annotated = any(layer.annotations for layer in graph.layers.values())
    with dask.config.set({"optimization.fuse.active": False} if is_annotated else {}):
        optimized: Mapping[Any, Any] = arrays[0].__dask_optimize__(graph, keys)
    return optimized


def _find_unordered_shuffles(graph: Mapping[Any, Any]) -> frozenset[str]:
    """The output names of the shuffles in `graph` whose row order differs between executions."""
    barriers = {key for key in graph if _get_key_name(key).startswith(_BARRIER_PREFIXES)}
    if not barriers:
        return frozenset()
    tasks = dict(graph)
    return frozenset(_get_key_name(key) for key in tasks if barriers & get_dependencies(tasks, key))


def _get_key_name(key: Any) -> str:
    return str(key[0] if isinstance(key, tuple) else key)


def _is_sorted_by_unique_key(frame: Any) -> bool:
    """Whether `frame` derives row by row from a sort without ties, which takes one pass to verify."""
    dask_expr = import_optional_dependency("dask.dataframe", "A Dask DataFrame").dask_expr
    expression = frame.expr
    while (operation := type(expression).__name__) not in ("SortValues", "SetIndex"):
        if operation not in ("Projection", "Assign", "Filter", "AsType", "ResetIndex", "RenameFrame"):
            return False
        expression = expression.frame
    key_names = expression.by if operation == "SortValues" else None
    partitions = dask_expr.new_collection(expression)
    return not partitions.map_partitions(_mark_ties, key_names, meta=(None, bool)).any().compute()


def _mark_ties(partition: Any, key_names: list[Any] | None) -> Any:
    """A sort sends equal keys to the same partition. If `key_names` is None, the key is the index."""
    return (partition.index.to_frame() if key_names is None else partition[key_names]).duplicated()


def _make_alignment_error(shuffled_name: str, other_name: str) -> ValueError:
    return ValueError(
        f"the row order of {shuffled_name} is undefined, because it comes from a Dask shuffle (a merge, sort or "
        f"set_index) that {other_name} does not share, so their rows cannot be matched; make both columns of "
        "one DataFrame and pass it as data=, or persist() the DataFrame before selecting from it"
    )
