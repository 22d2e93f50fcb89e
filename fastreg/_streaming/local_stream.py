"""Map-reduce over chunks that this process reads in sequence, and the protocol of every stream."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol, Self

from fastreg._columns.data_arguments import DataArguments
from fastreg._columns.frame_adapters import as_frame
from fastreg._design.auxiliary_columns import check_row_count, is_name_list
from fastreg._design.key_arguments import is_key_name_list
from fastreg._streaming.chunk_coalescing import coalesce_short_chunks
from fastreg._utils.progress import open_progress_bar

AUXILIARY_ARGUMENTS = ("y", "weights", "offset", "clusters", "time", "absorb", "endogenous", "instruments")
_MAX_CHUNK_ITEMS = 4  # X, y, weights and offset


class PartialResult(Protocol):
    """The result for some chunks. A new instance represents no rows. Merging does not mutate `other`."""

    def merge_from(self, other: Self) -> None: ...


class ChunkStream(Protocol):
    """`threads` is the default number of threads for one chunk.

    `has_rounding_noise` means that the source may sum its values in a different order in each pass.
    """

    threads: int | None
    has_rounding_noise: bool

    def map_reduce[T: PartialResult](
        self, task: Callable[[DataArguments, int], T], result_type: type[T]
    ) -> T:
        """Merge the results of task(chunk, first_row) over all non-empty chunks."""
        ...


class LocalStream:
    """`make_chunks` supplies `stream_argument`. Other arguments that cover all rows are sliced to match."""

    threads: int | None = None

    def __init__(
        self,
        make_chunks: Callable[[], Iterable[Any]],
        stream_argument: str,
        other_arguments: DataArguments,
        progress: bool,
        has_rounding_noise: bool = False,
    ) -> None:
        self.has_rounding_noise = has_rounding_noise
        self.make_chunks, self.progress = make_chunks, progress
        self.stream_argument, self.other_arguments = stream_argument, other_arguments
        self.per_row_arguments = get_per_row_arguments(other_arguments)
        self.n_rows: int | None = None

    def map_reduce[T: PartialResult](
        self, task: Callable[[DataArguments, int], T], result_type: type[T]
    ) -> T:
        total, first_row = result_type(), 0
        with open_progress_bar(self.progress, self.n_rows, "row") as advance:
            for chunk in self._iterate_chunks():
                n_rows = count_rows(getattr(chunk, self.stream_argument))
                if self.per_row_arguments:
                    chunk = chunk._replace(**self._slice_per_row_arguments(first_row, first_row + n_rows))
                if n_rows or any(map(count_rows, get_per_row_arguments(chunk).values())):
                    total.merge_from(task(chunk, first_row))
                first_row += n_rows
                advance(n_rows)
        if self.n_rows is None:
            for name, value in self.per_row_arguments.items():
                check_row_count(name, count_rows(value), first_row)
        self.n_rows = first_row
        return total

    def _iterate_chunks(self) -> Iterator[DataArguments]:
        chunks = self.make_chunks()
        if not isinstance(chunks, Iterable):
            raise TypeError(f"Chunks(make_chunks) must yield chunks, but make_chunks returned {chunks!r:.60}")
        for chunk in coalesce_short_chunks(chunks):
            # A list is the rows of X, unless it starts with a whole matrix or table.
            is_argument_list = isinstance(chunk, list) and chunk and len(getattr(chunk[0], "shape", ())) == 2
            if self.stream_argument == "data" or not (is_argument_list or isinstance(chunk, tuple)):
                if self.stream_argument == "data" and as_frame(chunk, "data") is None:
                    raise TypeError(f"as data=, Chunks must yield tables, not {type(chunk).__name__}")
                yield self.other_arguments._replace(**{self.stream_argument: chunk})
                continue
            if not 1 <= len(chunk) <= _MAX_CHUNK_ITEMS:
                raise ValueError(
                    f"a tuple chunk must have 1 to {_MAX_CHUNK_ITEMS} items (X, y, weights, offset), "
                    f"got {len(chunk)}"
                )
            auxiliary = {
                name: item
                for name, item in zip(AUXILIARY_ARGUMENTS, chunk[1:], strict=False)
                if item is not None
            }
            for name in auxiliary:
                if getattr(self.other_arguments, name) is not None:
                    raise ValueError(f"{name} is both in the chunks and an argument; give it once")
            yield self.other_arguments._replace(X=chunk[0], **auxiliary)

    def _slice_per_row_arguments(self, start: int, stop: int) -> dict[str, Any]:
        for name, value in self.per_row_arguments.items():
            if (n_rows := count_rows(value)) < stop:
                raise ValueError(f"{name} has {n_rows} rows, but the chunks have at least {stop}")
        return {name: slice_rows(value, start, stop) for name, value in self.per_row_arguments.items()}


def get_per_row_arguments(chunk: DataArguments) -> dict[str, Any]:
    """The auxiliary arguments that have a value for each row: not None, a scalar or column names."""
    arguments = {name: value for name in AUXILIARY_ARGUMENTS if _is_sized(value := getattr(chunk, name))}
    for name in ("y", "endogenous", "instruments"):
        if is_name_list(getattr(chunk, name)):
            del arguments[name]
    for name in ("clusters", "time", "absorb"):
        if is_key_name_list(getattr(chunk, name)):
            del arguments[name]
    return arguments


def _is_sized(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str) and getattr(value, "ndim", 1) > 0


def count_rows(value: Any) -> int:
    if shape := getattr(value, "shape", None):
        return int(shape[0])
    if (frame := as_frame(value, "a chunk")) is not None:
        frame.select_columns(frame.names)
        return frame.n_rows
    if not _is_sized(value):
        raise TypeError(f"a chunk must hold arrays or tables, not {type(value).__name__}")
    return len(value)


def slice_rows(value: Any, start: int, stop: int | None) -> Any:
    if isinstance(value, Mapping):
        return {name: slice_rows(column, start, stop) for name, column in value.items()}
    return getattr(value, "iloc", value)[start:stop]
