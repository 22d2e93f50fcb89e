"""Validation of SciPy sparse matrices and their conversion to CSR.

SciPy's conversions write out of bounds if an index is invalid, so the indices are validated first.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.arrays import REAL_KINDS
from fastreg._columns.column_reader import has_large_integers
from fastreg._columns.exact_numbers import check_integer_rounding, is_wide_integer
from fastreg._engine.table import CsrColumns


def is_sparse(value: Any) -> bool:
    """Whether `value` is a SciPy sparse matrix or array, without importing SciPy."""
    module = sys.modules.get("scipy.sparse")
    return module is not None and bool(module.issparse(value))


def read_sparse(matrix: Any, argument_name: str) -> CsrColumns:
    """A view of `matrix` if it is canonical CSR, and otherwise of a CSR copy."""
    if is_wide_integer(matrix.dtype):
        _check_sparse_rounding(matrix, argument_name)
    if matrix.format == "csr" and matrix.ndim == 2 and matrix.dtype.kind in REAL_KINDS:
        try:
            if len(matrix.indptr) == matrix.shape[0] + 1:
                return _view_csr(matrix)
        except ValueError:
            pass  # Unsorted or duplicate indices are valid; `to_csr` rejects the invalid ones.
    return _view_csr(to_csr(matrix, argument_name))


def _check_sparse_rounding(matrix: Any, argument_name: str) -> None:
    """The kernels do not shift sparse columns, so they round 64-bit integers."""
    if matrix.format in ("csr", "csc", "coo") and not has_large_integers(matrix.data):
        return
    columns = to_csr(matrix, argument_name).tocsc()
    # A column with an implicit zero varies by as much as its largest entry, so its rounding is negligible.
    for index in np.flatnonzero(np.diff(columns.indptr) == columns.shape[0]):
        values = columns.data[columns.indptr[index] : columns.indptr[index + 1]]
        check_integer_rounding(values, f"{argument_name} column {index}", "in a sparse matrix")


def to_csr(matrix: Any, argument_name: str) -> Any:
    """A canonical CSR copy of a matrix of any format. A 1-D array is one column."""
    if matrix.dtype.kind not in REAL_KINDS:
        raise TypeError(f"{argument_name} must hold real numbers, not {matrix.dtype}")
    if matrix.ndim > 2:
        raise ValueError(f"{argument_name} must have 1 or 2 dimensions, but its shape is {matrix.shape}")
    if not has_valid_structure(matrix):
        raise ValueError(
            f"{argument_name} is a corrupt {matrix.format.upper()} matrix: its indices are inconsistent "
            f"with its values and its shape {matrix.shape}; build it again"
        )
    result = matrix.reshape(-1, 1).tocsr(copy=True) if matrix.ndim == 1 else matrix.tocsr(copy=True)
    if matrix.format != "csc":
        result.has_sorted_indices = result.has_canonical_format = False
    result.sum_duplicates()
    return result


def _view_csr(matrix: Any) -> CsrColumns:
    n_stored = matrix.indptr[-1]
    return CsrColumns(matrix.indptr, matrix.indices[:n_stored], matrix.data[:n_stored], matrix.shape[1])


def has_valid_structure(matrix: Any) -> bool:
    n_rows, width = matrix.shape if matrix.ndim == 2 else (1, *matrix.shape)
    match matrix.format:
        case "csr":
            return matrix.data.ndim == 1 and _is_valid_compressed(matrix, n_rows, width)
        case "csc":
            return matrix.data.ndim == 1 and _is_valid_compressed(matrix, width, n_rows)
        case "bsr":
            block_height, block_width = matrix.blocksize
            is_divisible = not (n_rows % block_height or width % block_width)
            return is_divisible and _is_valid_compressed(matrix, n_rows // block_height, width // block_width)
        case "coo":
            axes = (matrix.row, matrix.col)
            shapes_match = all(axis.shape == matrix.data.shape for axis in axes)
            return shapes_match and _are_in_bounds(axes[0], n_rows) and _are_in_bounds(axes[1], width)
        case "lil":
            lengths = [len(row) for row in matrix.rows]
            shapes_match = len(lengths) == n_rows and lengths == [len(row) for row in matrix.data]
            return shapes_match and all(0 <= column < width for row in matrix.rows for column in row)
        case "dia":
            return matrix.data.ndim == 2 and matrix.offsets.shape == matrix.data.shape[:1]
    # DOK is converted through the COO constructor, which validates the indices.
    return True


def _is_valid_compressed(matrix: Any, n_major: int, n_minor: int) -> bool:
    indptr = matrix.indptr
    return bool(
        indptr.shape == (n_major + 1,)
        and indptr.dtype.kind == "i"
        and indptr[0] == 0
        and (indptr[1:] >= indptr[:-1]).all()
        and indptr[-1] <= len(matrix.indices) == len(matrix.data)
        and _are_in_bounds(matrix.indices[: indptr[-1]], n_minor)
    )


def _are_in_bounds(indices: NDArray[Any], axis_length: int) -> bool:
    if indices.ndim != 1 or indices.dtype.kind != "i":
        return False
    return not len(indices) or bool(indices.min() >= 0 and indices.max() < axis_length)
