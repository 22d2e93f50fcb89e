"""Layout of terms as blocks of model columns: which levels are dropped, and the order of the columns."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any, NamedTuple

from fastreg._design.factors import Factor
from fastreg._design.term_limits import MAX_CATEGORICALS_PER_TERM
from fastreg._formula.parser import FormulaTerm, TermRole

# (factor position, reduced). A reduced factor drops the column that is redundant with the intercept.
type FactorCoding = tuple[int, bool]

# Below this many entries, or rows per model column, dense contrast columns cost less than transforming the solution.
_MIN_DEFERRED_ENTRIES = 50_000
_MIN_DEFERRED_ROWS_PER_COLUMN = 4


class TermBlock(NamedTuple):
    """All products of one column from each factor in `codings`. The first factor's index varies fastest."""

    codings: tuple[FactorCoding, ...]
    scale: float


class Design:
    """The model columns that `terms` generate from `factors`. With `all_levels`, no level is dropped."""

    __slots__ = ("all_levels", "blocks", "factors", "intercept", "terms", "widths")

    def __init__(
        self, factors: tuple[Factor, ...], terms: tuple[FormulaTerm, ...], intercept: bool, all_levels: bool
    ) -> None:
        self.factors = factors
        self.terms = terms
        self.intercept = intercept
        self.all_levels = all_levels
        self.set_blocks(
            _build_blocks(terms, tuple([f.spans_intercept and not all_levels for f in factors]), intercept)
        )

    def set_blocks(self, blocks: tuple[TermBlock, ...]) -> None:
        self.blocks = blocks
        self.widths = [
            prod([self.factors[i].count_columns(reduced) for i, reduced in block.codings]) for block in blocks
        ]

    @property
    def has_instruments(self) -> bool:
        return bool(self.terms) and self.terms[-1].role == TermRole.INSTRUMENT

    def count_contrast_columns(self) -> int:
        """The number of model columns that involve a contrast other than treatment coding."""
        return sum(
            width
            for block, width in zip(self.blocks, self.widths, strict=True)
            if any(reduced and self.factors[i].contrast for i, reduced in block.codings)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Design, (self.factors, self.terms, self.intercept, self.all_levels)

    def prefers_treatment_coding(self, n_rows: int) -> bool:
        """Whether transforming the treatment-coded solution costs less than `n_rows` of dense contrasts."""
        return (
            not self.has_instruments
            and n_rows >= _MIN_DEFERRED_ROWS_PER_COLUMN * sum(self.widths)
            and n_rows * self.count_contrast_columns() >= _MIN_DEFERRED_ENTRIES
        )

    def check_custom_contrasts(self) -> None:
        """Raise ValueError if a factor with a custom contrast matrix has a column for each level instead."""
        for block in self.blocks:
            for i, reduced in block.codings:
                factor = self.factors[i]
                if reduced or factor.contrast is None or not factor.contrast.is_custom:
                    continue
                cause, remedy = (
                    ("a penalised fit", "remove the penalty")
                    if self.all_levels
                    else (
                        f"the term {self.get_term_name(block)}",
                        "add the intercept and all lower-order terms",
                    )
                )
                raise ValueError(
                    f"the contrasts of {factor.name} would be ignored, because {cause} has a column for each "
                    f"level; {remedy}, or compute the contrasts as numeric columns"
                )

    def get_term_name(self, block: TermBlock) -> str:
        return ":".join(self.factors[i].name for i, _ in block.codings)

    def get_term_set(self) -> set[tuple[tuple[str, ...], float]]:
        """The terms as a set of ``(factor names, scale)`` pairs."""
        return {(tuple(self.factors[i].name for i in term.variables), term.scale) for term in self.terms}

    def iterate_column_names(self) -> Iterator[str]:
        for block in self.blocks:
            yield from map(
                ":".join,
                iterate_product([self.factors[i].list_column_names(reduced) for i, reduced in block.codings]),
            )

    def iterate_column_keys(self) -> Iterator[tuple[Any, ...]]:
        """Yield a hashable key for each model column, equal in every design that has the same column."""
        for block in self.blocks:
            choices = []
            for i, reduced in block.codings:
                factor = self.factors[i]
                contrast = factor.contrast if reduced else None
                choices.append([(factor.name, contrast, key) for key in factor.list_column_keys(reduced)])
            yield from iterate_product(choices)


def iterate_product(choices: Sequence[Iterable[Any]]) -> Iterator[tuple[Any, ...]]:
    """The Cartesian product of `choices`, with the first varying fastest."""
    return (combination[::-1] for combination in product(*choices[::-1]))


@lru_cache(maxsize=256)
def _build_blocks(
    terms: tuple[FormulaTerm, ...], spans_intercept: tuple[bool, ...], intercept: bool
) -> tuple[TermBlock, ...]:
    """The blocks of each term, without the span of earlier terms. This is Patsy's and formulaic's rule.

    A fully coded factor spans its reduced columns plus a constant, so a term is a sum of subterms in which
    each categorical factor is either reduced or absent. Only the subterms not yet spanned are kept.
    """
    spanned: set[frozenset[FactorCoding]] = {frozenset()} if intercept else set()
    # The instruments replace the endogenous terms, so neither kind makes a level of the other redundant.
    spanned_by_role: dict[TermRole, set[frozenset[FactorCoding]]] = {TermRole.EXOGENOUS: spanned}
    blocks = []
    for term in terms:
        if (n_categorical := sum(spans_intercept[i] for i in term.variables)) > MAX_CATEGORICALS_PER_TERM:
            raise ValueError(
                f"a term of the formula has {n_categorical} categorical variables, and the limit is "
                f"{MAX_CATEGORICALS_PER_TERM}; combine them into one categorical column"
            )
    for term in terms:
        if term.role not in spanned_by_role:
            spanned = spanned_by_role[term.role] = set(spanned_by_role[TermRole.EXOGENOUS])
        choices = [[((i, True),), ()] if spans_intercept[i] else [((i, False),)] for i in term.variables]
        subterms = [sum(choice, ()) for choice in product(*choices)]
        new_subterms = [subterm for subterm in subterms if frozenset(subterm) not in spanned]
        spanned.update(map(frozenset, new_subterms))
        blocks += [TermBlock(subterm, term.scale) for subterm in _merge_subterms(new_subterms)]
    return tuple(blocks)


def _merge_subterms(subterms: list[tuple[FactorCoding, ...]]) -> list[tuple[FactorCoding, ...]]:
    """Merge subterms without changing their span: S and S x (reduced factor) become S x (full factor)."""
    merged: list[tuple[FactorCoding, ...]] = []
    for subterm in sorted(subterms, key=len):
        for smaller in merged:
            extra = [coding for coding in subterm if coding not in smaller]
            if len(smaller) == len(subterm) - 1 and len(extra) == 1 and extra[0][1]:
                full = tuple((i, reduced and (i, reduced) != extra[0]) for i, reduced in subterm)
                merged = _merge_subterms([*(other for other in merged if other != smaller), full])
                break
        else:
            merged.append(subterm)
    return merged
