"""Read X, y and sample_weight by scikit-learn's rules, without copying or scanning the common input types."""

from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from fastreg._columns.arrays import REAL_KINDS
from fastreg._columns.categorical import CategoricalColumn, compact_codes
from fastreg._columns.column_reader import read_categorical
from fastreg._columns.frame_adapters import as_frame
from fastreg._columns.sparse import has_valid_structure, is_sparse, read_sparse, to_csr

# With more classes, scikit-learn may warn that y looks like a regression target. That check needs all rows.
_MAX_CLASSES_WITHOUT_WARNING = 10


class Features(NamedTuple):
    """X as the column blocks of a Table, and as the `original` object that the user passed."""

    original: Any
    blocks: list[Any]
    n_rows: int
    width: int
    dtype: type[np.floating[Any]]  # of the coefficients that are fitted to them

    def check_finite(self, estimator: Any) -> None:
        """Raise scikit-learn's error for a non-finite value. This scans X, so call it only on failure."""
        check_array(self.original, accept_sparse="csr", estimator=estimator, input_name="X")


def read_features(estimator: Any, X: Any, reset: bool, keep_sparse: bool = False) -> Features:
    """Also record the number and names of the columns if `reset`, and otherwise check them."""
    features = _try_read_directly(X, keep_sparse)
    if features is None:
        converted = check_array(
            X, accept_sparse=True, dtype=[np.float64, np.float32], ensure_all_finite=False,
            estimator=estimator, input_name="X",
        )  # fmt: skip
        features = _try_read_directly(
            converted if is_sparse(converted) else np.asarray(converted), keep_sparse
        )
        assert features is not None
    if (
        type(X) is not np.ndarray
        or hasattr(estimator, "feature_names_in_")
        or not (reset or features.width == getattr(estimator, "n_features_in_", features.width))
    ):
        # "no_validation" tells validate_data that y is not required.
        validate_data(estimator, X, "no_validation", reset=reset, skip_check_array=True)
    if reset:
        estimator.n_features_in_ = features.width
    return features


def _try_read_directly(X: Any, keep_sparse: bool) -> Features | None:
    """Return None if `X` needs conversion by `check_array`."""
    if type(X) in (np.ndarray, np.memmap) or is_sparse(X):
        if X.ndim != 2 or X.dtype.kind not in REAL_KINDS or 0 in X.shape:
            return None
        if isinstance(X, np.ndarray):
            block: Any = np.asarray(X)
        elif keep_sparse:
            block = X if X.format in ("csr", "csc", "coo") and has_valid_structure(X) else to_csr(X, "X")
        else:
            block = read_sparse(X, "X")
        return Features(
            X, [block], X.shape[0], X.shape[1], np.float32 if X.dtype == np.float32 else np.float64
        )
    if len(getattr(X, "shape", ())) != 2 or 0 in X.shape or not hasattr(type(X), "columns"):
        return None
    frame = as_frame(X, "X")
    try:
        blocks: Any = frame and frame.read_columns(frame.names)
    except TypeError, ValueError:
        return None  # scikit-learn has its own rules for such columns, as it has for text.
    if not blocks or CategoricalColumn in map(type, blocks):
        return None
    dtype = np.result_type(*{block.dtype for block in blocks})
    return Features(X, blocks, X.shape[0], X.shape[1], np.float32 if dtype == np.float32 else np.float64)


def read_targets(estimator: Any, y: Any, n_rows: int, multi_output: bool) -> NDArray[Any]:
    """Return `y` as a numeric array, which is 1-D unless `multi_output`."""
    _check_y_is_given(estimator, y)
    if not (type(y) is np.ndarray and y.dtype.kind in REAL_KINDS and y.size and 1 <= y.ndim <= 2):
        y = check_array(y, ensure_2d=False, dtype=np.float64, estimator=estimator, input_name="y")
    targets: NDArray[Any] = y if multi_output or y.ndim == 1 else column_or_1d(y, warn=True)
    _check_target_length(targets, n_rows)
    return targets


def read_classes(estimator: Any, y: Any, n_rows: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The sorted labels, and each row's index into them."""
    _check_y_is_given(estimator, y)
    if not (type(y) is np.ndarray and y.ndim == 1):
        y = column_or_1d(y, warn=True)
    _check_target_length(y, n_rows)
    if y.dtype.kind in REAL_KINDS:
        classes = np.array([y.min(), y.max()])
        is_second_class = y == classes[1]
        if classes.dtype.kind != "f" or (np.isfinite(classes).all() and not (classes % 1).any()):
            if np.count_nonzero(y == classes[0]) + np.count_nonzero(is_second_class) == n_rows:
                return classes, is_second_class
        else:
            check_array(y, ensure_2d=False, estimator=estimator, input_name="y")
    labels, codes = compact_codes(
        read_categorical(y, "y"), None, "y", "give every row a label, or remove the row"
    )
    representative_rows = np.empty(len(labels), np.intp)
    representative_rows[codes] = np.arange(n_rows)
    classes = y[representative_rows]
    check_classification_targets(classes if len(classes) <= _MAX_CLASSES_WITHOUT_WARNING else y)
    return classes, codes


def read_weights(sample_weight: Any, n_rows: int) -> NDArray[Any] | None:
    if sample_weight is None:
        return None
    if isinstance(sample_weight, Number):
        sample_weight = np.broadcast_to(np.array(sample_weight, np.float64), n_rows)
    weights: NDArray[Any] = sample_weight
    if not (type(weights) is np.ndarray and weights.dtype.kind in REAL_KINDS):
        weights = check_array(weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight.shape == {weights.shape}, expected {(n_rows,)}: one weight per row")
    max_weight = weights.max()
    if not (weights.min() >= 0 and max_weight < np.inf):
        row = int(((weights >= 0) & (weights < np.inf)).argmin())
        raise ValueError(
            f"Negative values in data passed to `sample_weight`, NaN and infinity are not allowed: "
            f"row {row} is {weights[row]}"
        )
    if not max_weight:
        raise ValueError("Sample weights must contain at least one non-zero number.")
    return weights


def _check_y_is_given(estimator: Any, y: Any) -> None:
    if y is None:
        raise ValueError(
            f"This {type(estimator).__name__} estimator requires y to be passed, but the target y is None."
        )


def _check_target_length(y: NDArray[Any], n_rows: int) -> None:
    if len(y) != n_rows:
        raise ValueError(f"Found input variables with inconsistent numbers of samples: {[n_rows, len(y)]}")
