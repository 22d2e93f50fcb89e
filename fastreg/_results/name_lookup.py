"""The look-up of a fit's coefficients and terms by name."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from functools import cached_property, singledispatch
from typing import NamedTuple

from fastreg._results.fit_statistics import FitStatistics
lazy from fastreg._design.schema import Schema

# The number of names that an error message lists.
_MAX_LISTED_NAMES = 12
_NAME_PART = re.compile(r"""("[^"]*"|'[^']*')|([(\[{])|([)\]}])|(\s+)|(.)""", re.DOTALL)


class Term(NamedTuple):
    """A term of a formula. `variables` identifies its factors, and `positions` its entries of `names`."""

    name: str
    variables: frozenset[int]
    positions: list[int]


def list_terms(schema: Schema, names: tuple[str, ...]) -> list[Term]:
    """The terms of the parameters `names`, without the intercept. Without a design, each column is a term."""
    start, design = len(names) - schema.width, schema.design
    if design is None:
        return [Term(names[j], frozenset([j]), [j]) for j in range(start, len(names))]
    terms = [
        Term(":".join(design.factors[i].name for i in term.variables), frozenset(term.variables), [])
        for term in design.terms
    ]
    index = 0
    for block, width in zip(design.blocks, design.widths, strict=True):
        variables = {i for i, _ in block.codings}
        # A block belongs to the first term that spans it: one whose other factors all span the intercept.
        while not (
            variables <= terms[index].variables
            and all(design.factors[i].spans_intercept for i in terms[index].variables - variables)
        ):
            index += 1
        terms[index].positions.extend(range(start, start + width))
        start += width
    return terms


def normalize_name(name: str) -> tuple[str, ...]:
    """A key that ignores the order of an interaction, the kind of quotes, and spaces inside brackets."""
    parts, depth = [""], 0
    for quoted, opening, closing, space, other in _NAME_PART.findall(name):
        depth += bool(opening) - bool(closing)
        if other == ":" and not depth:
            parts.append("")
        elif not (space and depth):
            parts[-1] += f"'{quoted[1:-1]}'" if quoted else opening + closing + space + other
    return tuple(sorted(part.strip() for part in parts))


class NameLookup:
    """Maps the name of a coefficient or a term to positions in `names`. A coefficient takes precedence."""

    def __init__(self, names: tuple[str, ...], terms: Sequence[Term]) -> None:
        self.names, self.terms = names, terms
        self.positions_by_name = {term.name: term.positions for term in terms}
        if "Intercept" in names:
            self.positions_by_name["(Intercept)"] = [names.index("Intercept")]
        self.positions_by_name |= {name: [position] for position, name in enumerate(names)}

    @cached_property
    def _positions_by_key(self) -> dict[tuple[str, ...], list[int] | None]:
        """None marks a key that several names share."""
        positions_by_key: dict[tuple[str, ...], list[int] | None] = {}
        for name, positions in self.positions_by_name.items():
            key = normalize_name(name)
            positions_by_key[key] = positions if positions_by_key.get(key, positions) == positions else None
        return positions_by_key

    def find_positions(self, name: str) -> list[int] | None:
        if name in self.positions_by_name:
            return self.positions_by_name[name]
        return self._positions_by_key.get(normalize_name(name))

    def get_positions(self, names: Iterable[str], argument_name: str) -> list[int]:
        """The distinct positions of all `names`, in their order. Raises ValueError for an unknown name."""
        positions: list[int] = []
        for name in read_name_list(names, argument_name):
            if (found := self.find_positions(name)) is None:
                raise make_unknown_name_error(name, argument_name, self.positions_by_name)
            positions += found
        return list(dict.fromkeys(positions))


def read_name_list(names: Iterable[str], argument_name: str) -> list[str]:
    """`names` as a list. One string is one name."""
    items = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"{argument_name} must be a name or a list of names, not {names!r:.80}")
    return list(map(str, items))


def make_unknown_name_error(
    name: str, argument_name: str, known_names: Iterable[str], kind: str = "coefficient or term"
) -> ValueError:
    candidates = [candidate for candidate in known_names if candidate != "(Intercept)"]
    listed_names = get_close_matches(name, candidates, _MAX_LISTED_NAMES) or candidates[:_MAX_LISTED_NAMES]
    omission = ", ..." * (len(listed_names) < len(candidates))
    return ValueError(
        f"{argument_name} names {name!r}, which is not a {kind} of the fit; "
        f"the names include {', '.join(map(repr, listed_names))}{omission}"
    )


@singledispatch
def build_name_lookup(fit: FitStatistics) -> NameLookup:
    return NameLookup(fit.names, list_terms(fit._schema, fit.names))
