"""Independent reference implementations that the tests compare with.

Least squares sums are exact integers, and their small solves carry 150 digits. Everything that is not
linear (GLMs, Firth, sandwiches) runs in float64 on an orthonormal basis of the design that is computed
in exact arithmetic, so it keeps about 12 digits at any condition number.
"""

from dataclasses import dataclass

import mpmath
import numpy as np
from scipy import optimize, special

mp = mpmath.mp.clone()
mp.dps = 150
# The fixed-point precision of `combine_columns`, which leaves float64's 53 bits after severe cancellation.
GUARD_BITS = 400


@dataclass
class ReferenceFit:
    """The expected results of a fit. The covariance is ``covariance_factor @ covariance_factor.T``."""

    params: np.ndarray
    covariance_factor: np.ndarray
    deviance: float
    dispersion: float
    fitted: np.ndarray
    linear_predictor_std_errors: np.ndarray  # classical, one for each row

    @property
    def std_errors(self):
        return np.hypot.reduce(self.covariance_factor, axis=1, initial=0.0)

    @property
    def cov(self):
        return self.covariance_factor @ self.covariance_factor.T


def _split_into_integers(values):
    """Integers and one exponent, with ``values == integers * 2**exponent`` exactly."""
    mantissas, exponents = np.frexp(np.asarray(values, float))
    min_exponent = int(exponents[mantissas != 0].min(initial=1024))
    shifts = np.where(mantissas != 0, exponents - min_exponent, 0).astype(object)
    return (mantissas * 2.0**53).astype(np.int64).astype(object) << shifts, min_exponent - 53


def _convert_to_floats(matrix):
    return np.array(matrix.tolist(), dtype=float)


def build_design_matrix(X, intercept=True):
    """``[1, X]`` in float64."""
    X = np.asarray(X, float).reshape(len(X), -1)
    return np.c_[np.ones(len(X)), X] if intercept else X


class _ExactColumns:
    """The columns of a matrix as exact integers."""

    def __init__(self, matrix):
        columns, self.exponents = zip(*map(_split_into_integers, matrix.T), strict=True)
        self.integers = np.array(columns)

    def compute_gram(self, weights):
        w, exponent = _split_into_integers(weights)
        sums = (self.integers * w) @ self.integers.T
        gram = mp.matrix(len(sums))
        for i, j in np.ndindex(sums.shape):
            gram[i, j] = mp.ldexp(sums[i, j], exponent + self.exponents[i] + self.exponents[j])
        return gram

    def combine_columns(self, factors):
        """The sum of the first columns times `factors`, rounded once."""
        terms = zip(factors, self.exponents, self.integers, strict=False)
        scaled = [mp.ldexp(f, e) if column.any() else 0 for f, e, column in terms]
        shift = GUARD_BITS - max((mp.mag(f) for f in scaled if f), default=0)
        sums = np.array([int(mp.ldexp(f, shift)) for f in scaled], object) @ self.integers[: len(scaled)]
        return np.array(sums / (1 << shift) if shift >= 0 else sums << -shift, float)

    def orthonormalize(self, gram):
        """``Q = A T`` and `T`, where ``T' gram T`` is the identity."""
        size = gram.rows
        T = mp.eye(size)
        for j in range(size):
            for i in range(j):
                T[:, j] -= T[:, i] * mp.fdot(T[:, i], gram[:, j])
            T[:, j] /= mp.sqrt(mp.fdot(T[:, j], gram * T[:, j]))
        return np.array([self.combine_columns(list(T[:, j])) for j in range(size)]).T, T


def _prepare_inputs(X, y, weights, offset, intercept):
    n = len(y)
    weights = np.ones(n) if weights is None else np.asarray(weights, float)
    offset = np.broadcast_to(0.0 if offset is None else np.asarray(offset, float), n)
    return build_design_matrix(X, intercept), np.asarray(y, float), weights, offset


def _build_penalty_matrix(size, l2, intercept):
    return mp.diag([0] * intercept + [l2] * (size - intercept))


def _compute_sandwich_factor(Z, scores, leverages, cov_type, clusters):
    """A factor of the robust covariance, in coordinates `Z` where the information is the identity."""
    n, rank = Z.shape
    terms = Z * scores[:, None]
    if clusters is not None:
        labels, codes = np.unique(clusters, return_inverse=True)
        sums = np.zeros((len(labels), rank))
        np.add.at(sums, codes, terms)
        return sums.T * np.sqrt(len(labels) / (len(labels) - 1) * (n - 1) / (n - rank))
    if cov_type in ("HC2", "HC3"):
        return terms.T / (1 - leverages) ** (0.5 if cov_type == "HC2" else 1)
    return terms.T * {"HC0": 1, "HC1": np.sqrt(n / (n - rank))}[cov_type]


def fit_ols(X, y, weights=None, *, intercept=True, offset=None, l2=0.0, cov_type="classical", clusters=None):
    """Exact least squares for a design of full rank, with positive precision weights."""
    A, y, weights, offset = _prepare_inputs(X, y, weights, offset, intercept)
    n, k = A.shape
    columns = _ExactColumns(np.c_[A, y, offset])
    gram = columns.compute_gram(weights)
    Q, T = columns.orthonormalize(gram[:k, :k] + _build_penalty_matrix(k, l2, intercept))
    params = T * (T.T * (gram[:k, k] - gram[:k, k + 1]))
    residual_coefficients = mp.matrix([*(-b for b in params), 1, -1])
    rss = abs(mp.fdot(residual_coefficients, gram * residual_coefficients))
    dispersion = rss / (n - k) if n > k else mp.nan
    sigma = float(mp.sqrt(dispersion))
    row_norms = np.hypot.reduce(Q, axis=1, initial=0.0)
    covariance_factor = sigma * np.eye(k)
    if cov_type != "classical" or clusters is not None:
        scores = weights * columns.combine_columns(residual_coefficients)
        covariance_factor = _compute_sandwich_factor(Q, scores, weights * row_norms**2, cov_type, clusters)
    fitted = columns.combine_columns([*params, 0, 1])
    return ReferenceFit(
        _convert_to_floats(params)[:, 0],
        _convert_to_floats(T) @ covariance_factor,
        float(rss),
        float(dispersion),
        fitted,
        sigma * row_norms,
    )


def compute_covariance(X):
    """The exact covariance and correlation matrices of non-constant columns."""
    A = build_design_matrix(X)
    gram = _ExactColumns(A).compute_gram(np.ones(len(A)))
    cov = (gram[1:, 1:] - gram[1:, 0] * gram[0, 1:] / len(A)) / (len(A) - 1)
    scale = mp.diag([1 / mp.sqrt(cov[j, j]) for j in range(cov.rows)])
    return _convert_to_floats(cov), _convert_to_floats(scale * cov * scale)


# The link, its inverse, and the inverse's derivative.
LINKS = {
    "identity": (lambda mu: mu, lambda eta: eta, np.ones_like),
    "log": (np.log, np.exp, np.exp),
    "logit": (special.logit, special.expit, lambda eta: special.expit(eta) * special.expit(-eta)),
    "probit": (special.ndtri, special.ndtr, lambda eta: np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi)),
    "cloglog": (
        lambda mu: np.log(-np.log1p(-mu)),
        lambda eta: -np.expm1(-np.exp(eta)),
        lambda eta: np.exp(eta - np.exp(eta)),
    ),
    "inverse": (lambda mu: 1 / mu, lambda eta: 1 / eta, lambda eta: -(eta**-2.0)),
    "inverse_squared": (lambda mu: mu**-2.0, lambda eta: eta**-0.5, lambda eta: -0.5 * eta**-1.5),
}
# The logs of p, 1 - p and the derivative of p, which stay finite in the tails, where the values underflow.
_LOG_PROBABILITIES = {
    "logit": lambda e: (
        special.log_expit(e),
        special.log_expit(-e),
        special.log_expit(e) + special.log_expit(-e),
    ),
    "probit": lambda e: (special.log_ndtr(e), special.log_ndtr(-e), -(e**2 + np.log(2 * np.pi)) / 2),
    "cloglog": lambda e: (np.where(e < -40, e, np.log(-np.expm1(-np.exp(e)))), -np.exp(e), e - np.exp(e)),
}
_POWERS = {"gaussian": 0, "poisson": 1, "gamma": 2, "inverse_gaussian": 3}


def _compute_variance_and_deviance(family, shape, y, mu):
    xlogy, power = special.xlogy, _POWERS.get(family, shape)
    if family == "binomial":
        return mu * (1 - mu), 2 * (special.rel_entr(y, mu) + special.rel_entr(1 - y, 1 - mu))
    if family == "negative_binomial":
        return mu + mu**2 / shape, 2 * (xlogy(y, y / mu) - (y + shape) * np.log((y + shape) / (mu + shape)))
    if power == 0:
        return np.ones_like(mu), (y - mu) ** 2
    if power == 1:
        return mu, 2 * (xlogy(y, y / mu) - (y - mu))
    if power == 2:
        return mu**2, 2 * ((y - mu) / mu - np.log(y / mu))
    a, b = 1 - power, 2 - power
    return mu**power, 2 * (y**b / (a * b) - y * mu**a / a + mu**b / b)


def compute_row_terms(y, eta, family, link, shape=None):
    """Per row: deviance (NaN outside the domain), score, expected information, squared Pearson residual."""
    with np.errstate(all="ignore"):
        if family == "binomial" and link in _LOG_PROBABILITIES:
            log_p, log_q, log_slope = _LOG_PROBABILITIES[link](eta)

            def weight_by_outcome(success, failure):
                return np.where(y > 0, y * success, 0) + np.where(y < 1, (1 - y) * failure, 0)

            deviance = 2 * weight_by_outcome(np.log(y) - log_p, np.log1p(-y) - log_q)
            score = weight_by_outcome(np.exp(log_slope - log_p), -np.exp(log_slope - log_q))
            pearson = weight_by_outcome(np.exp((log_q - log_p) / 2), -np.exp((log_p - log_q) / 2)) ** 2
            return deviance, score, np.nan_to_num(np.exp(2 * log_slope - log_p - log_q)), pearson
        mu, slope = LINKS[link][1](eta), LINKS[link][2](eta)
        variance, deviance = _compute_variance_and_deviance(family, shape, y, mu)
        is_in_domain = (variance > 0) & ((mu > 0) | (_POWERS.get(family, shape) == 0))
        score = (y - mu) * (slope / variance)
        return (
            np.where(is_in_domain, deviance, np.nan),
            score,
            slope * (slope / variance),
            (y - mu) ** 2 / variance,
        )


def _minimize_by_newton(evaluate_objective, start, compute_difference_steps):
    """Newton's method with a finite-difference Hessian, whose error affects only the convergence rate."""
    point = start
    for iteration in range(150):
        value, gradient, information = evaluate_objective(point)
        difference_steps = compute_difference_steps(point)
        hessian = np.array(
            [
                (evaluate_objective(point + d)[1] - evaluate_objective(point - d)[1])
                for d in np.diag(difference_steps)
            ]
        )
        hessian /= 2 * difference_steps[:, None]
        is_convex = np.isfinite(hessian).all() and np.linalg.eigvalsh(hessian + hessian.T)[0] > 0
        step = -np.linalg.solve(hessian if is_convex else information, gradient)
        if np.all(np.abs(step) < 1e-4 * difference_steps):
            return point + step
        if is_convex and np.all(np.abs(step) < difference_steps):
            # Rounding error can hide the decrease from so small a step, above all where the minimum is 0.
            point = point + step
            continue
        step /= max(1, np.max(np.abs(step) / difference_steps) * 1e-7 / 1.5**iteration)
        trials = (point + step / 2**halvings for halvings in range(40))
        point = next(
            (trial for trial in trials if evaluate_objective(trial)[0] <= value + 1e-11 * abs(value)), None
        )
        if point is None:
            break
    raise ArithmeticError("the likelihood has no maximum inside the family's domain")


def fit_glm(
    X,
    y,
    family="binomial",
    link=None,
    *,
    shape=None,
    weights=None,
    offset=None,
    intercept=True,
    l2=0.0,
    firth=False,
    dispersion=None,
    cov_type="classical",
    clusters=None,
    start=None,
):
    """A GLM of full rank. `shape` is theta for ``"negative_binomial"`` and the power for ``"tweedie"``."""
    link = link or {"gaussian": "identity", "binomial": "logit"}.get(family, "log")
    A, y, weights, offset = _prepare_inputs(X, y, weights, offset, intercept)
    n, k = A.shape
    columns = _ExactColumns(A)
    gram, penalty = columns.compute_gram(weights), _build_penalty_matrix(k, l2, intercept)
    Q, T = columns.orthonormalize(gram + penalty)
    curvature = _convert_to_floats(T.T * penalty * T)

    def evaluate_objective(point):
        eta = Q @ point + offset
        deviance, score, fisher, _ = (
            weights * term for term in compute_row_terms(y, eta, family, link, shape)
        )
        information = (Q.T * fisher) @ Q + curvature
        value = (deviance.sum() + point @ curvature @ point) / 2
        if firth:
            value -= np.linalg.slogdet(information)[1] / 2
            leverages = fisher * np.sum(Q @ np.linalg.pinv(information) * Q, axis=1)
            score = score + leverages * (0.5 - special.expit(eta))
        return value, curvature @ point - Q.T @ score, information

    def compute_difference_steps(point):
        eta = np.abs(Q @ point + offset)
        if link == "identity" or link.startswith("inverse"):
            return 1e-6 * eta.mean() / np.abs(Q).max(axis=0)
        return 1e-6 / np.abs(Q).max(axis=0)

    with np.errstate(all="ignore"):
        if start is None:
            null_eta = LINKS[link][0](
                np.average(np.r_[y, 0.5] if firth else y, weights=None if firth else weights)
            )
            start = Q.T @ (weights * (null_eta - offset))
        else:
            start = _convert_to_floats(T.T * (gram + penalty) * mp.matrix(list(start)))[:, 0]
        if not np.isfinite(evaluate_objective(start)[0]):
            raise ArithmeticError("the start is outside the family's domain")
        point = _minimize_by_newton(evaluate_objective, start, compute_difference_steps)
        eta = Q @ point + offset
        fitted = LINKS[link][1](eta)

    deviance, score, fisher, pearson = (
        weights * term for term in compute_row_terms(y, eta, family, link, shape)
    )
    has_known_dispersion = dispersion is None and family in ("binomial", "poisson", "negative_binomial")
    scale = 1.0 if has_known_dispersion else pearson.sum() / (n - k) if n > k else np.nan
    whitening = np.eye(k) if l2 else np.linalg.inv(np.linalg.qr(Q * np.sqrt(fisher)[:, None], mode="r"))
    Z = Q @ whitening
    row_norms = np.hypot.reduce(Z, axis=1, initial=0.0)
    covariance_factor = np.sqrt(scale) * np.eye(k)
    if cov_type != "classical" or clusters is not None:
        covariance_factor = _compute_sandwich_factor(Z, score, fisher * row_norms**2, cov_type, clusters)
    params = _convert_to_floats(T * mp.matrix(point.tolist()))[:, 0]
    return ReferenceFit(
        params,
        _convert_to_floats(T) @ whitening @ covariance_factor,
        deviance.sum(),
        scale,
        fitted,
        np.sqrt(scale) * row_norms,
    )


def fit_multinomial(X, labels, l2):
    """The parameters of a penalised multinomial model, with a column for each class and rows that sum to 0."""
    A = build_design_matrix(X)
    (n, k), n_classes, columns = A.shape, labels.max() + 1, _ExactColumns(A)
    penalty = _build_penalty_matrix(k, l2, True)
    Q, T = columns.orthonormalize(columns.compute_gram(np.ones(n)) + penalty)
    curvature = _convert_to_floats(T.T * penalty * T)
    contrasts = np.linalg.qr(np.eye(n_classes) - 1 / n_classes)[0][:, :-1]
    indicators = np.eye(n_classes)[labels]

    def evaluate_objective(point):
        coef = point.reshape(k, -1)
        log_probabilities = special.log_softmax(Q @ coef @ contrasts.T, axis=1)
        value = np.sum(coef * (curvature @ coef)) / 2 - np.sum(indicators * log_probabilities)
        gradient = curvature @ coef - Q.T @ (indicators - np.exp(log_probabilities)) @ contrasts
        return value, gradient.ravel(), np.eye(len(point))

    start = np.zeros(k * (n_classes - 1))
    point = _minimize_by_newton(evaluate_objective, start, lambda _: np.full_like(start, 1e-6))
    return _convert_to_floats(T * mp.matrix((point.reshape(k, -1) @ contrasts.T).tolist()))


def find_separated_rows(X, y, family="binomial", *, intercept=True):
    """Mask the rows that some direction fits perfectly without worsening any other, by a linear program."""
    A, y = build_design_matrix(X, intercept), np.asarray(y, float)
    A = A / np.maximum(np.abs(A).max(axis=0), 1e-300)
    sign = (y == 1) * float(family == "binomial") - (y == 0)
    is_boundary, k = sign != 0, A.shape[1]
    n_boundary_rows = int(is_boundary.sum())
    # Maximise the sum of s, where 0 <= s <= 1 and s <= sign * A d for boundary rows, and A d = 0 elsewhere.
    result = optimize.linprog(
        np.r_[np.zeros(k), -np.ones(n_boundary_rows)],
        A_ub=np.c_[-(A * sign[:, None])[is_boundary], np.eye(n_boundary_rows)],
        b_ub=np.zeros(n_boundary_rows),
        A_eq=np.c_[A[~is_boundary], np.zeros((len(y) - n_boundary_rows, n_boundary_rows))],
        b_eq=np.zeros(len(y) - n_boundary_rows),
        bounds=[(None, None)] * k + [(0, 1)] * n_boundary_rows,
    )
    rows = np.zeros(len(y), bool)
    rows[is_boundary] = result.x[k:] > 0.5
    return rows


def find_independent_columns(A):
    """Mask the columns of `A` that are linearly independent of earlier ones, by exact integer elimination."""
    columns = _ExactColumns(np.asarray(A, float)).integers
    gram, previous_pivot = columns @ columns.T, 1
    is_independent = np.zeros(len(gram), bool)
    for j in range(len(gram)):
        if gram[j, j]:
            is_independent[j] = True
            gram, previous_pivot = (
                (gram * gram[j, j] - np.outer(gram[j], gram[j])) // previous_pivot,
                gram[j, j],
            )
    return is_independent


def compute_log10_p_value(statistic, df):
    """log10 of the two-sided p-value of a t statistic, or of a z statistic where `df` is infinite."""
    t = mp.mpf(abs(float(statistic)))
    if np.isinf(df):
        return float(mp.log10(mp.erfc(t / mp.sqrt(2))))
    return float(mp.log10(mp.betainc(mp.mpf(df) / 2, 0.5, 0, df / (df + t * t), regularized=True)))


def rescale_for_repeated_rows(expected, n_rows, n_repeats, known_dispersion=False):
    """The classical reference fit for the same rows repeated `n_repeats` times."""
    rank = len(expected.params)
    ratio = 1.0 if known_dispersion else n_repeats * (n_rows - rank) / (n_repeats * n_rows - rank)
    error_scale = np.sqrt(ratio / n_repeats)
    return ReferenceFit(
        expected.params,
        expected.covariance_factor * error_scale,
        expected.deviance * n_repeats,
        expected.dispersion * ratio,
        np.tile(expected.fitted, n_repeats),
        np.tile(expected.linear_predictor_std_errors * error_scale, n_repeats),
    )


def _assert_within_tolerance(params, std_errors, expected, params_rtol, std_error_fraction, errors_rtol):
    assert np.shape(params) == expected.params.shape
    tolerance = np.fmax(params_rtol * np.abs(expected.params), std_error_fraction * expected.std_errors)
    differences = np.abs(params - expected.params)
    assert np.all(differences <= tolerance), (
        f"{params} differs from {expected.params} by {differences}; tolerance {tolerance}"
    )
    np.testing.assert_allclose(std_errors, expected.std_errors, rtol=errors_rtol)


def assert_least_squares(params, std_errors, expected):
    """Check the accuracy guarantee of least squares."""
    _assert_within_tolerance(params, std_errors, expected, 1e-10, 1e-8, 1e-9)


def assert_glm(params, std_errors, expected):
    """Check the accuracy guarantee of GLMs."""
    _assert_within_tolerance(params, std_errors, expected, 1e-8, 1e-6, 1e-6)
