"""Other libraries, each configured for its fastest solver, with data already in its native format."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from . import data, external, numpy_baselines
from .external.peers import get_estimator_params, prepare_estimator
from .harness import Call, Peer

# The largest power of ten that brings scikit-learn and glum within 1e-6; a smaller one only adds iterations.
NEWTON_TOLERANCE = 1e-5


def make_numpy_peer(function: Callable[..., Any], *args: Any, name: str = "NumPy") -> Peer:
    return Peer(name, lambda: partial(function, *args), must_agree=True)


def make_external_peer(
    name: str, interpreter: external.Interpreter, function: str, /, known_slow: bool = False, **arguments: Any
) -> Peer:
    """A peer that `function(**arguments)` prepares in `interpreter`; see `external/peers.py` and `peers.R`."""
    return Peer(
        name, partial(external.start_worker, interpreter, function, **arguments), known_slow=known_slow
    )


def make_estimator(name: str, path: str, X: Any, y: Any, **settings: Any) -> Peer:
    """A class with scikit-learn's interface, given by its dotted `path`."""
    return Peer(name, lambda: prepare_estimator(path, X, y, settings)[0], get_estimator_params)


def make_external_estimator(name: str, path: str, X: Any, y: Any, **settings: Any) -> Peer:
    """A class with scikit-learn's interface that is installed in the other Python."""
    return make_external_peer(
        name, external.PYTHON, "prepare_estimator", path=path, X=X, y=y, settings=settings
    )


def make_intelex_ols(X: Any, y: np.ndarray) -> Peer:
    return make_external_estimator("scikit-learn-intelex", "sklearnex.linear_model.LinearRegression", X, y)


def make_sklearn_ols(X: Any, y: np.ndarray) -> Peer:
    return replace(
        make_estimator("scikit-learn", "sklearn.linear_model.LinearRegression", X, y), known_slow=True
    )


def make_sklearn_glm(X: Any, y: np.ndarray, model: str) -> Peer:
    kind = {"logistic": "LogisticRegression", "poisson": "PoissonRegressor", "gamma": "GammaRegressor"}[model]
    path = f"sklearn.linear_model.{kind}"
    return make_estimator("scikit-learn", path, X, y, alpha=0, solver="newton-cholesky", tol=NEWTON_TOLERANCE)


def make_intelex_logistic(X: Any, y: np.ndarray) -> Peer:
    path = "sklearnex.linear_model.LogisticRegression"
    # Its environment has scikit-learn 1.9, whose LogisticRegression has no `alpha`.
    peer = make_external_estimator("scikit-learn-intelex", path, X, y, C=np.inf, solver="newton-cg", tol=1e-8)
    return replace(peer, known_slow=True)


def make_glum(X: Any, y: np.ndarray, model: str, tol: float = NEWTON_TOLERANCE) -> Peer:
    family = "binomial" if model == "logistic" else model
    settings = {"family": family, "alpha": 0, "drop_first": True, "gradient_tol": tol}
    return make_external_estimator("glum", "glum.GeneralizedLinearRegressor", X, y, **settings)


def make_fixest_glm(X: np.ndarray, y: np.ndarray, model: str) -> Peer:
    family = "logit" if model == "logistic" else model
    return make_external_peer(
        "R fixest", external.R, "prepare_fixest_glm", known_slow=True, X=X, y=y, family=family
    )


def make_statsmodels(
    X: np.ndarray, y: np.ndarray, model: str = "ols", attribute: str = "params", **fit_options: Any
) -> Peer:
    def prepare_call() -> Call:
        import statsmodels.api as sm

        A = numpy_baselines.add_intercept(X)
        if model == "ols":
            return lambda: getattr(sm.OLS(y, A, hasconst=True).fit(**fit_options), attribute)
        if model == "gamma":
            return lambda: sm.GLM(y, A, sm.families.Gamma(sm.families.links.Log())).fit().params
        kind = {"logistic": sm.Logit, "probit": sm.Probit, "poisson": sm.Poisson}[model]
        return lambda: kind(y, A, check_rank=False).fit(disp=False).params

    return Peer("statsmodels", prepare_call, known_slow=True)


def make_pyfixest_errors(X: np.ndarray, y: np.ndarray, vcov: Any, **extra_columns: np.ndarray) -> Peer:
    """Standard errors from `feols`."""
    regressors = data.split_named_columns(X)
    return make_external_peer(
        "pyfixest",
        external.PYTHON,
        "prepare_pyfixest_errors",
        known_slow=True,
        formula="y ~ " + " + ".join(regressors),
        columns=regressors | extra_columns | {"y": y},
        vcov=vcov,
    )


def make_polars_ds_peer(
    X: np.ndarray,
    y: np.ndarray,
    run_query: Callable[[Any, Any, list[str]], Any],
    read_answer: Callable[[Any], Any],
    known_slow: bool = False,
    **extra_columns: np.ndarray,
) -> Peer:
    """Times `run_query(polars_ds, frame, column_names)`. `read_answer` returns the intercept last."""

    def prepare_call() -> Call:
        import polars as pl
        import polars_ds as pds

        regressors = data.split_named_columns(X)
        return partial(run_query, pds, pl.DataFrame(regressors | extra_columns | {"y": y}), list(regressors))

    return Peer(
        "polars-ds", prepare_call, lambda result: np.roll(read_answer(result), 1, axis=-1), known_slow
    )


def build_polars_ds_expression(pds: Any, names: list[str]) -> Any:
    # Without singular_x_tol=0 it rejects ordinary correlated columns as singular.
    return pds.lin_reg(*names, target="y", add_bias=True, solver="choleskey", singular_x_tol=0).alias("fit")


def make_polars_ds_ols(X: np.ndarray, y: np.ndarray) -> Peer:
    def run_query(pds: Any, frame: Any, names: list[str]) -> Any:
        return frame.select(build_polars_ds_expression(pds, names))

    return make_polars_ds_peer(X, y, run_query, lambda result: result["fit"][0].to_numpy(), known_slow=True)


def make_polars_ds_errors(X: np.ndarray, y: np.ndarray, kind: str) -> Peer:
    def run_query(pds: Any, frame: Any, names: list[str]) -> Any:
        return frame.select(pds.lin_reg_report(*names, target="y", add_bias=True, std_err=kind.lower()))

    def read_answer(result: Any) -> np.ndarray:
        return result.to_series().struct.field(f"{kind.lower()}_se").to_numpy()

    return make_polars_ds_peer(X, y, run_query, read_answer)


def make_polars_ds_rolling(X: np.ndarray, y: np.ndarray, window: int) -> Peer:
    """The estimates of every full window."""

    def run_query(pds: Any, frame: Any, names: list[str]) -> Any:
        return frame.select(pds.rolling_lin_reg(*names, target="y", window_size=window, add_bias=True))

    def read_answer(result: Any) -> np.ndarray:
        full_windows = result.to_series().struct.field("coeffs")[window - 1 :]
        return full_windows.list.to_array(X.shape[1] + 1).to_numpy()

    return make_polars_ds_peer(X, y, run_query, read_answer)
