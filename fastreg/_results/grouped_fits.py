"""The result of `grouped`: a fit for each group."""

from functools import partial
from typing import Any, Literal

import numpy as np
lazy import pandas

from fastreg._results.batch_fits import BatchFits
from fastreg._results.batch_result import set_read_only
from fastreg._results.cached_property import cached_readonly
from fastreg._utils.array_types import Floats
from fastreg._utils.optional_imports import import_optional_dependency
from fastreg._utils.public_module import set_public_module
lazy from fastreg._results.batch_prediction import NewRows, find_group_fits, list_labels
lazy from fastreg._results.prediction import OUTPUT_LINEAR, OUTPUT_MEAN, ResidualKind, UnseenPolicy

type UnseenGroupPolicy = Literal["raise", "nan"]


@set_public_module
class GroupedFits(BatchFits):
    """The result of `grouped`. Row i of each array belongs to ``groups[i]``.

    >>> import fastreg as fr
    >>> fits = fr.grouped([0, 0, 1, 1, 2, 2], [1, 5, 3, 4, 5, 3], list("ababab"))
    >>> fits.predict([3, 3], groups=["b", "a"]).round(2)
    array([2., 7.])
    """

    __slots__ = ("_groups", "_thetas")

    _KIND = "grouped"

    def __init__(self, *, groups: np.ndarray, thetas: Floats | None = None, **batch_arguments: Any) -> None:
        """`thetas` has each group's estimate of theta and its standard error."""
        super().__init__(**batch_arguments)
        set_read_only(groups, thetas)
        self._groups, self._thetas = groups, thetas

    def _get_fields(self) -> dict[str, Any]:
        return super()._get_fields() | {"groups": self._groups, "thetas": self._thetas}

    def _get_thetas(self) -> Floats:
        if self._thetas is None:
            raise AttributeError("only fits with family=NegativeBinomial() have an estimate of theta")
        return self._thetas

    @property
    def theta(self) -> Floats:
        """Each group's estimate of the negative binomial's theta. See `Fit.theta`."""
        return self._get_thetas()[:, 0]

    @property
    def theta_std_error(self) -> Floats:
        """See `Fit.theta_std_error`. Like `std_errors`, it raises ValueError for penalised fits."""
        return np.where(np.isnan(self.std_errors).all(axis=1), np.nan, self._get_thetas()[:, 1])

    @property
    def groups(self) -> np.ndarray:
        """The sorted group labels, which are tuples for several keys."""
        return self._groups

    @cached_readonly
    def _index_by_label(self) -> dict[object, int]:
        return {label: index for index, label in enumerate(list_labels(self._groups))}

    def get_group_index(self, label: object) -> int:
        """The row of each array that belongs to the group `label`. Raises KeyError if there is none."""
        return self._index_by_label[list_labels(label[None])[0] if isinstance(label, np.generic) else label]

    def predict(
        self, X: object, *, groups: object = None, offset: object = None, unseen: UnseenPolicy = "raise",
        unseen_groups: UnseenGroupPolicy = "raise", threads: int | None = None,
    ) -> Floats:  # fmt: skip
        """The mean of each row of `X` under the fit of its group, or NaN where that fit does not determine it.

        Parameters
        ----------
        groups
            As in `grouped`. The default is the columns of `X` that the fits named.
        unseen : {"raise", "zero"}
            By default a level absent from the training data raises ValueError, and a row that violates the
            dependency of a column that is aliased in its group is NaN. "zero" gives either no effect.
        unseen_groups : {"raise", "nan"}
            The handling of a row whose group was absent from the training data.

        The other parameters are those of `Fit.predict`.
        """
        rows, find_fits = (
            NewRows(X, groups, offset, unseen, threads),
            partial(find_group_fits, self._groups, unseen_groups),
        )
        return self._get_predictor().compute_output(OUTPUT_MEAN, rows, find_fits)

    def predict_linear(
        self, X: object, *, groups: object = None, offset: object = None, unseen: UnseenPolicy = "raise",
        unseen_groups: UnseenGroupPolicy = "raise", threads: int | None = None,
    ) -> Floats:  # fmt: skip
        """The linear predictor, offset included. The arguments are those of `predict`."""
        rows, find_fits = (
            NewRows(X, groups, offset, unseen, threads),
            partial(find_group_fits, self._groups, unseen_groups),
        )
        return self._get_predictor().compute_output(OUTPUT_LINEAR, rows, find_fits)

    def residuals(
        self, X: object, y: object = None, *, groups: object = None, kind: ResidualKind = "response",
        weights: object = None, offset: object = None, unseen: UnseenPolicy = "raise",
        unseen_groups: UnseenGroupPolicy = "raise", threads: int | None = None,
    ) -> Floats:  # fmt: skip
        """Each row's residual under the fit of its group. See `predict` and `Fit.residuals` for the arguments."""
        rows = NewRows(X, groups, offset, unseen, threads, y, weights)
        return self._get_predictor().compute_residuals(
            kind, rows, partial(find_group_fits, self._groups, unseen_groups)
        )

    def to_frame(self) -> pandas.DataFrame:
        """A pandas DataFrame with a row for each group and term. Several keys each have a level of its index."""
        import_optional_dependency("pandas", "to_frame()")
        if self._group_keys is not None and len(self._group_keys.names) > 1:
            return self._build_frame(
                pandas.MultiIndex.from_tuples(self.groups.tolist(), names=self._group_keys.names)
            )
        return self._build_frame(pandas.Index(self.groups, name="group", tupleize_cols=False))
