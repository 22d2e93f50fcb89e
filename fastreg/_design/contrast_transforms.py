"""Linear maps between the columns of a design with contrasts and indicator columns, which stay coded."""

from copy import copy
from functools import lru_cache, reduce
from itertools import accumulate, product
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastreg._design.factors import MAX_CACHED_LEVELS, Contrast
from fastreg._design.term_layout import Design, TermBlock
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._linalg.cholesky import factor_matrix, matmul_transposed
from fastreg._utils.array_types import Floats

# Above this entry of I - D X, one Newton step does not make X the inverse of D to float64 precision.
_MAX_INVERSE_RESIDUAL = 1e-9


class AffineMap(NamedTuple):
    """New columns of one factor, as ``constant + old_columns @ matrix``."""

    constant: Floats
    matrix: Floats


class CodingTransforms(NamedTuple):
    """Block upper triangular matrices, inverse to each other, that convert raw coefficients of [1, X]."""

    to_treatment: Floats
    to_contrasts: Floats


def multiply_matrices(left: Floats, right: Floats, context: ExecutionContext) -> Floats:
    """Return ``left @ right``. Unlike those of BLAS, its bits do not depend on the number of threads."""
    return matmul_transposed(left, right.T, context)


def _find_contrasts(design: Design) -> dict[int, Contrast]:
    """The contrast of each factor that some term codes with contrasts, by the factor's position."""
    positions = {i for block in design.blocks for i, reduced in block.codings if reduced}
    return {i: contrast for i in sorted(positions) if (contrast := design.factors[i].contrast)}


def remove_contrasts(design: Design) -> Design:
    """`design` with treatment coding."""
    factors = tuple(factor._replace(contrast=None) for factor in design.factors)
    return Design(factors, design.terms, design.intercept, design.all_levels)


def build_coding_transforms(design: Design, context: ExecutionContext) -> CodingTransforms | None:
    """The transforms between `design` and its treatment coding.

    Returns None if a contrast is not invertible, or if a term with contrasts lacks one of its margins.
    """
    contrast_maps, indicator_maps = {}, {}
    for i, contrast in _find_contrasts(design).items():
        is_small = len(contrast.matrix) <= MAX_CACHED_LEVELS
        if (
            maps := _get_affine_maps(contrast) if is_small else _build_affine_maps(contrast, context)
        ) is None:
            return None
        contrast_maps[i], indicator_maps[i] = maps
    to_treatment, to_contrasts = (_build_transform(design, maps) for maps in (contrast_maps, indicator_maps))
    return (
        None if to_treatment is None or to_contrasts is None else CodingTransforms(to_treatment, to_contrasts)
    )


@lru_cache(maxsize=8)
def _get_affine_maps(contrast: Contrast) -> tuple[AffineMap, AffineMap] | None:
    return _build_affine_maps(contrast, ExecutionContext(1))


def _build_affine_maps(contrast: Contrast, context: ExecutionContext) -> tuple[AffineMap, AffineMap] | None:
    """The map from the treatment indicators to the columns of `contrast`, and its inverse."""
    matrix = np.array(contrast.matrix)
    reference_row, differences = matrix[0], matrix[1:] - matrix[0]
    if (inverse := _invert_matrix(differences, context)) is None:
        return None
    return AffineMap(reference_row, differences), AffineMap(
        -np.einsum("i,ij->j", reference_row, inverse), inverse
    )


def _build_transform(design: Design, maps: dict[int, AffineMap]) -> Floats | None:
    """T with ``[1, X_new] = [1, X_old] @ T``, where `maps` recodes the reduced factors, or None without margins."""
    starts = list(accumulate(design.widths, initial=1))
    transform = np.eye(starts[-1])
    earlier_blocks = {frozenset[tuple[int, bool]](): (TermBlock((), 1.0), 0)} if design.intercept else {}
    for block, start, stop in zip(design.blocks, starts, starts[1:], strict=False):
        earlier_blocks[frozenset(block.codings)] = block, start
        choices = [(True, False) if reduced and i in maps else (True,) for i, reduced in block.codings]
        for is_kept in product(*choices) if (True, False) in choices else ():
            codings = [coding for coding, keeps in zip(block.codings, is_kept, strict=True) if keeps]
            margin, margin_start = earlier_blocks.get(frozenset(codings), (None, 0))
            if margin is None or not margin.scale or not block.scale:
                return None
            matrices = [
                (maps[i].matrix if keeps else maps[i].constant[None])
                if reduced and i in maps
                else np.eye(design.factors[i].count_columns(reduced))
                for (i, reduced), keeps in zip(block.codings, is_kept, strict=True)
            ]
            # The margin may list the same factors in another order.
            shape = [design.factors[i].count_columns(reduced) for i, reduced in margin.codings]
            rows = np.arange(np.prod(shape, dtype=int)).reshape(shape, order="F")
            rows = rows.transpose([margin.codings.index(coding) for coding in codings]).ravel("F")
            transform[margin_start + rows, start:stop] = block.scale / margin.scale * _kron(matrices)
    return transform


def _kron(matrices: list[Floats]) -> Floats:
    """The Kronecker product in which the indices of the first matrix vary fastest."""
    return reduce(np.kron, matrices[::-1])


def _invert_matrix(matrix: Floats, context: ExecutionContext) -> Floats | None:
    """Invert by the normal equations and one Newton step, or return None if that would be inaccurate."""
    if matrix.shape[0] != matrix.shape[1]:
        return None
    gram = multiply_matrices(matrix.T, matrix, context)
    factor = factor_matrix(gram, np.zeros(len(gram)), context)[1]
    inverse = multiply_matrices(factor, multiply_matrices(factor.T, matrix.T, context), context)
    residual = np.eye(len(gram)) - multiply_matrices(matrix, inverse, context)
    if not np.abs(residual).max() <= _MAX_INVERSE_RESIDUAL:
        return None
    return inverse + multiply_matrices(inverse, residual, context)


class IndicatorExpansion:
    """`design` has a column for every level of each factor that `contrast_design` codes with contrasts.

    This holds for any contrast matrix, and an unseen level is zero in both designs. `shift` is that of the new
    [1, X], in which the indicators are unshifted.
    """

    def __init__(self, contrast_design: Design, shift: Floats) -> None:
        matrices = {i: np.array(contrast.matrix) for i, contrast in _find_contrasts(contrast_design).items()}
        self.design = design = copy(contrast_design)
        design.set_blocks(
            tuple(
                block._replace(
                    codings=tuple((i, reduced and i not in matrices) for i, reduced in block.codings)
                )
                for block in design.blocks
            )
        )
        starts = list(accumulate(contrast_design.widths, initial=1))
        # For each block: its old columns, and the matrix of each factor unless the block is unchanged.
        self._blocks: list[tuple[slice, list[Floats]]] = [(slice(0, 1), [])]
        shifts, self._absorbed_shift = [shift[:1]], np.zeros(starts[-1])
        for old, new, width, start, stop in zip(
            contrast_design.blocks, design.blocks, design.widths, starts, starts[1:], strict=False
        ):
            columns = slice(start, stop)
            if old == new:
                self._blocks.append((columns, []))
                shifts.append(shift[columns])
                continue
            factor_matrices = [
                matrices[i] if reduced and i in matrices else np.eye(design.factors[i].count_columns(reduced))
                for i, reduced in old.codings
            ]
            self._blocks.append((columns, factor_matrices))
            shifts.append(np.zeros(width))
            self._absorbed_shift[columns] = shift[columns]
        self.shift = np.concatenate(shifts)

    def expand_mask(self, mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """The `mask` of the old [1, X] as one of the new, in which it is False for the indicators."""
        return np.concatenate(
            [
                np.zeros(width, bool) if matrices else mask[columns]
                for (columns, matrices), width in zip(self._blocks, [1, *self.design.widths], strict=True)
            ]
        )

    def expand_coefficients(self, coefficients: Floats) -> Floats:
        """Convert each column of `coefficients` from the old shifted [1, X] to the new."""
        context, n_vectors = ExecutionContext(1), coefficients.shape[1]
        blocks = []
        for columns, matrices in self._blocks:
            block = coefficients[columns]
            if matrices and not block.size:
                block = np.zeros((prod(map(len, matrices)), n_vectors))
            elif matrices:
                # Each product transforms the slowest index, and the transposition then makes it the fastest.
                for matrix in matrices[::-1]:
                    block = multiply_matrices(matrix, block.reshape(matrix.shape[1], -1), context).T
                block = block.reshape(n_vectors, -1).T
            blocks.append(block)
        expanded = np.concatenate(blocks)
        expanded[0] -= np.einsum("j,jk->k", self._absorbed_shift, coefficients)
        return expanded
