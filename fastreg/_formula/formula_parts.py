"""Splitting of a formula at its bars: ``y ~ x | absorbed factors | endogenous ~ instruments``."""

import re
from functools import lru_cache
from typing import NamedTuple

_QUOTED_OR_CHARACTER = re.compile(r"""`[^`]*`|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|.""", re.DOTALL)
_CATEGORICAL_CALL = re.compile(r"(?:C|factor|as\.factor)\(\s*(`[^`]+`|[\w.]+)\s*\)")
_QUOTED_NAME = re.compile(r"`[^`]+`")
_SYNTAX = "y ~ x | factor1 + factor2 | endogenous ~ instruments"


class FormulaParts(NamedTuple):
    """`absorbed` has, for each factor, the columns that it combines. The other fields are formula text."""

    model: str
    absorbed: tuple[tuple[str, ...], ...] = ()
    endogenous: str | None = None
    instruments: str | None = None


@lru_cache(maxsize=256)
def split_formula(formula: str) -> FormulaParts:
    """Split `formula` at the bars that are outside its brackets and quotes."""
    model, *parts = split_outside_brackets(formula, "|")
    endogenous = instruments = None
    if parts and len(sides := split_outside_brackets(parts[-1], "~")) == 2:
        endogenous, instruments = sides
        parts.pop()
    if (
        len(parts) > 1
        or "" in (model, endogenous, instruments, *parts)
        or any(len(split_outside_brackets(part, "~")) > 1 for part in parts)
    ):
        raise ValueError(f"the formula {formula!r} cannot be parsed: its parts must be {_SYNTAX}")
    # fixest writes 0 for a part without factors.
    terms = split_outside_brackets(parts[0], "+") if parts and parts[0] != "0" else []
    return FormulaParts(model, tuple(map(_parse_absorbed_term, terms)), endogenous, instruments)


def split_outside_brackets(text: str, separators: str) -> list[str]:
    """Split `text` at each of the characters `separators` that no bracket or quote encloses, and strip it."""
    pieces, start, depth = [], 0, 0
    for match in _QUOTED_OR_CHARACTER.finditer(text):
        depth += (match[0] in "([{") - (match[0] in ")]}")
        if not depth and match[0] in separators:
            pieces.append(text[start : match.start()].strip())
            start = match.end()
    return [*pieces, text[start:].strip()]


def _parse_absorbed_term(term: str) -> tuple[str, ...]:
    columns = []
    for text in split_outside_brackets(term, ":^"):
        column = match[1] if (match := _CATEGORICAL_CALL.fullmatch(text)) else text
        if column.endswith("]"):
            raise ValueError(
                f"the absorbed term {term!r} has varying slopes, which are not absorbed; write C(factor):x "
                "before the bar"
            )
        if not column or column[0] == "(" or len(split_outside_brackets(column, "*/-%")) > 1:
            raise ValueError(
                f"the absorbed term {term!r} cannot be parsed: after a bar, join factors with '+' and combine "
                "them with ':' or '^'"
            )
        columns.append(column[1:-1] if _QUOTED_NAME.fullmatch(column) else column)
    return tuple(dict.fromkeys(columns))
