"""The sufficient statistics of least squares: a double-double Gram matrix that merges across chunks."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastreg._design.dataset import Dataset
from fastreg._design.schema import Schema
from fastreg._design.width_limits import check_design_width
from fastreg._engine.table import CategoricalColumns, Table
from fastreg._engine.table_source import TableSource
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._linalg.gram_transform import combine_gram_columns, merge_gram_matrices, remove_gram_shift
from fastreg._solvers.in_memory_problem import InMemoryProblem
from fastreg._solvers.least_squares.cholesky_solver import LeastSquaresSolver, LeastSquaresStatus
from fastreg._utils.array_types import Floats

type Positions = NDArray[np.intp]
# A merge holds about this many p x p matrices at its peak.
PEAK_MATRIX_COUNT = 16


class GramStatistics(NamedTuple):
    """`high_low` has the high and low parts of the weighted Gram matrix of ``[1, X, y - offset] - shift``.

    `intercept` is False if a formula removes it. The matrix includes the column of ones in either case.
    An entry for two different targets is finite but otherwise undefined, since no result depends on it.
    """

    schema: Schema
    high_low: Floats
    shift: Floats
    roundoff: Floats
    n_rows: int
    log_weight: float
    intercept: bool
    is_single_target: bool
    has_offset: bool
    drops_missing: bool

    def find_positions_in(self, schema: Schema) -> Positions:
        """Return the index of each column of [1, X, y] in `schema`, which must contain them all."""
        return find_column_positions(self.schema, schema)

    def merge(self, other: GramStatistics) -> GramStatistics:
        """Return the statistics of the rows of both. Neither operand is modified."""
        if self.has_offset != other.has_offset:
            raise ValueError(
                "one chunk has an offset and another has none; pass an offset of zeros for that chunk"
            )
        if self.intercept != other.intercept:
            raise ValueError("the formula of one chunk has an intercept, and that of another has none")
        schema = self.schema.merge(other.schema)
        if schema is not self.schema:
            check_design_width(schema, 0, PEAK_MATRIX_COUNT)
        n_columns = 1 + schema.width + len(schema.target_names)
        (first, roundoff), (second, other_roundoff) = (
            self._align_to_schema(schema, n_columns),
            other._align_to_schema(schema, n_columns),
        )
        high_low, shift = merge_gram_matrices(n_columns, first, second)
        return self._replace(
            schema=schema,
            high_low=high_low,
            shift=shift,
            roundoff=np.maximum(roundoff, other_roundoff),
            n_rows=self.n_rows + other.n_rows,
            log_weight=self.log_weight + other.log_weight,
            is_single_target=self.is_single_target and other.is_single_target,
            drops_missing=self.drops_missing or other.drops_missing,
        )

    def _align_to_schema(self, schema: Schema, n_columns: int) -> tuple[Any, Floats]:
        """Return an operand of `merge_gram_matrices`, and `roundoff`, for the columns of `schema`."""
        if schema is self.schema:
            return (self.high_low, self.shift, None), self.roundoff
        positions, roundoff = self.find_positions_in(schema), np.zeros(n_columns)
        roundoff[positions] = self.roundoff
        return (self.high_low, self.shift, positions.tolist()), roundoff

    def has_columns_of(self, schema: Schema) -> bool:
        """Whether these statistics include every column of `schema`."""
        return schema is self.schema or bool((find_column_positions(schema, self.schema) >= 0).all())

    def select_columns(self, schema: Schema) -> GramStatistics:
        """Return the statistics of the columns of `schema`, which must all be present."""
        if schema is self.schema:
            return self
        positions = find_column_positions(schema, self.schema)
        high_low = self.high_low[:, positions[:, None], positions]
        return self._replace(
            schema=schema, high_low=high_low, shift=self.shift[positions], roundoff=self.roundoff[positions]
        )

    def run_solver(
        self, solver: LeastSquaresSolver, n_targets: int, intercept: bool, context: ExecutionContext
    ) -> None:
        """Run `solver` on the first `n_targets` targets."""
        n_columns = 1 + self.schema.width + n_targets
        high_low, shift = self.high_low[:, :n_columns, :n_columns], self.shift[:n_columns]
        if not intercept:
            high_low, shift = remove_gram_shift(high_low, shift), np.zeros(n_columns)
        solver.solve_from_gram(
            high_low, shift, self.roundoff[:n_columns], self.n_rows, self.log_weight, context
        )


def find_column_positions(schema: Schema, other: Schema) -> Positions:
    """Return the index in `other` of each column of [1, X, y] in `schema`, or -1 if it is absent."""
    names, n_targets = schema.target_names, len(schema.target_names)
    if schema is other:
        return np.arange(1 + schema.width + n_targets)
    columns = schema.find_positions_in(other)
    match_by_name = len(set(names)) == n_targets and set(names) == set(other.target_names)
    targets = np.array(
        [other.target_names.index(n) for n in names] if match_by_name else range(n_targets), np.intp
    )
    return np.concatenate([[0], np.where(columns < 0, -1, 1 + columns), 1 + other.width + targets])


def compute_gram_statistics(
    dataset: Dataset, context: ExecutionContext, select_rows: Callable[[TableSource], object] | None = None
) -> GramStatistics | None:
    """Return the statistics of one chunk, or of the rows that `select_rows` leaves; None if none is active.

    Float64 sums are kept only if a fit of this chunk alone meets the error bound. Their error is then small
    relative to the chunk's Gram matrix in every direction, and so relative to any sum that includes it.
    """
    check_design_width(dataset.schema, dataset.table.n_rows, PEAK_MATRIX_COUNT)
    chunk = ReferenceCodedChunk(dataset)
    solver = LeastSquaresSolver(chunk.table.width, chunk.table.n_targets, True)
    solver.needs_only_gram = True
    source = TableSource(chunk.table, context)
    if select_rows is not None:
        select_rows(source)
    status = solver.run(source)
    if status == LeastSquaresStatus.NO_ROWS:
        return None
    if status:
        InMemoryProblem(dataset, context).raise_invalid_column(chunk.kept_columns[solver.invalid_column])
    return chunk.build_statistics(*solver.export_gram(), solver.n_rows, solver.log_weight)


class ReferenceCodedChunk:
    """A chunk's `table` without the first level of each categorical term that has a column for every level.

    The levels sum to the column of ones, and a float64 Gram matrix of collinear columns fails the error
    bound. `kept_columns` lists the remaining columns of [1, X, y], and `categories` the first column and the
    width of each such term.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.table = table = dataset.table
        self.kept_columns = list(range(1 + table.width + table.n_targets))
        self.categories: list[tuple[int, int]] = []
        if (design := dataset.schema.design) is None:
            return
        fully_coded_starts = {
            start
            for start, block in zip(accumulate(design.widths, initial=1), design.blocks, strict=False)
            if len(block.codings) == 1 and not block.codings[0][1] and block.scale == 1
        }
        parts: list[Any] = []
        start = 1
        for part in table.parts:
            width = Table(table.n_rows, [part]).width
            if isinstance(part, CategoricalColumns) and width and start in fully_coded_starts:
                self.categories.append((start, width))
                self.kept_columns.remove(start)
                part = CategoricalColumns(part.codes, np.maximum(part.positions - 1, -1), width - 1)
            parts.append(part)
            start += width
        self.table = Table(
            table.n_rows, parts, table.targets, table.weights, table.offset, table.drop_missing
        )

    def build_statistics(
        self, high_low: Floats, shift: Floats, roundoff: Floats, n_rows: float, log_weight: float
    ) -> GramStatistics:
        """Return the chunk's statistics from the sums of `table`: a first level is 1 minus the others."""
        dataset, n_kept = self.dataset, len(self.kept_columns)
        if self.categories:
            terms = [(new, old, 1) for old, new in enumerate(self.kept_columns)]
            for n_before, (first, width) in enumerate(self.categories):
                terms += [(first, 0, 1), *((first, first - n_before + k, -1) for k in range(width - 1))]
            n_columns = n_kept + len(self.categories)
            high_low = combine_gram_columns(high_low, n_columns, terms)
            vectors = np.zeros((2, n_columns))
            vectors[:, self.kept_columns] = shift, roundoff
            shift, roundoff = vectors
        return GramStatistics(
            dataset.schema, high_low, shift, roundoff, int(n_rows), log_weight, dataset.intercept,
            dataset.is_single_target, dataset.table.offset is not None, dataset.table.drop_missing,
        )  # fmt: skip
