"""A factory for each kind of object that users can pickle."""

from functools import partial

import numpy as np

import fastreg as fr
from tests.serialization.cases import FIT_FACTORIES, ROW_INDEX, TABLE, X, make_fit, update_accumulator

GROUPS = ROW_INDEX % 2


def fit_estimator(name, y, **parameters):
    return getattr(fr.sklearn, name)(**parameters).fit(X, y)


OBJECT_FACTORIES = {
    **{f"fit_{name}": partial(make_fit, name) for name in FIT_FACTORIES if name != "unconverged"},
    "fit_python_code": lambda: fr.ols("y ~ np.fabs(z - z.mean()) + x.rank()", data=TABLE),
    "accumulator": lambda: update_accumulator(fr.Accumulator(), ROW_INDEX % 3 != 1),
    "accumulator_empty": fr.Accumulator,
    "grouped": lambda: fr.grouped(X, TABLE["y"], GROUPS, clusters=TABLE["rooms"]),
    "grouped_glm": lambda: fr.grouped(X, TABLE["count"], GROUPS, family=fr.Tweedie(1.5), l2=1.0),
    "rolling": lambda: fr.rolling(X, np.c_[TABLE["y"], TABLE["count"]], 20),
    "scan": lambda: fr.scan(X, TABLE["hit"], family="binomial"),
    "LinearRegression": partial(fit_estimator, "LinearRegression", TABLE["y"]),
    "Ridge": partial(fit_estimator, "Ridge", TABLE["y"], alpha=3.0),
    "TweedieRegressor": partial(fit_estimator, "TweedieRegressor", TABLE["count"], power=1.5),
    "LogisticRegression": partial(fit_estimator, "LogisticRegression", TABLE["hit"], C=2.0, dual=False),
    "callable": lambda: partial(fr.glm, family=fr.NegativeBinomial(3)),
}
