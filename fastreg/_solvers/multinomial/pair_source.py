"""A multinomial problem as the row source of one logistic regression, for Newton's method and separation tests.

Parameter j * n_equations + c is the coefficient of column j for class c + 1. A row of that regression, for the
separation detector, is a pair of reductions_multinomial.pxi.
"""

import numpy as np
lazy from numpy.typing import NDArray

from fastreg._engine.pass_request import PassSpec
from fastreg._engine.row_source import CallbackRowSource, PassSums, RowSource
from fastreg._linalg.cholesky import matmul_transposed
from fastreg._utils.array_types import Floats

# A block of the Hessian costs about this fraction of a pass without one, relative to a binary model's Hessian.
_MATRIX_COST_PER_CLASS = 0.5


class PairView:
    """The parameters refer to the columns ``basis @ (x - shift)``, of which the `excluded` have none."""

    def __init__(
        self,
        rows: RowSource,
        n_classes: int,
        shift: Floats,
        basis: Floats | None,
        excluded: NDArray[np.bool_],
    ) -> None:
        self.rows, self.n_classes, self.shift, self.basis = rows, n_classes, shift, basis
        self.n_columns, self.n_equations = len(excluded), n_classes - 1
        self.excluded = np.repeat(excluded, self.n_equations)
        self.n_params = len(self.excluded)

    def create_source(self) -> RowSource:
        zeros = np.zeros(self.n_params + 1)
        return CallbackRowSource(
            self.compute_sums, self.n_params - 1, zeros, zeros, self.rows.context, self.rows,
            _MATRIX_COST_PER_CLASS * self.n_classes,
        )  # fmt: skip

    def map_to_shifted(self, vectors: Floats) -> Floats:
        """Convert each row of `vectors` to coefficients of the shifted columns."""
        if self.basis is None:
            return vectors
        converted = matmul_transposed(self._split_equations(vectors), self.basis.T, self.rows.context)
        return converted.reshape(-1, self.n_equations, self.n_columns).mT.reshape(vectors.shape)

    def _split_equations(self, vectors: Floats) -> Floats:
        return vectors.reshape(-1, self.n_columns, self.n_equations).mT.reshape(-1, self.n_columns)

    def convert_pass(self, pass_spec: PassSpec) -> PassSpec:
        """The pass over `rows` for `pass_spec`, whose own basis is applied only to its vectors."""
        vectors = pass_spec.vectors
        assert vectors is not None
        if pass_spec.basis is not None:
            vectors = matmul_transposed(vectors, pass_spec.basis.T, self.rows.context)
        if pass_spec.use_double_double:
            # Such a pass only determines a rank, which needs the unrounded columns.
            vectors = self.map_to_shifted(vectors)
        return pass_spec._replace(
            n_columns=self.n_columns,
            shift=self.shift,
            vectors=self._split_equations(vectors),
            n_directions=pass_spec.n_directions * self.n_equations,
            basis=None if pass_spec.use_double_double else self.basis,
            n_classes=self.n_classes,
        )

    def compute_sums(self, pass_spec: PassSpec) -> PassSums:
        """`pass_spec.basis` combines classes, so it is applied to the sums. That adds no digits to them."""
        sums = self.rows.compute_sums(self.convert_pass(pass_spec))
        outer_basis, context = pass_spec.basis, self.rows.context
        if pass_spec.use_double_double:
            sums.set_double_double_matrix(
                sums.get_double_double_matrix() * np.outer(~self.excluded, ~self.excluded)
            )
        if outer_basis is not None:
            sums.gradient[:] = (outer_basis * sums.gradient).sum(axis=1)
            sums.max_abs[:] = (np.abs(outer_basis) * sums.max_abs).sum(axis=1)
            if pass_spec.needs_matrix:
                half = matmul_transposed(outer_basis, sums.matrix, context)
                sums.set_double_double_matrix(
                    np.array([matmul_transposed(half, outer_basis, context), np.zeros_like(half)])
                )
        return sums
