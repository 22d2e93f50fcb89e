"""What the cross-validated estimators share: splits, routed metadata and paths on scikit-learn's inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import get_config
from sklearn.utils import check_array
from sklearn.utils.metadata_routing import process_routing

from fastreg._design.dataset import Dataset
from fastreg._design.schema import get_array_schema
from fastreg._engine.table import Table
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._estimation import estimate
from fastreg._model.path_solution import PathSolution, PathSpec
from fastreg._solvers.in_memory_problem import InMemoryProblem
from fastreg._solvers.path.driver import solve_path
from fastreg._solvers.path.folds import FoldAssignment, InMemoryFolds
from fastreg._utils.array_types import Floats
from fastreg.sklearn._inputs import Features

type Split = tuple[NDArray[Any], NDArray[Any]]


def route_parameters(estimator: Any, sample_weight: Any, params: dict[str, Any]) -> tuple[Any, Any]:
    """Return the keyword arguments of the splitter and of the scorer."""
    weight_params = {} if sample_weight is None else {"sample_weight": sample_weight}
    if get_config()["enable_metadata_routing"]:
        routed = process_routing(estimator, "fit", **weight_params, **params)
        return routed.get("splitter", {}).get("split", {}), routed.get("scorer", {}).get("score", {})
    if params:
        raise ValueError(
            f"Passing extra keyword arguments to {type(estimator).__name__}.fit is only supported if "
            f"enable_metadata_routing=True, which you can set using `sklearn.set_config`. Extra parameters "
            f"passed are: {set(params)}"
        )
    return {}, weight_params


def list_splits(splitter: Any, X: Features, y: NDArray[Any], params: dict[str, Any]) -> list[Split]:
    """Return the row indices of each split, which a splitter may also give as masks or negative indices."""
    rows = np.arange(X.n_rows)
    splits = [(rows[train], rows[test]) for train, test in splitter.split(X.original, y, **params)]
    if not splits:
        raise ValueError(f"cv={splitter!r} gives no splits; a generator of splits can be used only once")
    return splits


def select_weights(indices: NDArray[Any], weights: NDArray[Any] | None, n_rows: int) -> Floats:
    """Return the weights with which all rows are equivalent to the rows at `indices`, so that X needs no copy."""
    counts = np.bincount(indices, minlength=n_rows).astype(float)
    return counts if weights is None else counts * weights


def find_partition(splits: Sequence[Split], n_rows: int) -> FoldAssignment | None:
    """Return the folds if each split tests on one and trains on all others, and otherwise None."""
    if len(splits) < 2 or sum(len(test) for _, test in splits) != n_rows:
        return None
    codes = np.empty(n_rows, np.intp)
    codes.fill(-1)
    for fold, (_, test) in enumerate(splits):
        codes[test] = fold
    for fold, (train, _) in enumerate(splits):
        if not (np.bincount(train, minlength=n_rows) == (codes != fold)).all():
            return None
    return (codes, list(range(len(splits)))) if codes.min() >= 0 else None


class ArrayFolds(InMemoryFolds):
    """The rows of an estimator's `fit`. Their Gram matrices serve any number of paths."""

    def __init__(
        self, estimator: Any, X: Features, y: NDArray[Any], weights: NDArray[Any] | None,
        assignment: FoldAssignment | None = None,
    ) -> None:  # fmt: skip
        self.estimator, self.X, self.y = estimator, X, y
        table = Table(X.n_rows, X.blocks, (y,), weights)
        schema = get_array_schema(table.width, table.n_targets)
        dataset = Dataset(table, schema, bool(estimator.fit_intercept), y.ndim == 1)
        super().__init__(InMemoryProblem(dataset, ExecutionContext(None)), assignment)

    def check_finite(self) -> None:
        """Raise scikit-learn's error for a non-finite value. This scans X, so call it only on failure."""
        self.X.check_finite(self.estimator)
        check_array(self.y, ensure_2d=False, estimator=self.estimator, input_name="y")

    def solve_path(self, spec: PathSpec) -> PathSolution:
        try:
            return solve_path(self, spec, estimate, False)
        except ValueError:
            self.check_finite()
            raise
