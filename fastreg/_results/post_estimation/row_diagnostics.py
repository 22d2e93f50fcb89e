"""The results that have a row for each row of the data: influence measures and the design matrix."""

import math

import numpy as np
lazy import pandas

from fastreg._columns.column_reader import as_float64
from fastreg._columns.data_arguments import DataArguments
from fastreg._design.encoder import encode_dataset
from fastreg._engine.influence import convert_to_influence
from fastreg._engine.predictor import Predictor
from fastreg._engine.reductions import OutputKind
from fastreg._engine.table import Table
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._results.fit_statistics import FitStatistics
from fastreg._results.post_estimation.fit_estimates import find_target_index, is_exact_fit
from fastreg._results.post_estimation.row_reading import (
    RowEncoder,
    check_in_memory,
    check_training_rows,
    read_row_weights,
)
from fastreg._results.prediction import FitPredictor, UnseenPolicy
from fastreg._utils.array_types import Floats
from fastreg._utils.optional_imports import import_optional_dependency

_INFLUENCE_COLUMNS = ("leverage", "studentized_residual", "cooks_distance")
# Bounds the temporary from which the design matrix is filled, and the time between checks for Ctrl-C.
_ENTRIES_PER_BLOCK = 1 << 18


def compute_influence(
    fit: FitStatistics,
    predictor: FitPredictor,
    arguments: DataArguments,
    target: str | None,
    threads: int | None,
) -> pandas.DataFrame:
    """See `Fit.compute_influence`."""
    fit._check_has_errors()
    if fit._solution.instrument_tests is not None:
        raise ValueError(
            "compute_influence is not defined for a fit with instruments, which stores no first stage"
        )
    check_in_memory(arguments.X, "compute_influence")
    import_optional_dependency("pandas", "compute_influence()")
    target_index, spec, solution = find_target_index(fit, target), fit._spec, fit._solution
    encoder = RowEncoder(fit, "compute_influence", True, threads)
    dataset = encoder.encode_chunk(arguments, 0, predictor.schema)
    table = dataset.table
    weights = read_row_weights(table) if table.weights is not None or table.drop_missing else None
    features = Table(table.n_rows, table.parts, (), weights, table.offset, table.drop_missing)
    # Without the shift of y, eta keeps the digits of a residual that is small beside y.
    coefficients = predictor.solution.get_shifted_coefficients(with_target_shift=False)[target_index]
    vectors = np.vstack([np.tile(coefficients, (3, 1)), predictor.solution.get_separating_directions()])
    factor = predictor.expand_factor(solution.get_inverse_factor())
    # Its three outputs, two of eta and then the variance, are the array that the measures overwrite.
    row_predictor = Predictor(spec.family.code, predictor.shift, vectors, 3, len(vectors) - 3, factor.T)
    rows, has_invalid_value, _ = row_predictor.predict_table(
        features, OutputKind.UNSCALED_VARIANCE, False, threads
    )
    if has_invalid_value:
        dataset.check_values()
    has_variance = not (spec.estimates_dispersion and is_exact_fit(fit)[target_index])
    n_obs, deviance = convert_to_influence(
        rows,
        spec.family.code,
        _read_target(table, target_index),
        solution.shift[len(solution.params) + target_index],
        weights,
        spec.has_frequency_weights,
        np.ravel(fit.deviance)[target_index],
        fit.df_resid if has_variance else 0,
        np.ravel(fit.dispersion)[target_index] if has_variance else math.nan,
        spec.estimates_dispersion,
        fit.n_obs - fit.df_resid,
        ExecutionContext(threads),
    )
    try:
        check_training_rows(fit, target_index, n_obs, deviance, "compute_influence", allows_subset=True)
    except ValueError:
        dataset.check_values(spec.family.is_valid_outcome, spec.family.outcome_rule)
        raise
    index = dataset.pandas_indexes[0][1] if dataset.pandas_indexes else None
    return pandas.DataFrame(rows, index, _INFLUENCE_COLUMNS, copy=False)


def _read_target(table: Table, target_index: int) -> Floats:
    """The targets are one matrix, or a column each."""
    if len(table.targets) > 1:
        return as_float64(table.targets[target_index])
    return as_float64(table.targets[0]).reshape(table.n_rows, table.n_targets)[:, target_index]


def build_design_matrix(fit: FitStatistics, data: object, unseen: UnseenPolicy) -> Floats:
    """See `Fit.build_design_matrix`."""
    check_in_memory(data, "build_design_matrix")
    dataset = encode_dataset(fit._schema.remove_offsets(), data, unseen=unseen, missing=fit._spec.missing)
    dataset.check_values()
    table = dataset.table
    matrix = np.ones((table.n_rows, len(fit.names)))
    first_slope, block_rows = len(fit.names) - table.width, max(_ENTRIES_PER_BLOCK // (1 + table.width), 1)
    for start in range(0, table.n_rows, block_rows):
        rows = table.read_dense_rows(start, start + block_rows)
        matrix[start : start + block_rows, first_slope:] = rows[:, : table.width]
    if table.drop_missing:
        matrix[~table.compute_active_mask()] = np.nan
    return matrix
