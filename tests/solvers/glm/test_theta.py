"""The negative binomial with an estimated theta, against R, mpmath and fits at fixed values of theta."""

import math
import pickle
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fastreg as fr
from tests.streaming.support import assert_same_fit, make_array_chunks, make_table_chunks
from tests.support.family_oracles import R_REFERENCE, solve_group_theta

pd = pytest.importorskip("pandas")

FAMILY = fr.NegativeBinomial()
DATA = pd.DataFrame(R_REFERENCE["data"])


def make_counts(n_rows, theta, seed=0, n_columns=2, intercept=1.0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_columns))
    mean = np.exp(intercept + X @ rng.normal(0, 0.5, n_columns))
    return X, rng.poisson(mean * rng.gamma(theta, 1 / theta, n_rows))


def assert_same_theta_fit(fit, expected):
    assert_allclose([fit.theta, fit.theta_std_error], [expected.theta, expected.theta_std_error], rtol=3e-7)
    assert_allclose(fit.params, expected.params, rtol=1e-7, atol=1e-8)
    assert_allclose(fit.std_errors, expected.std_errors, rtol=1e-6)
    assert_allclose([fit.loglik, fit.aic], [expected.loglik, expected.aic], rtol=1e-10)


@pytest.mark.parametrize("case", R_REFERENCE["theta"], ids=lambda case: case["formula"])
def test_fit_matches_glm_nb(case):
    options = {"data": DATA, "family": FAMILY, "weights": case["weights"], "link": case["link"]}
    fit = fr.glm(case["formula"], **options)
    for name, value in case["expected"].items():
        assert_allclose(getattr(fit, name), value, rtol=1e-6, err_msg=name)
    assert_allclose(fr.glm(case["formula"], cov_type="HC0", **options).std_errors, case["hc0"], rtol=1e-6)
    clustered = fr.glm(case["formula"], clusters="cluster", **options)
    assert_allclose(clustered.std_errors, case["clustered"], rtol=1e-6)
    assert (clustered.theta, clustered.theta_std_error) == (fit.theta, fit.theta_std_error)


@pytest.mark.parametrize(
    ("mean", "theta"),
    [(0.1, 0.1), (3, 0.01), (5, 8), (1e4, 1e4), (1e9, 0.5), (1e12, 1e9), (1e12, 1e12), (1e30, 3)],
)
def test_theta_matches_mpmath_at_any_scale(mean, theta):
    rng = np.random.default_rng(1)
    group = np.arange(160) % 2
    y = mean * (1 + group) * rng.gamma(theta, 1 / theta, len(group))
    y = rng.poisson(y).astype(float) if mean < 1e15 else y
    fit = fr.glm(group, y, family=FAMILY)
    expected = solve_group_theta([Counter(y[group == k].tolist()) for k in (0, 1)], fit.theta)
    assert_allclose(fit.theta, expected[0], rtol=1e-8)
    assert_allclose(fit.theta_std_error, expected[1], rtol=1e-6)
    assert_allclose(fit.loglik, expected[2], rtol=1e-9)


@pytest.mark.parametrize("excess", [1e-2, 1e-4, 1e-6])
def test_huge_theta_of_slight_overdispersion(excess):
    weights = {0: 3e5 * (1 + excess), 2: 6e5, 4: 3e5 * (1 + excess)}
    fit = fr.glm(np.empty((3, 0)), list(weights), weights=list(weights.values()), family=FAMILY)
    expected = solve_group_theta([weights], fit.theta)
    assert fit.theta > 1 / excess
    assert_allclose([fit.theta, fit.theta_std_error], expected[:2], rtol=1e-6)


@pytest.mark.parametrize(
    "y", [[2, 3, 2, 3, 5, 4, 5, 4], [3] * 8, [0, 2] * 4], ids=["under", "constant", "equal"]
)
@pytest.mark.parametrize("cov_type", ["classical", "HC1"])
def test_data_without_overdispersion_give_the_poisson_limit(y, cov_type):
    x = np.arange(8) // 4
    fit, poisson = (fr.glm(x, y, family=family, cov_type=cov_type) for family in (FAMILY, "poisson"))
    assert (fit.family, fit.theta) == ("negative_binomial", math.inf)
    assert math.isnan(fit.theta_std_error)
    for name in ("params", "std_errors", "deviance", "loglik"):
        assert_allclose(getattr(fit, name), getattr(poisson, name), atol=1e-7)
    assert_allclose(fit.aic, poisson.aic + 2)
    assert_allclose(fit.residuals(x, y, kind="deviance"), poisson.residuals(x, y, kind="deviance"), atol=1e-7)
    assert "Poisson limit" in repr(fit.summary())


@pytest.mark.parametrize("seed", range(25))
def test_no_fixed_theta_has_a_higher_likelihood(seed):
    """A column for one large count makes the Poisson limit a local maximum."""
    X, y = make_counts(14, 10 ** (seed % 5 / 2), seed, intercept=2)
    X[:, 1], y[0] = np.arange(14) == 0, 10 ** (1 + seed % 4)
    fit = fr.glm(X, y, family=FAMILY)
    fixed = [fr.glm(X, y, family=fr.NegativeBinomial(theta)).loglik for theta in np.logspace(-1, 8, 28)]
    assert fit.loglik >= max(fixed) - 1e-9


def test_frequency_weights_repeat_rows():
    fit = fr.glm("count ~ x + g", data=DATA, family=FAMILY, weights="w", weight_kind="frequency")
    expected = fr.glm("count ~ x + g", data=DATA.loc[DATA.index.repeat(DATA.w)], family=FAMILY)
    assert_same_theta_fit(fit, expected)
    assert_allclose(fit.bic, expected.bic)


def test_dropped_aliased_and_separated_parts_leave_theta_unchanged():
    X, y = make_counts(200, 2)
    expected = fr.glm(X[12:], y[12:], family=FAMILY)
    X = np.column_stack([X, X.sum(axis=1), np.arange(200) < 10])
    X[10:12, 0], y[:10] = np.nan, 0
    with pytest.warns(fr.SeparationWarning), pytest.warns(fr.CollinearityWarning):
        fit = fr.glm(X, y, family=FAMILY, missing="drop")
    assert_allclose(fit.theta, expected.theta, rtol=1e-8)
    assert_allclose(fit.params, [*expected.params, np.nan, -np.inf], rtol=1e-7)


def test_ill_conditioned_design():
    rng = np.random.default_rng(2)
    t = rng.integers(-15, 15, 400).astype(float)
    y = rng.negative_binomial(3, 3 / (3 + np.exp(1 + t / 20)))
    fit, expected = (fr.glm(np.c_[u, u**2, u**3], y, family=FAMILY) for u in (t + 2000, t))
    assert_allclose([fit.theta, fit.params[3]], [expected.theta, expected.params[3]], rtol=1e-7)


@pytest.mark.parametrize("theta", [2, 1e9])
def test_tall_data_match_a_stream_with_any_thread_count(theta):
    X, y = make_counts(90_000, theta)
    fit = fr.glm(X, y, family=FAMILY, threads=1)
    threaded = fr.glm(X, y, family=FAMILY, threads=3)
    assert_array_equal([threaded.theta, *threaded.params], [fit.theta, *fit.params])
    assert_same_theta_fit(fr.glm(make_array_chunks(X, y, chunk_rows=40_000), family=FAMILY), fit)


@pytest.mark.parametrize("options", [{}, {"weights": "w", "offset": "log(exposure)", "clusters": "cluster"}])
def test_tables_in_chunks_and_on_dask(options):
    expected = fr.glm("count ~ x + g", data=DATA, family=FAMILY, **options)
    partitions = pytest.importorskip("dask.dataframe").from_pandas(DATA, npartitions=2)
    for data in (make_table_chunks(DATA, (2, 40)), partitions):
        fit = fr.glm("count ~ x + g", data=data, family=FAMILY, **options)
        assert_same_theta_fit(fit, expected)
        assert_allclose(fit.null_deviance, expected.null_deviance, rtol=1e-7)


def test_sparse_columns_and_contrasts():
    X = sparse.random_array((600, 30), density=0.1, rng=0, format="csr")
    y = make_counts(600, 2)[1]
    assert_same_theta_fit(fr.glm(X, y, family=FAMILY), fr.glm(X.toarray(), y, family=FAMILY))
    data = {"y": np.tile(y, 20), "g": np.arange(12_000) % 40}
    fit, expected = (fr.glm(f"y ~ C(g{coding})", data=data, family=FAMILY) for coding in (", contr.sum", ""))
    assert_allclose(fit.theta, expected.theta, rtol=1e-8)


@pytest.mark.parametrize("options", [{"l2": 400.0}, {"l1": 30.0}])
@pytest.mark.parametrize("n_columns", [3, 150])
def test_penalised_fit_is_the_joint_maximum(options, n_columns):
    X, y = make_counts(300, 1.5, n_columns=3)
    X = np.column_stack([X, np.random.default_rng(1).normal(size=(300, n_columns - 3))])
    fit = fr.glm(X, y, family=FAMILY, **options)
    fixed = fr.glm(X, y, family=fr.NegativeBinomial(fit.theta), **options)
    assert_allclose(fit.params, fixed.params, atol=1e-7)
    at_fitted_means = fr.glm(X[:, :0], y, family=FAMILY, offset=fit.predict_linear(X), intercept=False)
    assert_allclose(fit.theta, at_fitted_means.theta, rtol=1e-7)
    with pytest.raises(ValueError, match="no standard errors"):
        _ = fit.theta_std_error


def test_grouped_estimates_theta_in_each_group(tmp_path):
    data = pd.concat(
        [DATA, DATA[:6].assign(g="d", count=[2, 2, 3, 3, 2, 3]), DATA[:4].assign(g="e", count=0)]
    )
    fits = fr.grouped("count ~ x", data=data, groups="g", family=FAMILY)
    assert fits.status.tolist() == ["ok"] * 4 + ["separated"]
    for k, label in enumerate("abcd"):
        fit = fr.glm("count ~ x", data=data[data.g == label], family=FAMILY)
        assert_allclose(fits.params[k], fit.params, rtol=1e-8)
        assert_allclose(fits.std_errors[k], fit.std_errors, rtol=1e-6)
        assert_allclose([fits.theta[k], fits.theta_std_error[k]], [fit.theta, fit.theta_std_error], rtol=1e-6)
    assert np.isnan(fits.theta[4])
    fits.save(tmp_path / "fits.zip")
    for restored in (fr.load(tmp_path / "fits.zip"), pickle.loads(pickle.dumps(fits))):
        assert_array_equal(restored.theta, fits.theta)
        assert_allclose(restored.predict(data[90:96]), fit.predict(data[90:96]), rtol=1e-8)
    with pytest.raises(ValueError, match="depends on theta"):
        fits.residuals(data, kind="pearson")


@pytest.mark.parametrize("outcome", ["count", "w"])
def test_saved_and_pickled_fits_keep_theta(outcome, tmp_path):
    fit = fr.glm(f"{outcome} ~ x + g", data=DATA, family=FAMILY)
    fit.save(tmp_path / "fit.json")
    for restored in (fr.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit))):
        assert_same_fit(restored, fit)
        assert repr(restored.summary()) == repr(fit.summary())
        assert_array_equal([restored.theta, restored.aic], [fit.theta, fit.aic])
        assert_array_equal(restored.residuals(DATA, kind="pearson"), fit.residuals(DATA, kind="pearson"))


def test_theta_of_other_fits():
    fixed = fr.glm("count ~ x", data=DATA, family=fr.NegativeBinomial(2))
    assert fixed.theta == 2
    assert not hasattr(fixed, "theta_std_error")
    assert not hasattr(fr.glm("count ~ x", data=DATA, family="poisson"), "theta")


def test_invalid_uses_raise():
    X, y = make_counts(50, 2)
    with pytest.raises(ValueError, match="dispersion='pearson'"):
        fr.glm(X, y, family=FAMILY, dispersion="pearson")
    with pytest.raises(ValueError, match="estimate theta"):
        fr.gradient_descent(X, y, family=FAMILY)
    with pytest.raises(ValueError, match="at least 0"):
        fr.glm(X, y - 1, family=FAMILY)
    with pytest.raises(fr.SeparationError):
        fr.glm(X, 0 * y, family=FAMILY)
    with pytest.raises(ValueError, match="no positive count"):
        fr.glm(X, 0 * y, family=FAMILY, intercept=False)
    with pytest.raises(fr.ConvergenceError) as error:
        fr.glm(X, y, family=FAMILY, max_iter=1)
    assert error.value.fit.theta > 0


@pytest.mark.parametrize("options", [{}, {"clusters": "cluster", "offset": "log(exposure)", "weights": "w"}])
def test_absorbed_effects_match_their_indicators(options):
    fit = fr.glm("count ~ x | g + cluster", data=DATA, family=FAMILY, **options)
    expected = fr.glm("count ~ x + g + C(cluster)", data=DATA, family=FAMILY, **options)
    for name in ("theta", "theta_std_error", "loglik", "aic"):
        assert_allclose(getattr(fit, name), getattr(expected, name), rtol=1e-7, err_msg=name)
    assert_allclose(fit.params, expected.params[1:2], rtol=1e-7)
    assert_allclose(
        fit.residuals(DATA, kind="deviance"), expected.residuals(DATA, kind="deviance"), atol=1e-6
    )


def test_nested_fits_are_compared_by_their_likelihoods():
    small, large = (fr.glm(f"count ~ {terms}", data=DATA, family=FAMILY) for terms in ("x", "x + g"))
    test = fr.compare_fits(small, large)
    assert_allclose([test.statistic, test.df], [2 * (large.loglik - small.loglik), 2])
    assert "Theta" in fr.format_table([small, large])
    with pytest.raises(ValueError, match="different rows"):
        fr.compare_fits(fr.glm("count ~ x", data=DATA.assign(count=DATA["count"] + 1), family=FAMILY), large)
    with pytest.raises(ValueError, match="theta"):
        fr.compare_fits(fr.glm("count ~ x", data=DATA, family=fr.NegativeBinomial(large.theta)), large)


def test_diagnostics_hold_theta_fixed():
    fit = fr.glm("count ~ x + g", data=DATA, family=FAMILY)
    fixed = fr.glm("count ~ x + g", data=DATA, family=fr.NegativeBinomial(fit.theta))
    for name in ("compute_influence", "compute_profile_intervals", "compute_marginal_effects"):
        assert_allclose(getattr(fit, name)(DATA), getattr(fixed, name)(DATA), rtol=1e-5)
