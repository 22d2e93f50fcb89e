"""Wald tests of hypotheses and of terms, and estimates of contrasts."""

import math
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
lazy import pandas

from fastreg._inference.linear_hypothesis import LinearCombinations
from fastreg._results.coefficient_frame import build_term_frame
from fastreg._results.fit_statistics import FitStatistics
from fastreg._results.name_lookup import (
    Term,
    build_name_lookup,
    make_unknown_name_error,
    normalize_name,
    read_name_list,
)
from fastreg._results.post_estimation.fit_estimates import (
    build_derived_frame,
    compute_std_errors,
    find_target_index,
    get_factored_estimates,
    is_exact_fit,
    stack_targets,
)
from fastreg._results.post_estimation.restrictions import Restrictions, read_restrictions
from fastreg._results.wald_result import HypothesisTest
from fastreg._utils.array_types import Floats

# A column whose standardised entry in a dependency is below this fraction of the largest is not part of it.
_MIN_DEPENDENCY_FRACTION = 1e-7


def test_hypothesis(fit: FitStatistics, hypothesis: object, target: str | None) -> HypothesisTest:
    """See `Fit.test_hypothesis`."""
    target_index = find_target_index(fit, target)
    estimates = get_factored_estimates(fit, target_index)
    labels, matrix, values = _read_estimable_restrictions(fit, hypothesis, "hypothesis")
    combinations = LinearCombinations.from_raw(estimates, matrix)
    chi_square = (
        math.nan if _lacks_tests(fit, target_index) else combinations.compute_chi_squares(values).sum()
    )
    if math.isnan(chi_square) and (row := combinations.find_redundant_row()) is not None:
        raise ValueError(
            f"{labels[row]!r} in hypothesis repeats or contradicts the equations before it; remove it"
        )
    if not _lacks_tests(fit, target_index) and (
        math.isnan(chi_square) or _exceeds_clusters(fit, len(labels))
    ):
        clusters = f" from {fit._n_clusters} clusters" if fit._n_clusters else ""
        raise ValueError(
            f"the {fit.cov_type} covariance{clusters} is singular for the {len(labels)} equations of "
            "hypothesis, so they have no joint test; test fewer, or use classical errors"
        )
    return HypothesisTest.from_chi_square("Wald", chi_square, len(labels), fit.test_df)


def test_overidentification(fit: FitStatistics, target: str | None) -> HypothesisTest:
    if (tests := fit._solution.instrument_tests) is None:
        raise ValueError("test_overidentification needs a fit with instruments")
    if not tests.n_restrictions:
        raise ValueError(
            "the model is exactly identified, so there is no restriction to test: test_overidentification "
            "needs more instruments than endogenous columns"
        )
    statistic = float(tests.overidentification[find_target_index(fit, target)])
    return HypothesisTest(
        "Hansen" if fit._spec.covariance.is_robust else "Sargan", statistic, tests.n_restrictions
    )


def estimate_contrast(
    fit: FitStatistics, contrast: object, level: float, exponentiate: bool
) -> pandas.DataFrame:
    """See `Fit.estimate_contrast`."""
    fit._check_has_errors()
    labels, matrix, values = _read_estimable_restrictions(fit, contrast, "contrast")
    combine = partial(LinearCombinations.from_raw, matrix=matrix)
    differences = [
        combine(get_factored_estimates(fit, k)).compute_differences(values)
        for k in range(len(fit.target_names))
    ]
    errors = compute_std_errors(fit, combine)
    return build_derived_frame(fit, labels, stack_targets(fit, differences), errors, level, exponentiate)


def test_terms(fit: FitStatistics, selected_names: Iterable[str] | None) -> pandas.DataFrame:
    """See `Fit.test_terms`."""
    fit._check_has_errors()
    all_terms = build_name_lookup(fit).terms
    terms = [term for term in all_terms if term.positions]
    if selected_names is not None:
        terms = [_find_term(all_terms, name) for name in read_name_list(selected_names, "terms")]
    interactions = [term for term in all_terms if len(term.variables) > 1]
    tested_positions = [_list_tested_positions(fit, term, interactions) for term in terms]
    tests = []
    for target_index in range(len(fit.target_names)):
        estimates, target_tests = get_factored_estimates(fit, target_index), []
        for positions, df in tested_positions:
            chi_square = math.nan
            if not (_lacks_tests(fit, target_index) or _exceeds_clusters(fit, len(positions))):
                matrix = np.zeros((len(positions), len(fit.names)))
                matrix[np.arange(len(positions)), positions] = 1
                combinations = LinearCombinations.from_raw(estimates, _add_intercept_column(fit, matrix))
                chi_square = combinations.compute_chi_squares(np.zeros(len(positions)))[-df:].sum()
            target_tests.append(HypothesisTest.from_chi_square("Wald", chi_square, df, fit.test_df))
        tests.append(target_tests)
    columns = {
        name: stack_targets(fit, [np.array([getattr(test, name) for test in row], dtype) for row in tests])
        for name, dtype in (("statistic", float), ("df", int), ("p_value", float))
    }
    return build_term_frame(columns, [term.name for term in terms], fit.target_names)


def _find_term(terms: Sequence[Term], name: str) -> Term:
    matches = [term for term in terms if term.name == name]
    matches = matches or [term for term in terms if normalize_name(term.name) == normalize_name(name)]
    if len(matches) != 1 or not matches[0].positions:
        raise make_unknown_name_error(name, "terms", [term.name for term in terms if term.positions], "term")
    return matches[0]


def _list_tested_positions(
    fit: FitStatistics, term: Term, interactions: Sequence[Term]
) -> tuple[list[int], int]:
    """The coefficients of the terms that contain `term` and then its own, with the count of its own.

    A type II statistic is what the term's own coefficients add to the statistic of the terms that contain it.
    """
    relatives = [j for other in interactions if term.variables < other.variables for j in other.positions]
    positions, degeneracy = relatives + term.positions, fit._solution.degeneracy
    if degeneracy is None:
        return positions, len(term.positions)
    is_aliased = degeneracy.aliased[fit._params_slice]
    df = np.count_nonzero(~is_aliased[term.positions])
    faulty = [j for j in positions if not is_aliased[j] and degeneracy.limits[fit._params_slice][j]]
    faulty += _find_replacing_columns(fit, relatives) + _find_replacing_columns(fit, positions)
    if faulty or not df:
        raise ValueError(
            f"the term {term.name!r} has no test, because {_describe_estimate(fit, (faulty or term.positions)[0])}; "
            "remove it from the model, or select the other terms with terms="
        )
    return [j for j in positions if not is_aliased[j]], int(df)


def _find_replacing_columns(fit: FitStatistics, positions: list[int]) -> list[int]:
    """The aliased columns that would replace the columns `positions` in a model without those.

    If there are none, as with an empty cell of an interaction, the test of the other columns is the term's.
    """
    degeneracy, errors = fit._solution.degeneracy, fit._solution.unscaled_std_errors
    assert degeneracy is not None and errors is not None
    sizes = np.abs(degeneracy.dependencies) / np.where(errors > 0, errors, np.inf)
    sizes[:, 0] = 0
    is_involved = (sizes > _MIN_DEPENDENCY_FRACTION * sizes.max(axis=1, keepdims=True))[:, fit._params_slice]
    aliased_positions = np.flatnonzero(degeneracy.aliased[fit._params_slice])
    return [int(j) for j in aliased_positions[is_involved[:, positions].any(axis=1)] if j not in positions]


def _read_estimable_restrictions(
    fit: FitStatistics, specification: object, argument_name: str
) -> Restrictions:
    """The restrictions on [1, X]. Raises ValueError if one involves an aliased or separated estimate."""
    labels, matrix, values = read_restrictions(specification, build_name_lookup(fit), argument_name)
    if (is_faulty := matrix.any(axis=0) & fit._non_finite_mask).any():
        raise ValueError(
            f"{argument_name} cannot be evaluated, because {_describe_estimate(fit, int(is_faulty.argmax()))}"
        )
    return Restrictions(labels, _add_intercept_column(fit, matrix), values)


def _describe_estimate(fit: FitStatistics, position: int) -> str:
    name = fit.names[position]
    if name in fit.aliased:
        return f"{name!r} is aliased: it is a linear combination of other columns, and has no estimate"
    return f"{name!r} is separated: its estimate is infinite. fastreg.compare_fits can test it"


def _add_intercept_column(fit: FitStatistics, matrix: Floats) -> Floats:
    return np.pad(matrix, ((0, 0), (len(fit._solution.params) - len(fit.names), 0)))


def _lacks_tests(fit: FitStatistics, target_index: int) -> bool:
    """Whether the target's `p_values` are NaN, because it has no residuals to estimate a variance from."""
    return fit._has_undefined_errors or bool(is_exact_fit(fit)[target_index])


def _exceeds_clusters(fit: FitStatistics, n_equations: int) -> bool:
    """The scores of G clusters sum to zero, so they span at most G - 1 dimensions."""
    return 0 < fit._n_clusters <= n_equations
