"""Every group equals the single fit of its rows, and a failed group does not affect the others."""

import _thread
import pickle
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from tests.batch.single_fits import assert_bitwise_equal, assert_matches_single_fit, fit_single, simulate_data
from tests.support import oracles


def make_labels(n_rows, n_groups, seed=0):
    return np.random.default_rng(seed).permutation(n_rows) % n_groups


@pytest.mark.parametrize("seed", range(80))
def test_groups_equal_single_fits_under_any_mix_of_options(seed):
    rng = np.random.default_rng(seed)
    family = ["gaussian", "binomial", "poisson", "gamma"][seed % 4]
    n_rows = int(rng.choice([400, 3000]))
    X, y = simulate_data(n_rows, int(rng.integers(1, 6)), family, seed)
    groups = make_labels(n_rows, 4, seed) if seed % 3 else np.arange(n_rows) * 4 // n_rows
    options = {"intercept": bool(rng.random() < 0.8)}
    if family != "gaussian" or rng.random() < 0.3:
        options |= {"family": family, "dispersion": [None, "pearson", 2.0][rng.integers(3)]}
    elif rng.random() < 0.5:
        y = np.c_[y, rng.standard_normal(n_rows)]
    if rng.random() < 0.5:
        options |= {
            "weights": rng.integers(0, 4, n_rows),
            "weight_kind": rng.choice(["precision", "frequency"]).item(),
        }
    if rng.random() < 0.4:
        X[rng.random(n_rows) < 0.1, 0], options["missing"] = np.nan, "drop"
    if rng.random() < 0.3:
        options["offset"] = rng.normal(0, 0.3, n_rows)
    if rng.random() < 0.2:
        X = np.c_[X, np.where(groups == 1, 2 * X[:, 0], rng.standard_normal(n_rows))]
    extra_options = [
        {},
        {"l2": 3.0},
        {"clusters": rng.integers(30, size=n_rows)},
        {"cov_type": f"HC{rng.integers(4)}"},
    ]
    if options.get("dispersion") != 2.0:
        options |= extra_options[rng.integers(4)]
    fits = fr.grouped(X, y, groups, **options)
    for group in range(4):
        fit = fit_single(X, y, groups == group, **options)
        assert_matches_single_fit(fits, group, fit, 1e-8 if family == "gaussian" else 1e-6)
        assert fits.status[group] == ("aliased" if fit.aliased else "ok")
        if fit.has_errors:
            assert_allclose(fits.log10_p_values[group], fit.log10_p_values, rtol=1e-5)
            assert_allclose(fits.conf_int(0.9)[group], fit.conf_int(0.9), rtol=1e-5)


@pytest.mark.parametrize("cov_type", ["classical", "HC3"])
def test_ill_conditioned_groups_meet_the_accuracy_guarantee(cov_type):
    rng = np.random.default_rng(0)
    X, y = simulate_data(200, 3)
    groups = make_labels(200, 5)
    X[groups == 0, 0] = 1.7e9 + rng.random(40)
    X[np.flatnonzero(groups == 1)[5], 1] *= 300
    y[groups == 2] = X[groups == 2] @ (1 / X[groups == 2].std(axis=0)) + 1e-4 * y[groups == 2]
    X[groups == 3] = np.vander(1990.0 + np.arange(40), 4, increasing=True)[:, 1:]
    fits = fr.grouped(X, y, groups, cov_type=cov_type)
    for group in range(5):
        expected = oracles.fit_ols(X[groups == group], y[groups == group], cov_type=cov_type)
        assert_accurate = oracles.assert_least_squares if cov_type == "classical" else oracles.assert_glm
        assert_accurate(fits.params[group], fits.std_errors[group], expected)


@pytest.mark.parametrize("options", [{}, {"link": "probit"}, {"firth": True}])
def test_logistic_groups_reach_the_exact_optimum(options):
    X, y = simulate_data(240, 2, "binomial")
    groups = make_labels(240, 3)
    X[groups == 1, 0] = 1.7e9 + np.arange(80)
    fits = fr.grouped(X, y, groups, family="binomial", **options)
    for group in range(3):
        expected = oracles.fit_glm(X[groups == group], y[groups == group], **options)
        oracles.assert_glm(fits.params[group], fits.std_errors[group], expected)


def test_each_kind_of_degenerate_least_squares_group_gets_its_status():
    X, y = simulate_data(46, 2)
    groups = np.repeat(list("abcdefg"), [10, 10, 2, 3, 5, 8, 8])
    X[groups == "b", 1] = 0.3
    y[groups == "e"] = np.nan
    X[26 + 5, 0] = 1e200
    fits = fr.grouped(X, y, groups, missing="drop")
    too_few = "too_few_rows"
    assert fits.status.tolist() == ["ok", "aliased", too_few, too_few, too_few, "not_converged", "ok"]
    assert_array_equal(fits.n_obs, [10, 10, 2, 3, 0, 8, 8])
    assert np.isnan(fits.params[4:6]).all() and np.isnan(fits.p_values[2:6]).all()
    for group in (0, 1, 2, 3, 6):
        assert_matches_single_fit(fits, group, fit_single(X, y, groups == fits.groups[group]))


def test_each_kind_of_degenerate_logistic_group_gets_its_status():
    X, y = simulate_data(301, 2, "binomial")
    groups = np.r_[np.arange(300) // 60, 5]
    y[groups == 1] = 1
    y[groups == 2] = X[groups == 2, 0] > np.median(X[groups == 2, 0])
    X[groups == 3, 1] = (np.arange(60) < 20) * y[groups == 3]
    X[groups == 4, 1] = 7
    fits = fr.grouped(X, y, groups, family="binomial")
    assert fits.status.tolist() == ["ok", "separated", "separated", "separated", "aliased", "separated"]
    assert np.isnan(fits.params[[1, 2, 5]]).all() and fits.params[3, 2] == np.inf
    assert_array_equal(fits.n_obs, np.bincount(groups))
    for group in (0, 3, 4):
        assert_matches_single_fit(fits, group, fit_single(X, y, groups == group, family="binomial"), 1e-6)
    unconverged = fr.grouped(X, y, groups, family="binomial", max_iter=1)
    assert unconverged.status[0] == "not_converged" and np.isnan(unconverged.params[0]).all()


def test_undefined_robust_errors_do_not_affect_the_estimates():
    X, y = simulate_data(60, 2)
    groups = np.arange(60) // 30
    X[:30, 1] = np.arange(30) == 4
    classical = fr.grouped(X, y, groups)
    for options in ({"cov_type": "HC3"}, {"clusters": groups * np.arange(60)}):
        fits = fr.grouped(X, y, groups, **options)
        assert fits.status.tolist() == ["too_few_rows", "ok"]
        assert np.isnan(fits.std_errors[0]).all() and np.isfinite(fits.std_errors[1]).all()
        assert_allclose(fits.params, classical.params, rtol=1e-9)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_results_are_bitwise_independent_of_threads_and_progress(family):
    X, y = simulate_data(90_000, 3, family)
    groups = np.maximum(make_labels(90_000, 900) - 500, 0)
    single_threaded = fr.grouped(X, y, groups, family=family, threads=1)
    assert_matches_single_fit(single_threaded, 0, fit_single(X, y, groups == 0, family=family), 1e-6)
    assert_bitwise_equal(single_threaded, fr.grouped(X, y, groups, family=family, threads=5))
    pytest.importorskip("tqdm")
    assert_bitwise_equal(single_threaded, fr.grouped(X, y, groups, family=family, progress=True))


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_tables_and_formulas_exclude_the_group_column(library):
    pytest.importorskip("formulaic")
    make_frame = pytest.importorskip(library).DataFrame
    X, y = simulate_data(300, 1)
    levels, groups = make_labels(300, 7, 1), np.array(["z", "x", "y"])[make_labels(300, 3)]
    features = {"x": X[:, 0], "c": levels.astype(str), "the group": groups}
    expected = fr.grouped(np.c_[X, np.eye(7)[levels, 1:]], y, groups)
    frame = make_frame(features | {"y": y})
    for fits in (
        fr.grouped("y ~ x + c", data=frame, groups="the group"),
        fr.grouped("y ~ .", data=frame, groups="the group"),
        fr.grouped(["x", "c"], "y", "the group", data=frame),
        fr.grouped(make_frame(features), y, "the group"),
    ):
        assert fits.groups.tolist() == ["x", "y", "z"] and fits.names[:3] == ("Intercept", "x", "c[T.1]")
        assert_allclose(fits.params, expected.params, rtol=1e-9)


def test_chunked_columns_with_nulls_equal_plain_arrays():
    pyarrow = pytest.importorskip("pyarrow")
    X, y = simulate_data(90, 2)
    X[[5, 70], 0] = np.nan
    weights, groups = 1 + np.arange(90) % 4, make_labels(90, 3)
    columns = {"a": pyarrow.array(X[:, 0], from_pandas=True), "b": X[:, 1], "y": y, "w": weights}
    table = pyarrow.Table.from_batches(pyarrow.table(columns).to_batches(25))
    table_options, array_options = (
        {"data": table, "weights": "w", "missing": "drop"},
        {"weights": weights, "missing": "drop"},
    )
    assert_bitwise_equal(
        fr.grouped(["a", "b"], "y", groups, **table_options), fr.grouped(X, y, groups, **array_options)
    )
    for window_groups in (None, groups):
        assert_bitwise_equal(
            fr.rolling(["a", "b"], "y", 9, groups=window_groups, **table_options),
            fr.rolling(X, y, 9, groups=window_groups, **array_options),
        )


def test_frames_have_a_row_for_each_fit_target_and_term():
    pandas = pytest.importorskip("pandas")
    X, y = simulate_data(40, 2)
    days = pandas.date_range("2020-01-01", periods=40)
    dated_fits = fr.rolling(pandas.DataFrame(X, days, ["a", "b"]), y, 10)
    assert dated_fits.to_frame().estimate[days[12], "b"] == dated_fits.params[12, 2]
    fits = fr.grouped(X, y, ["b", "a"] * 20)
    row = fits.to_frame().loc["b", "x1"]
    assert (row.estimate, row.p_value, row.r2) == (fits.params[1, 2], fits.p_values[1, 2], fits.r2[1])
    assert (row.n_obs, row.status) == (20, "ok")
    multi_target = fr.rolling(X, np.c_[y, -2 * y], 10)
    row = multi_target.to_frame().loc[17, multi_target.target_names[1], "x0"]
    assert (row.estimate, row.sigma) == (multi_target.params[17, 1, 1], multi_target.sigma[17, 1])
    assert "std_error" not in fr.grouped(X, y, [(1, "a"), (2, "b")] * 20, l2=1.0).to_frame()


def test_results_are_immutable_and_picklable():
    fits = fr.grouped(*simulate_data(40, 2), make_labels(40, 2))
    restored = pickle.loads(pickle.dumps(fits))
    assert_bitwise_equal(fits, restored)
    assert repr(restored) == "<fastreg.GroupedFits: gaussian, 3 parameters, 2 ok>"
    for values in (fits.params, restored.params, restored.status, restored.p_values, restored.coef):
        with pytest.raises(ValueError, match="read-only"):
            values[0] = 0
    with pytest.raises(AttributeError):
        fits.params = None


def test_unavailable_statistics_raise():
    X, y = simulate_data(40, 2, "poisson")
    with pytest.raises(ValueError, match="penalised"):
        _ = fr.grouped(X, y, make_labels(40, 2), l2=1.0).p_values
    with pytest.raises(AttributeError, match="least squares"):
        _ = fr.grouped(X, y, make_labels(40, 2), family="poisson").r2


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_invalid_values_are_reported_with_their_original_row_index(family):
    X, y = simulate_data(40, 2, "binomial")
    groups = make_labels(40, 2)
    with pytest.raises(ValueError, match=r"groups has a missing label in row 1"):
        fr.grouped(X, y, [1, None] * 20, family=family)
    with pytest.raises(ValueError, match=r"between 0 and 1.*row 39"):
        fr.grouped(X, np.r_[y[:39], 2], groups, family="binomial")
    X[31, 1] = np.nan
    for outcome in (y, np.ones(40)):
        with pytest.raises(ValueError, match=r"'x1'.*row 31"):
            fr.grouped(X, outcome, groups, family=family)


@pytest.mark.parametrize("order", [np.arange(60), make_labels(60, 60)])
def test_dropping_missing_rows_drops_those_without_a_label(order):
    X, y = simulate_data(60, 2)
    groups = np.repeat([1.0, 2.0, np.nan], 20)[order]
    has_label = ~np.isnan(groups)
    clusters = np.arange(60) % 7
    assert_bitwise_equal(
        fr.grouped(X, y, groups, clusters=clusters, missing="drop"),
        fr.grouped(X[has_label], y[has_label], groups[has_label], clusters=clusters[has_label]),
    )
    windows = fr.rolling(X, y, 8, groups=groups, missing="drop")
    assert_allclose(
        windows.params[has_label], fr.rolling(X[has_label], y[has_label], 8, groups=groups[has_label]).params
    )
    assert np.isnan(windows.params[~has_label]).all() and not windows.n_obs[~has_label].any()


def test_stream_input_raises():
    with pytest.raises(TypeError, match="in memory"):
        fr.grouped(fr.Chunks(lambda: iter([simulate_data(10)])), groups=np.zeros(10))


def test_no_rows_give_no_groups():
    assert fr.grouped(np.empty((0, 2)), np.empty(0), np.empty(0, int)).params.shape == (0, 3)


@pytest.mark.parametrize("function_name", ["grouped", "rolling"])
def test_keyboard_interrupt_cancels_a_long_batch(function_name):
    # X is one broadcast row, so each fit is rank-deficient and slow, and X needs no memory.
    X = np.broadcast_to(np.arange(300.0), (20_000, 300))
    y, groups = np.arange(20_000.0), np.arange(20_000) // 2
    timer = threading.Timer(0.2, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        fr.grouped(X, y, groups) if function_name == "grouped" else fr.rolling(X[:, :120], y, 2)
    timer.join()


@pytest.mark.parametrize("argument", ["y", "weights", "offset"])
def test_the_index_of_the_groups_must_match_that_of_any_other_argument(argument):
    pd = pytest.importorskip("pandas")
    X, y = simulate_data(40, 2, "gaussian", 0)
    arguments = {"y": y, argument: pd.Series(y**2), "groups": pd.Series(make_labels(40, 2))[::-1]}
    with pytest.raises(ValueError, match=f"index of groups differs from that of {argument}"):
        fr.grouped(X, **arguments)
    with pytest.raises(ValueError, match="index of groups differs"):
        fr.rolling(X, window=5, **arguments)
