"""Expansion of the operators in formulaic's syntax tree into terms, at a bounded cost."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

# Expanding this many pairs of terms takes about a second, and gives more terms than a fit can have.
_MAX_TERM_PRODUCTS = 500_000


class Operand(NamedTuple):
    """A leaf of the syntax tree. `kind` is formulaic's token kind: "name", "python" or "value"."""

    text: str
    kind: str


type Term = tuple[Operand, ...]
# The terms in order of first appearance. The key is the set of operands, since a:b and b:a are one term.
type TermSet = dict[frozenset[Operand], Term]


def walk_nodes(node: Any) -> Iterator[Any]:
    """Yield each node before its descendants, and right operands before left ones, without recursion."""
    stack = [node]
    while stack:
        yield (node := stack.pop())
        stack.extend(getattr(node, "args", ()))


def get_operator_symbol(node: Any) -> str | None:
    return node.operator.symbol if hasattr(node, "operator") else None


class TermExpander:
    """Gives formulaic's terms. `removed_operands` collects the operands to the right of a minus sign.

    ``.`` expands to `dot_columns`. With `uses_r_nesting`, ``a %in% b`` is ``b:a`` instead of ``b + b:a``.
    """

    def __init__(self, dot_columns: tuple[str, ...], uses_r_nesting: bool = False) -> None:
        self.dot_columns = dot_columns
        self.uses_r_nesting = uses_r_nesting
        self.removed_operands: dict[Operand, None] = {}
        self.n_products = 0

    def expand_tree(self, root: Any) -> list[Term]:
        """The terms of `root`, ordered by their number of variables."""
        stack: list[TermSet] = []
        for node in reversed(list(walk_nodes(root))):
            symbol = get_operator_symbol(node)
            if symbol is None:
                stack.append(_collect_terms([(Operand(node.token, node.kind.value),)]))
            elif symbol == ".":
                stack.append(_collect_terms((Operand(name, "name"),) for name in self.dot_columns))
            else:
                right = stack.pop()
                stack.append(self._apply_operator(symbol, stack.pop() if len(node.args) == 2 else {}, right))
        return sorted(stack.pop().values(), key=lambda term: sum(o.kind != "value" for o in term))

    def _apply_operator(self, symbol: str, left: TermSet, right: TermSet) -> TermSet:
        """`left` may be modified in place, which keeps a long sum linear in its length."""
        match symbol:
            case "+" | "~":
                return _add_terms(left, right)
            case "-":
                self.removed_operands |= dict.fromkeys(chain(*right.values()))
                for key in right:
                    left.pop(key, None)
                return left
            case ":":
                return self._multiply_terms(left, right)
            case "*":
                products = self._multiply_terms(left, right)
                return _add_terms(_add_terms(left, right), products)
            case "/" | "in":
                parents, nested = (left, right) if symbol == "/" else (right, left)
                products = self._multiply_terms(_collect_terms([tuple(chain(*parents.values()))]), nested)
                return products if symbol == "in" and self.uses_r_nesting else _add_terms(parents, products)
            case _:
                return self._raise_to_power(symbol, left, right)

    def _raise_to_power(self, symbol: str, base: TermSet, exponents: TermSet) -> TermSet:
        exponent = " + ".join(":".join(operand.text for operand in term) for term in exponents.values())
        if not exponent.isdecimal() or not int(exponent):
            raise ValueError(
                f"the exponent of {symbol} in a formula must be a positive integer: {exponent!r}"
            )
        result = base
        # A higher exponent changes neither the terms nor their order.
        for _ in range(min(int(exponent) - 1, len(base))):
            result = self._multiply_terms(result, base)
        return result

    def _multiply_terms(self, left: TermSet, right: TermSet) -> TermSet:
        self.n_products += len(left) * len(right)
        if self.n_products > _MAX_TERM_PRODUCTS:
            raise ValueError(
                f"the formula has too many terms: its interactions need at least {self.n_products:,} products "
                f"of terms, and the limit is {_MAX_TERM_PRODUCTS:,}; use fewer variables or a lower order"
            )
        return _collect_terms(first + second for first in left.values() for second in right.values())


def _collect_terms(terms: Iterable[Term]) -> TermSet:
    term_set: TermSet = {}
    for term in terms:
        if (key := frozenset(term)) not in term_set:
            term_set[key] = tuple(dict.fromkeys(term))
    return term_set


def _add_terms(total: TermSet, other: TermSet) -> TermSet:
    for key, term in other.items():
        total.setdefault(key, term)
    return total
