"""The coordinates in which Newton's method solves an ill-conditioned, rank-deficient or separated GLM."""

import copy

import numpy as np

from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import ReductionKind
from fastreg._engine.row_source import PassSums, RowSource
from fastreg._linalg.cholesky import factor_matrix, matmul_transposed
from fastreg._model.penalties import Penalty
from fastreg._model.specification import ModelSpec
from fastreg._solvers.coefficient_shift import unshift_coefficients
from fastreg._solvers.glm.newton import Newton
from fastreg._utils.array_types import Floats

# A continuation fit only provides the start for the next one.
_CONTINUATION_TOLERANCE = 0.1
# This fraction of the information's diagonal is added to it, so that rounding error cannot make it singular.
_DIAGONAL_DAMPING = 1e-12
# A smaller pivot of the information is close to underflow, and means that a column has no weight.
_MIN_PIVOT = 1e-280
# In a float64 Gram matrix, a pivot below this fraction of the diagonal entry is rounding error.
_MIN_RELATIVE_PIVOT = 1e-14


class Reparameterization:
    """Passes transform each row x to ``basis @ (x - shift)``. All vector attributes refer to those columns."""

    def __init__(self, source: RowSource, spec: ModelSpec, shift: Floats, aliased: np.ndarray) -> None:
        n_params = len(aliased)
        self.source = source
        self.spec = spec
        self.shift = shift
        self.basis: Floats | None = None
        self.excluded = aliased.copy()
        self.excluded[0] |= not spec.intercept
        self.coef = np.zeros(n_params)
        self.directions = np.empty((0, n_params))  # of separation
        self.null_space = np.empty((0, n_params))  # of the rows that are not separated
        # The basis before any whitening by the information, and the transform from it to the current one.
        self.unweighted_basis: tuple[Floats | None, Floats] | None = None

    def compute_sums(
        self, kind: int, step: Floats, threshold: float = 0.0, use_double_double: bool = False
    ) -> PassSums:
        vectors = np.vstack([self.coef, step, self.directions])
        return self.source.compute_sums(
            PassSpec(
                kind,
                len(step),
                shift=self.shift,
                family=self.spec.family.code,
                vectors=vectors,
                n_directions=len(self.directions),
                basis=self.basis,
                threshold=threshold,
                use_double_double=use_double_double,
            )
        )

    def run_newton(
        self, separation_threshold: float, max_iter: int, continuation_penalty: float = 0.0
    ) -> Newton:
        """Update `coef`. A `continuation_penalty` adds that l2 penalty in this basis, and loosens `tol`."""
        spec, metric = self.spec._replace(max_iter=max_iter), self._compute_penalty_metric()
        if continuation_penalty:
            combined_metric: Floats = np.diag(np.full(len(self.coef), continuation_penalty))
            # Once rows are masked the others may all have one outcome, so the intercept is penalised too.
            combined_metric[0, 0] *= len(self.directions) > 0
            if metric is not None:
                combined_metric += spec.penalty.l2 * metric
            metric = combined_metric
            spec = spec._replace(penalty=Penalty(1.0), tol=_CONTINUATION_TOLERANCE)
        newton = Newton(spec, len(self.coef), len(self.directions))
        newton.separation_threshold = separation_threshold
        newton.run(self.source, self.shift, self.coef, self.excluded, self.basis, metric, self.directions)
        self.coef = newton.get_params()
        return newton

    def map_from_raw(self, params: Floats) -> Floats:
        """Convert raw `params` to coefficients of the shifted columns, with the excluded ones set to 0."""
        return unshift_coefficients(np.where(self.excluded, 0, params), -self.shift)

    def map_to_shifted(self, rows: Floats) -> Floats:
        """Convert each of `rows` from this basis to coefficients of the shifted columns."""
        return rows if self.basis is None else matmul_transposed(rows, self.basis.T, self.source.context)

    def change_basis(self, inverse_factor: Floats) -> None:
        """Multiply the columns by the upper triangular `inverse_factor`. Excluded columns are unchanged."""
        inverse_factor = inverse_factor + np.diag(self.excluded)
        self.basis = self.map_to_shifted(inverse_factor.T)
        self.coef = back_substitute(inverse_factor, self.coef[None])[0]
        self.directions = back_substitute(inverse_factor, self.directions)
        self.null_space = back_substitute(inverse_factor, self.null_space)

    def factor_without_excluded(self, matrix: Floats, noise: Floats) -> tuple[np.ndarray, Floats, Floats]:
        """Return the dependent columns that are not excluded, the inverse factor, and their null vectors."""
        matrix[self.excluded, self.excluded] = -1
        pivots, inverse_factor, null_vectors = factor_matrix(matrix, noise, self.source.context)
        dropped = np.flatnonzero(pivots == 0)
        return dropped[~self.excluded[dropped]], inverse_factor, null_vectors[~self.excluded[dropped]]

    def whiten_by_information(self) -> bool:
        """Whiten for the current weights, which gains up to 12 digits. False if a column has no weight."""
        information = self.compute_sums(ReductionKind.NEWTON, np.zeros_like(self.coef)).matrix
        metric = self._compute_penalty_metric()
        information += self.spec.penalty.l2 * (
            np.diag(np.arange(len(self.coef)) > 0) if metric is None else metric
        )
        information[np.diag_indices_from(information)] *= 1 + _DIAGONAL_DAMPING
        if not np.isfinite(information).all():
            return False
        dropped, inverse_factor, _ = self.factor_without_excluded(
            information, np.full(len(self.coef), _MIN_PIVOT)
        )
        if len(dropped):
            return False
        basis, earlier_transform = self.unweighted_basis or (self.basis, np.eye(len(inverse_factor)))
        self.unweighted_basis = (
            basis,
            matmul_transposed(
                earlier_transform, inverse_factor.T + np.diag(self.excluded), self.source.context
            ),
        )
        self.change_basis(inverse_factor)
        return True

    def copy_in_unweighted_basis(self, step: Floats) -> tuple[Reparameterization, Floats]:
        """Return a copy, and `step`, in the basis that is well conditioned without the IRLS weights."""
        duplicate = copy.copy(self)
        if self.unweighted_basis is not None:
            (duplicate.basis, transform), duplicate.unweighted_basis = self.unweighted_basis, None
            rows = np.vstack([self.coef, step, self.directions, self.null_space])
            duplicate.coef, step, *_ = rows = matmul_transposed(rows, transform, self.source.context)
            duplicate.directions, duplicate.null_space = np.split(rows[2:], [len(self.directions)])
        return duplicate, step

    def fit_constant_predictor(self, eta: float) -> None:
        """Set `coef` to the least squares fit of the constant `eta`, for a model without an intercept."""
        gram = self.source.compute_sums(PassSpec(ReductionKind.MOMENTS, len(self.coef))).matrix
        column_sums = gram[0].copy()
        if self.basis is None:
            inverse_factor = self.factor_without_excluded(gram, _MIN_RELATIVE_PIVOT * np.diag(gram))[1]
            self.coef = eta * (inverse_factor * (inverse_factor.T * column_sums).sum(axis=1)).sum(axis=1)
        else:
            self.coef = eta * (self.basis * column_sums).sum(axis=1) * ~self.excluded

    def _compute_penalty_metric(self) -> Floats | None:
        """The M for which coef' M coef is the sum of the squared slopes, or None if it is not needed."""
        if self.basis is None or not self.spec.penalty.l2:
            return None
        return matmul_transposed(self.basis[:, 1:], self.basis[:, 1:], self.source.context)


def back_substitute(upper: Floats, rows: Floats) -> Floats:
    solved = np.array(rows)
    for j in reversed(range(len(upper)) if len(rows) else ()):
        solved[:, j] = (solved[:, j] - (solved[:, j + 1 :] * upper[j, j + 1 :]).sum(axis=1)) / upper[j, j]
    return solved
