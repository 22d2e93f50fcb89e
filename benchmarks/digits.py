"""Correct digits of fastreg and its peers on ill-conditioned problems. Run ``python -m benchmarks.digits``.

The table replaces the one in docs/accuracy.md. Every library runs with its default settings, except that
penalties are turned off, and is compared with the exact solution for the stored numbers.
"""

import re
import sys
import warnings
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np

import fastreg as fr
from tests.support import oracles

from . import external

PAGE_PATH = Path(__file__).parent.parent / "docs" / "accuracy.md"
MAX_DIGITS = 15
API_WARNINGS = {"DeprecationWarning", "FutureWarning"}  # unrelated to accuracy
type Problem = tuple[str, str, np.ndarray, np.ndarray]


def generate_problems() -> Iterator[Problem]:
    """Each problem's name, family, columns and target."""
    rng = np.random.default_rng(0)
    row_count = 2000
    Z, noise = rng.normal(size=(row_count, 4)), rng.normal(size=row_count)
    signal = 0.5 + Z @ [0.4, -0.3, 0.2, 0.3]
    years = np.linspace(1960, 2025, row_count)
    trend = np.sin((years - 1960) / 11)
    timestamps = np.c_[1.75e12 + np.round(1e4 * Z[:, 0]), Z[:, 1:]]
    mixed_scales = Z * [1e9, 1, 1e-9, 1]
    near_collinear = np.c_[Z[:, :3], Z[:, 0] + 1e-8 * Z[:, 3]]
    logistic_noise = rng.logistic(size=row_count)

    yield "ordinary data", "gaussian", Z, signal + noise
    yield "timestamps in milliseconds", "gaussian", timestamps, signal + noise
    yield "units from 1e-9 to 1e9", "gaussian", mixed_scales, signal + noise
    yield "float32 near 5,000", "gaussian", (Z + 5000).astype("f4"), (signal + noise).astype("f4")
    yield "quartic in calendar years", "gaussian", years[:, None] ** [1, 2, 3, 4], trend + 0.1 * noise
    yield "two columns 1e-8 apart", "gaussian", near_collinear, signal + noise
    yield "ordinary data", "binomial", Z, 1.0 * (signal > logistic_noise)
    yield "timestamps in milliseconds", "binomial", timestamps, 1.0 * (signal > logistic_noise)
    yield "units from 1e-9 to 1e9", "binomial", mixed_scales, 1.0 * (signal > logistic_noise)
    yield "cubic in calendar years", "binomial", years[:, None] ** [1, 2, 3], 1.0 * (trend > logistic_noise)
    yield "rates near 1e-12", "poisson", Z, 1e-12 * rng.poisson(np.exp(signal))
    yield "cubic in calendar years", "poisson", years[:, None] ** [1, 2, 3], rng.poisson(np.exp(trend))


def fit_fastreg(family: str, X: np.ndarray, y: np.ndarray) -> Any:
    return (fr.ols(X, y) if family == "gaussian" else fr.glm(X, y, family=family)).params


def fit_numpy(family: str, X: np.ndarray, y: np.ndarray) -> Any:
    return np.linalg.lstsq(oracles.build_design_matrix(X), y)[0] if family == "gaussian" else None


def fit_scikit_learn(family: str, X: np.ndarray, y: np.ndarray) -> Any:
    linear = import_module("sklearn.linear_model")
    model = {
        "gaussian": linear.LinearRegression(),
        "binomial": linear.LogisticRegression(alpha=0),
        "poisson": linear.PoissonRegressor(alpha=0),
    }[family].fit(X, y)
    return np.r_[model.intercept_, model.coef_.ravel()]


def fit_statsmodels(family: str, X: np.ndarray, y: np.ndarray) -> Any:
    sm = import_module("statsmodels.api")
    if family == "gaussian":
        return sm.OLS(y, oracles.build_design_matrix(X)).fit().params
    return sm.GLM(y, oracles.build_design_matrix(X), getattr(sm.families, family.title())()).fit().params


def fit_glum(family: str, X: np.ndarray, y: np.ndarray) -> Any:
    """Fit in the other Python, and repeat its warnings and numerical errors in this one."""
    arguments = {"path": "glum.GeneralizedLinearRegressor", "settings": {"family": family, "alpha": 0}}
    with external.start_worker(external.PYTHON, "prepare_estimator", X=X, y=y, **arguments) as worker:
        try:
            _, params = worker.run_once()
        except external.WorkerError as error:
            if error.classes & {"ValueError", "ArithmeticError"}:
                raise ValueError(str(error)) from error
            raise
    for classes in worker.warning_classes:
        if API_WARNINGS.isdisjoint(classes):
            warnings.warn(f"glum issued a {classes[0]}", stacklevel=1)
    return params


LIBRARIES = {
    "fastreg": fit_fastreg,
    "numpy": fit_numpy,
    "scikit-learn": fit_scikit_learn,
    "statsmodels": fit_statsmodels,
}


def format_cell(solve: Callable[..., Any], problem: Problem, exact: np.ndarray) -> str:
    """The correct digits of the worst estimate, starred if the library warned."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            params = solve(*problem[1:])
        except ValueError, ArithmeticError:
            return "raises"
    if params is None:
        return ""
    error = np.nan_to_num(np.max(np.abs(params / exact - 1)), nan=1)
    warned = any(not issubclass(w.category, DeprecationWarning | FutureWarning) for w in caught)
    return str(int(-np.log10(np.clip(error, 10.0**-MAX_DIGITS, 1)))) + "\\*" * warned


def format_table() -> str:
    """The Markdown table, for the libraries that are installed."""
    installed = {"fastreg": fit_fastreg}
    for name in list(LIBRARIES)[1:]:
        try:
            installed[f"{name} {version(name)}"] = LIBRARIES[name]
        except PackageNotFoundError:
            print(f"{name} is skipped; `make bench` installs it", file=sys.stderr)
    if glum_version := external.query_versions(external.PYTHON, ["glum"]).get("glum"):
        installed[f"glum {glum_version}"] = fit_glum
    else:
        print(f"glum is skipped; `{external.PYTHON.install_command}` installs it", file=sys.stderr)
    rows = [["Model", "Data", *installed], ["---", "---", *["---:"] * len(installed)]]
    for problem in generate_problems():
        name, family, X, y = problem
        exact = (oracles.fit_ols(X, y) if family == "gaussian" else oracles.fit_glm(X, y, family)).params
        model = {"gaussian": "Least squares", "binomial": "Logistic", "poisson": "Poisson"}[family]
        rows.append([model, name, *(format_cell(solve, problem, exact) for solve in installed.values())])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(text := format_table())
    block = re.compile(r"(?<=<!-- digits -->\n).*?(?=<!-- /digits -->)", re.DOTALL)
    PAGE_PATH.write_text(block.sub(lambda _: text + "\n", PAGE_PATH.read_text()))
