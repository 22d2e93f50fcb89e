"""A parser of linear equations in a fit's coefficients, such as ``"a = b, 2 * c + d = 1"``. It runs no code."""

import math
import re
from itertools import pairwise
from typing import NamedTuple

from fastreg._results.name_lookup import NameLookup, make_unknown_name_error

# The coefficient of each position in the fit's names. The key None holds the constant.
type LinearForm = dict[int | None, float]

_NUMBER = re.compile(r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_OPERATOR = re.compile(r"==|[-+*/=(),;]")
_WORD = re.compile(r"[\w.]+|\s*:\s*")
_BRACKET_OR_STRING = re.compile(r""""[^"]*"|'[^']*'|([(\[{])|([)\]}])""")
# Keeps the recursion far below Python's limit.
_MAX_DEPTH = 50


class Equation(NamedTuple):
    """`form` is the left side minus the right side of `text`."""

    text: str
    form: LinearForm


class _Token(NamedTuple):
    """`kind` is an operator, "number", "name" or "end"."""

    kind: str
    start: int
    stop: int
    positions: list[int]


def parse_equations(text: str, lookup: NameLookup, argument_name: str) -> list[Equation]:
    """Parse equations that commas or semicolons separate. An expression without ``=`` is set equal to 0.

    A term with several coefficients may stand alone or equal a number, and gives an equation for each.
    """
    return _Parser(text, lookup, argument_name).parse_equations()


class _Parser:
    def __init__(self, text: str, lookup: NameLookup, argument_name: str) -> None:
        self.text, self.lookup, self.argument_name = text, lookup, argument_name
        self.name_lengths = sorted(set(map(len, lookup.positions_by_name)) - {0}, reverse=True)
        self.token, self.previous_stop = self._read_token(0), 0

    def parse_equations(self) -> list[Equation]:
        equations = self._parse_equation()
        while self._accept_token(",", ";"):
            equations += self._parse_equation()
        if self.token.kind != "end":
            raise self._make_syntax_error("an operator or a comma")
        return equations

    def _parse_equation(self) -> list[Equation]:
        first = self.token
        if len(first.positions) > 1 and self._read_token(first.stop).kind in ("=", ",", ";", "end"):
            self._accept_token("name")
            value = self._parse_sum(0) if self._accept_token("=") else {None: 0.0}
            if value.keys() != {None}:
                raise self._make_term_error(first)
            return [Equation(self.lookup.names[j], {j: 1.0, None: -value[None]}) for j in first.positions]
        sides = [(self.token.start, self._parse_sum(0), self.previous_stop)]
        while self._accept_token("="):
            sides.append((self.token.start, self._parse_sum(0), self.previous_stop))
        if len(sides) == 1:
            sides.append((self.previous_stop, {}, self.previous_stop))
        # In a chain such as a = b = 0, each side is compared with the next.
        return [
            self._check_equation(Equation(self.text[start:stop], _add_forms(left, right, -1)))
            for (start, left, _), (_, right, stop) in pairwise(sides)
        ]

    def _check_equation(self, equation: Equation) -> Equation:
        if not all(map(math.isfinite, equation.form.values())):
            raise ValueError(f"{equation.text!r} in {self.argument_name} has a number that is not finite")
        if not any(value for position, value in equation.form.items() if position is not None):
            raise ValueError(
                f"{equation.text!r} in {self.argument_name} involves no coefficient; "
                "put backticks around a name that looks like a number"
            )
        return equation

    def _parse_sum(self, depth: int) -> LinearForm:
        form = self._parse_product(depth)
        while self.token.kind in ("+", "-"):
            form = _add_forms(form, self._parse_product(depth), 1)
        return form

    def _parse_product(self, depth: int) -> LinearForm:
        start = self.token.start
        form = self._parse_operand(depth)
        # As in R's car, "2 a" means 2 * a.
        while (operator := self._accept_token("*", "/")) or (
            self.token.kind == "name" and form.keys() == {None}
        ):
            other = self._parse_operand(depth)
            if operator != "/" and form.keys() == {None}:
                form, other = other, form
            if other.keys() != {None} or (operator == "/" and not other[None]):
                cause = "divides by zero" if other.keys() == {None} else "is not linear in the coefficients"
                raise ValueError(f"{self.text[start : self.previous_stop]!r} in {self.argument_name} {cause}")
            number = other[None]
            form = {key: value / number if operator == "/" else value * number for key, value in form.items()}
        return form

    def _parse_operand(self, depth: int) -> LinearForm:
        sign = 1.0
        while operator := self._accept_token("+", "-"):
            sign = -sign if operator == "-" else sign
        token = self.token
        if self._accept_token("number"):
            return {None: sign * float(self.text[token.start : token.stop])}
        if self._accept_token("name"):
            if len(token.positions) != 1:
                raise self._make_term_error(token)
            return {token.positions[0]: sign}
        if not self._accept_token("("):
            raise self._make_syntax_error("a name or a number")
        if depth == _MAX_DEPTH:
            raise ValueError(f"{self.argument_name} nests parentheses more than {_MAX_DEPTH} deep")
        form = self._parse_sum(depth + 1)
        if not self._accept_token(")"):
            raise self._make_syntax_error("')'")
        return _add_forms({}, form, sign)

    def _accept_token(self, *kinds: str) -> str | None:
        """If the current token is one of `kinds`, advance and return its kind."""
        token = self.token
        if token.kind not in kinds:
            return None
        self.token, self.previous_stop = self._read_token(token.stop), token.stop
        return token.kind

    def _read_token(self, start: int) -> _Token:
        """The longest match. On a tie a number takes precedence over a name."""
        text = self.text
        start += len(text[start:]) - len(text[start:].lstrip())
        if start == len(text):
            return _Token("end", start, start, [])
        tokens = []
        if operator := _OPERATOR.match(text, start):
            tokens.append(_Token(operator[0][0], start, operator.end(), []))
        if number := _NUMBER.match(text, start):
            tokens.append(_Token("number", start, number.end(), []))
        stop = self._find_name_end(start)
        candidates = [(text[start : start + length], start + length) for length in self.name_lengths]
        for name, name_stop in candidates:
            # A name may hold operators and spaces, but must not end inside a longer name.
            splits_word = name[-1].isalnum() and text[name_stop : name_stop + 1].isidentifier()
            if name in self.lookup.positions_by_name and stop <= name_stop <= len(text) and not splits_word:
                tokens.append(_Token("name", start, name_stop, self.lookup.positions_by_name[name]))
        name = text[start:stop]
        if text[start] == "`" and (closing := text.find("`", start + 1)) > 0:
            name, stop = text[start + 1 : closing], closing + 1
        if name and (positions := self.lookup.find_positions(name)) is not None:
            tokens.append(_Token("name", start, stop, positions))
        if tokens:
            return max(tokens, key=lambda token: token.stop)
        if name:
            raise make_unknown_name_error(name, self.argument_name, self.lookup.positions_by_name)
        raise ValueError(
            f"{self.argument_name}={text!r:.200} has the unexpected character {text[start]!r} at position "
            f"{start}; write linear equations such as 'a = b, c + 2 * d = 1'"
        )

    def _find_name_end(self, start: int) -> int:
        """The end of the words and bracketed groups that follow each other from `start`."""
        text, stop = self.text, start
        while True:
            if word := _WORD.match(text, stop):
                stop = word.end()
            elif stop > start and text[stop : stop + 1] in ("(", "[", "{"):
                stop = _find_closing_bracket(text, stop)
            else:
                return stop

    def _make_syntax_error(self, expected: str) -> ValueError:
        token = self.token
        actual = "its end" if token.kind == "end" else repr(self.text[token.start : token.stop])
        return ValueError(
            f"{self.argument_name}={self.text!r:.200} is invalid at position {token.start}: "
            f"expected {expected}, but found {actual}"
        )

    def _make_term_error(self, token: _Token) -> ValueError:
        example = f", such as {self.lookup.names[token.positions[0]]!r}" if token.positions else ""
        return ValueError(
            f"{self.text[token.start : token.stop]!r} in {self.argument_name} is a term with "
            f"{len(token.positions)} coefficients; name one of them{example}"
        )


def _find_closing_bracket(text: str, start: int) -> int:
    """The position after the bracket that closes the one at `start`, or the end of `text`."""
    depth = 0
    for match in _BRACKET_OR_STRING.finditer(text, start):
        depth += bool(match[1]) - bool(match[2])
        if not depth:
            return match.end()
    return len(text)


def _add_forms(left: LinearForm, right: LinearForm, scale: float) -> LinearForm:
    return left | {key: left.get(key, 0.0) + scale * value for key, value in right.items()}
