"""Open each kind of stream, and select only the columns that the fit needs."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import Any

from fastreg._columns.categorical import make_object_array
from fastreg._columns.data_arguments import DataArguments
from fastreg._columns.series_adapters import is_series
from fastreg._columns.stored_index import remove_index_columns
from fastreg._design.auxiliary_columns import collect_column_names
from fastreg._design.dataset_builder import resolve_named_input
from fastreg._design.instruments import list_term_columns, parse_named_terms
from fastreg._design.key_arguments import is_key_name_list, list_key_columns
from fastreg._formula.expression_evaluator import bind_expression
from fastreg._formula.expression_syntax import list_names, parse_expression
from fastreg._formula.parser import FormulaSpec
from fastreg._streaming.arrow_streams import ArrowStreamReader, find_unordered_operator, read_relation
from fastreg._streaming.local_stream import (
    AUXILIARY_ARGUMENTS,
    ChunkStream,
    LocalStream,
    get_per_row_arguments,
)
from fastreg._streaming.stream_types import get_stream_kind
from fastreg._utils.call_stack import read_caller_variables
from fastreg._utils.optional_imports import import_optional_dependency
lazy from fastreg._streaming.dask_stream import DaskStream
lazy from fastreg._streaming.parquet_reader import read_tables
lazy from fastreg._streaming.polars_plan import find_unordered_operation, has_float32_reductions

# The target size of a chunk if the source does not set one: 32 MB of float64.
_CHUNK_VALUES = 1 << 22
# Fewer rows would not amortise the cost per chunk. More would only add memory.
_MIN_CHUNK_ROWS = 1 << 12
_MAX_CHUNK_ROWS = 1 << 18


def open_stream(
    arguments: DataArguments,
    progress: bool,
    input_columns: Sequence[str] | None = None,
    is_reduction: bool = False,
) -> tuple[ChunkStream, dict[str, Any]]:
    """Return the stream, and the caller's variables that the formula uses, which Dask workers need.

    A caller that applies a fit to the stream X gives its `input_columns`. Only those are read, unless there are
    none. The order of the rows must then be defined, unless the caller's result `is_reduction` of them.
    """
    stream_argument = "X" if arguments.data is None else "data"
    source = getattr(arguments, stream_argument)
    if isinstance(source, str | PathLike):
        datasets = import_optional_dependency("pyarrow.dataset", "A Parquet path")
        source = datasets.dataset(source, format="parquet", partitioning="hive")
    other_arguments = _convert_key_lists(arguments)._replace(**{stream_argument: None})
    kind = get_stream_kind(source.__class__) or "memmap"
    for name in AUXILIARY_ARGUMENTS:
        value = getattr(other_arguments, name)
        if isinstance(value, Mapping) and any(get_stream_kind(column.__class__) for column in value.values()):
            raise TypeError(f"a dict given as {name} cannot hold streams; name them as columns of data=")
        auxiliary_kind = get_stream_kind(getattr(other_arguments, name).__class__)
        if auxiliary_kind is not None and not (auxiliary_kind.startswith("dask") and kind.startswith("dask")):
            raise TypeError(
                f"{name} cannot be a stream of its own; yield it with X, or name it as a column of data="
            )
    if kind == "chunks":
        return LocalStream(source.make_chunks, stream_argument, other_arguments, progress), {}
    if kind == "memmap":
        return LocalStream(
            partial(_iterate_array_chunks, source), stream_argument, other_arguments, progress
        ), {}
    is_ordered = input_columns is not None and not is_reduction
    if kind in ("dask array", "dask series"):
        if stream_argument == "data":
            raise TypeError(f"data must be a table, not a {kind}")
        return DaskStream(source, stream_argument, other_arguments, progress, is_ordered), {}
    if kind in ("arrow reader", "arrow stream"):
        source = ArrowStreamReader(source)
    names, other_arguments, caller_variables = _select_columns(
        source, kind, stream_argument, other_arguments, input_columns
    )
    if kind == "dask frame":
        return DaskStream(
            source[names], stream_argument, other_arguments, progress, is_ordered
        ), caller_variables
    if kind in ("polars", "duckdb"):
        matched_names = [*get_per_row_arguments(other_arguments), *["the result"] * is_ordered]
        _check_row_order(source, kind, stream_argument, matched_names)
    make_chunks = partial(_read_chunks, kind, source, names, _choose_chunk_rows(len(names)))
    has_rounding_noise = kind == "polars" and has_float32_reductions(source)
    return LocalStream(make_chunks, stream_argument, other_arguments, progress, has_rounding_noise), {}


def _select_columns(
    source: Any, kind: str, stream_argument: str, other_arguments: DataArguments,
    input_columns: Sequence[str] | None,
) -> tuple[list[Any], DataArguments, dict[str, Any]]:  # fmt: skip
    """Return the columns to read, the arguments for a chunk of them, and the formula's variables."""
    schema = source.schema if kind.startswith("arrow") else None
    names = list(
        source.collect_schema() if kind == "polars" else source.columns if schema is None else schema.names
    )
    text_names = tuple(map(str, names))
    data_columns = remove_index_columns(text_names, schema)
    if stream_argument == "data":
        formula_spec, names, caller_variables = _find_dependencies(other_arguments, names, data_columns)
        # The chunks lack the columns that the formula removes, so they get the parsed formula.
        return names, other_arguments._replace(X=formula_spec), caller_variables
    # If one is absent, the chunk keeps all the columns, which the error then lists.
    if input_columns and {*(used := collect_column_names(text_names, None, *input_columns))} <= {*text_names}:
        data_columns = tuple(used)
    return [name for name in names if str(name) in data_columns], other_arguments, {}


def _convert_key_lists(arguments: DataArguments) -> DataArguments:
    """Convert the lists that hold keys to types whose slices keep their meaning. Lists that remain are names."""
    converted: dict[str, Any] = {}
    for name in ("clusters", "time", "absorb"):
        value = getattr(arguments, name)
        if not (isinstance(value, list | tuple) and value):
            continue
        if isinstance(value[0], str) and not (arguments.data is not None and is_key_name_list(value)):
            converted[name] = make_object_array(value)
        elif all(getattr(item, "ndim", 0) == 1 or is_series(item) for item in value):
            converted[name] = {f"{name}{position}": column for position, column in enumerate(value)}
    return arguments._replace(**converted)


def _check_row_order(query: Any, kind: str, stream_argument: str, matched_names: list[str]) -> None:
    """Raise ValueError if `matched_names` would be matched by position with rows that have no defined order."""
    if not matched_names:
        return
    if kind == "polars":
        operation = find_unordered_operation(query)
        advice = "collect() the query, or set maintain_order in each join, group_by, unique and sort"
    else:
        operation, advice = find_unordered_operator(query), "or pass its to_arrow_table()"
    if operation is not None:
        raise ValueError(
            f"the row order of {stream_argument} is undefined after the {operation} in its query, so its rows "
            f"cannot be matched with those of {matched_names[0]}; name each argument as a column of data=, {advice}"
        )


def _find_dependencies(
    other_arguments: DataArguments, columns: Sequence[Any], data_columns: tuple[str, ...]
) -> tuple[FormulaSpec, list[Any], dict[str, Any]]:
    """Return the parsed X, and the `columns` and the caller's variables that `other_arguments` refer to."""
    X, y, _, weights, offset, clusters, time, absorb, *_ = other_arguments
    key_columns = list_key_columns([*map(str, columns)], clusters, time, absorb)
    auxiliary_arguments = weights, offset, *key_columns
    index_columns = {*map(str, columns)}.difference(data_columns)
    instrument_specs = parse_named_terms(other_arguments, [*map(str, columns)])
    excluded_columns = (*auxiliary_arguments, *index_columns, *list_term_columns(instrument_specs))
    frame, plan = resolve_named_input(X, y, dict.fromkeys(columns), excluded_columns)
    assert frame is not None and plan is not None
    frame.n_rows = -1
    used_columns = collect_column_names(frame.names, y, *auxiliary_arguments)
    referenced_names = set()
    instrument_variables = tuple(v for spec in instrument_specs.values() for v in spec.variables)
    for variable in plan.variables + plan.auxiliary_variables + instrument_variables:
        used_columns += (
            bind_expression(variable.name, frame).columns if variable.is_computed else [variable.name]
        )
        if variable.is_computed:
            referenced_names |= list_names(parse_expression(variable.name))
    positions = sorted(set(map(frame.get_column_position, used_columns)))
    return plan, [columns[i] for i in positions], read_caller_variables(referenced_names - {*used_columns})


def _choose_chunk_rows(n_columns: int) -> int:
    return min(max(_CHUNK_VALUES // max(n_columns, 1), _MIN_CHUNK_ROWS), _MAX_CHUNK_ROWS)


def _iterate_array_chunks(array: Any) -> Iterator[Any]:
    chunk_rows = _choose_chunk_rows(array[:1].size)
    return (array[start : start + chunk_rows] for start in range(0, len(array), chunk_rows))


def _read_chunks(kind: str, source: Any, names: list[str], chunk_rows: int) -> Iterator[Any]:
    if kind == "polars":
        columns = sys.modules["polars"].selectors.by_name(names)
        yield from source.select(columns).collect_batches(chunk_size=chunk_rows)
    elif kind == "duckdb":
        yield from read_relation(source, names, chunk_rows)
    elif kind == "arrow":
        yield from read_tables(source, names, chunk_rows)
    else:
        yield from source.read_tables(names, chunk_rows)
