"""The public function that fits least squares on moving, expanding and exponentially weighted windows."""

from typing import Any, Literal
lazy from datetime import timedelta

import numpy as np
lazy from numpy.typing import NDArray

from fastreg._api.options import build_spec
from fastreg._batch.batch_input import (
    N_PROGRESS_STAGES,
    build_batch_dataset,
    build_group_index,
    build_result_fields,
    read_groups,
)
from fastreg._batch.result_buffer import BatchResultBuffer
from fastreg._batch.target_blocks import fit_target_blocks
from fastreg._batch.window_bounds import WindowBounds
from fastreg._batch.window_options import WindowSpan, read_times
from fastreg._batch.window_scheduler import WindowScheduler
from fastreg._columns.categorical import select_code_dtype
from fastreg._columns.data_arguments import DataArguments
from fastreg._design.dataset import Dataset
from fastreg._design.schema import Schema
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._model.families import LINEAR
from fastreg._model.specification import MissingPolicy, WeightKind
from fastreg._results.rolling_fits import RollingFits
from fastreg._utils.optional_imports import is_library_instance
from fastreg._utils.progress import open_progress_bar
from fastreg._utils.public_module import set_public_module
from fastreg._utils.validation import check_count, check_flag
lazy from fastreg._batch.window_fallback import fit_pending_windows
lazy from fastreg._formula.row_dependence import RowDependence

# The approximate number of p x p matrices on two threads, where each SIMD lane has separate matrices.
_N_MATRICES = 300
# The default of `window`, which is required but follows the optional `y`. None selects expanding windows.
REQUIRED = sentinel("REQUIRED")

type Duration = str | timedelta | np.timedelta64


@set_public_module
def rolling(
    X: Any,
    y: Any = None,
    window: float | Duration | REQUIRED | None = REQUIRED,
    *,
    halflife: float | Duration | None = None,
    time: Any = None,
    min_obs: int | None = None,
    groups: Any = None,
    data: Any = None,
    intercept: bool = True,
    weights: Any = None,
    weight_kind: WeightKind = "precision",
    offset: Any = None,
    l2: float = 0.0,
    cov_type: Literal["classical"] = "classical",
    missing: MissingPolicy = "raise",
    threads: int | None = None,
    progress: bool = False,
) -> RollingFits:
    """Fit least squares to the window that ends at each row.

    Parameters
    ----------
    window
        The number of rows in a window, including its last. Or a duration, such as ``"90D"`` or a timedelta: row
        i then fits the rows up to i whose time is in (t - window, t]. With None, windows start at the first row.
    halflife
        Instead of `window`: fit all the rows up to each, with weights that halve every `halflife` rows, or every
        duration. `n_obs` is then the effective sample size, on which the standard errors rest.
    time
        Each row's date, datetime or duration, or the name of a column or an index level. It must not decrease
        within a group. The default for a duration is a pandas index of times. If `time` holds plain numbers,
        `window` and `halflife` are numbers in its units.
    min_obs
        Windows with fewer complete rows are NaN. The default is a `window` of rows, and otherwise the number
        of parameters. A row that is dropped or has zero weight counts towards `window`, but not `min_obs`.
    groups
        Labels or keys, as in `grouped`. Windows then span the rows of one group, in the order given.
    cov_type
        Only ``"classical"``: robust errors would read every window's rows again.

    The other parameters are those of `ols`.

    Examples
    --------
    >>> import numpy as np
    >>> import fastreg as fr
    >>> fits = fr.rolling([0, 1, 2, 3, 4], [0, 1, 2, 5, 8], 3)
    >>> fits.coef[:, 0].round(2)
    array([nan, nan,  1.,  2.,  3.])
    >>> days = np.array(["2024-01-01", "2024-01-02", "2024-01-03", "2024-01-08", "2024-01-09"], "datetime64[D]")
    >>> fr.rolling([0, 1, 2, 3, 4], [0, 1, 2, 5, 8], "7D", time=days).n_obs
    array([1, 2, 3, 3, 3])
    """
    if window is REQUIRED and halflife is None:
        raise TypeError("window is missing: pass a number of rows, or window=None for expanding windows")
    span = WindowSpan.from_arguments(None if window is REQUIRED else window, halflife, time is not None)
    is_row_window = span is not None and span.name == "window" and span.seconds is None and time is None
    window_rows = span.value if span is not None and is_row_window else None
    min_rows = window_rows if min_obs is None else check_count(min_obs, "min_obs")
    if window_rows and min_rows and min_rows > window_rows:
        raise ValueError(f"min_obs is {min_rows}, but must not exceed window={window_rows}")
    arguments = DataArguments(X, y, data, weights, offset)
    spec = build_spec(
        arguments, LINEAR, "least squares", intercept=intercept, weight_kind=weight_kind, l2=l2, cov_type=cov_type,
        missing=missing,
    )  # fmt: skip
    if spec.covariance.is_robust:
        raise ValueError(
            f"rolling has only classical errors; for cov_type={cov_type!r}, call ols on a window"
        )
    context = ExecutionContext(threads)
    dataset = build_batch_dataset(
        arguments, groups, spec, _N_MATRICES, [time] if isinstance(time, str) else []
    )
    _check_no_look_ahead(dataset.schema)
    frame, n_rows = X if data is None else data, dataset.table.n_rows
    row_groups = None if groups is None else read_groups(groups, frame, dataset)
    times = read_times(time, span, frame, dataset)
    length, half_life = (None, 0.0) if span is None else span.convert_units(times)
    codes, n_groups = (None, 1) if row_groups is None else (row_groups.codes, len(row_groups.labels))
    if times is not None and times.missing_mask is not None:
        codes = np.where(times.missing_mask, n_groups, 0 if codes is None else codes)
    group_index = build_group_index(codes, n_groups, dataset, context)
    bounds = WindowBounds(group_index, None if times is None else times.values, length, half_life, context)
    spec = spec.bind_data(dataset.intercept, dataset.table.offset is not None)

    def fit_block(block: Dataset) -> BatchResultBuffer:
        table = block.table
        results = BatchResultBuffer(n_rows, table.width, table.n_targets, spec)
        with open_progress_bar(check_flag(progress, "progress"), n_rows, "windows") as advance_progress:
            may_have_invalid_values = WindowScheduler(
                table, bounds, results, spec, min_rows or max(results.n_params, 1), context,
                N_PROGRESS_STAGES if progress else 1, advance_progress,
            ).fit_windows()  # fmt: skip
        if may_have_invalid_values:
            dataset.check_values()
        if results.get_min_status_code() < 0:
            fit_pending_windows(block, spec, results, bounds, context, progress)
        return results

    results = fit_target_blocks(dataset, spec, context, fit_block)
    return RollingFits(
        index=_get_pandas_index(frame),
        group_keys=None if row_groups is None else row_groups.keys,
        group_codes=None if codes is None else _narrow_codes(codes, n_groups),
        **build_result_fields(results, dataset, spec),
    )


def _narrow_codes(codes: NDArray[np.intp], n_groups: int) -> NDArray[Any]:
    """A copy in the narrowest dtype, with -1 for the rows that have no group."""
    narrow_codes = codes.astype(select_code_dtype(n_groups))
    narrow_codes[narrow_codes == n_groups] = -1
    return narrow_codes


def _check_no_look_ahead(schema: Schema) -> None:
    for factor in schema.auxiliary_factors + (() if schema.design is None else schema.design.factors):
        if factor.expression is None:
            continue
        if factor.expression.has_fitted_state():
            raise ValueError(
                f"{factor.name} depends on all the rows, so each window would depend on later rows. "
                "Specify its constants, as in I((x - 40) / 12), poly(x, 3, raw=True) or "
                "bs(x, knots=[5], lower_bound=0, upper_bound=9)"
            )
        if RowDependence.LATER_ROWS in factor.expression.row_dependence:
            raise ValueError(
                f"the value of {factor.name} in a row reads later rows, so each window would depend on later "
                "rows; if that is intended, compute it as a column of the data"
            )


def _get_pandas_index(table: Any) -> Any:
    return table.index if is_library_instance(table, "pandas", "DataFrame", "Series") else None
