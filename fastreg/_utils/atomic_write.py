"""Replace a file's content so that a failure or a crash leaves either the old content or the new."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from uuid import uuid4


@contextmanager
def open_atomically(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A binary file that replaces `path` if the block succeeds.

    Symbolic links are followed, and an existing file keeps its owner, group and mode.
    """
    try:
        status = os.stat(path)
    except FileNotFoundError:
        status = None
    if status is not None and not stat.S_ISREG(status.st_mode):
        # Renaming would delete a FIFO or a device, and neither has content to preserve.
        with open(path, "wb") as file:
            yield file
        return
    target_path = Path(os.path.realpath(path))
    temporary_path = target_path.with_name(f".fastreg-{uuid4().hex}.tmp")
    try:
        with temporary_path.open("xb") as file:
            if status is not None:
                _copy_permissions(status, file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, target_path)
        _sync_directory(target_path.parent)
    except OSError as error:
        error.filename = os.fspath(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def _copy_permissions(status: os.stat_result, descriptor: int) -> None:
    if os.name == "posix":
        # Only root may give a file away, but any member of the group may set that. A user namespace or a
        # network file system may allow neither.
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.fchown(descriptor, owner, group)
    os.fchmod(descriptor, stat.S_IMODE(status.st_mode))


def _sync_directory(directory: Path) -> None:
    """Make the rename durable. Windows, some file systems and a directory without read permission cannot."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
