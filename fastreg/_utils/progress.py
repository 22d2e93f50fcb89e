"""The optional progress bar of long computations."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from fastreg._utils.optional_imports import import_optional_dependency

type ProgressCallback = Callable[[int], object]
_DISABLED_PROGRESS_BAR = nullcontext(lambda n_units: None)


def open_progress_bar(
    is_enabled: bool, total: int | None, unit: str
) -> AbstractContextManager[ProgressCallback]:
    """Yield a callback that advances the bar by a number of units. It is a no-op unless `is_enabled`."""
    return _open_tqdm_bar(total, unit) if is_enabled else _DISABLED_PROGRESS_BAR


@contextmanager
def _open_tqdm_bar(total: int | None, unit: str) -> Iterator[ProgressCallback]:
    with import_optional_dependency("tqdm.auto", "progress=True").tqdm(
        total=total, unit=unit, unit_scale=True
    ) as bar:
        yield bar.update
