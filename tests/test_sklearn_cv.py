"""The cross-validated estimators give the attributes of scikit-learn's, run to a tight tolerance."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import config_context, linear_model
from sklearn.model_selection import GroupKFold, ShuffleSplit, TimeSeriesSplit

import fastreg.sklearn

rng = np.random.default_rng(0)
X = rng.normal(size=(90, 4)) + rng.normal(size=(90, 1)) + 1
Y = X @ rng.normal(size=(4, 3)) + rng.normal(size=(90, 3)) * [1, 5, 20]
WEIGHTS = rng.uniform(0.5, 2, 90)
LABELS = np.array(["a", "b", "c"])[
    np.digitize(Y[:, 0] + rng.normal(size=90), np.quantile(Y[:, 0], [0.3, 0.7]))
]


def assert_same_attributes(name, attributes, X, y, rtol=1e-6, fit_options=None, **options):
    model, expected = (
        getattr(module, name)(**options).fit(X, y, **fit_options or {})
        for module in (fastreg.sklearn, linear_model)
    )
    for attribute in ["coef_", "intercept_", "alpha_", *attributes]:
        value, expected_value = getattr(model, attribute), getattr(expected, attribute)
        assert np.shape(value) == np.shape(expected_value), attribute
        assert_allclose(value, expected_value, rtol=rtol, atol=rtol, err_msg=attribute)
    assert_allclose(model.score(X, y), expected.score(X, y), rtol=rtol)


@pytest.mark.parametrize("cv", [3, ShuffleSplit(2, random_state=0), TimeSeriesSplit(2)], ids=repr)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LassoCV", {"alphas": 8}),
        ("LassoCV", {"alphas": [0.01, 1, 0.1], "fit_intercept": False, "positive": True}),
        ("ElasticNetCV", {"alphas": 5, "eps": 0.01, "l1_ratio": [0.2, 0.9]}),
    ],
)
@pytest.mark.parametrize(("convert", "weights"), [(np.asarray, None), (sparse.csr_array, WEIGHTS)])
def test_elastic_nets(name, options, cv, convert, weights):
    options = options | {"cv": cv, "tol": 1e-13, "max_iter": 10**5, "fit_options": {"sample_weight": weights}}
    assert_same_attributes(name, ["alphas_", "mse_path_"], convert(X), Y[:, 1], **options)


def test_groups_are_routed_to_the_splitter():
    options = {"cv": GroupKFold(3), "alphas": 5, "tol": 1e-13, "fit_options": {"groups": np.arange(90) // 10}}
    with config_context(enable_metadata_routing=True):
        assert_same_attributes("LassoCV", ["mse_path_"], X, Y[:, 0], **options)
    with pytest.raises(ValueError, match="enable_metadata_routing"):
        fastreg.sklearn.LassoCV().fit(X, Y[:, 0], groups=np.arange(90))


@pytest.mark.parametrize("y", [Y[:, 0], Y[:, :1], Y], ids=np.shape)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["unweighted", "weighted"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"alpha_per_target": True, "fit_intercept": False},
        {"scoring": "neg_mean_absolute_error"},
        {"cv": 3},
    ],
)
def test_ridge(y, weights, options):
    attributes = ["best_score_"] + ["cv_results_"] * ("cv" not in options)
    options = options | {"alphas": [0.1, 30, 1000], "store_cv_results": "cv" not in options}
    assert_same_attributes("RidgeCV", attributes, X, y, fit_options={"sample_weight": weights}, **options)


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (LABELS == "a", {"alphas": np.geomspace(0.1, 100, 20), "class_weight": "balanced"}),
        (LABELS == "a", {"alphas": [10, 1], "l1_ratios": [0.5, 1], "scoring": "accuracy", "refit": False}),
        (LABELS, {"alphas": [10, 1], "fit_intercept": False}),
    ],
)
def test_logistic_regression(y, options):
    solver = "newton-cd-gram" if "l1_ratios" in options else "newton-cholesky"
    options = {"cv": 2, "scoring": "neg_log_loss", "tol": 1e-12, "solver": solver} | options
    attributes = ["alphas_", "l1_ratio_", "l1_ratios_", "scores_", "coefs_paths_"]
    assert_same_attributes(
        "LogisticRegressionCV", attributes, X, y, 1e-5, {"sample_weight": WEIGHTS}, **options
    )


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["LassoCV", "ElasticNetCV", "RidgeCV", "LogisticRegressionCV"])
def test_every_fitted_attribute_and_parameter_is_covered(name):
    y = Y[:, 0] > np.median(Y[:, 0])
    model, reference = (
        getattr(module, name)(alphas=[1.0, 2.0]).fit(X, y) for module in (fastreg.sklearn, linear_model)
    )
    assert all(hasattr(model, attribute) for attribute in vars(reference) if not attribute.startswith("_"))
    assert sorted(model._honored_parameters + model._ignored_parameters) == sorted(reference.get_params())
