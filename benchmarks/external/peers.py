"""Peers that run in the other Python, which has no fastreg. `worker.py` loads this file, on Python 3.14 too.

Each function imports its library and converts its data, untimed. It returns the call to time, and a function
that extracts the answer from that call's result.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

type PreparedCall = tuple[Callable[[], Any], Callable[[Any], Any]]


def get_estimator_params(model: Any) -> np.ndarray:
    """Intercepts, then coefficients: fastreg's order."""
    return np.r_[np.ravel(model.intercept_), np.ravel(model.coef_.T)]


def prepare_estimator(path: str, X: Any, y: np.ndarray, settings: dict[str, Any]) -> PreparedCall:
    """A class with scikit-learn's interface, given by its dotted `path`."""
    module_name, _, class_name = path.rpartition(".")
    estimator_class = getattr(import_module(module_name), class_name)
    return lambda: estimator_class(**settings).fit(X, y), get_estimator_params


def prepare_glum_on_strings(table: Any, y: np.ndarray, settings: dict[str, Any]) -> PreparedCall:
    """glum needs categorical columns, so the conversion is timed, as fastreg's is."""
    from glum import GeneralizedLinearRegressor

    dtypes = dict.fromkeys(table.select_dtypes("str"), "category")
    return lambda: GeneralizedLinearRegressor(**settings).fit(table.astype(dtypes), y), get_estimator_params


def prepare_pyfixest_errors(formula: str, columns: dict[str, np.ndarray], vcov: Any) -> PreparedCall:
    import pandas as pd
    from pyfixest import feols, ssc

    table = pd.DataFrame(columns)
    correction = ssc(k_adj=vcov != "HC3")  # by default it scales HC3 as well as HC1
    fit = partial(feols, formula, vcov=vcov, ssc=correction, copy_data=False)
    return lambda: fit(table).se(), np.asarray


def prepare_pyfixest_effects(
    formula: str, table: Any, cluster: str, family: str, preconditioner: str | None
) -> PreparedCall:
    from pyfixest import LsmrDemeaner, feols, fepois

    demeaner = preconditioner and LsmrDemeaner(preconditioner=preconditioner)
    estimator = fepois if family == "poisson" else feols
    fit = partial(estimator, formula, vcov={"CRV1": cluster}, demeaner=demeaner, copy_data=False)
    return lambda: fit(table).se(), np.asarray


def prepare_dask_glm(X: np.ndarray, y: np.ndarray, chunk_count: int, cluster: dict[str, Any]) -> PreparedCall:
    """Logistic regression on a local cluster, which distributed closes when this process exits."""
    import dask.array as da
    from dask_glm.algorithms import newton
    from distributed import Client, wait

    client = Client(**cluster)

    def scatter_array(array: np.ndarray) -> Any:
        chunks = np.array_split(array, chunk_count)
        futures = zip(client.scatter(chunks, hash=False), chunks, strict=True)
        result = da.concatenate([da.from_delayed(f, chunk.shape, float) for f, chunk in futures]).persist()
        wait(result)
        return result

    design, outcome = scatter_array(np.c_[np.ones(len(X)), X]), scatter_array(y)

    def fit_model() -> np.ndarray:
        with client.as_current():
            return newton(design, outcome, tol=1e-4)

    return fit_model, np.asarray
