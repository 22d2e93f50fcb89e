"""The hint in the error for an absent column."""

import re
from difflib import get_close_matches

# The number of column names that a hint lists.
_MAX_LISTED_NAMES = 8
# The least similarity of a misspelling, which two swapped letters in a name of four just reach.
_MIN_SIMILARITY = 0.75
_OPERATOR = re.compile(r"[-+*/^()]")


def describe_alternatives(name: str, column_names: tuple[str, ...]) -> str:
    """Suggest the column that `name` misspells, or else list the `column_names`.

    A similar column that holds another quantity, as "price" does for "log_price", is never suggested.
    """
    words = set(re.findall(r"\w+", name))
    if _OPERATOR.search(name) and not words.isdisjoint(column_names):
        return (
            "this argument is not evaluated as an expression, so compute its values, and pass them as an array "
            "or as a new column"
        )
    key = _normalize_name(name)
    names_by_key = {
        other_key: column_name
        for column_name in column_names
        if abs(len(other_key := _normalize_name(column_name)) - len(key)) <= 1
        and re.findall(r"\d+", other_key) == re.findall(r"\d+", key)
        and other_key != key[1:]  # a prefix denotes a transform, as in lwage and dprice
    }
    if matches := get_close_matches(key, names_by_key, 1, _MIN_SIMILARITY):
        return f"did you mean {names_by_key[matches[0]]!r}?"
    listed_names = ", ".join(map(repr, column_names[:_MAX_LISTED_NAMES]))
    return f"its columns are {listed_names or 'none'}" + ", ..." * (len(column_names) > _MAX_LISTED_NAMES)


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_.]", "", name).casefold()
