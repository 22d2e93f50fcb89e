"""Load the pickles of fastreg 0.1, which name private modules that no longer exist.

An import hook supplies those modules. Their members turn the positional records of 0.1 into state version 1 of
`_serialization/pickle_state.py`, so this file depends on no private class and need never change.
"""

import sys
from collections.abc import Sequence
from functools import cache, partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Self

lazy from fastreg._serialization.pickle_state import State, load_state, restore_object

_STATE_VERSION = 1
# The fields of 0.1's named tuples, in their order, under the keys of state version 1.
_SOLUTION_KEYS = (
    "params", "centered_intercept", "deviance", "explained_deviance", "null_deviance", "shift",
    "inverse_cholesky_factor", "intercept_factor_row", "unscaled_std_errors", "rank", "condition", "n_obs",
    "total_weight", "log_weight", "degeneracy", "pearson_chi2", "loglik_constant", "n_iter", "meat", "n_clusters",
    "history", "robust_errors",
)  # fmt: skip
_SETTINGS_KEYS = (
    "method", "family", "intercept", "l2", "cov_type", "frequency", "has_offset", "drops", "dispersion",
)  # fmt: skip
_FACTOR_KEYS = (
    "name", "expression", "levels", "reference", "contrast", "level_order", "fields", "spans_intercept",
)  # fmt: skip
_MOMENTS_KEYS = (
    "schema", "high_low", "shift", "roundoff", "n_rows", "log_weight", "intercept", "is_single_target",
    "has_offset", "drops_missing",
)  # fmt: skip


class _Record(tuple[Any, ...]):
    """Any named tuple. One that stays in a loaded estimator is pickled again as a plain tuple."""

    __slots__ = ()

    def __new__(cls, *fields: Any) -> Self:
        return super().__new__(cls, fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (list(self),)


class _Spectrum:
    """The singular values of a LinearRegression, which converts this to an array."""

    _values: Any

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self._values

    def __reduce__(self) -> tuple[Any, ...]:
        return self._values.__reduce__()


def _get_public(name: str) -> Any:
    return getattr(sys.modules["fastreg"], name)


def _convert_settings(settings: _Record) -> State:
    state = dict(zip(_SETTINGS_KEYS, settings, strict=True))
    state["weight_kind"] = "frequency" if state.pop("frequency") else "precision"
    state["missing"] = "drop" if state.pop("drops") else "raise"
    return state


def _convert_expression(code: str, columns: Any, scope: State, state: Any, training_data_hash: Any) -> State:
    return {
        "code": code,
        "columns": columns,
        "variables": scope,
        "modules": {},
        "state": state,
        "training_data_hash": training_data_hash,
    }


def _convert_factors(factors: Sequence[_Record]) -> list[State]:
    return [dict(zip(_FACTOR_KEYS, factor, strict=True)) for factor in factors]


def _convert_design(factors: Sequence[_Record], terms: Any, intercept: bool, all_levels: bool) -> State:
    return {
        "factors": _convert_factors(factors),
        "terms": terms,
        "intercept": intercept,
        "all_levels": all_levels,
    }


def _convert_schema(width: int, columns: Any, target_names: Any, design: Any, outcomes: Any) -> State:
    return {
        "width": width,
        "columns": columns,
        "target_names": target_names,
        "design": design,
        "outcomes": _convert_factors(outcomes),
    }


def _restore_fit(solution: _Record, settings: _Record, schema: State) -> Any:
    # The earliest pickles end before "robust_errors".
    fields = dict(zip(_SOLUTION_KEYS, solution, strict=False))
    covariance = fields["meat"], fields["n_clusters"], fields.get("robust_errors")
    fields["robust_covariance"] = None if fields["meat"] is None else covariance
    state = {"solution": fields, "spec": _convert_settings(settings), "schema": schema}
    return restore_object(_get_public("Fit"), _STATE_VERSION, state)


def _restore_accumulator(moments: _Record | None) -> Any:
    statistics = None if moments is None else dict(zip(_MOMENTS_KEYS, moments, strict=True))
    return restore_object(_get_public("Accumulator"), _STATE_VERSION, {"statistics": statistics})


@cache
def _create_batch_class(name: str) -> type:
    """Pickle creates a batch result before it has the state, so a subclass converts itself on receiving that."""
    public_class = _get_public(name)

    def set_state(instance: Any, fields: State) -> None:
        if "settings" in fields:
            fields["spec"] = _convert_settings(fields.pop("settings"))
        instance.__class__ = public_class
        load_state(instance, _STATE_VERSION, fields)

    return type(name, (public_class,), {"__slots__": (), "__setstate__": set_state})


_REPLACEMENTS: dict[str, Any] = {
    **dict.fromkeys(
        ("Contrast", "Degeneracy", "Factor", "Family", "Moments", "Settings", "Solution", "Term"), _Record
    ),
    "Design": _convert_design,
    "Expression": _convert_expression,
    "Fit": _restore_fit,
    "Schema": _convert_schema,
    "_Spectrum": _Spectrum,
    "accumulator_of": _restore_accumulator,
}
# The names that a pickle can refer to in each module of 0.1. Those without a replacement are public.
_MODULES = {
    "_accumulator": ("accumulator_of",),
    "_data": (),
    "_data.design": ("Design",),
    "_data.expressions": ("Expression",),
    "_data.factors": ("Contrast", "Factor"),
    "_data.formula": ("Term",),
    "_data.schema": ("Schema",),
    "_descent": ("gradient_descent",),
    "_fitting": ("glm", "logistic", "ols"),
    "_grouped": ("grouped",),
    "_loading": ("load",),
    "_moments": ("correlation", "covariance", "standardize"),
    "_results.batches": ("GroupedFits", "RollingFits"),
    "_results.fit": ("Fit",),
    "_results.scan": ("ScanResult",),
    "_results.settings": ("Settings",),
    "_rolling": ("rolling",),
    "_scan": ("scan",),
    "_solvers.families": ("Family", "NegativeBinomial", "Tweedie"),
    "_solvers.problem": ("Degeneracy", "Solution"),
    "_streams": (),
    "_streams.moments": ("Moments",),
    "sklearn._linear": ("_Spectrum",),
}


def _get_member(names: tuple[str, ...], name: str) -> Any:
    if name not in names:
        raise AttributeError(name)
    if name in ("GroupedFits", "RollingFits", "ScanResult"):
        return _create_batch_class(name)
    return _REPLACEMENTS.get(name) or _get_public(name)


class _LegacyModuleImporter:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != "fastreg" or module not in _MODULES:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_get_member, _MODULES[module.__name__.partition(".")[2]])


def install_import_hook() -> None:
    """It comes last in `sys.meta_path`, so it sees only imports that would otherwise fail."""
    sys.meta_path.append(_LegacyModuleImporter())
