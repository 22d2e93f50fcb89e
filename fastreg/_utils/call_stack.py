"""Locate the stack frame that called fastreg, for warnings and for the variables of formulas."""

import os
import sys
import warnings
from collections.abc import Collection, Iterable
from types import LazyImportType
from typing import Any

_PACKAGE_PREFIX = os.path.dirname(os.path.dirname(__file__)) + os.sep


def read_caller_variables(names: Iterable[str]) -> dict[str, Any]:
    """The values of those `names` that the code which called fastreg defines, with lazy imports resolved."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "fastreg":
        frame = frame.f_back
    scope = {**frame.f_globals, **frame.f_locals}
    return {name: _resolve_import(scope[name]) for name in names if name in scope}


def read_caller_functions(names: Collection[str]) -> dict[str, Any]:
    """Those of `read_caller_variables` that are callable."""
    variables = read_caller_variables(names) if names else {}
    return {name: value for name, value in variables.items() if callable(value)}


def warn_at_caller(message: str, category: type[Warning]) -> None:
    """Warn at the line that called fastreg."""
    warnings.warn(message, category, skip_file_prefixes=(_PACKAGE_PREFIX,))


def _resolve_import(value: Any) -> Any:
    return value.resolve() if type(value) is LazyImportType else value
