"""The check that the p x p matrices of a fit can be allocated."""

from fastreg._design.schema import Schema
from fastreg._design.term_limits import MAX_COLUMNS, describe_wide_term
from fastreg._utils.resource_limits import get_memory_limit

# Up to this width, a p x p float64 matrix takes at most 32 MB, so no check is needed.
MAX_UNCHECKED_WIDTH = 2_000


def check_design_width(schema: Schema, n_rows: int, n_matrices: int) -> None:
    """Raise ValueError if `n_matrices` p x p float64 matrices exceed the column or memory limit.

    A wide design whose dominant factor has a distinct level in each of the `n_rows` rows is also rejected.
    """
    width = schema.width
    if width <= MAX_UNCHECKED_WIDTH:
        return
    required_bytes, memory_limit = 8 * n_matrices * (width + 1) ** 2, get_memory_limit()
    name, n_levels, is_id = "", 0, False
    if (design := schema.design) is not None:
        n_columns, block = max(zip(design.widths, design.blocks, strict=True))
        if 2 * n_columns > width:
            name, n_levels = (
                design.get_term_name(block),
                n_columns + (len(block.codings) == 1 and block.codings[0][1]),
            )
            is_id = n_levels == n_rows and len(block.codings) == 1 and not design.all_levels
    if width > MAX_COLUMNS:
        limit = f"the limit is {MAX_COLUMNS:,} columns"
    elif required_bytes > memory_limit:
        limit = f"this process may use {memory_limit / 1e9:,.1f} GB"
    elif is_id:
        limit = "no degrees of freedom would be left"
    else:
        return
    cause = describe_wide_term(name, n_levels) if name else "Use fewer columns."
    raise ValueError(
        f"X is too wide: its {width:,} columns need {required_bytes / 1e9:,.1f} GB of memory, "
        f"and {limit}. {cause}"
    )
