"""Formatting of a fit's coefficient table as text and as notebook HTML."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import numpy as np

from fastreg._results.axis_names import describe_axis_entry, ensure_target_axis, list_axis_names
from fastreg._results.coefficient_frame import build_estimate_columns
from fastreg._results.fit_statistics import FitStatistics
from fastreg._results.model_description import describe_errors, describe_instrument_tests, describe_model
from fastreg._results.name_lookup import build_name_lookup
from fastreg._results.table_formats import align_rows, format_html_row
from fastreg._utils.array_types import Floats

# Below this, a p-value is close to underflow and is formatted from its logarithm.
_MIN_DIRECT_LOG10_P = -300
# Below this, the logarithm has too few fractional digits to give a mantissa, and the p-value prints as 0.
_MIN_PRINTABLE_LOG10_P = -1e9
_FIELD_SEPARATOR = "   "


class SummarySection(NamedTuple):
    """The formatted table and statistics of one target."""

    title: str
    description: list[str]
    header: list[str]
    rows: list[list[str]]
    footer: list[str]


class Summary:
    """The coefficient table of a fit. It prints as text, and a notebook shows it as HTML."""

    def __init__(self, sections: list[SummarySection]) -> None:
        self._sections = sections

    def __repr__(self) -> str:
        return "\n\n".join(map(_render_text, self._sections))

    def _repr_html_(self) -> str:
        return "\n".join(map(_render_html, self._sections))


def build_summary(fit: FitStatistics, terms: Sequence[str] | None = None) -> Summary:
    """Format the coefficients of `terms`, by default all, with one section for each target."""
    positions = (
        range(len(fit.names)) if terms is None else build_name_lookup(fit).get_positions(terms, "terms")
    )
    n_hidden = len(fit.names) - len(positions)
    notes = [f"Coefficients not shown: {n_hidden:,}"] * bool(n_hidden) + _format_notes(fit)
    columns = {
        name: ensure_target_axis(values)
        for name, values in build_estimate_columns(fit, fit.has_errors).items()
    }
    log10_p_values = ensure_target_axis(fit.log10_p_values) if fit.has_errors else None
    statistic_name = "z" if fit.has_errors and math.isinf(fit.test_df) else "t"
    header = ["", "estimate", "std error", statistic_name, "p", "2.5%", "97.5%"][: 1 + len(columns)]
    sections = []
    for target in range(columns["estimate"].shape[1]):
        cells = {
            name: [_format_number(value) for value in values[:, target]] for name, values in columns.items()
        }
        if log10_p_values is not None:
            cells["t_value"] = [_format_number(t, 4) for t in columns["t_value"][:, target]]
            cells["p_value"] = [_format_p_value(log10_p) for log10_p in log10_p_values[:, target]]
        rows = [[str(fit.names[j]), *(column[j] for column in cells.values())] for j in positions]
        title = f"{_format_title(fit)} for {describe_axis_entry(fit._schema, target)}"
        # The classes of a multinomial fit share their statistics, which follow the last.
        outcome = target - (len(list_axis_names(fit._schema)) - len(fit.target_names))
        footer = (
            _format_statistics(fit, outcome) + describe_instrument_tests(fit, outcome) + notes
            if outcome >= 0
            else []
        )
        sections.append(SummarySection(title, describe_model(fit), header, rows, footer))
    return Summary(sections)


def _format_title(fit: FitStatistics) -> str:
    if fit.method == "least squares":
        return "Least squares" if fit._solution.instrument_tests is None else "Two-stage least squares"
    return f"GLM ({fit.family} family, {fit.link} link, {fit.method})"


def _format_statistics(fit: FitStatistics, target: int) -> list[str]:
    def format_field(label: str, values: float | Floats, digits: int = 6) -> str:
        return f"{label}: {_format_number(np.ravel(values)[target], digits)}"

    lines = [
        [f"Observations: {fit.n_obs:,.15g}", f"Rank: {fit.rank:,}", f"Residual df: {fit.df_resid:,.15g}"]
    ]
    if fit.method != "least squares":
        deviances = [format_field("Deviance", fit.deviance), format_field("Null deviance", fit.null_deviance)]
        lines.append([*deviances, f"Iterations: {fit.n_iter}"])
        if fit.has_errors and fit.family != "multinomial":
            pearson_ratio = fit.pearson_chi2 / fit.df_resid if fit.df_resid > 0 else math.nan
            ratio_field = format_field("Pearson chi-square / df", pearson_ratio)
            lines.append([format_field("Dispersion", fit.dispersion), ratio_field])
        if (theta := fit._solution.theta) is not None:
            lines.append(
                [format_field("Theta", theta.value) + " (the Poisson limit)" * math.isinf(theta.value)]
            )
            if fit.has_errors and math.isfinite(theta.value):
                lines[-1].append(format_field("Std error", theta.std_error))
    else:
        lines.append([format_field("R-squared", fit.r2)])
        if fit._absorbed_factors:
            lines[-1].append(format_field("Within", fit.within_r2))
        if fit.has_errors:
            lines[-1] += [format_field("Adjusted", fit.adj_r2), format_field("Sigma", fit.sigma)]
            if not np.isnan(np.ravel(fit.f_statistic)[target]):
                p_field = (
                    format_field("p", fit.f_p_value, 3) if np.ravel(fit.f_p_value)[target] else "p: <1e-300"
                )
                lines.append([format_field("F", fit.f_statistic), p_field])
    if fit.has_errors and not np.isnan(np.ravel(fit.loglik)[target]):
        criteria = {"Log-likelihood": fit.loglik, "AIC": fit.aic, "BIC": fit.bic}
        lines.append([format_field(label, values, 8) for label, values in criteria.items()])
    return [_FIELD_SEPARATOR.join(fields) for fields in lines]


def _format_notes(fit: FitStatistics) -> list[str]:
    notes = []
    if penalty := fit._spec.penalty:
        verb = "Penalised with" if penalty.shrinks else "Fitted within"
        notes.append(f"{verb} {penalty.describe()}, so there are no standard errors.")
        if penalty.shrinks and penalty.standardize:
            notes.append("The penalty applies to the coefficients of standardised columns.")
    elif not fit.has_errors:
        notes.append("This fit has no standard errors.")
    else:
        notes.append(_FIELD_SEPARATOR.join(describe_errors(fit)))
    if fit.aliased:
        cause = "the effects and earlier columns" if fit._absorbed_factors else "earlier columns"
        notes.append(f"Aliased (explained by {cause}): " + ", ".join(map(str, fit.aliased)))
    if fit.method != "least squares" and fit.separated:
        notes.append("Separated (no finite estimate): " + ", ".join(map(str, fit.separated)))
    return notes


def _format_number(value: float, digits: int = 6) -> str:
    return f"{value:.{digits}g}"


def _format_p_value(log10_p: float) -> str:
    """Three significant digits of a p-value, even if it underflows float64."""
    if not _MIN_PRINTABLE_LOG10_P < log10_p < _MIN_DIRECT_LOG10_P:
        return _format_number(10.0**log10_p, 3)
    exponent = math.floor(log10_p)
    mantissa, _, carry = f"{10.0 ** (log10_p - exponent):.2e}".partition("e")
    return f"{mantissa}e{exponent + int(carry)}"


def _render_text(section: SummarySection) -> str:
    header, *rows = ("  ".join(row) for row in align_rows([section.header, *section.rows]))
    separator = "-" * len(header)
    return "\n".join(
        [section.title, *section.description, separator, header, *rows, separator, *section.footer]
    )


def _render_html(section: SummarySection) -> str:
    caption = "<br>\n".join(map(escape, [section.title, *section.description]))
    body = "\n".join(map(format_html_row, section.rows))
    footer = "<br>\n".join(escape(line).replace(_FIELD_SEPARATOR, "&emsp;") for line in section.footer)
    return (
        f"<table>\n<caption>{caption}</caption>\n"
        f"<thead>{format_html_row(section.header, 'th')}</thead>\n"
        f"<tbody>\n{body}\n</tbody>\n</table>\n<p>{footer}</p>"
    )
