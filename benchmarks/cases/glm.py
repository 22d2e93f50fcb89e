"""Generalised linear models."""

from functools import partial

import fastreg as fr

from .. import data, numpy_baselines, peers
from ..harness import Case, Comparison


def compare_glm(model: str, row_count: int, column_count: int) -> Comparison:
    family = "binomial" if model in ("logistic", "probit") else model
    link = "probit" if model == "probit" else None
    X, y = data.make_problem(row_count, column_count, family)
    case_peers = [
        peers.make_numpy_peer(numpy_baselines.fit_irls, X, y, model, name="NumPy IRLS"),
        peers.make_statsmodels(X, y, model),
    ]
    if model in ("logistic", "poisson"):
        case_peers.append(peers.make_fixest_glm(X, y, model))
    if model != "probit":
        case_peers += [peers.make_sklearn_glm(X, y, model), peers.make_glum(X, y, model)]
    if model == "logistic":
        if row_count <= 10_000:  # its conjugate gradients converge slowly on columns of mixed scales
            case_peers.append(peers.make_intelex_logistic(X, y))
        return Comparison(lambda: fr.logistic(X, y).params, case_peers)
    return Comparison(lambda: fr.glm(X, y, family=family, link=link).params, case_peers)


compare_logistic = partial(compare_glm, "logistic")

CASES = [
    Case("logistic", "`logistic`", 200, 5, compare_logistic, target=4),
    Case("logistic", "`logistic`", 10_000, 20, compare_logistic, target=4),
    Case("logistic", "`logistic`", 200_000, 100, compare_logistic, target=8),
    Case("logistic", "`logistic`", 1_000_000, 20, compare_logistic, target=25),
    Case("poisson", "`glm`, Poisson", 1_000_000, 20, partial(compare_glm, "poisson"), target=15),
    Case("gamma", "`glm`, gamma", 1_000_000, 20, partial(compare_glm, "gamma"), target=15),
    Case("probit", "`glm`, probit", 1_000_000, 20, partial(compare_glm, "probit")),
]
