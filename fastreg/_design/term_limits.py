"""The limits on the size of one term, which are checked before its columns are built."""

# One p x p float64 matrix of this width takes 3.2 GB.
MAX_COLUMNS = 20_000
# Laying out a term with k categorical factors enumerates 2^k subterms.
MAX_CATEGORICALS_PER_TERM = 12


def check_term_width(name: str, width: int) -> None:
    """Raise ValueError if the `width` of the term `name` exceeds `MAX_COLUMNS`."""
    if width > MAX_COLUMNS:
        raise ValueError(
            f"X is too wide: one matrix of {width:,} columns needs {8 * width**2 / 1e9:,.1f} GB of memory, "
            f"and the limit is {MAX_COLUMNS:,} columns. {describe_wide_term(name, width)}"
        )


def describe_wide_term(name: str, n_levels: int) -> str:
    return (
        f"The cause is {name!r}, which is categorical with {n_levels:,} levels: leave it out if it is an ID, "
        "convert it if it holds numbers as text, or merge its rare levels."
    )
