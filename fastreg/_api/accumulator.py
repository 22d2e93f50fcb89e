"""Accumulator: incremental least squares on mergeable Gram statistics."""

import os
from threading import Lock
from typing import Any

from fastreg._api.options import check_weight_kind
from fastreg._api.penalty_options import BoundsOption, ColumnValuesOption, build_penalty
from fastreg._api.problem_factory import build_fit
from fastreg._columns.data_arguments import DataArguments
from fastreg._design.count_outcomes import resolve_cbind
from fastreg._design.schema import Schema
from fastreg._design.width_limits import check_design_width
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._estimation import estimate
from fastreg._model.specification import LEAST_SQUARES, MissingPolicy, WeightKind
from fastreg._results.single_fit import Fit
from fastreg._solvers.gram_problem import GramProblem
from fastreg._solvers.gram_statistics import GramStatistics, compute_gram_statistics
from fastreg._streaming.chunk_encoder import apply_contrasts, encode_chunk_independently
from fastreg._streaming.stream_types import is_stream
from fastreg._utils.public_module import set_public_module
from fastreg._utils.validation import check_flag, check_has_target
lazy from fastreg._serialization import pickle_state
lazy from fastreg._serialization.accumulator_codec import save_gram_statistics


@set_public_module
class Accumulator:
    """Exact least squares in one pass. It stores sums and no rows, and is thread-safe.

    Accumulators merge with ``+``, `sum` or `merge`, and are serialised by `pickle` or `save`. The fit is as
    accurate as that of `ols`, for any chunk sizes and any order of the rows. Where that would need the
    rows again, because the fit is both nearly collinear and nearly perfect, its standard errors raise.

    Examples
    --------
    >>> import fastreg as fr
    >>> monday = fr.Accumulator().update([0, 1], [1, 3])
    >>> tuesday = fr.Accumulator().update([2, 3], [5, 7])
    >>> (monday + tuesday).fit().params.round(6)
    array([1., 2.])
    """

    __slots__ = ("_locks", "_statistics")

    def __init__(self) -> None:
        self._locks: dict[int, Lock] = {}
        self._statistics: GramStatistics | None = None

    def _get_lock(self) -> Lock:
        """One for each process: a forked child inherits the parent's lock, perhaps held by a thread that it lacks."""
        return self._locks.setdefault(os.getpid(), Lock())

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle_state.reduce_object(self)

    def _dump_state(self) -> pickle_state.State:
        statistics = self._statistics
        return {"statistics": None if statistics is None else pickle_state.dump_gram_statistics(statistics)}

    def _load_state(self, state: pickle_state.State) -> None:
        Accumulator.__init__(self)
        if state["statistics"] is not None:
            self._statistics = pickle_state.load_gram_statistics(state["statistics"])

    def __repr__(self) -> str:
        width = 0 if self._statistics is None else self._statistics.schema.width
        return f"<fastreg.Accumulator: {self.n_rows:,} rows, {width} columns>"

    @property
    def n_rows(self) -> int:
        """The number of rows added, excluding dropped rows and rows of zero weight."""
        return 0 if self._statistics is None else self._statistics.n_rows

    def update(
        self,
        X: Any,
        y: Any = None,
        weights: Any = None,
        *,
        data: Any = None,
        offset: Any = None,
        missing: MissingPolicy = "raise",
        threads: int | None = None,
    ) -> Accumulator:
        """Add a chunk of rows, and return this accumulator. The arguments are those of `ols`.

        Columns are matched by name, and a categorical column may have new levels. A chunk may be empty. If
        the call raises, the accumulator is unchanged.
        """
        if is_stream(X, data, False):
            raise TypeError(
                "update takes one chunk that is in memory, but X or data is a stream; pass it to fastreg.ols"
            )
        arguments = resolve_cbind(DataArguments(X, y, data, weights, offset), LEAST_SQUARES)
        dataset = encode_chunk_independently(arguments, missing, True)
        if offset is not None and dataset.schema.offsets:
            raise ValueError("an Accumulator takes offset() in its formula or offset=, but not both")
        check_has_target(dataset.table.n_targets)
        if (chunk_statistics := compute_gram_statistics(dataset, ExecutionContext(threads))) is not None:
            with self._get_lock():
                previous = self._statistics
                statistics = chunk_statistics if previous is None else previous.merge(chunk_statistics)
                if previous is None or statistics.schema is not previous.schema:
                    _check_columns_are_stored(
                        statistics, apply_contrasts(statistics.schema), statistics.intercept
                    )
                self._statistics = statistics
        return self

    def merge(self, other: Accumulator) -> Accumulator:
        """Add the rows of `other`, which is not modified, and return this accumulator."""
        if not isinstance(other, Accumulator):
            raise TypeError(f"other must be an Accumulator, not {type(other).__name__}")
        if (other_statistics := other._statistics) is not None:
            with self._get_lock():
                self._statistics = (
                    other_statistics if self._statistics is None else self._statistics.merge(other_statistics)
                )
        return self

    __iadd__ = merge

    def __add__(self, other: Accumulator) -> Accumulator:
        return create_accumulator(self._statistics).merge(other)

    def __radd__(self, other: int) -> Accumulator:
        """`sum` starts from 0."""
        return create_accumulator(self._statistics) if type(other) is int and other == 0 else NotImplemented

    def fit(
        self,
        intercept: bool = True,
        l2: float = 0.0,
        *,
        l1: float = 0.0,
        penalty_factors: ColumnValuesOption | None = None,
        standardize: bool = False,
        bounds: BoundsOption | None = None,
        weight_kind: WeightKind = "precision",
        threads: int | None = None,
    ) -> Fit:
        """Fit the rows added so far; more may be added afterwards. The options are those of `ols`."""
        intercept = check_flag(intercept, "intercept")
        penalty = build_penalty(l2, l1, penalty_factors, standardize, bounds)
        check_weight_kind(weight_kind, True)
        problem = self._create_problem(intercept, penalty.shrinks, threads)
        spec = LEAST_SQUARES._replace(
            penalty=penalty, weight_kind=weight_kind, missing="drop" if problem.drops_missing else "raise"
        )
        return build_fit(estimate, problem, spec)

    def _create_problem(self, intercept: bool, all_levels: bool, threads: int | None) -> GramProblem:
        if (statistics := self._statistics) is None:
            raise ValueError("there are no rows to fit; add some with update")
        intercept = intercept and statistics.intercept
        if not all_levels:
            _check_columns_are_stored(statistics, statistics.schema, intercept)
        schema = statistics.schema.recode(intercept, all_levels)
        check_design_width(schema, statistics.n_rows, 0)
        return GramProblem(statistics.select_columns(schema), intercept, ExecutionContext(threads))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the sums as JSON, atomically. `fastreg.load` restores an updatable accumulator."""
        save_gram_statistics(self._statistics, path)


def create_accumulator(statistics: GramStatistics | None) -> Accumulator:
    accumulator = Accumulator()
    accumulator._statistics = statistics
    return accumulator


def _check_columns_are_stored(statistics: GramStatistics, schema: Schema, intercept: bool) -> None:
    """Raise ValueError if the unpenalised coding of `schema` has a column that `statistics` lacks."""
    if not statistics.has_columns_of(schema.recode(intercept, False)):
        raise ValueError(
            "an Accumulator stores one column for each level, so it supports neither contrasts other than "
            "contr.treatment nor an interaction of categories without its main effects; write a * b, or "
            "pass the chunks to fastreg.ols as fastreg.Chunks"
        )
