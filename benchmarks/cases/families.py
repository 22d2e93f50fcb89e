"""Negative binomial with an estimated theta, and multinomial logistic regression."""

import numpy as np

import fastreg as fr

from .. import data, external, numpy_baselines, peers
from ..harness import Call, Case, Comparison, Peer

N_CLASSES = 5


def compare_theta(row_count: int, column_count: int) -> Comparison:
    """The answer is the estimates, then theta. statsmodels' default BFGS stops early on these scales."""
    X = data.make_design(row_count, column_count)
    y = np.random.default_rng(1).poisson(data.draw_outcome(X, "gamma")).astype(float)

    def fit_fastreg() -> np.ndarray:
        fit = fr.glm(X, y, family=fr.NegativeBinomial())
        return np.append(fit.params, fit.theta)

    def prepare_statsmodels() -> Call:
        import statsmodels.api as sm

        A = numpy_baselines.add_intercept(X)
        return lambda: sm.NegativeBinomial(y, A, check_rank=False).fit(method="newton", disp=False).params

    return Comparison(
        fit_fastreg,
        [
            Peer("statsmodels", prepare_statsmodels, lambda params: np.append(params[:-1], 1 / params[-1])),
            peers.make_external_peer("R MASS", external.R, "prepare_glm_nb", known_slow=True, X=X, y=y),
        ],
    )


def compare_multinomial(row_count: int, column_count: int) -> Comparison:
    """The answer is the standard errors."""
    X, rng = data.make_design(row_count, column_count), np.random.default_rng(1)
    utility = data.make_standard_design(row_count, column_count) @ rng.normal(size=(column_count, N_CLASSES))
    y = (utility / utility.std() + rng.gumbel(size=utility.shape)).argmax(axis=1)

    def prepare_statsmodels() -> Call:
        import statsmodels.api as sm

        A = numpy_baselines.add_intercept(X)
        return lambda: sm.MNLogit(y, A, check_rank=False).fit(disp=False).bse

    return Comparison(
        lambda: fr.glm(X, y, family="multinomial").std_errors, [Peer("statsmodels", prepare_statsmodels)]
    )


CASES = [
    Case("theta", "`glm`, estimated theta", 200, 5, compare_theta),
    Case("theta", "`glm`, estimated theta", 1_000_000, 20, compare_theta, target=20),
    Case("multinomial", "`glm`, multinomial with errors, 5 classes", 200, 5, compare_multinomial),
    Case(
        "multinomial",
        "`glm`, multinomial with errors, 5 classes",
        200_000,
        20,
        compare_multinomial,
        target=15,
    ),
]
