"""Two-stage least squares from the Gram matrix of [1, exogenous, endogenous, instruments, y], in double-double.

W is the exogenous columns and the instruments, and R the regressors: the exogenous and the endogenous columns.
With U_W U_W' = (W'W)^-1, the projection of R on W has the coordinates C = U_W' W'R in an orthonormal basis. The
second stage is least squares of U_W' W'y on C.
"""

from dataclasses import replace

import numpy as np

from fastreg._design.instruments import count_instrumented_columns
from fastreg._engine.cluster_scores import add_double_double_matrices
from fastreg._linalg.double_double import factor_double_double, matmul_double_double
from fastreg._model.covariance_types import compute_factor_std_errors
from fastreg._model.solution import Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.least_squares.cholesky_solver import LeastSquaresSolver
from fastreg._solvers.least_squares.driver import read_solution
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats


class TwoStageSystem:
    """Matrices are double-double, and have a row for each shifted column of the problem's [1, X].

    `gram` is that of the last run of `solver`, or a more accurate one with the same shift.
    """

    def __init__(self, problem: Problem, spec: ModelSpec, solver: LeastSquaresSolver, gram: Floats) -> None:
        self.problem, self.gram = problem, gram
        _, self.shift, roundoff = solver.export_gram()
        noise = solver.export_aliasing()[2]
        n_endogenous, n_instruments = count_instrumented_columns(problem.schema)
        self.n_columns = n_columns = 1 + problem.width
        self.n_regressors = n_regressors = n_columns - n_instruments
        self.endogenous = range(n_regressors - n_endogenous, n_regressors)
        self.ordinary = self._solve_ordinary(spec, solver, roundoff)
        is_kept = np.diag(self.ordinary.get_inverse_factor()) != 0

        is_instrument = np.ones(n_columns, bool)
        is_instrument[0], is_instrument[self.endogenous] = problem.intercept, False
        instrument_gram = gram[:, :n_columns, :n_columns] * np.outer(is_instrument, is_instrument)
        self.instrument_factor = factor_double_double(instrument_gram, noise, problem.context)[1]
        self.kept_instruments = np.flatnonzero(np.diag(self.instrument_factor[0]))
        self.excluded_instruments = self.kept_instruments[self.kept_instruments >= n_regressors]
        # The coordinates of the projections of all columns, the targets included.
        self.coordinates = self.multiply(self.instrument_factor.mT, gram[:, :n_columns])

        projected = self.coordinates[..., :n_regressors] * is_kept
        second_stage_gram = self.multiply(projected.mT, projected)
        self.inverse_factor = factor_double_double(second_stage_gram, noise[:n_regressors], problem.context)[
            1
        ]
        self._check_identified(is_kept)
        # Orthonormal columns that span the projected regressors: in that basis, and as combinations of columns.
        self.projected_basis = self.multiply(projected, self.inverse_factor)
        self.whitening = self.multiply(self.instrument_factor, self.projected_basis)
        whitened_coefficients = self.multiply(self.projected_basis.mT, self.coordinates[..., n_columns:])
        self.coefficients = np.zeros((2, n_columns, problem.n_targets))
        self.coefficients[:, :n_regressors] = self.multiply(self.inverse_factor, whitened_coefficients)

    def multiply(self, left: Floats, right: Floats) -> Floats:
        return matmul_double_double(left, right, self.problem.context)

    def _solve_ordinary(self, spec: ModelSpec, solver: LeastSquaresSolver, roundoff: Floats) -> Solution:
        """Least squares of y on R, which gives the aliased regressors and the totals."""
        problem = self.problem
        columns = np.r_[: self.n_regressors, self.n_columns : len(self.shift)]
        ordinary_solver = LeastSquaresSolver(
            self.n_regressors - 1, problem.n_targets, problem.intercept, 0.0, spec.has_frequency_weights
        )
        ordinary_solver.solve_from_gram(
            self.gram[:, columns[:, None], columns], self.shift[columns], roundoff[columns], solver.n_rows,
            solver.log_weight, problem.context,
        )  # fmt: skip
        solution = read_solution(ordinary_solver, problem)
        if solution.degeneracy is not None and not solution.degeneracy.aliased.any():
            solution.degeneracy = None
        return solution

    def _check_identified(self, is_kept: np.ndarray) -> None:
        unidentified = np.flatnonzero(is_kept & (np.diag(self.inverse_factor[0]) == 0))
        if not len(unidentified):
            return
        n_endogenous, n_instruments = is_kept[self.endogenous].sum(), len(self.excluded_instruments)
        name = self.problem.schema.names[unidentified[0] - 1]
        reason = (
            f"it has {n_endogenous} endogenous column{'s' * int(n_endogenous != 1)}, but {n_instruments} "
            f"instrument{'s' * (n_instruments != 1)} that the exogenous columns and effects do not explain"
            if n_instruments < n_endogenous
            else f"the instruments predict nothing of {name!r} that the regressors before it do not"
        )
        raise ValueError(f"the model is not identified: {reason}; add instruments")

    def build_residual_vector(self, column: int, coefficients: Floats) -> Floats:
        """The combination of all columns that is `column` minus [1, X] times the vector `coefficients`."""
        vector = np.zeros((2, len(self.shift), 1))
        vector[:, : self.n_columns, 0] = -coefficients
        vector[0, column] = 1
        return vector

    def compute_first_stage(self, column: int) -> Floats:
        """The coefficients of the least squares fit of `column` on W."""
        return self.multiply(self.instrument_factor, self.coordinates[..., [column]])[..., 0]

    def compute_square(self, vector: Floats) -> float:
        """The sum of squares of a combination of all columns."""
        return max(float(self.multiply(vector.mT, self.multiply(self.gram, vector))[0, 0, 0]), 0.0)

    def compute_term_norm(self, vectors: Floats) -> float:
        """The norm of the terms that cancel in the combinations `vectors` of the leading columns."""
        scales = np.sqrt(np.diag(self.gram[0]))[: len(vectors), None]
        return float(np.hypot.reduce((scales * vectors).ravel()))

    def build_reported_factor(self) -> Floats:
        """`inverse_factor` below a row for the raw intercept."""
        unshift_row = np.r_[1, -self.shift[1 : self.n_regressors]][None]
        return np.concatenate([self.multiply(unshift_row, self.inverse_factor), self.inverse_factor], axis=1)

    def build_solution(self, residual_ss: Floats) -> Solution:
        """The Solution for R, with the classical covariance."""
        ordinary, coefficients = self.ordinary, self.coefficients[:, : self.n_regressors]
        intercepts = add_double_double_matrices(
            self.multiply(np.r_[1, -self.shift[1 : self.n_regressors]][None], coefficients)[:, 0],
            np.outer([1, 0], self.shift[self.n_columns :]),
        )[0]
        params = np.vstack([intercepts, coefficients[0, 1:]]).reshape(ordinary.params.shape)
        params.flags.writeable = False
        target_index = slice(None) if params.ndim == 2 else 0
        factor = self.build_reported_factor()[0]
        return replace(
            ordinary,
            params=params,
            centered_intercept=coefficients[0, 0, target_index],
            deviance=residual_ss[target_index],
            explained_deviance=ordinary.null_deviance - residual_ss[target_index],
            inverse_cholesky_factor=factor[1:],
            intercept_factor_row=factor[0],
            unscaled_std_errors=compute_factor_std_errors(factor[None])[:, 0],
        )
