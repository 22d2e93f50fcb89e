"""A stream as a Problem. The first pass finds the levels and the Gram statistics for least squares."""

from contextlib import suppress
from copy import copy
from functools import partial
from typing import NoReturn

import numpy as np

from fastreg._columns.data_arguments import DataArguments
from fastreg._design.contrast_transforms import remove_contrasts
from fastreg._design.dataset import DeferredContrasts
from fastreg._design.schema import Schema
from fastreg._design.width_limits import check_design_width
from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import ReductionKind
from fastreg._engine.row_source import CallbackRowSource, PassSums
from fastreg._engine.table_source import TableSource
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._linalg.gram_transform import remove_gram_shift
from fastreg._model.families import Family
from fastreg._model.penalties import Penalty
from fastreg._solvers.gram_problem import GramProblem
from fastreg._solvers.gram_statistics import GramStatistics, find_column_positions
from fastreg._solvers.problem_interface import Capability, Problem
from fastreg._streaming.chunk_encoder import apply_contrasts
from fastreg._streaming.level_count import LevelSummary, PossibleIdError
from fastreg._streaming.local_stream import ChunkStream
from fastreg._streaming.map_reduce import (
    ChunkProcessor,
    FirstPassOptions,
    FirstPassSummary,
    PartialPassSums,
    are_checksums_close,
    get_checksum_tolerance,
)
from fastreg._streaming.row_cache import (
    MAX_CACHED_VALUES,
    MIN_PASSES_BEFORE_CACHING,
    PassSumsWithRows,
    compute_sums_with_rows,
)
from fastreg._streaming.stream_factory import open_stream
from fastreg._utils.array_types import Floats


class StreamProblem(GramProblem):
    """The constructor runs the first pass over the stream."""

    __slots__ = (
        "capabilities",
        "cross_table",
        "deferred_contrasts",
        "fold_statistics",
        "pass_runner",
        "warm_start",
    )

    has_cell_keys = True
    deferred_contrasts: DeferredContrasts[Problem] | None

    def __init__(
        self,
        arguments: DataArguments,
        options: FirstPassOptions,
        n_matrices: int,
        *,
        missing: str,
        threads: int | None,
        intercept: bool = True,
        all_levels: bool = False,
        progress: bool = False,
        may_defer_contrasts: bool = False,
    ) -> None:
        context = ExecutionContext(threads)
        stream, caller_variables = open_stream(arguments, progress)
        processor = ChunkProcessor(missing, intercept, threads or stream.threads, caller_variables)
        self.drops_missing = missing == "drop"
        summary = _run_first_pass(stream, processor, options, all_levels)
        if (first_statistics := summary.statistics) is None:
            self.raise_no_rows()
        schema = apply_contrasts(first_statistics.schema).recode(first_statistics.intercept, all_levels)
        check_design_width(schema, first_statistics.n_rows, n_matrices)

        def build_dense_problem() -> StreamProblem:
            problem = copy(self)
            problem._set_schema(schema, stream, processor, options, summary, context)
            return problem

        design = schema.design
        if (
            may_defer_contrasts
            and design is not None
            and design.prefers_treatment_coding(first_statistics.n_rows)
        ):
            treatment_schema = Schema.from_design(
                remove_contrasts(design), schema.target_names, schema.auxiliary_factors
            )
            self._set_schema(treatment_schema, stream, processor, options, summary, context)
            self.deferred_contrasts = DeferredContrasts(schema, build_dense_problem)
        else:
            self._set_schema(schema, stream, processor, options, summary, context)

    def _set_schema(
        self,
        schema: Schema,
        stream: ChunkStream,
        processor: ChunkProcessor,
        options: FirstPassOptions,
        summary: FirstPassSummary,
        context: ExecutionContext,
    ) -> None:
        """Select the columns of `schema` from the `summary` of the first pass, and prepare the later passes."""
        first_statistics = summary.statistics
        assert first_statistics is not None
        self.schema = schema
        self.deferred_contrasts = None
        processor = processor._replace(schema=self.schema)
        if not first_statistics.has_columns_of(self.schema) or schema.class_factor is not None:
            # Contrasts, and interactions without their main effects, are not indicators of single levels. And each
            # chunk numbered its own classes, on which the checksums depend.
            summary = stream.map_reduce(partial(processor.summarize_chunk, options), FirstPassSummary)
            if summary.statistics is None or summary.statistics.n_rows != first_statistics.n_rows:
                _raise_source_changed(
                    first_statistics.n_rows, 0 if summary.statistics is None else summary.statistics.n_rows
                )
        assert summary.statistics is not None
        statistics = summary.statistics.select_columns(self.schema)
        super().__init__(statistics, first_statistics.intercept, context)
        self.capabilities = Capability.NONE if options.is_single_pass else Capability.REPEATED_PASSES
        self.keys, self.n_clusters = summary.cells.build_keys(), len(summary.cells.labels)
        self.cross_table = summary.cross_table
        column_checksums = summary.column_checksums
        if column_checksums is not None:
            column_checksums = column_checksums[
                :, [*find_column_positions(self.schema, summary.statistics.schema), -2, -1]
            ]
        self.warm_start, self.fold_statistics = summary.warm_start, summary.fold_statistics
        self.pass_runner = _PassRunner(stream, processor, column_checksums, summary, context)
        self.source = CallbackRowSource(
            self.pass_runner.compute_sums, self.schema.width, statistics.shift, statistics.roundoff, context
        )

    def get_deferred_contrasts(self) -> DeferredContrasts[Problem] | None:
        return self.deferred_contrasts

    def enable_repeated_passes(self) -> bool:
        """Repeat the first pass with checksums, which a single-pass fit omits. False if its rows differ."""
        runner = self.pass_runner
        if runner.column_checksums is None:
            summary = runner.stream.map_reduce(
                partial(runner.processor.summarize_chunk, FirstPassOptions()), FirstPassSummary
            )
            if summary.statistics is None or not _have_same_rows(
                self.statistics, summary.statistics, runner.tolerance
            ):
                return False
            runner.column_checksums = summary.column_checksums
            self.capabilities = Capability.REPEATED_PASSES
        return True

    def check_values(self, family: Family | None = None) -> None:
        """The first pass has checked everything but that y is in the domain of `family`."""
        if family is not None:
            self.pass_runner.stream.map_reduce(
                partial(self.pass_runner.processor.check_values, family), PartialPassSums
            )

    def suggest_start(self, penalty: Penalty) -> Floats | None:
        return self.warm_start.solve_initial_params(
            self.schema, self.statistics.n_rows, self.intercept, penalty, self.context
        )


def _run_first_pass(
    stream: ChunkStream, processor: ChunkProcessor, options: FirstPassOptions, all_levels: bool
) -> FirstPassSummary:
    """If a factor may be an ID, the levels of the whole stream are counted before any more sums are built."""
    with suppress(PossibleIdError):
        task = partial(processor.summarize_chunk, options._replace(detects_ids=True))
        return stream.map_reduce(task, FirstPassSummary)
    levels = stream.map_reduce(processor.collect_levels, LevelSummary)
    if levels.schema is not None:
        check_design_width(levels.schema.recode(processor.intercept, all_levels), levels.n_rows, 1)
    summary = stream.map_reduce(partial(processor.summarize_chunk, options), FirstPassSummary)
    if summary.statistics is None or summary.statistics.n_rows != levels.n_rows:
        _raise_source_changed(levels.n_rows, 0 if summary.statistics is None else summary.statistics.n_rows)
    return summary


class _PassRunner:
    """Runs the passes after the first, and checks that each reads the same rows."""

    def __init__(
        self,
        stream: ChunkStream,
        processor: ChunkProcessor,
        column_checksums: Floats | None,
        summary: FirstPassSummary,
        context: ExecutionContext,
    ) -> None:
        self.stream, self.processor, self.context = stream, processor, context
        self.column_checksums, self.tolerance = column_checksums, get_checksum_tolerance(stream)
        self.cell_labels, self.warm_start = summary.cells.labels, summary.warm_start
        assert summary.statistics is not None
        self.n_rows, self.n_passes = summary.statistics.n_rows, 0
        self.cached_source: TableSource | None = None

    def compute_sums(self, pass_spec: PassSpec) -> PassSums:
        if sums := self.warm_start.get_sums_without_pass(pass_spec, self.context):
            return sums
        is_newton_pass = pass_spec.kind == ReductionKind.NEWTON
        if is_newton_pass and self.cached_source is not None:
            return self.cached_source.compute_sums(pass_spec)
        self.n_passes += 1
        assert self.processor.schema is not None
        is_small = self.n_rows * (1 + self.processor.schema.width) <= MAX_CACHED_VALUES
        if not (is_newton_pass and is_small and self.n_passes >= MIN_PASSES_BEFORE_CACHING):
            task = partial(self.processor.compute_chunk_sums, pass_spec)
            return self._get_checked_sums(pass_spec, self.stream.map_reduce(task, PartialPassSums))
        total = self.stream.map_reduce(
            partial(compute_sums_with_rows, self.processor, pass_spec), PassSumsWithRows
        )
        sums = self._get_checked_sums(pass_spec, total)
        self.cached_source = TableSource(total.build_table(), self.context)
        return sums

    def check_checksums(self, column_checksums: Floats | None, has_other_changes: bool = False) -> None:
        """Raise ValueError unless a later pass, which gave `column_checksums`, read the rows of the first."""
        assert self.column_checksums is not None
        if column_checksums is None:
            _raise_source_changed(self.column_checksums[0, 0], 0)
        if has_other_changes or not are_checksums_close(
            self.column_checksums, column_checksums, self.tolerance
        ):
            _raise_source_changed(self.column_checksums[0, 0], column_checksums[0, 0])

    def _get_checked_sums(self, pass_spec: PassSpec, total: PartialPassSums) -> PassSums:
        has_different_clusters = (
            pass_spec.kind == ReductionKind.CLUSTER_SCORES
            and total.score_row_by_label.keys() != self.cell_labels.keys()
        )
        self.check_checksums(total.column_checksums, has_different_clusters)
        assert total.sums is not None
        if total.score_row_by_label:
            total.sums.output = total.scores[[total.score_row_by_label[label] for label in self.cell_labels]]
        return total.sums


def _have_same_rows(expected: GramStatistics, actual: GramStatistics, tolerance: float) -> bool:
    """Whether two passes with one schema gave the same Gram matrix, within the rounding error of its sums."""
    expected_gram, actual_gram = (remove_gram_shift(s.high_low, s.shift)[0] for s in (expected, actual))
    norms = np.sqrt(np.diag(expected_gram))
    tolerances = tolerance * np.outer(norms, norms)
    return actual.n_rows == expected.n_rows and bool(
        (np.abs(actual_gram - expected_gram) <= tolerances).all()
    )


def _raise_source_changed(expected_rows: float, actual_rows: float) -> NoReturn:
    if not actual_rows:
        raise ValueError(
            "the source yielded no rows on a later pass. This fit reads its rows several times, so "
            "each call of Chunks.make_chunks or __arrow_c_stream__ must return a new iterator or stream, not "
            "one that is exhausted"
        )
    difference = (
        "different values"
        if actual_rows == expected_rows
        else f"{actual_rows:,.0f} rows instead of {expected_rows:,.0f}"
    )
    raise ValueError(
        f"the source changed between passes: a later pass yielded {difference}. "
        "This fit reads its rows several times and needs the same ones; seed any random numbers, "
        "and do not modify the files during the fit"
    )
