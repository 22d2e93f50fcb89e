"""Reduce a dense n x p problem with p > n to an equivalent problem with about n columns.

A penalised or least-norm fit lies in the span of the rows. With X X' = L L' and U = L^-T, the columns of
X' U are an orthonormal basis of that span, and the rows of L are the rows of X in it.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastreg._design.dataset import Dataset
from fastreg._design.schema import get_array_schema
from fastreg._engine.linear_operator import LinearOperator
from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import ReductionKind
from fastreg._engine.row_source import PassSums
from fastreg._engine.table import CategoricalColumns, CsrColumns, Table
from fastreg._engine.table_source import TableSource
from fastreg._linalg.cholesky import factor_matrix, matmul_transposed
from fastreg._solvers.in_memory_problem import InMemoryProblem
from fastreg._solvers.matrix_free.minimization import MatrixFreeData
from fastreg._utils.array_types import Floats

_EPSILON = 2.0**-52
# A pivot of X X' below this fraction of its row's magnitude is rounding error.
_MIN_RELATIVE_PIVOT = 32 * _EPSILON
# An eigenvalue of X X' below this fraction of the largest is rounding error.
_MIN_RELATIVE_EIGENVALUE = 1e-13
# The range of sums of squares that is safe from underflow and overflow.
_MIN_SQUARE, _MAX_SQUARE = 1e-280, 1e280
# The size of a float64 copy of a chunk of columns: 8 MB.
_CHUNK_ENTRIES = 1 << 20
# If the squared means sum to at most this multiple of the variances, centring X X' loses at most a digit.
_MAX_MEAN_SQUARE_RATIO = 10
# A large column would hide the others in the rounding error of X X', so it is kept as a separate column. Its
# sum of squares exceeds _LARGE_COLUMN_RATIO * p / n times that of the column at _TYPICAL_QUANTILE.
_LARGE_COLUMN_RATIO = 100
_TYPICAL_QUANTILE = 0.9
_MAX_LARGE_COLUMNS = 500


def is_dense(table: Table) -> bool:
    return not any(isinstance(part, CategoricalColumns | CsrColumns) for part in table.parts)


class RowSpaceReduction:
    """`problem` is the reduced problem, and `error` bounds its relative error from rounding X X'."""

    def __init__(self, data: MatrixFreeData, relative_penalty: float, scales: Floats | None = None) -> None:
        """`relative_penalty` is l2 divided by the largest curvature of a row. `scales` multiplies the columns."""
        self._data, self._scales = data, scales
        self._context = data.problem.context
        n_rows, intercept = int(data.is_active.sum()), data.problem.intercept
        self.shift, squares = self._measure_columns(n_rows)
        if scales is not None:
            squares *= scales**2
        self._large_indices = _find_large_columns(squares, n_rows)
        gram, large_columns = self._compute_row_gram(n_rows, squares)
        row_magnitudes = np.maximum(gram.diagonal(), gram.diagonal().mean() * intercept)
        # Centre again, since the float64 shift leaves the rounding error of each mean.
        for axis in (0, 1) if intercept else ():
            gram -= gram.mean(axis=axis, keepdims=True)
        pivots, inverse_factor, _ = factor_matrix(
            gram, _MIN_RELATIVE_PIVOT * row_magnitudes + _MIN_SQUARE, self._context
        )
        self._inverse_factor = inverse_factor[:, pivots > 0]
        # Centred rows sum to zero, so the factorisation always drops one.
        if self._inverse_factor.shape[1] >= n_rows - intercept:
            min_eigenvalue = 1 / max((self._inverse_factor**2).sum(), _MIN_SQUARE)
            # The second term is the error of L, which grows as sqrt(condition) whatever the penalty.
            mean_magnitude = row_magnitudes.mean()
            self.error: float = (
                4
                * _EPSILON
                * (
                    mean_magnitude / (min_eigenvalue + relative_penalty / n_rows)
                    + (mean_magnitude / min_eigenvalue) ** 0.5
                )
            )
        else:
            # Without pivoting, a nearly dependent row can be dropped although its residual is large.
            self.error = np.inf
            if not relative_penalty:
                eigenvalues, eigenvectors = np.linalg.eigh(gram)
                is_significant = eigenvalues > _MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]
                self._inverse_factor = eigenvectors[:, is_significant] / np.sqrt(eigenvalues[is_significant])

        parts = [*large_columns, matmul_transposed(gram, self._inverse_factor.T, self._context)]
        offset = None if data.offset is None else data.offset[data.is_active]
        table = Table(n_rows, parts, [data.targets[data.is_active]], data.weight[data.is_active], offset)
        schema = get_array_schema(table.width, table.n_targets)
        self.problem = InMemoryProblem(
            Dataset(table, schema, intercept, data.problem.is_single_target), self._context
        )

    def expand_coefficients(self, params: Floats) -> Floats:
        """Convert the reduced problem's `params` to coefficients of ``[1, X - shift]``, a column per output."""
        n_unreduced = 1 + len(self._large_indices)
        multipliers = np.zeros((len(self._data.is_active), params.shape[1]))
        active_multipliers = matmul_transposed(self._inverse_factor, params[n_unreduced:].T, self._context)
        mean = active_multipliers.mean(axis=0) * self._data.problem.intercept
        multipliers[self._data.is_active] = active_multipliers - mean
        linear_operator = LinearOperator(self._data.columns, params.shape[1], self.shift, self._context)
        coef = linear_operator.multiply_adjoint(multipliers)
        if self._scales is not None:
            coef[1:] *= self._scales[:, None]
        coef[0], coef[1 + self._large_indices] = params[0], params[1:n_unreduced]
        if self._scales is not None:
            coef[1:] *= self._scales[:, None]
        return coef

    def _measure_columns(self, n_rows: int) -> tuple[Floats, Floats]:
        """The shift that centres [1, X] if there is an intercept, and the sums of squares of X about it."""
        data = self._data
        # Summing about an initial shift makes the mean of a constant column exact.
        shift = data.compute_shift()
        linear_operator = LinearOperator(data.columns, 1, shift, self._context)
        indicator = data.is_active[:, None].astype(np.float64)
        squares = linear_operator.multiply_adjoint(indicator, squared=True)[1:, 0]
        if not (squares < _MAX_SQUARE).all():
            data.problem.raise_invalid_column(1 + int((squares < _MAX_SQUARE).argmin()))
        if data.problem.intercept:
            means = linear_operator.multiply_adjoint(indicator)[1:, 0] / n_rows
            shift[1:] += means
            squares -= n_rows * means**2
        return shift, squares

    def _compute_row_gram(self, n_rows: int, squares: Floats) -> tuple[Floats, list[Floats]]:
        """Return X X', approximately centred and without the large columns, and those columns."""
        (X, *other_parts), means = self._data.columns.parts, self.shift[1:]
        is_single_array = (
            type(X) is np.ndarray and not other_parts and len(X) == n_rows and not len(self._large_indices)
        )
        is_single_array &= self._scales is None
        if is_single_array and n_rows * (means**2).sum() <= _MAX_MEAN_SQUARE_RATIO * squares.sum():
            # The caller centres X X', which avoids a copy of X.
            return self._sum_row_products(X).matrix[1:, 1:], []
        total, large_columns, first = PassSums(1 + n_rows, True), [], 0
        for chunk in self._iterate_column_chunks(max(_CHUNK_ENTRIES // n_rows, 2 * n_rows)):
            stop = first + chunk.shape[1]
            chunk -= means[first:stop]
            if self._scales is not None:
                chunk *= self._scales[first:stop]
            chunk_indices = (
                self._large_indices[(first <= self._large_indices) & (self._large_indices < stop)] - first
            )
            large_columns += [chunk[:, chunk_indices]] if len(chunk_indices) else []
            chunk[:, chunk_indices] = 0
            total.merge(self._sum_row_products(chunk))
            first = stop
        return total.matrix[1:, 1:], large_columns

    def _sum_row_products(self, X: Any) -> PassSums:
        return TableSource(Table(X.shape[1], [X.T]), self._context).compute_sums(
            PassSpec(ReductionKind.MOMENTS, 1 + len(X))
        )

    def _iterate_column_chunks(self, width: int) -> Iterator[Floats]:
        """Float64 copies of the active rows, about `width` columns at a time."""
        table, is_active = self._data.columns, self._data.is_active
        slices: list[Any] = []
        n_buffered = 0
        for part in table.parts:
            columns: Any = part
            n_columns = columns.shape[1] if columns.ndim == 2 else 1
            for start in range(0, n_columns, width):
                if n_buffered >= width:
                    yield _copy_active_rows(slices, is_active)
                    slices, n_buffered = [], 0
                slices.append(columns[:, start : start + width] if columns.ndim == 2 else columns)
                n_buffered += min(width, n_columns - start)
        yield _copy_active_rows(slices, is_active)


def _find_large_columns(squares: Floats, n_rows: int) -> Any:
    """The sorted indices of the large columns, given each column's sum of `squares`."""
    positive_squares = squares[squares > 0]
    rank = int(_TYPICAL_QUANTILE * (len(positive_squares) - 1))
    typical_squares = np.partition(positive_squares, rank)[rank] if len(positive_squares) else 0
    indices = np.flatnonzero(squares > _LARGE_COLUMN_RATIO * len(squares) / n_rows * typical_squares)
    return np.sort(indices[np.argsort(-squares[indices])[:_MAX_LARGE_COLUMNS]])


def _copy_active_rows(slices: list[Any], is_active: Any) -> Floats:
    if len(slices) == 1 and type(slices[0]) is np.ndarray and slices[0].ndim == 2:
        chunk: Floats = slices[0].astype(np.float64, order="C")
    else:
        chunk = Table(len(is_active), slices).read_dense_rows(0, len(is_active))[:, :-2]
    return chunk if is_active.all() else chunk[is_active]
