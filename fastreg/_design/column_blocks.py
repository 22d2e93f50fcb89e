"""Construction of table parts from a design and its factors' values. Categorical factors stay coded."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.categorical import CategoricalColumn, remap_codes, select_code_dtype
from fastreg._columns.column_reader import (
    Column,
    NumericColumn,
    as_float64,
    as_single_array,
    has_large_integers,
)
from fastreg._columns.exact_numbers import check_integer_rounding
from fastreg._design.factors import Factor
from fastreg._design.term_layout import Design, TermBlock, iterate_product
from fastreg._design.term_limits import MAX_COLUMNS, check_term_width
from fastreg._engine.table import CategoricalColumns, Table
from fastreg._formula.transforms import Basis
from fastreg._utils.resource_limits import get_memory_limit

_NO_COLUMN = -1
# Up to this many terms, interactions take memory of the order of the input, so no check is needed.
_MAX_UNCHECKED_TERMS = 64


def make_missingness_part(value: Column | Basis) -> NumericColumn | CategoricalColumns:
    """A table part with the same missing rows as `value`. It has width 0 if `value` is categorical."""
    if isinstance(value, CategoricalColumn):
        return CategoricalColumns(value.codes, np.full(len(value.levels), _NO_COLUMN, np.int32), 0)
    return value.matrix if isinstance(value, Basis) else value


def find_kept_mask(
    n_rows: int, parts: Sequence[Any], weights: NumericColumn | None, drop_missing: bool
) -> NDArray[np.bool_] | None:
    """A mask of the rows of `parts` that remain after zero weights and dropping, or None if all remain."""
    if not drop_missing and weights is None:
        return None
    kept_mask = Table(
        n_rows, parts if drop_missing else (), (), weights, None, drop_missing
    ).compute_active_mask()
    return None if kept_mask.all() else kept_mask


def find_level_positions(factor: Factor, categorical: CategoricalColumn) -> NDArray[np.int32]:
    """The position in `factor.levels` of each level of `categorical`, or -1 for an unseen level."""
    position_by_level = {level: position for position, level in enumerate(factor.levels or ())}
    return np.array(
        [position_by_level.get(level, _NO_COLUMN) for level in categorical.list_levels()], np.int32
    )


def check_expansion_size(design: Design, n_rows: int) -> None:
    """Raise ValueError if the interactions of `design` exceed the column or memory limit, before any is built."""
    if len(design.blocks) <= _MAX_UNCHECKED_TERMS:
        return
    n_products = sum(len(block.codings) > 1 for block in design.blocks)
    required_bytes, memory_limit = 8 * n_rows * n_products, get_memory_limit()
    if n_products > MAX_COLUMNS and not design.all_levels:
        raise ValueError(
            f"X is too wide: the formula has {n_products:,} interactions, and the limit is {MAX_COLUMNS:,} "
            "columns; use fewer variables or a lower order"
        )
    if required_bytes > memory_limit:
        raise ValueError(
            f"X is too wide: the formula's {n_products:,} interactions need {required_bytes / 1e9:,.1f} GB of "
            f"memory for {n_rows:,} rows, and this process may use {memory_limit / 1e9:,.1f} GB"
        )


def check_interaction_rounding(design: Design, values: Sequence[Column | Basis]) -> None:
    """Raise ValueError if an interaction rounds the 64-bit integers of the training `values` significantly."""
    for i in {i for block in design.blocks if len(block.codings) > 1 for i, _ in block.codings}:
        if not isinstance(value := values[i], CategoricalColumn | Basis) and has_large_integers(value):
            name = f"column {design.factors[i].name!r}"
            check_integer_rounding(as_single_array(value), name, "in an interaction")


def build_parts(
    design: Design, values: Sequence[Column | Basis], level_positions: dict[int, NDArray[np.int32]]
) -> list[NumericColumn | CategoricalColumns]:
    """The table parts in model column order.

    `level_positions` maps the position of each categorical factor to its result of `find_level_positions`.
    """
    parts: list[NumericColumn | CategoricalColumns] = []
    for block, width in zip(design.blocks, design.widths, strict=True):
        (i, reduced), *other_codings = block.codings
        value, factor = values[i], design.factors[i]
        if other_codings or block.scale != 1 or (reduced and factor.contrast is not None):
            check_term_width(design.get_term_name(block), width)
            parts += (
                _build_interaction_parts(design, block, values, level_positions)
                if width
                else [make_missingness_part(values[j]) for j, _ in block.codings if j in level_positions]
            )
        elif isinstance(value, CategoricalColumn):
            parts.append(
                CategoricalColumns(
                    value.codes, _map_levels_to_columns(factor, reduced, level_positions[i]), width
                )
            )
        else:
            parts.append(value.matrix[:, reduced:] if isinstance(value, Basis) else value)
    return parts


def _map_levels_to_columns(
    factor: Factor, reduced: bool, level_positions: NDArray[np.int32]
) -> NDArray[np.int32]:
    """Map level positions to model column positions. If `reduced`, the reference level has no column."""
    if not reduced:
        return level_positions
    reference = factor.get_reference_position()
    columns = level_positions - (level_positions > reference)
    columns[level_positions == reference] = _NO_COLUMN
    return columns


def _build_interaction_parts(
    design: Design,
    block: TermBlock,
    values: Sequence[Column | Basis],
    level_positions: dict[int, NDArray[np.int32]],
) -> list[NumericColumn | CategoricalColumns]:
    """The parts of an interaction block.

    Categorical factors are combined into one code. A factor is expanded to dense columns instead if it has
    contrasts, or follows a dense factor with several columns, whose index must vary faster.
    """
    coded: list[tuple[CategoricalColumn, NDArray[np.int32], int]] = []
    dense: list[NDArray[np.float64]] = []
    for i, reduced in block.codings:
        value, factor = values[i], design.factors[i]
        if isinstance(value, Basis):
            dense.append(value.matrix[:, reduced:])
        elif not isinstance(value, CategoricalColumn):
            # If multiplied only by indicators, it keeps its dtype, whose roundoff the aliasing test uses.
            keeps_dtype = block.scale == 1 and all(j == i or j in level_positions for j, _ in block.codings)
            keeps_dtype &= not any(design.factors[j].contrast for j, _ in block.codings)
            array = as_single_array(value)
            dense.append((array if keeps_dtype and type(array) is np.ndarray else as_float64(array))[:, None])
        elif (reduced and factor.contrast is not None) or any(matrix.shape[1] > 1 for matrix in dense):
            dense.append(_expand_to_dense(factor, reduced, value, level_positions[i]))
        else:
            coded.append(
                (
                    value,
                    _map_levels_to_columns(factor, reduced, level_positions[i]),
                    factor.count_columns(reduced),
                )
            )
    products = [
        _multiply_columns(columns, block.scale) for columns in iterate_product([matrix.T for matrix in dense])
    ]
    if not coded:
        return [column for column in products if column is not None]
    codes, width = _combine_codes(coded)
    identity = np.array([*range(width), _NO_COLUMN], np.int32)
    if block.scale != 1 and not dense:
        return [CategoricalColumns(codes, identity, width, np.broadcast_to(block.scale, len(codes)))]
    return [CategoricalColumns(codes, identity, width, column) for column in products]


def _expand_to_dense(
    factor: Factor, reduced: bool, categorical: CategoricalColumn, level_positions: NDArray[np.int32]
) -> NDArray[np.float64]:
    width = factor.count_columns(reduced)
    if reduced and factor.contrast is not None:
        rows = np.array([*factor.contrast.matrix, [0.0] * width])[level_positions]
    else:
        rows = _map_levels_to_columns(factor, reduced, level_positions)[:, None] == np.arange(width)
    return np.vstack([rows, np.full(width, np.nan)])[categorical.codes]


def _combine_codes(coded: list[tuple[CategoricalColumn, NDArray[np.int32], int]]) -> tuple[NDArray[Any], int]:
    """Combine several factors into one code per row; return the codes and their column count `width`.

    The code `width` means that the row has no column, and -1 that it is missing.
    """
    width = int(np.prod([n_columns for _, _, n_columns in coded]))
    # Regardless of the other factors, a level without a column makes the sum >= `width`, and a missing level
    # makes it negative.
    missing_increment = -len(coded) * width
    dtype = select_code_dtype(len(coded) ** 2 * width)
    combined_codes, stride = np.zeros(len(coded[0][0]), dtype), 1
    for categorical, columns, n_columns in coded:
        increments = np.concatenate([np.where(columns < 0, width, columns * stride), [missing_increment]])
        combined_codes += remap_codes(categorical.codes, increments.astype(dtype))
        stride *= n_columns
    return combined_codes.clip(-1, width, out=combined_codes), width


def _multiply_columns(columns: Sequence[NDArray[np.float64]], scale: float) -> NDArray[np.float64] | None:
    if not columns:
        return None
    result = columns[0]
    invalid_operations: list[str] = []
    with np.errstate(
        over="ignore", under="ignore", invalid="call", call=lambda kind, _: invalid_operations.append(kind)
    ):
        for column in columns[1:]:
            result = result * column
        if scale != 1:
            result = result * scale
    if invalid_operations:
        # inf * 0 is NaN, which would be treated as a missing value and dropped.
        result[np.isinf(np.array(columns)).any(axis=0)] = np.inf
    return result
