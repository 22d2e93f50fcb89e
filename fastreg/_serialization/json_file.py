"""The JSON document of a saved result: its envelope, checksum and number encoding."""

import hashlib
import io
import json
import os
from typing import Any, Literal, get_args

import numpy as np

from fastreg._serialization.json_reader import CorruptFileError, JsonReader
from fastreg._utils.atomic_write import open_atomically
lazy from fastreg._serialization.array_archive import read_archive, write_archive

type DocumentKind = Literal["fit", "accumulator", "grouped", "rolling", "scan", "path"]

# The newest version. A file gets the oldest version whose readers give it the right meaning.
FORMAT_VERSION = 2
_DOCUMENT_KINDS: tuple[DocumentKind, ...] = get_args(DocumentKind.__value__)
_ARCHIVE_MAGIC = b"PK"


def write_document(
    path: str | os.PathLike[str], kind: DocumentKind, content: dict[str, Any], min_version: int = 1
) -> None:
    """Replace the file at `path` atomically, so that a failure leaves the existing file unchanged.

    If `content` holds NumPy arrays, the file is an archive of those and of the JSON that refers to them.
    """
    arrays: dict[str, np.ndarray] = {}

    def store_array(array: np.ndarray) -> dict[str, str]:
        name = f"{len(arrays)}.npy"
        arrays[name] = array
        return {"npy": name}

    content = json.loads(json.dumps(content, default=store_array))
    document = {
        "format": "fastreg",
        "version": max(min_version, content.get("schema", {}).get("min_version", 1), 2 if arrays else 1),
        "kind": kind,
        "sha256": compute_checksum(content),
    }
    text = json.dumps(document | {"content": content}, allow_nan=False) + "\n"
    with open_atomically(path) as file:
        if arrays:
            write_archive(file, text.encode("ascii"), arrays)
        else:
            file.write(text.encode("ascii"))


def read_document(path: str | os.PathLike[str]) -> tuple[DocumentKind, JsonReader]:
    """The kind and the content of a file. The caller prefixes the message of a ValueError with `path`."""
    with open(path, "rb") as file:
        if file.peek().startswith(_ARCHIVE_MAGIC):
            text, arrays = read_archive(file if file.seekable() else io.BytesIO(file.read()))
        else:
            text, arrays = file.read(), {}
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CorruptFileError(f"it is not valid JSON ({error}), so it may not be a fastreg file") from error
    if not isinstance(document, dict) or document.get("format") != "fastreg":
        raise ValueError("is not a fit or an accumulator, or any other result that fastreg saved")
    envelope = JsonReader(document, arrays=arrays)
    version = envelope.read_typed("version", int)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"has format version {version}, which is newer than the version {FORMAT_VERSION} that this "
            "fastreg reads; upgrade fastreg"
        )
    envelope.check_field(version >= 1, "version", "at least 1")
    content = envelope.read_object("content")
    try:
        is_checksum_valid = envelope.read_typed("sha256", str) == compute_checksum(content.values)
    except RecursionError:
        is_checksum_valid = False
    if not is_checksum_valid:
        raise CorruptFileError("its content does not match its checksum")
    return envelope.read_choice("kind", _DOCUMENT_KINDS), content


def compute_checksum(content: Any) -> str:
    """The SHA-256 of `content` in canonical form, independent of the file's indentation and key order."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def serialize_numbers(values: Any) -> Any:
    """A number or array as JSON values that round-trip exactly. NaN and infinity become strings."""
    if values is None:
        return None
    array = np.asarray(values, np.float64)
    if np.isfinite(array).all():
        return array.tolist()
    if array.ndim:
        return [serialize_numbers(item) for item in array]
    return "-" * bool(np.signbit(array)) + ("NaN" if np.isnan(array) else "Infinity")
