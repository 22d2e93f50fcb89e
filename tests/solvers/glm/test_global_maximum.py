"""Likelihoods with several maxima give the highest, and a maximum on the boundary is named as such."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

import fastreg as fr
from tests.support import oracles
from tests.support.problems import assert_same_fit

# The family, the link, and whether the fit is Firth's.
MODELS = [
    ("binomial", "logit", True),
    ("inverse_gaussian", "log", False),
    ("gaussian", "log", False),
    ("gamma", "identity", False),
]


def generate_small_sample(seed, family):
    """Ten rows of one heavy-tailed column."""
    rng = np.random.default_rng(seed)
    x = rng.standard_t(2, 10)
    if family == "binomial":
        return x, (3 * x + 1 > rng.logistic(size=10)) * 1.0
    return x, np.exp(0.5 * np.tanh(x) + 1.3 * rng.normal(size=10))


def compute_objective(params, x, y, family, link, firth):
    """The deviance, with Firth's penalty if `firth`, for `params` of shape (2, ...)."""
    eta = params[0][..., None] + params[1][..., None] * x
    deviance = oracles.compute_row_terms(y, eta, family, link)[0].sum(axis=-1)
    if firth:
        w = special.expit(eta) * special.expit(-eta)
        centered = x - (w @ x / w.sum(axis=-1))[..., None]
        deviance = deviance - np.log(w.sum(axis=-1) * (w * centered**2).sum(axis=-1))
    return np.where(np.isfinite(deviance), deviance, np.inf)


def find_global_minimum(*problem):
    """Search a grid, and polish its best point."""
    axis = np.sinh(np.linspace(-3.5, 3.5, 60))
    grid = np.array(np.meshgrid(axis, axis)).reshape(2, -1)
    with np.errstate(all="ignore"):
        start = grid[:, compute_objective(grid, *problem).argmin()]
        return optimize.minimize(compute_objective, start, problem, method="Nelder-Mead").x


def find_multimodal_samples(family, link, firth, n_samples):
    """Yield samples on which the iteration from the null model alone stops at an inferior maximum."""
    for seed in range(2000):
        x, y = generate_small_sample(seed, family)
        if not y.std():
            continue
        options = {"family": family, "link": link, "firth": firth}
        local = fr.glm(x, y, start=[oracles.LINKS[link][0](y.mean()), 0], **options)
        if not np.allclose(local.params, fr.glm(x, y, **options).params, rtol=1e-3):
            yield x, y
            if not (n_samples := n_samples - 1):
                return
    raise AssertionError(f"{n_samples} more samples with several maxima were expected")


@pytest.mark.parametrize("family, link, firth", MODELS)
def test_no_point_of_a_grid_is_better(family, link, firth):
    for seed in range(10):
        x, y = generate_small_sample(seed, family)
        problem, fit = (x, y, family, link, firth), fr.glm(x, y, family=family, link=link, firth=firth)
        expected = compute_objective(find_global_minimum(*problem), *problem)
        assert compute_objective(fit.params, *problem) <= expected + 1e-9


@pytest.mark.parametrize("family, link, firth", MODELS)
def test_every_path_reaches_the_highest_of_several_maxima(family, link, firth):
    options = {"family": family, "link": link, "firth": firth}
    for x, y in find_multimodal_samples(family, link, firth, 2):
        problem, start = (x, y, family, link, firth), fr.glm(x, y, **options).params
        expected = oracles.fit_glm(x, y, family, link, firth=firth, start=start)
        grid_minimum = compute_objective(find_global_minimum(*problem), *problem)
        assert compute_objective(expected.params, *problem) <= grid_minimum + 1e-9
        chunks = fr.Chunks(lambda x=x, y=y: iter([(x[:4], y[:4]), (x[4:], y[4:])]))
        for fit in (fr.glm(x, y, **options), fr.glm(x[::-1], y[::-1], **options), fr.glm(chunks, **options)):
            oracles.assert_glm(fit.params, fit.std_errors, expected)
        groups = fr.grouped(np.r_[x, x], np.r_[y, y], np.arange(20) // 10, **options)
        oracles.assert_glm(groups.params[1], groups.std_errors[1], expected)
        with pytest.warns(fr.CollinearityWarning):
            aliased = fr.glm(np.c_[x, 2 * x], y, **options)
        oracles.assert_glm(aliased.params[:2], aliased.std_errors[:2], expected)
        assert_allclose(fr.glm(1e-6 * x + 5, y, **options).deviance, expected.deviance, rtol=1e-6)


def test_a_scan_reaches_the_highest_maximum_of_a_firth_fit():
    n_multimodal = 0
    for seed in range(30):
        rng = np.random.default_rng(seed)
        covariate = rng.standard_t(2, 14)
        y = (3 * covariate + 1 > rng.logistic(size=14)) * 1.0
        calls = y * (np.arange(14) % 3 == 0)
        if not 2 < y.sum() < 12 or not calls.any():
            continue
        X, result = (
            np.c_[covariate, calls],
            fr.scan(calls[:, None], y, covariates=covariate, family="binomial"),
        )
        fit, local = (fr.logistic(X, y, firth=True, start=s) for s in (None, [special.logit(y.mean()), 0, 0]))
        if result.status[0] == "firth" and not np.allclose(fit.params, local.params, rtol=1e-3):
            n_multimodal += 1
            expected = oracles.fit_glm(X, y, firth=True, start=fit.params)
            assert_allclose(result.coef[0], expected.params[2], rtol=1e-6)
    assert n_multimodal


@pytest.mark.parametrize("formula", ["y ~ x + level", "y ~ 1"])
def test_a_search_does_not_read_a_stream_for_every_start(formula):
    rng, passes = np.random.default_rng(0), []
    table = {name: rng.uniform(0.5, 2, 40) for name in ("x", "y", "weight", "offset")}
    table["level"], table["y"][3], table["weight"][30] = rng.choice(list("abc"), 40), np.nan, 0

    def make_chunks():
        passes.append(None)
        return ({name: values[i : i + 20] for name, values in table.items()} for i in (0, 20))

    options = {"family": "inverse_gaussian", "weights": "weight", "offset": "offset", "missing": "drop"}
    assert_same_fit(
        fr.glm(formula, data=fr.Chunks(make_chunks), **options), fr.glm(formula, data=table, **options), 1e-6
    )
    assert len(passes) < 30


def test_nearly_collinear_columns_reach_the_same_maximum():
    x, y = next(find_multimodal_samples("inverse_gaussian", "log", False, 1))
    z = np.cos(np.arange(10.0))
    expected = fr.glm(np.c_[x, z], y, family="inverse_gaussian").deviance
    assert_allclose(
        fr.glm(np.c_[x, x + 1e-7 * z], y, family="inverse_gaussian").deviance, expected, rtol=1e-6
    )


@pytest.mark.parametrize(
    "family, link, y",
    [
        ("poisson", "identity", [0, 0, 0, 1, 4, 9]),
        ("binomial", "log", [0, 0, 1, 0, 1, 1]),
        ("binomial", "identity", [0, 0, 1, 0, 1, 1]),
        ("inverse_gaussian", "inverse", [0.1, 0.2, 0.2, 3, 9, 8]),
        (fr.NegativeBinomial(2), "identity", [0, 0, 0, 1, 4, 9]),
        ("gaussian", "log", [-1, -2, -1, -1, -1, 9]),
    ],
)
def test_a_maximum_on_the_boundary_is_named(family, link, y):
    x, y = np.arange(6.0), np.array(y, float)
    for arguments in [(x, y), (fr.Chunks(lambda: iter([(x, y)])),)][: 1 if family == "gaussian" else 2]:
        with pytest.raises(fr.ConvergenceError, match="is on the boundary") as caught:
            fr.glm(*arguments, family=family, link=link)
        assert "max_iter" not in str(caught.value)


def test_a_level_of_zero_counts_is_on_the_boundary_of_the_inverse_link():
    with pytest.raises(fr.ConvergenceError, match=r"is on the boundary.*tends to 0"):
        fr.glm([0, 0, 0, 1, 1], [2, 3, 1, 0, 0], family="poisson", link="inverse")


def test_an_iteration_limit_is_not_mistaken_for_the_boundary():
    with pytest.raises(fr.ConvergenceError, match="increase max_iter=1") as caught:
        fr.glm(np.arange(6.0), [1, 3, 2, 7, 4, 19], family="poisson", link="identity", max_iter=1)
    assert "boundary" not in str(caught.value)
