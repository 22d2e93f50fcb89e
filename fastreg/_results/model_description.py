"""The lines of a summary that describe the model, its instruments and its covariance."""

import math
from textwrap import shorten

from fastreg._results.fit_statistics import FitStatistics
lazy from fastreg._results.post_estimation.wald_tests import test_overidentification

# Keeps a formula of thousands of terms, or as many instruments, to a few lines.
_MAX_TEXT_LENGTH = 300


def describe_model(fit: FitStatistics) -> list[str]:
    """The formula, the absorbed factors and the instruments."""
    lines = [] if fit.formula is None else [f"Formula: {_shorten_text(fit.formula)}"]
    if factors := fit._absorbed_factors:
        lines.append("Fixed effects: " + ", ".join(f"{f.name} ({len(f.effects):,} levels)" for f in factors))
    if fit.removed_row_count:
        lines.append(f"Rows removed because an effect fits them perfectly: {fit.removed_row_count:,.15g}")
    if (tests := fit._solution.instrument_tests) is not None:
        lines.append(f"Instruments: {_shorten_text(', '.join(tests.instrument_names))}")
    return lines


def describe_instrument_tests(fit: FitStatistics, target: int) -> list[str]:
    if (tests := fit._solution.instrument_tests) is None:
        return []
    lines = [
        "First-stage F: " + ", ".join(f"{name} {value:.6g}" for name, value in fit.first_stage_f.items())
    ]
    if tests.n_restrictions and not math.isnan(tests.overidentification[target]):
        lines.append(repr(test_overidentification(fit, fit.target_names[target])))
    return lines


def describe_errors(fit: FitStatistics) -> list[str]:
    """The kind of the standard errors with its counts, and the distribution of the tests."""
    kind: str = fit.cov_type
    if kind == "cluster":
        counts = fit.cluster_counts or {"clusters": fit._n_clusters}
        kind = "clustered by " + ", ".join(f"{name} ({count:,})" for name, count in counts.items())
    elif kind == "HAC":
        kind = f"HAC, max_lag={fit.max_lag}, {fit._n_clusters:,} periods"
    distribution = "z" if math.isinf(fit.test_df) else f"t on {fit.test_df:,.15g} df"
    return [f"Standard errors: {kind}", f"Tests: {distribution}"]


def _shorten_text(text: str) -> str:
    return shorten(text, _MAX_TEXT_LENGTH, placeholder=" ...")
