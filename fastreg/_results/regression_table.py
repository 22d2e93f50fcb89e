"""Several fits side by side, as in a journal's regression table."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fastreg._results.axis_names import describe_axis_entry, list_axis_names
from fastreg._results.coefficient_frame import build_estimate_columns
from fastreg._results.fit_statistics import FitStatistics
from fastreg._results.name_lookup import build_name_lookup, make_unknown_name_error, read_name_list
from fastreg._results.single_fit import Fit
from fastreg._results.table_formats import RENDERERS, TableCells, TableFormat
from fastreg._utils.array_types import Floats
from fastreg._utils.public_module import set_public_module
from fastreg._utils.validation import check_count, check_flag

_STAR_THRESHOLDS = (0.05, 0.01, 0.001)
# Outside this range of magnitudes, a number without an exponent would be mostly zeros.
_MIN_POSITIONAL, _MAX_POSITIONAL = 1e-5, 1e9
# float64 has no more significant digits.
_MAX_DIGITS = 17


class _Column(NamedTuple):
    """One target of one fit."""

    title: str
    fit: FitStatistics
    target: int
    estimates: dict[str, Floats]


@set_public_module
def format_table(
    fits: Fit | Sequence[Fit] | Mapping[str, Fit],
    *,
    format: TableFormat = "text",
    terms: Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    exponentiate: bool = False,
    level: float | None = None,
    digits: int = 4,
    stars: bool = True,
) -> str:
    """Format several fits side by side: each estimate above its standard error, then the fits' statistics.

    Parameters
    ----------
    fits
        A list of fits, or a dict by column title. A fit of several targets gets a column for each.
    format : {"text", "markdown", "html", "latex"}
        Names are escaped for the format. The LaTeX needs no package.
    terms
        The coefficients or terms to show, in order. By default all.
    labels
        The text to show in place of a coefficient's name.
    exponentiate
        Show odds or rate ratios, with confidence intervals in place of the standard errors.
    level
        Show confidence intervals at this level in place of the standard errors.
    digits
        The number of significant digits.
    stars
        Mark p-values below 0.05, 0.01 and 0.001.

    Examples
    --------
    >>> import fastreg as fr
    >>> data = {"x": [1, 2, 3, 4, 5], "z": [0, 1, 0, 1, 0], "y": [2.9, 8.1, 7.1, 11.9, 11.0]}
    >>> fits = {"Short": fr.ols("y ~ x", data=data), "Long": fr.ols("y ~ x + z", data=data)}
    >>> print(fr.format_table(fits, terms=["x"], digits=3, stars=False))
                      Short      Long
    ---------------------------------
    x                  2.00      2.00
                    (0.601)  (0.0447)
    ---------------------------------
    Outcome               y         y
    Observations          5         5
    R-squared         0.787     0.999
    Adj. R-squared    0.716     0.998
    ---------------------------------
    Standard errors in parentheses.
    """
    if format not in RENDERERS:
        raise ValueError(f"format must be one of {', '.join(map(repr, RENDERERS))}, not {format!r}")
    digits, stars = min(check_count(digits, "digits"), _MAX_DIGITS), check_flag(stars, "stars")
    shows_intervals = check_flag(exponentiate, "exponentiate") or level is not None
    level = 0.95 if level is None else level
    columns = _list_columns(fits, level, exponentiate)
    all_names = dict.fromkeys(name for column in columns for name in column.fit.names)
    names = list(all_names) if terms is None else _select_names(columns, terms)
    if unknown_names := [name for name in labels or () if name not in all_names]:
        raise make_unknown_name_error(str(unknown_names[0]), "labels", all_names, "coefficient")
    cells = [_format_estimates(column, names, shows_intervals, digits, stars) for column in columns]
    row_labels = [text for name in names for text in (str((labels or {}).get(name, name)), "")]
    estimate_rows = [list(row) for row in zip(row_labels, *cells, strict=True) if any(row)]
    notes = []
    if any(column.fit.has_errors for column in columns):
        notes.append(
            f"{100 * level:g}% confidence intervals in brackets."
            if shows_intervals
            else "Standard errors in parentheses."
        )
        if stars:
            notes.append(", ".join(f"{'*' * (k + 1)} p < {p}" for k, p in enumerate(_STAR_THRESHOLDS)) + ".")
    if exponentiate:
        notes.insert(0, "Exponentiated estimates.")
    header = ["", *(column.title for column in columns)]
    statistic_rows = _format_statistics(columns, digits)
    return RENDERERS[format](TableCells(header, estimate_rows, statistic_rows, " ".join(notes)))


def _list_columns(fits: object, level: float, exponentiate: bool) -> list[_Column]:
    if isinstance(fits, Mapping):
        titled_fits = [(str(title), fit) for title, fit in fits.items()]
    else:
        items = fits if isinstance(fits, Iterable) and not isinstance(fits, str) else [fits]
        titled_fits = [(f"({k + 1})", fit) for k, fit in enumerate(items)]
    if not titled_fits:
        raise ValueError("fits is empty")
    columns = []
    for title, fit in titled_fits:
        if not isinstance(fit, FitStatistics):
            raise TypeError(
                f"fits must hold Fit objects, but the one for column {title} is a {type(fit).__name__}"
            )
        estimates = build_estimate_columns(fit, fit.has_errors, level, exponentiate)
        for target in range(len(list_axis_names(fit._schema))):
            values = {name: array.reshape(len(array), -1)[:, target] for name, array in estimates.items()}
            class_suffix = f" {list_axis_names(fit._schema)[target]}" * (fit.family == "multinomial")
            columns.append(_Column(title + class_suffix, fit, target, values))
    return columns


def _select_names(columns: list[_Column], terms: Sequence[str]) -> list[str]:
    lookups, names = [build_name_lookup(column.fit) for column in columns], []
    for term in read_name_list(terms, "terms"):
        matches = [lookup.names[j] for lookup in lookups for j in lookup.find_positions(term) or ()]
        if not matches:
            known_names = dict.fromkeys(name for lookup in lookups for name in lookup.positions_by_name)
            raise make_unknown_name_error(term, "terms", known_names)
        names += matches
    return list(dict.fromkeys(names))


def _format_estimates(
    column: _Column, names: list[str], shows_intervals: bool, digits: int, stars: bool
) -> list[str]:
    """Two cells for each of `names`: the estimate, and its uncertainty."""
    fit, cells = column.fit, []
    position_by_name = {name: position for position, name in enumerate(fit.names)}
    separated = [
        name
        for name, value in zip(
            fit.names, fit.params.reshape(len(fit.names), -1)[:, column.target], strict=True
        )
        if math.isinf(value)
    ]
    reason_by_name = dict.fromkeys(separated, "separated") | dict.fromkeys(fit.aliased, "aliased")
    for name in names:
        if name not in position_by_name or name in reason_by_name:
            cells += [reason_by_name.get(name, ""), ""]
            continue
        values = {key: array[position_by_name[name]] for key, array in column.estimates.items()}
        texts = {key: _format_number(value, digits) for key, value in values.items()}
        if not fit.has_errors:
            cells += [texts["estimate"], ""]
            continue
        n_stars = stars * sum(values["p_value"] < threshold for threshold in _STAR_THRESHOLDS)
        template = "[{conf_low}, {conf_high}]" if shows_intervals else "({std_error})"
        cells += [texts["estimate"] + "*" * n_stars, template.format_map(texts)]
    return cells


def _format_statistics(columns: list[_Column], digits: int) -> list[list[str]]:
    """The rows below the estimates. A row that says nothing, as "classical" errors in every fit, is omitted."""
    absorbed_names = list(
        dict.fromkeys(factor.name for column in columns for factor in column.fit._absorbed_factors)
    )
    statistics = [_describe_fit(column.fit, column.target, absorbed_names, digits) for column in columns]
    defaults = {"Family": "gaussian", "Standard errors": "classical"}
    rows = [[label, *(cells[label] for cells in statistics)] for label in statistics[0]]
    return [row for row in rows if set(row[1:]) - {"", defaults.get(row[0])}]


def _describe_fit(fit: FitStatistics, target: int, absorbed_names: list[str], digits: int) -> dict[str, str]:
    def format_statistic(name: str, is_defined: bool, decimals: int | None = None) -> str:
        value = (
            np.broadcast_to(getattr(fit, name), len(list_axis_names(fit._schema)))[target]
            if is_defined
            else math.nan
        )
        if math.isnan(value):
            return ""
        return _format_number(value, digits) if decimals is None else f"{value:,.{decimals}f}"

    is_linear = fit._spec.family.is_linear
    own_absorbed_names, instruments = (
        {factor.name for factor in fit._absorbed_factors},
        fit._solution.instrument_tests,
    )
    has_likelihood = fit.has_errors and not is_linear
    return {
        "Outcome": describe_axis_entry(fit._schema, target),
        "Family": "gaussian"
        if is_linear
        else f"{fit.family} ({fit.link}{', Firth' * (fit.method == 'Firth')})",
        **{f"{name} effects": "Yes" if name in own_absorbed_names else "No" for name in absorbed_names},
        "Instrumented": ", ".join(fit.names[-len(instruments.first_stage_f) :]) if instruments else "",
        "Standard errors": _describe_covariance(fit) if fit.has_errors else "",
        "Observations": f"{fit.n_obs:,.15g}",
        "R-squared": format_statistic("r2", is_linear),
        "Adj. R-squared": format_statistic("adj_r2", is_linear and fit.has_errors),
        "Within R-squared": format_statistic("within_r2", is_linear and bool(own_absorbed_names)),
        "Theta": _format_number(fit._spec.family.parameter, digits)
        if fit.family == "negative_binomial"
        else "",
        "Log-likelihood": format_statistic("loglik", has_likelihood, 1),
        "AIC": format_statistic("aic", has_likelihood, 1),
    }


def _describe_covariance(fit: FitStatistics) -> str:
    if fit.max_lag is not None:
        return f"{fit.cov_type} (lag {fit.max_lag})"
    return f"{fit.cov_type} ({', '.join(fit.cluster_counts)})" if fit.cluster_counts else fit.cov_type


def _format_number(value: float, digits: int) -> str:
    """`digits` significant digits, trailing zeros included, and every digit before the decimal point."""
    if not value or not math.isfinite(value):
        return f"{value:g}"
    scientific = f"{value:.{digits - 1}e}"
    if not _MIN_POSITIONAL <= abs(value) < _MAX_POSITIONAL:
        return scientific
    return f"{value:.{max(digits - 1 - int(scientific.partition('e')[2]), 0)}f}"
