"""The result of `rolling`: a fit for each window."""

from functools import partial
from typing import Any

import numpy as np
lazy import pandas
lazy from numpy.typing import NDArray

from fastreg._results.batch_fits import BatchFits
from fastreg._results.batch_result import set_read_only
from fastreg._utils.array_types import Floats
from fastreg._utils.optional_imports import import_optional_dependency
from fastreg._utils.public_module import set_public_module
from fastreg._utils.validation import check_count
lazy from fastreg._results.batch_prediction import NewRows, find_window_fits
lazy from fastreg._results.prediction import OUTPUT_MEAN, ResidualKind, UnseenPolicy


@set_public_module
class RollingFits(BatchFits):
    """The result of `rolling`. Row i of each array belongs to the window that ends at row i.

    >>> import fastreg as fr
    >>> x, y = [0, 1, 2, 3, 4], [0, 1, 2, 5, 8]
    >>> fr.rolling(x, y, 3).predict(x, lag=1).round(2)
    array([ nan,  nan,  nan, 3.  , 6.67])
    """

    __slots__ = ("_group_codes", "_index")

    _KIND = "rolling"

    def __init__(
        self, *, index: pandas.Index | None, group_codes: np.ndarray | None = None, **batch_arguments: Any
    ) -> None:
        super().__init__(**batch_arguments)
        set_read_only(group_codes)
        self._index = index
        self._group_codes = group_codes

    def _get_fields(self) -> dict[str, Any]:
        return super()._get_fields() | {"index": self._index, "group_codes": self._group_codes}

    def _make_fit_finder(self, lag: int) -> partial[NDArray[np.intp]]:
        return partial(
            find_window_fits, check_count(lag, "lag", 0), len(self), self._index, self._group_codes
        )

    def predict(
        self, X: object, *, lag: int = 0, groups: object = None, offset: object = None,
        unseen: UnseenPolicy = "raise", threads: int | None = None,
    ) -> Floats:  # fmt: skip
        """Each row's prediction from the window that ended `lag` rows earlier in its group, or NaN without one.

        Parameters
        ----------
        X
            The rows that were fitted, in their order. The values of the model's columns may differ.
        lag
            With 0 a row is in its own window. With 1 no row sees itself or a later one.

        The other parameters are those of `GroupedFits.predict`. The fits store each row's group, so `groups` is
        required only if it was not named and the formula has lags.
        """
        rows = NewRows(X, groups, offset, unseen, threads)
        return self._get_predictor().compute_output(OUTPUT_MEAN, rows, self._make_fit_finder(lag))

    def residuals(
        self, X: object, y: object = None, *, lag: int = 0, groups: object = None, kind: ResidualKind = "response",
        weights: object = None, offset: object = None, unseen: UnseenPolicy = "raise", threads: int | None = None,
    ) -> Floats:  # fmt: skip
        """Each row's `y` minus its prediction. See `predict` and `Fit.residuals` for the arguments."""
        rows = NewRows(X, groups, offset, unseen, threads, y, weights)
        return self._get_predictor().compute_residuals(kind, rows, self._make_fit_finder(lag))

    def to_frame(self) -> pandas.DataFrame:
        """A pandas DataFrame with a row for each window and term.

        A window's label is the pandas index of its last row, or that row's position if there is no index.
        """
        import_optional_dependency("pandas", "to_frame()")
        labels = range(len(self)) if self._index is None else self._index.to_flat_index()
        return self._build_frame(pandas.Index(labels, name="row", tupleize_cols=False))
