"""Matrix products in several BLAS calls, since Python handles Ctrl-C only between them."""

import numpy as np

from fastreg._utils.array_types import Floats

# About 0.1 s on one core.
_MAX_PRODUCTS_PER_CALL = 2_000_000_000


def multiply_in_blocks(left: Floats, right: Floats) -> Floats:
    """Return ``left @ right`` for a matrix `left` and a matrix or a stack of matrices `right`."""
    product = np.empty((*right.shape[:-2], len(left), right.shape[-1]))
    for rows in _split_rows(len(left), right.size):
        np.matmul(left[rows], right, out=product[..., rows, :])
    return product


def multiply_symmetric(left: Floats, right: Floats) -> Floats:
    """Return ``left @ right.mT``, which must be symmetric, from its lower triangle. `left` may be a stack."""
    n_rows = left.shape[-2]
    product = np.empty((*left.shape[:-1], n_rows))
    for rows in _split_rows(n_rows, left.size):
        diagonal_block = left[..., rows, :] @ right[..., rows, :].mT
        product[..., rows, rows] = (
            diagonal_block if left is right else (diagonal_block + diagonal_block.mT) / 2
        )
        if rows.start:
            block = left[..., rows, :] @ right[..., : rows.start, :].mT
            product[..., rows, : rows.start], product[..., : rows.start, rows] = block, block.mT
    return product


def _split_rows(n_rows: int, products_per_row: int) -> list[slice]:
    block_rows = max(_MAX_PRODUCTS_PER_CALL // max(products_per_row, 1), 1)
    return [slice(start, start + block_rows) for start in range(0, n_rows, block_rows)]
