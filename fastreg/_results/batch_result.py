"""The base of the results of `scan`, `grouped` and `rolling`: a status and a row count for each fit."""

from typing import Any

import numpy as np
lazy import pandas
lazy from numpy.typing import NDArray

from fastreg._results.cached_property import cached_readonly
from fastreg._results.coefficient_table import CoefficientTable
from fastreg._utils.array_types import Floats
lazy from fastreg._serialization import pickle_state

# Indexed by the codes of _model/fit_status.pxd.
STATUS_NAMES = (
    "ok",
    "aliased",
    "too_few_rows",
    "separated",
    "not_converged",
    "firth",
    "perfect_fit",
    "filtered",
)


def set_read_only(*values: object) -> None:
    """Clear the writeable flag of those `values` that are arrays."""
    for value in values:
        if isinstance(value, np.ndarray):
            value.setflags(write=False)


class BatchResult(CoefficientTable):
    """An immutable, picklable batch of fits. The arrays that it is given become read-only.

    `codes` (indices into `STATUS_NAMES`) and `n_obs` have one entry for each fit.
    """

    __slots__ = ("_n_obs", "_status_codes")

    def __init__(self, codes: NDArray[np.int8], n_obs: Floats) -> None:
        set_read_only(codes, n_obs)
        self._status_codes = codes
        self._n_obs = n_obs
        self._cache = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle_state.reduce_object(self)

    def _dump_state(self) -> pickle_state.State:
        return {"codes": self._status_codes, "n_obs": self._n_obs}

    def _load_state(self, state: pickle_state.State) -> None:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self._status_codes)

    def _format_status_counts(self) -> str:
        """The number of fits with each status, as in "998 ok, 2 aliased"."""
        counts = np.bincount(self._status_codes.ravel(), minlength=len(STATUS_NAMES))
        parts = [f"{count:,} {name}" for name, count in zip(STATUS_NAMES, counts, strict=True) if count]
        return ", ".join(parts) or "no fits"

    @cached_readonly
    def status(self) -> NDArray[np.object_]:
        """Each is "ok", "aliased", "too_few_rows", "separated", "not_converged", "firth" or "perfect_fit".

        A variant that fails a scan's filter is "filtered".
        """
        return np.array(STATUS_NAMES, dtype=object)[self._status_codes]

    @cached_readonly
    def n_obs(self) -> NDArray[np.int64] | Floats:
        """The number of rows used in each fit, or the sum of their frequency weights."""
        integer_counts = self._n_obs.astype(np.int64)
        return integer_counts if np.array_equal(integer_counts, self._n_obs) else self._n_obs

    @staticmethod
    def _build_status_column(codes: NDArray[np.int8]) -> pandas.api.extensions.ExtensionArray:
        """Indexing a pandas array of the names saves pandas from converting an object for each row."""
        return pandas.array(STATUS_NAMES, "str").take(codes)

    def _get_test_columns(self) -> dict[str, Floats]:
        return super()._get_test_columns() | {"log10_p_value": self.log10_p_values}
