"""The ZIP container of a document whose arrays are too large for JSON. `numpy.load` opens it too."""

import zipfile
import zlib
from tokenize import TokenError
from typing import IO

import numpy as np

from fastreg._serialization.json_reader import CorruptFileError

_DOCUMENT_MEMBER = "document.json"


def write_archive(file: IO[bytes], document: bytes, arrays: dict[str, np.ndarray]) -> None:
    """Members are not compressed, because estimates barely shrink, and have a fixed date."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_DOCUMENT_MEMBER), document)
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read_archive(file: IO[bytes]) -> tuple[bytes, dict[str, np.ndarray]]:
    """The document, and the read-only arrays by member name. `zipfile` checks the CRC-32 of each member."""
    try:
        with zipfile.ZipFile(file) as archive:
            names = [name for name in archive.namelist() if name.endswith(".npy")]
            return archive.read(_DOCUMENT_MEMBER), {name: _read_member(archive, name) for name in names}
    # A corrupt header fails in any of these ways, in `zipfile` or in NumPy's parser.
    except (
        zipfile.BadZipFile, zlib.error, TokenError, EOFError, KeyError, OSError, OverflowError, RuntimeError,
        SyntaxError, TypeError, ValueError,
    ) as error:  # fmt: skip
        raise CorruptFileError(f"it is not a valid fastreg archive ({error})") from error


def _read_member(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        array: np.ndarray = np.lib.format.read_array(member, allow_pickle=False)
        if member.read(1):
            raise ValueError(f"{name} is longer than its header states")
    array = array.astype(array.dtype.newbyteorder("="), order="C", copy=False)
    array.flags.writeable = False
    return array
