"""Open the text files of a study, which PLINK allows to be compressed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO
lazy import gzip
lazy from compression import zstd

_OPENER_BY_SUFFIX: dict[str, Callable[[], Any]] = {
    ".gz": lambda: gzip.open,
    ".bgz": lambda: gzip.open,
    ".zst": lambda: zstd.open,
}
COMPRESSION_SUFFIXES = tuple(_OPENER_BY_SUFFIX)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open `path` as UTF-8, and decompress it if its suffix is one of `COMPRESSION_SUFFIXES`."""
    opener = _OPENER_BY_SUFFIX.get(path.suffix, lambda: open)()
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text ({error.reason}); save it as that, "
            "or end its name with .gz or .zst if it is compressed"
        ) from error


def get_format_suffix(path: Path) -> str:
    """Return the suffix that precedes any compression suffix: '.fam' for study.fam.gz."""
    return (path.with_suffix("") if path.suffix in COMPRESSION_SUFFIXES else path).suffix
