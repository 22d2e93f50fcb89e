"""Detection of R syntax that would have a different meaning here. Each error gives the equivalent syntax."""

import ast
import re
from functools import lru_cache
from typing import Any

from fastreg._formula.term_algebra import get_operator_symbol, walk_nodes
from fastreg._formula.transforms import R_FUNCTIONS
from fastreg._utils.call_stack import read_caller_functions

_R_FUNCTION_ADVICE = {
    "as.factor": "write factor(x) or C(x) instead",
    "ordered": "write C(x, contr.poly) instead, with levels=[...] unless the levels are in sorted order",
    "relevel": 'write C(x, contr.treatment("level")) instead',
    "cut": "write pd.cut(x, [edges]) instead",
    "ifelse": "write np.where(condition, a, b) instead",
}
_R_CALL = re.compile(rf"(?<![\w.])({'|'.join(map(re.escape, [*_R_FUNCTION_ADVICE, *R_FUNCTIONS]))})\s*\(")
_COMPARISON = re.compile(r"[<>=!]=?")
_QUOTED = re.compile(r"""`[^`]*`|"[^"]*"|'[^']*'""")


def find_shadowed_functions(formula: str) -> frozenset[str]:
    """The functions with R's names that the caller defines. Raises ValueError for others that are unsupported."""
    names = _find_r_calls(formula)
    shadowed_names = frozenset(read_caller_functions(names))
    for name in names:
        if name in _R_FUNCTION_ADVICE and name not in shadowed_names:
            raise ValueError(f"the formula uses R's {name}(); {_R_FUNCTION_ADVICE[name]}")
    return shadowed_names


@lru_cache(maxsize=256)
def _find_r_calls(formula: str) -> tuple[str, ...]:
    return tuple(_R_CALL.findall(_QUOTED.sub("", formula)))


def check_token(text: str, kind: str) -> None:
    """Check one token as the user wrote it, before formulaic removes redundant parentheses."""
    if kind == "operator" and "|" in text:
        raise ValueError(
            "the formula has a '|', but random effects are not fitted, and only ols, glm and logistic absorb "
            "effects, as in y ~ x | g; + C(g) fits a fixed effect for each level of g"
        )
    if kind == "operator" and (match := _COMPARISON.search(text)):
        symbol = {"=": "==", "!": "!="}.get(match[0], match[0])
        raise ValueError(
            f"{match[0]} is not an operator of formulas; put a comparison in I(), as in I(x {symbol} 0)"
        )
    if kind != "python":
        return
    code = text.strip().replace("\n", " ")
    for node in ast.walk(ast.parse(code, mode="eval")):
        if isinstance(node, ast.BitXor):
            raise ValueError(f"^ in {code} is not a power; write {code.replace('^', '**')}")
        if isinstance(node, ast.Compare) and any(
            _is_unparenthesized_logic(operand, code) for operand in (node.left, *node.comparators)
        ):
            raise ValueError(
                f"& and | bind more tightly than the comparisons in {code}, unlike in R; put each "
                "comparison in parentheses, as in I((x > 0) & (x < 9)), or a bit test, as in I((k & 2) > 0)"
            )


def _is_unparenthesized_logic(node: ast.expr, code: str) -> bool:
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr)):
        return False
    source = code.encode()
    before, after = source[: node.col_offset].rstrip(), source[node.end_col_offset :].lstrip()
    return not (before.endswith(b"(") and after.startswith(b")"))


def check_operators(root: Any) -> None:
    """Raise ValueError for a formula operator that is written as arithmetic, or whose precedence differs."""
    for node in walk_nodes(root):
        symbol = get_operator_symbol(node)
        if symbol == "/" and getattr(node.args[0], "token", None) == "1":
            raise ValueError("1 / x in a formula is not a division, and means x alone; write I(1 / x)")
        if symbol == "in" and get_operator_symbol(node.args[0]) in ("*", "/"):
            raise ValueError("%in% binds less tightly than in R; write the nested terms with ':' or '/'")
        if symbol in ("^", "**"):
            leaves = [leaf for leaf in walk_nodes(node.args[0]) if not getattr(leaf, "args", ())]
            if any(get_operator_symbol(leaf) == "." for leaf in leaves):
                continue
            names = [leaf.token for leaf in leaves if leaf.kind.value != "value"]
            if len(set(names)) == 1:
                power = getattr(node.args[1], "token", "(...)")
                base = names[0] if len(leaves) == 1 else "(...)"
                raise ValueError(
                    f"{base}{symbol}{power} in a formula is not a power, and means {names[0]} alone; "
                    f"write I({base}**{power})"
                )
