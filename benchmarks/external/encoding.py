"""Arguments of external peers as JSON nodes that refer to raw array files, which Python and R both read."""

import math
from pathlib import Path
from typing import Any

import narwhals as nw
import numpy as np
from scipy import sparse

type Node = dict[str, Any]

R_INTEGER_LIMIT = 2**31 - 1


class Encoder:
    """Writes arrays into `directory`. With `for_r`, they are converted to R's types and column-major order."""

    def __init__(self, directory: Path, for_r: bool) -> None:
        self.directory = directory
        self.for_r = for_r
        self.file_count = 0

    def encode_value(self, value: Any) -> Node:
        match value:
            case np.generic():
                return self.encode_value(value.item())
            case float() if not math.isfinite(value):  # JSON has no literal for these
                return {"type": "nonfinite", "value": str(value)}
            case None | bool() | int() | float() | str():
                return {"type": "scalar", "value": value}
            case dict():
                return {"type": "dict", "items": {key: self.encode_value(v) for key, v in value.items()}}
            case list() | tuple():
                return {"type": "list", "items": [self.encode_value(item) for item in value]}
            case np.ndarray():
                return self._encode_array(value)
        if sparse.issparse(value):
            return self._encode_sparse(value)
        if isinstance(table := nw.from_native(value, eager_only=True, pass_through=True), nw.DataFrame):
            columns = {name: self._encode_column(table[name]) for name in table.columns}
            return {"type": "table", "library": table.implementation.value, "items": columns}
        raise TypeError(f"cannot send a value of type {type(value).__name__} to an external peer")

    def _encode_array(self, array: np.ndarray) -> Node:
        if array.dtype.kind not in "biuf":
            raise TypeError(f"cannot send an array of dtype {array.dtype} to an external peer")
        if self.for_r:
            is_integer = array.dtype.kind != "f" and (
                not array.size or max(-int(array.min()), int(array.max())) <= R_INTEGER_LIMIT
            )
            array = np.asarray(array, np.int32 if is_integer else float, order="F")
        self.file_count += 1
        path = self.directory / f"{self.file_count}.bin"
        order = "F" if array.flags.fnc else "C"
        array.ravel(order).tofile(path)
        node = {"type": "array", "file": str(path), "dtype": array.dtype.name, "shape": array.shape}
        # Some cases measure the cost of a strided layout, which the peer must therefore get too.
        is_strided = not array.flags.forc and min(array.strides) > 0
        return node | {"order": order, "strides": array.strides if is_strided else None}

    def _encode_sparse(self, matrix: Any) -> Node:
        if self.for_r or matrix.format != "csr":
            matrix = matrix.tocsc()
        parts = {name: self._encode_array(getattr(matrix, name)) for name in ("data", "indices", "indptr")}
        return {"type": "sparse", "format": matrix.format, "shape": matrix.shape, "items": parts}

    def _encode_column(self, column: nw.Series) -> Node:
        if column.dtype.is_numeric() or column.dtype == nw.Boolean:
            return self._encode_array(column.to_numpy())
        column = column.to_pandas()
        kind = "categorical" if column.dtype == "category" else "strings"
        factor = column.astype("category").cat
        codes = self._encode_array(factor.codes.to_numpy())  # -1 is a missing value
        return {"type": kind, "codes": codes, "levels": factor.categories.tolist()}
