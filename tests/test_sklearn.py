"""The scikit-learn estimators, compared with scikit-learn's classes at a tight tolerance."""

import inspect
import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse

pytest.importorskip("sklearn")

from sklearn import datasets, linear_model
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, DataConversionWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import fastreg.sklearn as fastreg_sklearn

HIGH_PRECISION_PARAMS = {"solver": "newton-cholesky", "tol": 1e-13}
GLM_NAMES = ["PoissonRegressor", "GammaRegressor", "TweedieRegressor"]
SINGLE_FIT_NAMES = [name for name in fastreg_sklearn.__all__ if not name.endswith("CV")]


def make_reference_estimator(name, **params):
    precision_params = {} if name in ("LinearRegression", "Ridge") else HIGH_PRECISION_PARAMS
    if name in ("Lasso", "ElasticNet"):
        precision_params = {"tol": 1e-13}
    return getattr(linear_model, name)(**precision_params | params)


def simulate_data(name, n_rows=120, n_columns=4, n_classes=2):
    rng = np.random.default_rng(n_rows + n_columns)
    X = rng.normal(size=(n_rows, n_columns)) * (rng.random((n_rows, n_columns)) < 0.7)
    eta = X @ rng.normal(size=(n_columns, n_classes)) / n_columns**0.5
    if name == "LogisticRegression":
        return X, np.array(list("dcba"))[(eta + rng.gumbel(size=eta.shape)).argmax(axis=1)]
    return X, rng.gamma(4, np.exp(eta[:, 0] / 2))


def assert_same_model(model, reference, X, tolerance=1e-7):
    for attribute in ("coef_", "intercept_"):
        actual, expected = getattr(model, attribute), getattr(reference, attribute)
        assert np.shape(actual) == np.shape(expected)
        assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    for method in ("predict", "decision_function", "predict_proba", "predict_log_proba"):
        if hasattr(reference, method):
            actual, expected = getattr(model, method)(X), getattr(reference, method)(X)
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            if expected.dtype.kind == "f":
                assert_allclose(actual, expected, rtol=10 * tolerance, atol=10 * tolerance)
            else:
                assert_array_equal(actual, expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", fastreg_sklearn.__all__)
def test_the_estimator_checks_pass(name):
    # One check has three rows of each class, on which scikit-learn's own class fails with the default five folds.
    check_estimator(getattr(fastreg_sklearn, name)(**{"cv": 3} if name == "LogisticRegressionCV" else {}))


@pytest.mark.parametrize("name", SINGLE_FIT_NAMES)
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("convert_matrix", [np.asarray, sparse.csc_matrix])
@pytest.mark.parametrize("shape", [(120, 4), (900, 170)])
def test_each_estimator_matches_scikit_learn(name, fit_intercept, convert_matrix, shape):
    X, y = simulate_data(name, *shape)
    weights = np.arange(len(y)) % 4
    params = {"fit_intercept": fit_intercept} | ({"power": 1.5} if name == "TweedieRegressor" else {})
    model = getattr(fastreg_sklearn, name)(**params).fit(convert_matrix(X), y, weights)
    reference = make_reference_estimator(name, **params).fit(X, y, weights)
    assert_same_model(model, reference, convert_matrix(X))
    assert_allclose(model.score(X, y, weights), reference.score(X, y, weights), rtol=1e-6)


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize(
    "params", [{"class_weight": "balanced"}, {"class_weight": {"c": 3.0}}, {"alpha": 0}, {"alpha": 100}]
)
def test_class_weights_and_penalties_match_scikit_learn(n_classes, params):
    X, y = simulate_data("LogisticRegression", 300, 4, n_classes)
    weights = 1.0 + np.arange(300) % 3
    model = fastreg_sklearn.LogisticRegression(**params).fit(X, y.astype(object), weights)
    assert_same_model(
        model, make_reference_estimator("LogisticRegression", **params).fit(X, y.astype(object), weights), X
    )


def test_unscaled_real_data_converges():
    for X, y in (datasets.load_wine(return_X_y=True), datasets.load_breast_cancer(return_X_y=True)):
        assert_same_model(
            fastreg_sklearn.LogisticRegression().fit(X, y),
            make_reference_estimator("LogisticRegression").fit(X, y),
            X,
            1e-6,
        )


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_liblinear_penalizes_the_intercept():
    X, y = simulate_data("LogisticRegression")
    params = {"solver": "liblinear", "intercept_scaling": 0.5, "C": 0.3, "tol": 1e-10}
    model = fastreg_sklearn.LogisticRegression(**params).fit(X + 1, y)
    assert_same_model(model, linear_model.LogisticRegression(**params).fit(X + 1, y), X)


@pytest.mark.parametrize("n_targets", [1, 3])
@pytest.mark.parametrize("name", ["LinearRegression", "Ridge"])
def test_several_targets_match_scikit_learn(name, n_targets):
    X, _ = simulate_data(name)
    Y = np.random.default_rng(0).normal(size=(len(X), n_targets))
    params = {"alpha": np.array([5.0, 0.0, 5.0])[:n_targets]} if name == "Ridge" else {}
    assert_same_model(
        getattr(fastreg_sklearn, name)(**params).fit(X, Y),
        make_reference_estimator(name, **params).fit(X, Y),
        X,
    )


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("shape", [(50, 8), (12, 30), (30, 400)])
def test_collinear_columns_get_the_minimum_norm_solution(shape, fit_intercept):
    X, y = simulate_data("LinearRegression", *shape)
    X[:, 1], X[:, 2], X[:, 5] = 3 * X[:, 0] + 1, 7, X[:, 3] - X[:, 4]
    X[1] = X[0]
    with warnings.catch_warnings(action="error"):
        model = fastreg_sklearn.LinearRegression(fit_intercept=fit_intercept).fit(X, y)
    reference = make_reference_estimator("LinearRegression", fit_intercept=fit_intercept).fit(X, y)
    assert_same_model(model, reference, X + 1, 1e-9)
    assert model.rank_ == reference.rank_
    assert_allclose(pickle.loads(pickle.dumps(model)).singular_, reference.singular_, atol=1e-9)


def test_many_sparse_columns_get_the_minimum_norm_solution():
    rng = np.random.default_rng(0)
    X, y = sparse.random_array((150, 1_500), density=0.02, rng=rng).tocsr(), rng.normal(size=150)
    assert_same_model(
        fastreg_sklearn.LinearRegression().fit(X, y),
        make_reference_estimator("LinearRegression").fit(X.toarray(), y),
        X,
    )


@pytest.mark.parametrize("n_classes", [2, 3])
def test_unpenalized_copies_of_a_column_share_its_coefficient(n_classes):
    X, y = simulate_data("LogisticRegression", 200, 3, n_classes)
    reference_coef = make_reference_estimator("LogisticRegression", alpha=0).fit(X, y).coef_
    duplicated_coef = (
        fastreg_sklearn.LogisticRegression(alpha=0).fit(np.column_stack([X, 2 * X[:, 0]]), y).coef_
    )
    assert_allclose(duplicated_coef[:, [0, 3]], reference_coef[:, :1] * [0.2, 0.4], atol=1e-7)


@pytest.mark.parametrize("alpha", [0, 1e-12])
@pytest.mark.parametrize("classes", [(0, 1), (0, 1, 2)])
def test_separated_classes_get_finite_coefficients(classes, alpha):
    X, y = datasets.load_iris(return_X_y=True)
    X, y = X[np.isin(y, classes)], y[np.isin(y, classes)]
    with warnings.catch_warnings(action="error"):
        model = fastreg_sklearn.LogisticRegression(alpha=alpha).fit(X, y)
    assert np.isfinite(model.coef_).all()
    assert model.predict_proba(X)[y == 0, 0].min() > 0.999
    assert model.score(X, y) > 0.98


def test_a_level_of_zero_counts_gets_a_finite_coefficient():
    model = fastreg_sklearn.PoissonRegressor(alpha=0).fit([[0], [0], [1], [1]], [1, 3, 0, 0])
    assert np.isfinite(model.coef_).all()
    assert_allclose(model.predict([[0], [1]]), [2, 0], atol=1e-5)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_class_without_weight_is_never_predicted(n_classes):
    X, y = simulate_data("LogisticRegression", 100, 3, n_classes)
    with warnings.catch_warnings(action="error"):
        model = fastreg_sklearn.LogisticRegression().fit(X, y, y != "c")
    assert np.isfinite(model.intercept_).all()
    assert model.predict_proba(X)[:, model.classes_ == "c"].max() < 1e-12


def test_negative_tweedie_power_raises():
    with pytest.raises(ValueError, match="power"):
        fastreg_sklearn.TweedieRegressor(power=-1).fit([[0], [1], [2]], [1, 2, 1])


@pytest.mark.parametrize("n_classes", [2, 3])
def test_max_iter_warns_and_a_warm_start_resumes(n_classes):
    X, y = simulate_data("LogisticRegression", n_classes=n_classes)
    model = fastreg_sklearn.LogisticRegression(max_iter=2, warm_start=True)
    with pytest.warns(ConvergenceWarning):
        model.fit(X, y)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(6):
            model.fit(X, y)
    assert_same_model(model, make_reference_estimator("LogisticRegression").fit(X, y), X)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_feature_names_are_recorded_and_checked(library):
    DataFrame = pytest.importorskip(library).DataFrame
    X, y = simulate_data("Ridge")
    columns = {"a": X[:, 0], "b": X[:, 1] > 0, "c": (10 * X[:, 2]).astype(int)}
    model = fastreg_sklearn.Ridge().fit(DataFrame(columns), y)
    assert_same_model(model, make_reference_estimator("Ridge").fit(DataFrame(columns), y), DataFrame(columns))
    assert list(model.feature_names_in_) == ["a", "b", "c"]
    with pytest.raises(ValueError, match="same order"):
        model.predict(DataFrame(dict(reversed(columns.items()))))
    with pytest.warns(UserWarning, match="valid feature names"):
        model.predict(X[:, :3])
    with pytest.raises(ValueError, match="convert string"):
        model.fit(DataFrame(columns | {"d": ["u"] * len(y)}), y)


def test_a_column_vector_y_warns_and_an_invalid_y_reports_its_row():
    with pytest.warns(DataConversionWarning):
        fastreg_sklearn.PoissonRegressor().fit([[0], [1]], [[1], [2]])
    with pytest.raises(ValueError, match=r"valid range.*row 1"):
        fastreg_sklearn.GammaRegressor().fit([[0], [1]], [1, 0])


def test_predictions_follow_coefficients_that_were_changed():
    X, y = simulate_data("LogisticRegression", 50, 40)
    model = fastreg_sklearn.LogisticRegression().fit(X, y)
    model.coef_[0, :5] = 0
    expected = X @ model.coef_[0] + model.intercept_
    assert_allclose(model.sparsify().decision_function(X), expected)


def test_a_grid_search_in_two_processes_gives_the_same_scores():
    X, y = datasets.load_wine(return_X_y=True)
    grid = {"logisticregression__alpha": [100.0, 1.0]}
    scores = [
        GridSearchCV(
            make_pipeline(StandardScaler(), model), grid, scoring="neg_log_loss", cv=3, n_jobs=n_jobs
        )
        .fit(X, y)
        .cv_results_["mean_test_score"]
        for model, n_jobs in (
            (fastreg_sklearn.LogisticRegression(), 2),
            (make_reference_estimator("LogisticRegression"), 1),
        )
    ]
    assert_allclose(*scores, rtol=1e-7)


@pytest.mark.parametrize(
    "model", [fastreg_sklearn.PoissonRegressor(), fastreg_sklearn.TweedieRegressor(power=1.5, alpha=0)]
)
def test_counts_that_are_all_zero_are_predicted_as_zero(model):
    X = np.random.default_rng(0).normal(size=(30, 2))
    model.fit(X, np.zeros(30))
    assert np.isfinite(model.intercept_) and not model.coef_.any()
    assert_allclose(model.predict(X), 0, atol=1e-30)


def record_fit(model, X, y):
    """The warnings of a fit, and the message of its ValueError or None."""
    with warnings.catch_warnings(record=True, action="always") as records:
        try:
            model.fit(X, y)
        except ValueError as error:
            return records, str(error)
    return records, None


@pytest.mark.parametrize(
    ("name", "params"),
    [
        *(
            ("LogisticRegression", params)
            for params in [
                {},
                {"alpha": 7},
                {"C": 0.2},
                {"C": 1.0},
                {"C": np.inf, "l1_ratio": 0.5},
                {"C": 0.2, "alpha": 5},
                {"alpha": 0, "l1_ratio": 1},
                {"dual": False},
                {"dual": np.False_},
                {"dual": True},
                {"intercept_scaling": 3},
                {"solver": "newton-cd-gram"},
                {"solver": "liblinear", "alpha": 4},
                {"solver": "liblinear", "alpha": 0},
                {"solver": "liblinear", "C": np.inf},
                {"solver": "liblinear", "C": 0.2, "dual": True, "intercept_scaling": 2},
            ]
        ),
        *(
            (name, params)
            for name in GLM_NAMES
            for params in [
                {},
                {"solver": "newton-cd-gram", "fit_intercept": False},
                {"alpha": 0, "l1_ratio": 0.5},
                {"alpha": 0, "l1_ratio": 0.5, "solver": "lbfgs"},
            ]
        ),
    ],
    ids=str,
)
def test_warnings_errors_and_attributes_match_scikit_learn(name, params):
    X, y = simulate_data(name)
    model = getattr(fastreg_sklearn, name)(**params)
    reference = getattr(linear_model, name)(**params, tol=1e-10, max_iter=10_000)
    records, error = record_fit(model, X, y)
    expected_records, expected_error = record_fit(reference, X, y)
    assert error == expected_error
    assert [(record.category, str(record.message)) for record in records] == [
        (record.category, str(record.message)) for record in expected_records
    ]
    assert all(record.filename == __file__ for record in records)
    if error is None:
        assert model.solver_ == reference.solver_
        assert type(model.intercept_) is type(reference.intercept_)
        if reference.solver_ == "lbfgs":
            # L-BFGS stops on the change in the loss, before the coefficients reach the tolerance.
            record_fit(reference.set_params(**HIGH_PRECISION_PARAMS), X, y)
        assert_same_model(model, reference, X)


@pytest.mark.parametrize("name", SINGLE_FIT_NAMES)
def test_every_fitted_attribute_and_parameter_is_covered(name):
    X, y = simulate_data(name)
    model, reference = getattr(fastreg_sklearn, name)().fit(X, y), getattr(linear_model, name)().fit(X, y)
    assert all(hasattr(model, attribute) for attribute in vars(reference) if not attribute.startswith("_"))
    assert sorted(model._honored_parameters + model._ignored_parameters) == sorted(reference.get_params())


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(
    ("name", "params", "shape"),
    [
        ("Lasso", {"alpha": 0.05}, (120, 8, 2)),
        ("Lasso", {"alpha": 0.1}, (40, 300, 2)),
        ("Lasso", {"alpha": 0.01, "positive": True}, (120, 8, 2)),
        ("ElasticNet", {"alpha": 0.1, "l1_ratio": 0.3}, (120, 8, 2)),
        *[(name, {"alpha": 0.05, "l1_ratio": 0.7}, (120, 8, 2)) for name in GLM_NAMES],
        ("LogisticRegression", {"alpha": 3, "l1_ratio": 1}, (120, 8, 2)),
        ("LogisticRegression", {"alpha": 2, "l1_ratio": 1}, (120, 8, 3)),
        ("LogisticRegression", {"alpha": 0.5, "l1_ratio": 0.5}, (120, 8, 4)),
        ("LogisticRegression", {"alpha": 2, "l1_ratio": 0.8}, (30, 60, 3)),
    ],
)
def test_l1_penalty_matches_scikit_learn(name, params, shape, fit_intercept, convert):
    X, y = simulate_data(name, *shape)
    weights = np.random.default_rng(0).integers(4, size=len(y)) * 0.5
    params = params | {"fit_intercept": fit_intercept}
    model = getattr(fastreg_sklearn, name)(**params).fit(convert(X), y, weights)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        reference = getattr(linear_model, name)(**params, tol=1e-12, max_iter=10_000).fit(X, y, weights)
    assert_same_model(model, reference, X, 1e-6)
    assert_array_equal(model.coef_ == 0, reference.coef_ == 0)


@pytest.mark.parametrize("name", ["LinearRegression", "Ridge"])
def test_positive_coefficients_match_nonnegative_least_squares(name):
    X, y = simulate_data(name, n_columns=8)
    Y = np.column_stack([y, -y])
    model = getattr(fastreg_sklearn, name)(positive=True).fit(X, Y)
    augmented = np.vstack([X - X.mean(axis=0), np.eye(8) * (name == "Ridge")])
    expected = [optimize.nnls(augmented, np.append(target, np.zeros(8)))[0] for target in Y.T]
    assert_allclose(model.coef_, expected, atol=1e-12)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_l1_penalty_with_a_class_of_zero_weight(n_classes):
    X, y = simulate_data("LogisticRegression", n_classes=n_classes)
    model = fastreg_sklearn.LogisticRegression(l1_ratio=1).fit(X, y, 1.0 * (y != "d"))
    assert model.predict_proba(X)[:, -1].max() < 1e-20


@pytest.mark.parametrize("name", ["LogisticRegression", "PoissonRegressor"])
def test_convergence_warning_points_at_caller(name):
    with pytest.warns(ConvergenceWarning) as records:
        getattr(fastreg_sklearn, name)(alpha=0, max_iter=1).fit(*simulate_data(name))
    assert [record.filename for record in records] == [__file__]


@pytest.mark.parametrize("name", SINGLE_FIT_NAMES)
@pytest.mark.parametrize(
    ("default", "value"), [(0.0, 0.5), (None, np.ones(4)), ("auto", None), (float("nan"), 1.0)], ids=str
)
def test_new_base_class_parameter_must_keep_its_default(name, default, value, monkeypatch):
    base = getattr(linear_model, name)
    original_init, signature = base.__init__, inspect.signature(base.__init__)

    def init(self, *, new_parameter=default, **params):
        original_init(self, **params)
        self.new_parameter = new_parameter

    new_parameter = inspect.signature(init).parameters["new_parameter"]
    init.__signature__ = signature.replace(parameters=[*signature.parameters.values(), new_parameter])
    monkeypatch.setattr(base, "__init__", init)
    # The signature is cached for each class, so the patch needs a class of its own.
    estimator_class = type(name, (getattr(fastreg_sklearn, name),), {})
    X, y = simulate_data(name)
    model = estimator_class(new_parameter=pickle.loads(pickle.dumps(default))).fit(X, y)
    assert_same_model(model, make_reference_estimator(name).fit(X, y), X)
    with pytest.raises(ValueError, match=f"does not implement the parameter new_parameter of {name}"):
        model.set_params(new_parameter=value).fit(X, y)


class ShiftedRidge(fastreg_sklearn.Ridge):
    def __init__(self, alpha=1.0, shift=0.0):
        super().__init__(alpha=alpha)
        self.shift = shift

    def fit(self, X, y):
        return super().fit(X, y + self.shift)


def test_subclass_may_add_parameters():
    X, y = simulate_data("Ridge")
    model = clone(pickle.loads(pickle.dumps(ShiftedRidge(alpha=3, shift=2)))).fit(X, y)
    assert_same_model(model, make_reference_estimator("Ridge", alpha=3).fit(X, y + 2), X)


def restore_estimator(name, state):
    """Build an estimator from `state` as `pickle` does, without calling `__init__`."""
    model = object.__new__(getattr(fastreg_sklearn, name))
    model.__setstate__(state)
    return model


# The state that an unfitted estimator pickles under scikit-learn 1.9.
GLM_STATE = {
    "alpha": 1.0, "fit_intercept": True, "solver": "lbfgs", "max_iter": 100, "tol": 1e-4, "warm_start": False,
    "verbose": 0,
}  # fmt: skip
LOGISTIC_STATE = {
    "penalty": "deprecated", "C": 1.0, "l1_ratio": 0.0, "dual": False, "tol": 1e-4, "fit_intercept": True,
    "intercept_scaling": 1, "class_weight": None, "random_state": None, "solver": "lbfgs", "max_iter": 100,
    "verbose": 0, "warm_start": False, "n_jobs": None,
}  # fmt: skip
LIBLINEAR = {"solver": "liblinear", "intercept_scaling": 0.5, "tol": 1e-10}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("name", "state", "params"),
    [
        ("PoissonRegressor", GLM_STATE | {"alpha": 0.1}, {"alpha": 0.1}),
        ("GammaRegressor", GLM_STATE, {}),
        ("TweedieRegressor", GLM_STATE | {"power": 1.5, "link": "auto"}, {"power": 1.5}),
        *(
            ("LogisticRegression", LOGISTIC_STATE | state, params)
            for state, params in [
                ({}, {}),
                ({"C": 0.25}, {"alpha": 4}),
                ({"l1_ratio": None}, {}),
                ({"penalty": None, "C": 0.25}, {"alpha": 0}),
                ({"penalty": "l2", "l1_ratio": 0.5}, {}),
                ({"penalty": "elasticnet", "l1_ratio": 0, "solver": "saga"}, {}),
                ({"solver": "liblinear", "C": np.inf, "dual": True}, {"alpha": 0}),
                (LIBLINEAR | {"C": 0.25}, LIBLINEAR | {"alpha": 4}),
            ]
        ),
    ],
)
def test_pickle_from_scikit_learn_1_9_keeps_its_model(name, state, params):
    X, y = simulate_data(name)
    reference = make_reference_estimator(name, **params).fit(X, y)
    attributes = ("coef_", "intercept_", "n_features_in_", "n_iter_", "classes_")
    model = restore_estimator(name, state | {k: v for k, v in vars(reference).items() if k in attributes})
    assert repr(model).startswith(name)
    assert model.get_params().keys() == reference.get_params().keys()
    assert model.solver_ in (state["solver"], "lbfgs")
    assert_same_model(model, reference, X)
    assert_same_model(clone(model).fit(X, y), reference, X)
    assert_same_model(pickle.loads(pickle.dumps(model)).fit(X, y), reference, X)


def test_pickled_logistic_defaults_refit_without_warnings():
    model = restore_estimator("LogisticRegression", LOGISTIC_STATE)
    assert not hasattr(model, "solver_")
    assert record_fit(model, *simulate_data("LogisticRegression")) == ([], None)


@pytest.mark.parametrize(
    ("state", "l1_ratio"), [({"penalty": "l1"}, 1), ({"penalty": "elasticnet", "l1_ratio": 0.5}, 0.5)]
)
def test_pickled_l1_penalty_refits(state, l1_ratio):
    X, y = simulate_data("LogisticRegression")
    model = restore_estimator("LogisticRegression", LOGISTIC_STATE | state | {"solver": "saga"}).fit(X, y)
    assert_array_equal(model.coef_, fastreg_sklearn.LogisticRegression(l1_ratio=l1_ratio).fit(X, y).coef_)
