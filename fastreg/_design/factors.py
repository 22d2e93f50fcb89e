"""A factor of a model: the source of its values, and the model columns that encode it."""

import ast
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.categorical import CategoricalColumn
from fastreg._columns.column_reader import Column
from fastreg._columns.frame_adapters import Frame
from fastreg._columns.label_sort import argsort_labels
from fastreg._design.term_limits import check_term_width
from fastreg._formula.expression_syntax import list_names, parse_expression
from fastreg._formula.transforms import Basis, get_formulaic_namespace
from fastreg._utils.call_stack import read_caller_variables
lazy from fastreg._columns.label_types import check_chunk_labels
lazy from fastreg._formula.expression_evaluator import Expression, GroupReader

# Streams and resampling build the same contrast repeatedly. Up to this many levels, a cached one takes 8 MB.
MAX_CACHED_LEVELS = 500


class Contrast(NamedTuple):
    """A coding other than treatment coding: row k of `matrix` encodes level k; `fields` names its columns."""

    matrix: tuple[tuple[float, ...], ...]
    fields: tuple[str, ...]
    # Whether the user gave the matrix. This is only checked before a fit, so it is not stored.
    is_custom: bool = False


class Factor(NamedTuple):
    """A numeric variable, a `Basis` with `fields`, or a categorical variable with `levels`.

    Its values come from `expression`, or from the column `name` if that is None. `reference` holds the
    reference level if the formula specifies one. `level_order` is the declared list of levels, stored when
    the schemas of several chunks may have to be merged.
    """

    name: str
    expression: Expression | None = None
    levels: tuple[Any, ...] | None = None
    reference: tuple[Any, ...] = ()
    contrast: Contrast | None = None
    level_order: tuple[Any, ...] = ()
    fields: tuple[str, ...] | None = None
    # Whether its columns sum to one, so that one is dropped if earlier terms already span the intercept.
    spans_intercept: bool = False

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the input columns that it reads."""
        return (self.name,) if self.expression is None else self.expression.columns

    def count_columns(self, reduced: bool) -> int:
        """The number of model columns; if `reduced`, without the one that is redundant with the intercept."""
        if reduced and self.contrast is not None:
            return len(self.contrast.fields)
        column_keys = self.fields if self.levels is None else self.levels
        return 1 if column_keys is None else max(len(column_keys) - reduced, 0)

    def get_reference_position(self) -> int:
        """The position of the reference level in `levels`."""
        if not self.reference or not self.levels:
            return 0
        if self.reference[0] not in self.levels:
            raise ValueError(
                f"the reference level {self.reference[0]!r} of {self.name} is absent from the training rows"
            )
        return self.levels.index(self.reference[0])

    def list_column_keys(self, reduced: bool) -> Sequence[Any]:
        """The level or field of each model column."""
        if reduced and self.contrast is not None:
            return self.contrast.fields
        if self.levels is None:
            return (None,) if self.fields is None else self.fields[reduced:]
        dropped_position = self.get_reference_position() if reduced else len(self.levels)
        return self.levels[:dropped_position] + self.levels[dropped_position + 1 :]

    def list_column_names(self, reduced: bool) -> list[str]:
        """The model column names, in formulaic's format."""
        if self.levels is None and self.fields is None:
            return [self.name]
        prefix = "T." if reduced and self.levels is not None and self.contrast is None else ""
        return [f"{self.name}[{prefix}{column_key}]" for column_key in self.list_column_keys(reduced)]

    def read_values(
        self, frame: Frame, kept_mask: NDArray[np.bool_] | None = None, read_groups: GroupReader | None = None
    ) -> Column | Basis:
        """Read its values from `frame`, checking that their type and fields match the training data."""
        if self.expression is not None:
            value = self.expression.transform(frame, self.levels is not None, kept_mask, read_groups)
        else:
            value = frame.read_column(self.name) if self.levels is None else frame.read_categorical(self.name)
        if isinstance(value, CategoricalColumn) and self.levels is None:
            raise TypeError(
                f"{frame.argument_name} column {self.name!r} holds text or categories, "
                "but the fit had numbers"
            )
        if (value.fields if isinstance(value, Basis) else None) != self.fields:
            raise ValueError(f"{self.name} generates different columns than it did for the training data")
        return value

    def merge_levels(self, other: Factor) -> Factor:
        """The factor with the union of the levels of `self` and `other`."""
        if (self.levels is None) != (other.levels is None):
            raise ValueError(f"column {self.name!r} holds numbers in one chunk and categories in another")
        if self.expression is not None and other.expression is not None:
            expression = self.expression.merge(other.expression)
            if expression is not self.expression:
                return self._replace(expression=expression).merge_levels(other)
        if self.levels is None or other.levels is None or self.levels == other.levels:
            return self
        check_chunk_labels(f"column {self.name!r}", self.levels, other.levels)
        if self.contrast is not None:
            raise ValueError(f"the contrasts of {self.name} need every level in every chunk")
        union = dict.fromkeys(self.levels + other.levels)
        for level_order in (self.level_order, other.level_order):
            if union.keys() <= set(level_order):
                return self._replace(
                    levels=tuple(level for level in level_order if level in union), level_order=level_order
                )
        levels = list(union)
        return self._replace(levels=tuple(levels[i] for i in argsort_labels(levels)), level_order=())


def fit_factor(
    name: str, expression: Expression | None, value: Column | Basis, kept_mask: Any, keep_level_order: bool
) -> Factor:
    """The factor of `value`, with the levels that occur in `kept_mask`.

    With `keep_level_order`, the dtype's declared order is stored in `level_order`.
    """
    if isinstance(value, Basis):
        return Factor(name, expression, fields=value.fields, spans_intercept=value.spans_intercept)
    if not isinstance(value, CategoricalColumn):
        return Factor(name, expression)
    codes = value.find_used_codes(kept_mask)
    if 2 * len(codes) > len(value) and not keep_level_order:
        # Reject an ID column before sorting its levels, which would take seconds. Penalised fits, which set
        # `keep_level_order`, can use one.
        check_term_width(name, len(codes))
    used_levels = CategoricalColumn(value.codes, value.levels[value.order_codes(codes)]).list_levels()
    level_order = tuple(value.list_levels()) if value.has_declared_order and keep_level_order else ()
    factor = Factor(name, expression, tuple(used_levels), level_order=level_order, spans_intercept=True)
    call = parse_expression(expression.code) if expression is not None and expression.is_categorical else None
    if isinstance(call, ast.Call) and (call.args[1:] or call.keywords):
        return _apply_categorical_options(factor, *_evaluate_categorical_options(name, call))
    return factor


def _evaluate_categorical_options(name: str, call: ast.Call) -> tuple[Any, Any, bool]:
    """Evaluate the arguments after ``x`` in ``C(x, contrasts, levels=, spans_intercept=)`` or ``factor``."""

    def collect_options(contrasts: Any = None, *, levels: Any = None, spans_intercept: bool = True) -> Any:
        return contrasts, levels, spans_intercept

    def collect_factor_options(levels: Any = None, *labels: Any, **options: Any) -> Any:
        if labels or options:
            raise TypeError("factor() takes only levels; for an ordered factor write C(x, contr.poly)")
        return collect_options(levels=levels)

    options_call = ast.Call(call.func, call.args[1:], call.keywords)
    code = compile(ast.fix_missing_locations(ast.Expression(options_call)), "<formula>", "eval")
    try:
        return eval(
            code,
            read_caller_variables(list_names(options_call))
            | get_formulaic_namespace()
            | {"C": collect_options, "factor": collect_factor_options},
        )
    except Exception as error:
        raise ValueError(f"{name} in the formula cannot be evaluated: {error}") from error


def _apply_categorical_options(
    factor: Factor, contrasts: Any, declared_levels: Any, spans_intercept: bool
) -> Factor:
    levels = factor.levels or ()
    if declared_levels is not None:
        level_order = tuple(
            dict.fromkeys(declared_levels.tolist() if hasattr(declared_levels, "tolist") else declared_levels)
        )
        if undeclared_levels := [level for level in levels if level not in level_order]:
            raise ValueError(f"{factor.name} holds {undeclared_levels[0]!r}, which is not among its levels=")
        levels = tuple(level for level in level_order if level in levels)
        factor = factor._replace(levels=levels, level_order=level_order)
    factor = factor._replace(spans_intercept=spans_intercept)
    if contrasts is None:
        return factor
    registry = get_formulaic_namespace()["contr"]
    if isinstance(contrasts, type):
        contrasts = contrasts()
    if type(contrasts) is registry.treatment:
        has_default_base = contrasts.base is registry.treatment().base
        return factor if has_default_base else factor._replace(reference=(contrasts.base,))
    if isinstance(contrasts, str | int | float):
        raise ValueError(
            f"to choose the reference level of {factor.name}, write contr.treatment({contrasts!r})"
        )
    if not hasattr(contrasts, "get_coding_matrix"):
        contrasts = registry.custom(contrasts)
    if len(levels) < 2:
        return factor
    check_term_width(factor.name, len(levels))
    is_builtin = type(contrasts) in (
        registry.sum,
        registry.helmert,
        registry.diff,
        registry.SAS,
        registry.poly,
    )
    # A list of polynomial scores is not hashable.
    if is_builtin and len(levels) <= MAX_CACHED_LEVELS and getattr(contrasts, "scores", None) is None:
        contrast_class: type = type(contrasts)
        options = tuple(vars(contrasts).items())
        contrast = _get_builtin_contrast(factor.name, contrast_class, options, levels, str(levels))
    else:
        contrast = _build_contrast(factor.name, contrasts, levels, isinstance(contrasts, registry.custom))
    return factor._replace(contrast=contrast)


@lru_cache(maxsize=8)
def _get_builtin_contrast(
    name: str, contrast_class: type, options: tuple[Any, ...], levels: tuple[Any, ...], level_text: str
) -> Contrast:
    """`level_text` distinguishes equal levels that give different column names, such as 1 and 1.0."""
    return _build_contrast(name, contrast_class(**dict(options)), levels, False)


def _build_contrast(name: str, contrasts: Any, levels: tuple[Any, ...], is_custom: bool) -> Contrast:
    try:
        coding = contrasts.get_coding_matrix(list(levels))
    except ValueError as error:
        raise ValueError(f"the contrasts of {name} do not match its {len(levels)} levels: {error}") from error
    matrix = coding.to_numpy(float)
    if not np.isfinite(matrix).all():
        raise ValueError(f"the contrasts of {name} are not finite for its {len(levels)} levels")
    name_format = contrasts.get_factor_format(levels)
    fields = tuple(name_format.format(name="", field=field)[1:-1] for field in coding.columns)
    return Contrast(tuple(map(tuple, matrix.tolist())), fields, is_custom)
