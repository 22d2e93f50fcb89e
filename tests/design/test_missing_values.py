"""Missing values raise ValueError by default; missing="drop" fits the complete cases."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from tests.support.problems import assert_same_fit, simulate_problem

pytestmark = pytest.mark.filterwarnings("error")
FIT_FUNCTIONS = [fr.ols, fr.logistic, fr.gradient_descent]


def make_arguments(n_rows):
    X, y = simulate_problem(1, "binomial", n_rows=n_rows)
    return {"X": X, "y": y, "weights": 1.0 + np.arange(n_rows) % 2, "offset": np.linspace(0, 1, n_rows)}


@pytest.mark.parametrize("call", FIT_FUNCTIONS)
@pytest.mark.parametrize("name", ["X", "y", "weights", "offset"])
@pytest.mark.parametrize("value, missing", [(np.nan, "raise"), (np.inf, "raise"), (-np.inf, "drop")])
def test_the_error_names_the_argument_and_the_first_row(call, name, value, missing):
    arguments = make_arguments(9000)
    (arguments["X"][:, 2] if name == "X" else arguments[name])[[4321, 8000]] = value
    with pytest.raises(ValueError, match=rf"(?=.*\b{'x2' if name == 'X' else name}\b)(?=.*row 4321)"):
        call(**arguments, missing=missing)


@pytest.mark.parametrize("n_rows", [200, 70_000])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    "call", [fr.ols, fr.logistic, partial(fr.ols, cov_type="HC3"), partial(fr.logistic, firth=True)]
)
def test_drop_is_the_fit_to_the_complete_rows(call, masked, n_rows):
    arguments, rng = make_arguments(n_rows), np.random.default_rng(2)
    missing_masks = {name: rng.random(values.shape) < 0.05 for name, values in arguments.items()}
    missing_masks["y"][: n_rows // 3] = True
    complete = ~np.column_stack(list(missing_masks.values())).any(axis=1)
    if masked:
        incomplete_arguments = {
            name: np.ma.array(np.where(missing_masks[name], -np.inf, v), mask=missing_masks[name])
            for name, v in arguments.items()
        }
    else:
        incomplete_arguments = {
            name: np.where(missing_masks[name], np.nan, values) for name, values in arguments.items()
        }
    assert_same_fit(
        call(**incomplete_arguments, missing="drop"),
        call(**{name: v[complete] for name, v in arguments.items()}),
    )


def test_gradient_descent_drops_rows_too():
    X, y = simulate_problem(3, "binomial")
    X[0, 1] = np.nan
    for options in [{}, {"learning_rate": 1e-3, "max_iter": 5, "tol": 0}]:
        fit = fr.gradient_descent(X, y, family="binomial", missing="drop", **options)
        assert_allclose(
            fit.params, fr.gradient_descent(X[1:], y[1:], family="binomial", **options).params, rtol=1e-6
        )
        assert fit.n_obs == 119


def test_a_cluster_whose_rows_are_all_dropped_does_not_count():
    X, y = simulate_problem(4)
    clusters = np.arange(120) // 10
    y[:10] = np.nan
    fit = fr.ols(X, y, clusters=clusters, missing="drop")
    assert_allclose(fit.p_values, fr.ols(X[10:], y[10:], clusters=clusters[10:]).p_values, rtol=1e-9)


def test_a_missing_cluster_label_is_a_missing_value():
    X, y = simulate_problem(5)
    clusters = np.r_[np.nan, np.arange(119) % 8]
    with pytest.raises(ValueError, match=r"clusters.*row 0"):
        fr.ols(X, y, clusters=clusters)
    assert_same_fit(
        fr.ols(X, y, clusters=clusters, missing="drop"), fr.ols(X[1:], y[1:], clusters=clusters[1:])
    )


@pytest.mark.parametrize("call", FIT_FUNCTIONS)
def test_masked_integers_are_missing(call):
    X, y = simulate_problem(6, "binomial")
    X = np.ma.array(np.round(9 * X).astype(int))
    X[50, 1] = np.ma.masked
    with pytest.raises(ValueError, match=r"x1.*row 50"):
        call(X, y)


@pytest.mark.parametrize("call", FIT_FUNCTIONS)
def test_dropping_every_row_raises(call):
    with pytest.raises(ValueError, match="row"):
        call(simulate_problem(7)[0], np.full(120, np.nan), missing="drop")
