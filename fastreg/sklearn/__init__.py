"""Drop-in replacements for the estimators of `sklearn.linear_model`."""

from fastreg._utils.optional_imports import import_optional_dependency

import_optional_dependency("sklearn", "fastreg.sklearn")

from fastreg.sklearn._elastic_net import ElasticNet, Lasso  # noqa: E402
from fastreg.sklearn._elastic_net_cv import ElasticNetCV, LassoCV  # noqa: E402
from fastreg.sklearn._glm import GammaRegressor, PoissonRegressor, TweedieRegressor  # noqa: E402
from fastreg.sklearn._least_squares import LinearRegression, Ridge  # noqa: E402
from fastreg.sklearn._logistic import LogisticRegression  # noqa: E402
from fastreg.sklearn._logistic_cv import LogisticRegressionCV  # noqa: E402
from fastreg.sklearn._ridge_cv import RidgeCV  # noqa: E402

__all__ = [
    "ElasticNet",
    "ElasticNetCV",
    "GammaRegressor",
    "Lasso",
    "LassoCV",
    "LinearRegression",
    "LogisticRegression",
    "LogisticRegressionCV",
    "PoissonRegressor",
    "Ridge",
    "RidgeCV",
    "TweedieRegressor",
]

for _name in __all__:
    globals()[_name].__module__ = __name__
