"""Optimised NumPy implementations: no validation, no unnecessary copies, BLAS throughout."""

import numpy as np
from scipy import special
lazy from scipy import sparse

MAX_COPY_SIZE = 20_000  # up to this many entries, it is faster to copy X and add a column of ones


def add_intercept(X: np.ndarray) -> np.ndarray:
    A = np.empty((X.shape[0], X.shape[1] + 1))
    A[:, 0] = 1
    A[:, 1:] = X
    return A


def compute_augmented_gram(X: np.ndarray, first_column: np.ndarray) -> np.ndarray:
    """The Gram matrix of [first_column, X], without building that array."""
    G = np.empty((X.shape[1] + 1,) * 2)
    G[0, 0] = first_column @ first_column
    G[0, 1:] = G[1:, 0] = first_column @ X
    G[1:, 1:] = X.T @ X
    return G


def build_normal_equations(X: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if X.size <= MAX_COPY_SIZE:
        A = add_intercept(X)
        return A.T @ A, A.T @ y
    return compute_augmented_gram(X, np.ones(len(X))), np.concatenate([y.sum(axis=0)[None], (y.T @ X).T])


def fit_ols(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.linalg.solve(*build_normal_equations(X, y))


def fit_singular_ols(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    G, moments = build_normal_equations(X, y)
    scale = G.diagonal() ** -0.5
    return scale * np.linalg.lstsq(G * scale * scale[:, None], moments * scale, rcond=1e-11)[0]


def fit_weighted_ols(X: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    sqrt_weights, weighted = np.sqrt(weights), weights * y
    return np.linalg.solve(
        compute_augmented_gram(X * sqrt_weights[:, None], sqrt_weights), np.r_[weighted.sum(), weighted @ X]
    )


def fit_complete_case_ols(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    is_complete = ~np.isnan(X @ np.ones(X.shape[1]) + y)
    return fit_ols(X.compress(is_complete, axis=0), y[is_complete])


def fit_lstsq(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.linalg.lstsq(add_intercept(X), y, rcond=1e-15)[0]


def compute_robust_errors(
    X: np.ndarray, y: np.ndarray, kind: str, clusters: np.ndarray | None = None
) -> np.ndarray:
    """Standard errors of kind "HC1", "HC3" or "cluster", for clusters numbered from 0."""
    G, moments = build_normal_equations(X, y)
    bread = np.linalg.inv(G)
    params = bread @ moments
    residual = y - X @ params[1:] - params[0]
    row_count, rank = len(y), len(params)
    if kind == "cluster":
        sum_by_cluster = sparse.csc_array((residual, clusters, np.arange(row_count + 1)))
        scores = np.column_stack([np.bincount(clusters, residual), sum_by_cluster @ X])
        meat = scores.T @ scores * len(scores) / (len(scores) - 1) * (row_count - 1) / (row_count - rank)
    else:
        if kind == "HC3":
            cross_terms = X @ bread[1:, 1:]
            cross_terms += 2 * bread[0, 1:]
            residual /= 1 - bread[0, 0] - np.einsum("ij,ij->i", cross_terms, X)
        else:
            residual *= np.sqrt(row_count / (row_count - rank))
        meat = compute_augmented_gram(X * residual[:, None], residual)
    return np.sqrt(np.diag(bread @ meat @ bread))


def _compute_logistic_derivatives(eta: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = apply_expit(eta)
    return y - mean, mean * (1 - mean)


def _compute_probit_derivatives(eta: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sign = 2 * y - 1
    score = sign * np.exp(-0.5 * eta * eta) / (np.sqrt(2 * np.pi) * special.ndtr(sign * eta))
    return score, score * (score + eta)


def _compute_poisson_derivatives(eta: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = np.exp(eta)
    return y - mean, mean


def _compute_gamma_derivatives(eta: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ratio = y * np.exp(-eta)
    return ratio - 1, ratio


# Each model's link, and its score and observed curvature by row.
MODELS = {
    "logistic": (special.logit, _compute_logistic_derivatives),
    "probit": (special.ndtri, _compute_probit_derivatives),
    "poisson": (np.log, _compute_poisson_derivatives),
    "gamma": (np.log, _compute_gamma_derivatives),
}


def apply_expit(eta: np.ndarray) -> np.ndarray:
    """The logistic function, in place."""
    if len(eta) < 1000:
        return special.expit(eta, out=eta)
    np.exp(np.negative(eta, out=eta), out=eta)
    eta += 1
    return np.reciprocal(eta, out=eta)


def fit_irls(X: np.ndarray, y: np.ndarray, model: str) -> np.ndarray:
    """Newton's method from the null model, stopped as soon as the estimates have six correct digits."""
    link, derivatives = MODELS[model]
    A = np.empty((X.shape[1] + 1, X.shape[0]))
    A[0] = 1
    for start in range(0, len(X), 4096):  # a transpose is fastest in blocks that fit the cache
        A[1:, start : start + 4096] = X[start : start + 4096].T
    scaled = np.empty_like(A)
    params = np.zeros(len(A))
    params[0] = link(y.mean())
    for _ in range(50):
        score, curvature = derivatives(params @ A, y)
        np.multiply(A, np.sqrt(curvature), out=scaled)
        gradient = A @ score
        step = np.linalg.solve(scaled @ scaled.T, gradient)
        params += step
        if step @ gradient < 2e-8 * len(y):
            break
    return params


def run_gradient_descent(
    X: np.ndarray, y: np.ndarray, family: str, learning_rate: float, step_count: int
) -> np.ndarray:
    intercept, coef = 0.0, np.zeros(X.shape[1])
    for _ in range(step_count):
        error = predict_mean(X, intercept, coef, family)
        error -= y
        intercept -= learning_rate * error.sum()
        coef -= learning_rate * (error @ X)
    return np.r_[intercept, coef]


def predict_mean(X: np.ndarray, intercept: float, coef: np.ndarray, family: str) -> np.ndarray:
    eta = X @ coef
    eta += intercept
    return apply_expit(eta) if family == "binomial" else eta


def standardize_columns(X: np.ndarray) -> np.ndarray:
    centred = X - np.ones(len(X)) @ X / len(X)
    centred *= np.sqrt((len(X) - 1) / np.einsum("ij,ij->j", centred, centred))
    return centred


def fit_groups(X: np.ndarray, y: np.ndarray, groups: np.ndarray) -> np.ndarray:
    X = np.ascontiguousarray(X)  # otherwise each `take` would copy all of it
    order = np.argsort(groups.astype(np.min_scalar_type(groups.max())), kind="stable")
    group_indices = np.split(order, np.cumsum(np.bincount(groups))[:-1])
    return np.array([fit_ols(X.take(indices, axis=0), y[indices]) for indices in group_indices])


def scan_variants(G: np.ndarray, traits: np.ndarray, covariates: np.ndarray) -> np.ndarray:
    """The t value of each variant for each trait: project the covariates out, then one GEMM per block."""
    basis = np.linalg.qr(add_intercept(covariates)).Q
    residuals = traits.reshape(len(G), -1)
    residuals = residuals - basis @ (basis.T @ residuals)
    augmented = np.column_stack([basis, residuals])
    products, squares = np.zeros((G.shape[1], augmented.shape[1])), np.zeros(G.shape[1])
    height, width = (4096, 128) if G.flags.f_contiguous else (256, 2048)
    for j in range(0, G.shape[1], width):
        for i in range(0, len(G), height):
            block = G[i : i + height, j : j + width].astype(float)
            products[j : j + width] += block.T @ augmented[i : i + height]
            squares[j : j + width] += np.einsum("ij,ij->j", block, block)
    explained, cross = np.split(products, [basis.shape[1]], axis=1)
    residual_squares = (squares - (explained**2).sum(axis=1))[:, None]
    variance = ((residuals**2).sum(axis=0) - cross**2 / residual_squares) / (len(G) - basis.shape[1] - 1)
    return cross / np.sqrt(residual_squares * variance)
