"""The allowlist of functions that a saved formula may call, and the fitting of the stateful ones."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pandas

from fastreg._utils.optional_imports import import_optional_dependency
lazy from fastreg._formula import bases, natural_splines

_NUMPY_FUNCTION_NAMES = (
    "abs absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh cbrt ceil clip cos cosh exp exp2 "
    "expm1 floor hypot isin isnan log log10 log1p log2 maximum minimum nan_to_num power reciprocal round "
    "sign sin sinh sqrt square tan tanh where"
)
_UNQUALIFIED_FUNCTION_NAMES = (
    "abs ceil cos exp exp2 expm1 floor log log10 log1p log2 round sign sin sqrt tan tanh"
)

# A caller's own function of one of these names takes precedence.
R_FUNCTIONS = frozenset({"cbind", "factor", "ns", "offset"})
CUT_FUNCTIONS = frozenset({"pd.cut", "pandas.cut"})


def _cut_at_edges(x: Any, bins: Any, *args: Any, **options: Any) -> Any:
    if not np.ndim(bins):
        raise ValueError(f"bins={bins!r} depends on the range of all the rows; pass a list of edges")
    return pandas.cut(x, bins, *args, **options)


ELEMENTWISE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"np.{name}": getattr(np, name) for name in _NUMPY_FUNCTION_NAMES.split()},
    **{name: getattr(np, name) for name in _UNQUALIFIED_FUNCTION_NAMES.split()},
    "I": lambda x: x,
    "exp10": lambda x: 10.0**x,
    "offset": lambda x: x,
    "cbind": lambda *columns: np.array(np.broadcast_arrays(*columns), np.float64).T,
    **dict.fromkeys(CUT_FUNCTIONS, _cut_at_edges),
}
CONSTANTS = {"np.pi": np.pi, "np.e": np.e, "np.inf": np.inf, "np.nan": np.nan}

# The stateful transforms, each with the keys of its fitted state. Saved files store these keys.
_SCALE_STATE_KEYS = frozenset({"center", "scale", "ddof"})
_SPLINE_STATE_KEYS = frozenset({"knots", "lower_bound", "upper_bound"})
STATEFUL_TRANSFORMS = {
    "center": _SCALE_STATE_KEYS,
    "scale": _SCALE_STATE_KEYS,
    "standardize": _SCALE_STATE_KEYS,
    "poly": frozenset({"alpha", "norms2"}),
    "bs": _SPLINE_STATE_KEYS,
    "ns": _SPLINE_STATE_KEYS,
    **dict.fromkeys(("cc", "cr", "cs"), _SPLINE_STATE_KEYS | {"constraints", "cyclic"}),
}

# poly() counts distinct values in this many leading rows first, which usually avoids sorting the column.
_DISTINCT_SAMPLE_ROWS = 1000


class Basis:
    """A basis expansion: a `matrix` of columns derived from one column, with their names in `fields`.

    If `spans_intercept`, the columns sum to one and the first may be dropped.
    """

    __slots__ = ("fields", "matrix", "spans_intercept")

    def __init__(
        self, matrix: NDArray[np.float64], fields: tuple[str, ...], spans_intercept: bool = False
    ) -> None:
        self.matrix = matrix
        self.fields = fields
        self.spans_intercept = spans_intercept


def get_formulaic_namespace() -> dict[str, Any]:
    """The names that formulaic predefines in a formula."""
    return dict(import_optional_dependency("formulaic.transforms", "A formula").TRANSFORMS)


def fit_state(name: str, x: Any, args: list[Any], options: dict[str, Any], kept_mask: Any) -> dict[str, Any]:
    """Fit the stateful transform `name` on the finite values of `x` in `kept_mask`, and return its state."""
    x = np.asarray(x, np.float64)
    row_mask = np.isfinite(x) if kept_mask is None else np.isfinite(x) & kept_mask
    if not row_mask.any():
        raise ValueError(f"{name}() has no complete rows to fit its state on")
    basis_options = name_basis_options(name, args, options)
    if basis_options.keys() & {"lower_bound", "upper_bound"}:
        _check_spline_range(name, np.where(row_mask, x, np.nan), args, options, basis_options)
    x = x if x.ndim == 1 and row_mask.all() else x[row_mask]
    if name == "ns":
        if unknown_names := options.keys() - natural_splines.PARAMETERS:
            raise ValueError(f"{min(unknown_names)} is not among {', '.join(natural_splines.PARAMETERS)}")
        return natural_splines.fit_knots(x, *args, **options)
    if name == "poly" and not basis_options.get("raw"):
        degree = basis_options.get("degree", 1)
        # With degree >= the number of distinct values, the recurrence normalises rounding error into columns
        # that appear valid.
        if len(np.unique(x[:_DISTINCT_SAMPLE_ROWS])) <= degree and len(np.unique(x)) <= degree:
            raise ValueError(f"degree={degree} must be less than the number of distinct values")

    def fit_with_formulaic(values: NDArray[np.float64]) -> dict[str, Any]:
        state: dict[str, Any] = {}
        get_formulaic_namespace()[name](values, *args, _state=state, **options)
        return state

    state = (
        bases.fit_basis(name, x, basis_options, fit_with_formulaic)
        if name in bases.BASIS_PARAMETERS
        else None
    )
    return fit_with_formulaic(x) if state is None else state


def name_basis_options(name: str, args: list[Any], options: dict[str, Any]) -> dict[str, Any]:
    """`options`, and the positional `args` of a spline or polynomial under their parameter names."""
    parameters = natural_splines.PARAMETERS if name == "ns" else bases.BASIS_PARAMETERS.get(name, ())
    return dict(zip(parameters, args, strict=False)) | options


def _evaluate_transform(
    name: str, x: NDArray[np.float64], args: list[Any], options: dict[str, Any], state: Any
) -> Any:
    basis_options = name_basis_options(name, args, options)
    if name == "ns":
        has_intercept = bool(basis_options.get("intercept"))
        matrix = natural_splines.evaluate_basis(x, state, has_intercept)
        return Basis(matrix, tuple(str(1 + j) for j in range(matrix.shape[1])), has_intercept)
    has_kernel = name in bases.BASIS_PARAMETERS and x.ndim == 1
    if has_kernel and (result := bases.evaluate_basis(name, x, basis_options, state)) is not None:
        matrix, first_field = result
        fields = tuple(str(first_field + j) for j in range(matrix.shape[1]))
        return Basis(matrix, fields, bool(basis_options.get("include_intercept")))
    values = get_formulaic_namespace()[name](x, *args, _state=deepcopy(state), **options)
    return as_basis(values) or np.asarray(values)


def apply_transform(
    name: str, x: Any, args: list[Any], options: dict[str, Any], state: Any, kept_mask: Any
) -> Any:
    """Apply the transform `name` with its fitted `state` to the finite values of `x` in `kept_mask`.

    The result is infinite where `x` is, and NaN in the other excluded rows.
    """
    x = np.asarray(x, np.float64)
    row_mask = np.isfinite(x) if kept_mask is None else np.isfinite(x) & kept_mask
    uses_all_rows = row_mask.all()
    try:
        result = _evaluate_transform(name, x if uses_all_rows else x[row_mask], args, options, state)
    except ValueError:
        _check_spline_range(name, np.where(row_mask, x, np.nan), args, options, state)
        raise
    if uses_all_rows:
        return result
    values = result.matrix if isinstance(result, Basis) else result
    filled = np.empty((len(x), *values.shape[1:]), order="F")
    filled.T[...] = np.where(np.isinf(x), x, np.nan)
    for column, kept_values in zip(np.atleast_2d(filled.T), np.atleast_2d(values.T), strict=True):
        column[row_mask] = kept_values
    return Basis(filled, result.fields, result.spans_intercept) if isinstance(result, Basis) else filled


def _check_spline_range(name: str, x: Any, args: list[Any], options: dict[str, Any], bounds: Any) -> None:
    """Raise ValueError for the first row outside `bounds`, unless the spline `name` extrapolates."""
    extrapolation = name_basis_options(name, args, options).get("extrapolation", "raise" * (name == "bs"))
    if extrapolation != "raise":
        return
    lower, upper = (bounds.get(key) for key in ("lower_bound", "upper_bound"))
    lower, upper = (
        float(np.nanmin(x) if lower is None else lower),
        float(np.nanmax(x) if upper is None else upper),
    )
    if (is_outside := (x < lower) | (x > upper)).any():
        row = is_outside.argmax()
        raise ValueError(
            f"row {row} holds {float(x[row])!r}, outside the spline's range of {lower!r} to {upper!r}. Fit with "
            f"wider lower_bound= and upper_bound=, with extrapolation='extend' or 'clip' in {name}(), or with "
            "ns(), which extends linearly"
        ) from None


def is_categorical(value: Any) -> bool:
    """Whether a formulaic transform, such as ``hashed``, marked `value` as categorical."""
    metadata = getattr(value, "__formulaic_metadata__", None)
    return metadata is not None and metadata.kind.value == "categorical"


def as_basis(value: Any) -> Basis | None:
    """Convert a dict of columns or a 2-D `value` to a `Basis`; return None for any other value."""
    metadata = getattr(value, "__formulaic_metadata__", None)
    if isinstance(value, dict):
        matrix = np.array(list(value.values()), np.float64).T
        return Basis(matrix, tuple(map(str, value)), getattr(metadata, "spans_intercept", False))
    if getattr(value, "ndim", 1) != 2:
        return None
    fields = getattr(metadata, "column_names", None) or getattr(value, "columns", range(value.shape[1]))
    return Basis(np.asarray(value, np.float64), tuple(map(str, fields)))
