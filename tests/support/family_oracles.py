"""Independent references for the negative binomial with an estimated theta, and for multinomial models."""

import json
from pathlib import Path

import numpy as np
from scipy import optimize, special

from tests.support.oracles import ReferenceFit, _convert_to_floats, _ExactColumns, build_design_matrix, mp

R_REFERENCE = json.loads((Path(__file__).parents[1] / "reference" / "family_reference.json").read_text())


def solve_group_theta(groups, start):
    """Theta, its standard error and the log-likelihood, for one mean for each group, which no theta changes.

    A group is a dict from a count to its weight.
    """
    terms = []
    for group in groups:
        mean = mp.fsum(mp.mpf(y) * w for y, w in group.items()) / mp.fsum(group.values())
        terms += [(mp.mpf(y), mp.mpf(w), mean) for y, w in group.items()]

    def compute_loglik(theta):
        return mp.fsum(
            w * (mp.loggamma(y + theta) - mp.loggamma(theta) - mp.loggamma(y + 1)
                 + theta * mp.log(theta / (mu + theta)) + y * mp.log(mu / (mu + theta)))
            for y, w, mu in terms
        )  # fmt: skip

    def compute_derivatives(theta):
        score = mp.fsum(
            w * (mp.psi(0, y + theta) - mp.psi(0, theta) - mp.log1p(mu / theta) + (mu - y) / (mu + theta))
            for y, w, mu in terms
        )
        slope = mp.fsum(
            w * (mp.psi(1, y + theta) - mp.psi(1, theta)
                 + 1 / theta - 2 / (mu + theta) + (y + theta) / (mu + theta) ** 2)
            for y, w, mu in terms
        )  # fmt: skip
        return score, slope

    with mp.workdps(80):
        theta = mp.mpf(start)
        for _ in range(3):
            score, slope = compute_derivatives(theta)
            theta -= score / slope
        return float(theta), float(1 / mp.sqrt(-slope)), float(compute_loglik(theta))


def fit_reference_multinomial(
    X, labels, weights=None, *, intercept=True, cov_type="classical", clusters=None, is_possible=True
):
    """The fit of class indices `labels`, with `params` and the factor in the order of `MultinomialFit.cov`.

    Where `is_possible` is False, that row cannot have that class, and a singular Hessian is allowed.
    """
    A, indicators = build_design_matrix(X, intercept), np.eye(labels.max() + 1)[labels]
    weights, columns = np.ones(len(A)) if weights is None else weights, _ExactColumns(A)
    Q, T = columns.orthonormalize(columns.compute_gram(weights))
    coef = np.zeros((indicators.shape[1] - 1, A.shape[1]))

    def compute_log_probabilities(coef):
        eta = np.where(is_possible, np.pad(Q @ coef.T, ((0, 0), (1, 0))), -np.inf)
        return special.log_softmax(eta, axis=1)

    def compute_deviance(coef):
        return -2 * weights @ compute_log_probabilities(coef)[np.arange(len(A)), labels]

    for _ in range(100):
        probabilities = np.exp(compute_log_probabilities(coef))
        p = probabilities[:, 1:]
        scores = np.einsum("i,ic,ij->icj", weights, indicators[:, 1:] - p, Q).reshape(len(A), -1)
        curvatures = weights[:, None, None] * p[:, :, None] * (np.eye(len(coef)) - p[:, None])
        hessian = np.einsum("icd,ij,ik->cjdk", curvatures, Q, Q, optimize=True).reshape(coef.size, coef.size)
        eigenvalues, eigenvectors = np.linalg.eigh(hessian)
        is_kept = eigenvalues > 1e-13
        factor = eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])
        whitened_score = factor.T @ scores.sum(axis=0)
        step = (factor @ whitened_score).reshape(coef.shape)
        if np.linalg.norm(whitened_score) < 1e-10:
            break
        while compute_deviance(coef + step) > compute_deviance(coef) + 1e-9:
            step /= 2
        coef += step
    n_rows = len(A)
    if clusters is not None:
        scores = np.eye(n_clusters := clusters.max() + 1)[clusters].T @ scores
        scores *= np.sqrt(n_clusters / (n_clusters - 1) * (n_rows - 1) / (n_rows - coef.size))
    elif cov_type == "HC1":
        scores *= np.sqrt(n_rows / (n_rows - coef.size))
    if clusters is not None or cov_type != "classical":
        factor = factor @ (scores @ factor).T
    params = _convert_to_floats(T * mp.matrix(coef.T.tolist())).T.ravel()
    raw_factor = np.kron(np.eye(len(coef)), _convert_to_floats(T)) @ factor
    return ReferenceFit(params, raw_factor, compute_deviance(coef), 1.0, probabilities, np.empty(0))


def find_possible_classes(X, labels):
    """For each row, mask the classes that keep a positive probability in the limit, by a linear program."""
    A, identity = build_design_matrix(X), np.eye(labels.max() + 1)
    rows, classes = np.nonzero(1 - identity[labels])
    pairs = np.einsum("ic,ij->icj", identity[labels[rows]] - identity[classes], A[rows]).reshape(
        len(rows), -1
    )
    n_params = pairs.shape[1]
    # Maximise the sum of s, where 0 <= s <= 1 and s <= pairs @ d.
    result = optimize.linprog(
        np.r_[np.zeros(n_params), -np.ones(len(rows))],
        A_ub=np.c_[-pairs, np.eye(len(rows))],
        b_ub=np.zeros(len(rows)),
        bounds=[(None, None)] * n_params + [(0, 1)] * len(rows),
    )
    is_possible = np.ones((len(A), len(identity)), bool)
    is_possible[rows, classes] = result.x[n_params:] < 0.5
    return is_possible
