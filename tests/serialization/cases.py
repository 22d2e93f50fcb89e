"""Fits and accumulators of every kind, on deterministic rows."""

import warnings

import numpy as np

import fastreg as fr

ROW_INDEX = np.arange(48)
TABLE = {
    "x": 1990 + ROW_INDEX * 37 % 41 / 2,
    "z": 1 + ROW_INDEX * 11 % 13 / 4,
    "twice": 2 + ROW_INDEX * 11 % 13 / 2,
    "city": np.array(["Oslo", "Lima", "Łódź"])[ROW_INDEX % 3],
    "rooms": 1 + ROW_INDEX // 3 % 4,
    "w": 1 + ROW_INDEX % 5,
    "y": ROW_INDEX * 37 % 41 / 10 + ROW_INDEX * 7 % 9 + ROW_INDEX % 3,
    "count": ROW_INDEX * 5 % 7 * (ROW_INDEX % 3 != 2),
    "hit": ROW_INDEX * 7 % 5 < 2,
}
X = np.column_stack([TABLE["x"], TABLE["z"]])


def _make_unconverged_fit():
    try:
        return fr.logistic(["x", "z"], "hit", data=TABLE, max_iter=1)
    except fr.ConvergenceError as error:
        return error.fit


FIT_FACTORIES = {
    "array": lambda: fr.ols(X, TABLE["y"]),
    "formula": lambda: fr.ols(
        "log(y + 1) ~ scale(x) * city + bs(z, df=4) + C(rooms, contr.sum)", data=TABLE, cov_type="HC1"
    ),
    "targets": lambda: fr.ols(["x", "z"], ["y", "count"], data=TABLE, weights="w", clusters="rooms"),
    "ridge": lambda: fr.ols("y ~ z + city - 1", data=TABLE, l2=2.0, missing="drop"),
    "degenerate": lambda: fr.glm("count ~ z + twice + city", data=TABLE, family="poisson", offset=0.5),
    "tweedie": lambda: fr.glm("y ~ poly(x, 2)", data=TABLE, family=fr.Tweedie(1.5), dispersion=2.0),
    "quasi": lambda: fr.glm(["z"], "count", data=TABLE, family=fr.NegativeBinomial(3), dispersion="pearson"),
    "firth": lambda: fr.logistic(["z"], "hit", data=TABLE, firth=True, weights="w", weight_kind="frequency"),
    "descent": lambda: fr.gradient_descent(["z"], "y", data=TABLE, learning_rate=1e-3, tol=0, max_iter=5),
    "unconverged": _make_unconverged_fit,
}


def make_fit(name):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return FIT_FACTORIES[name]()


def update_accumulator(accumulator, rows):
    chunk = {name: column[rows] for name, column in TABLE.items()}
    return accumulator.update("y ~ x + I(x**2) + city", data=chunk, weights="w")


def collect_fit_values(fit):
    """The public attributes and predictions of `fit`, by name."""
    predict_arguments = {"X": X if fit.names[1] == "x0" else TABLE, "offset": 0.5}
    names = [
        "names",
        "target_names",
        "method",
        "family",
        "link",
        "l2",
        "cov_type",
        "aliased",
        "separated",
        "n_obs",
        "rank",
        "n_iter",
    ]
    names += ["params", "deviance", "null_deviance", "pearson_chi2", "dispersion", "loglik", "aic"]
    names += ["history"] * (fit.method == "gradient descent") + ["r2"] * (fit.link == "identity")
    names += ["std_errors", "cov", "p_values"] * fit.has_errors
    values = {name: getattr(fit, name) for name in names} | {"predict": fit.predict(**predict_arguments)}
    return values | ({"interval": fit.predict_interval(**predict_arguments)} if fit.has_errors else {})
