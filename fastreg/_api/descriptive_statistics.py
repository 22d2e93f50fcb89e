"""Covariance, correlation and standardisation, from moments about a shift near each column's mean."""

from typing import Any, overload

import numpy as np

from fastreg._columns.data_arguments import DataArguments
from fastreg._design.dataset_builder import build_dataset
from fastreg._design.width_limits import check_design_width
from fastreg._engine.centred_moments import CenteredMoments
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._model.specification import MissingPolicy
from fastreg._solvers.in_memory_problem import InMemoryProblem
from fastreg._solvers.problem_interface import Problem
from fastreg._streaming.stream_types import is_stream
from fastreg._utils.array_types import Floats
from fastreg._utils.public_module import set_public_module
lazy from fastreg._streaming.map_reduce import FirstPassOptions
lazy from fastreg._streaming.stream_problem import StreamProblem

# The approximate number of p x p matrices in the sums of two threads and the result.
_N_MATRICES = 8


@overload
def covariance(
    X: Any, y: None = None, *, missing: MissingPolicy = "raise", threads: int | None = None
) -> Floats: ...
@overload
def covariance(
    X: Any, y: Any, *, missing: MissingPolicy = "raise", threads: int | None = None
) -> Floats | float: ...
@set_public_module
def covariance(
    X: Any, y: Any = None, *, missing: MissingPolicy = "raise", threads: int | None = None
) -> Floats | float:
    """The covariance matrix of the columns of `X`, with divisor n - 1.

    With a 1-D `y`, the covariance of each column with it, which is a float if `X` is 1-D too.

    >>> import fastreg as fr
    >>> fr.covariance([1, 2, 3], [2, 4, 9])
    3.5
    """
    return _unwrap_scalar(_compute_moments(X, y, missing, threads).compute_covariances(False), X, y)


@overload
def correlation(
    X: Any, y: None = None, *, missing: MissingPolicy = "raise", threads: int | None = None
) -> Floats: ...
@overload
def correlation(
    X: Any, y: Any, *, missing: MissingPolicy = "raise", threads: int | None = None
) -> Floats | float: ...
@set_public_module
def correlation(
    X: Any, y: Any = None, *, missing: MissingPolicy = "raise", threads: int | None = None
) -> Floats | float:
    """Pearson's correlations, in the shapes of `covariance`. Those of a constant column are NaN.

    >>> import fastreg as fr
    >>> fr.correlation([[1, 3], [2, 1], [3, 2]]).round(6)
    array([[ 1. , -0.5],
           [-0.5,  1. ]])
    """
    return _unwrap_scalar(_compute_moments(X, y, missing, threads).compute_covariances(True), X, y)


@set_public_module
def standardize(X: Any, *, threads: int | None = None) -> Floats:
    """``(X - mean) / sd`` with divisor n - 1, as a new array. A constant column becomes zeros.

    >>> import fastreg as fr
    >>> fr.standardize([10, 20, 30])
    array([-1.,  0.,  1.])
    """
    problem = InMemoryProblem(build_dataset(X, None), ExecutionContext(threads))
    output = _compute_validated_moments(problem, needs_matrix=False).standardize_columns()
    return output[:, 0] if _is_one_dimensional(X) else output


def _compute_moments(X: Any, y: Any, missing: MissingPolicy, threads: int | None) -> CenteredMoments:
    if is_stream(X, None, False):
        first_pass_options = FirstPassOptions(requires_y=False)
        problem: Problem = StreamProblem(
            DataArguments(X, y), first_pass_options, _N_MATRICES, missing=missing, threads=threads
        )
        if y is None and problem.n_targets:
            raise ValueError("the chunks contain a y, but the result depends only on X; yield X alone")
    else:
        dataset = build_dataset(X, y, missing=missing)
        if y is None:
            check_design_width(dataset.schema, dataset.table.n_rows, _N_MATRICES)
        problem = InMemoryProblem(dataset, ExecutionContext(threads))
    if y is not None and problem.n_targets != 1:
        raise ValueError(f"y must be one column, not {problem.n_targets}")
    return _compute_validated_moments(problem, needs_matrix=y is None)


def _compute_validated_moments(problem: Problem, needs_matrix: bool) -> CenteredMoments:
    moments = CenteredMoments(problem.source, needs_matrix)
    if moments.invalid_column >= 0:
        problem.raise_invalid_column(moments.invalid_column)
    if moments.n_rows < 2:
        raise ValueError(f"a variance needs at least 2 rows, but there are {moments.n_rows:.0f}")
    return moments


def _is_one_dimensional(X: Any) -> bool:
    return len(X.shape if hasattr(X, "shape") else np.shape(X)) == 1


def _unwrap_scalar(values: Floats, X: Any, y: Any) -> Floats | float:
    return float(values[0]) if y is not None and _is_one_dimensional(X) else values
