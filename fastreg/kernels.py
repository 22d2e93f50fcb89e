"""Low-level float64 regression kernels for other libraries.

There is no intercept, centring or step halving here, and so no accuracy guarantee. The functions release the
GIL, are thread-safe and reject non-finite input.
"""

from typing import Any, overload

import numpy as np

from fastreg._design.dataset_builder import build_dataset
from fastreg._design.width_limits import check_design_width
from fastreg._engine.raw_sums import compute_raw_derivatives, compute_raw_gram, view_plain_arrays
from fastreg._engine.short_products import compute_short_gradient, compute_short_gram
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._linalg.positive_definite import solve_positive_definite
from fastreg._model.families import FamilyArgument, LinkName, resolve_family
from fastreg._solvers.in_memory_problem import InMemoryProblem, check_dataset
from fastreg._utils.array_types import Floats
lazy from fastreg._solvers.column_subsets import SubsetFactory

__all__ = ["cholesky_solve", "gradient", "gram", "irls_step"]

# The approximate peak numbers of p x p matrices in `gram` and `irls_step`.
_N_GRAM_MATRICES = 6
_N_IRLS_MATRICES = 8
# The sums of a pass take memory quadratic in its targets, so `gram` splits them into blocks of this many.
_MAX_BLOCK_TARGETS = 512
_FLOAT64 = np.dtype(np.float64)


@overload
def gram(X: Any, y: None = None, weights: Any = None, *, threads: int | None = None) -> Floats: ...
@overload
def gram(X: Any, y: Any, weights: Any = None, *, threads: int | None = None) -> tuple[Floats, Floats]: ...
def gram(
    X: Any, y: Any = None, weights: Any = None, *, threads: int | None = None
) -> Floats | tuple[Floats, Floats]:
    """``X'WX``, or ``(X'WX, X'Wy)`` when `y` is given.

    >>> from fastreg import kernels
    >>> kernels.gram([[1, 2], [3, 4]], [1, 1])
    (array([[10., 14.],
           [14., 20.]]), array([4., 6.]))
    """
    if weights is None and (result := compute_short_gram(X, y, threads)) is not None:
        return result
    table = view_plain_arrays(X, y, weights, None)
    products = None if table is None else compute_raw_gram(table, True, threads)
    if not isinstance(products, tuple):
        dataset = build_dataset(X, y, weights=weights, intercept=False)
        check_design_width(dataset.schema, dataset.table.n_rows, _N_GRAM_MATRICES)
        products = _compute_gram_by_blocks(InMemoryProblem(dataset, ExecutionContext(threads)), threads)
    return products[0] if y is None else products


def cholesky_solve(A: Any, b: Any) -> Floats:
    """Solve ``A x = b`` for a symmetric positive definite `A` and a 1-D or 2-D `b`.

    Raises `numpy.linalg.LinAlgError` for a pivot that is negative or at rounding level.

    >>> from fastreg import kernels
    >>> kernels.cholesky_solve([[4, 2], [2, 10]], [8, 22]).round(12)
    array([1., 2.])
    """
    A, b = _read_real_array(A, "A"), _read_real_array(b, "b")
    if A.ndim != 2 or A.shape[0] != A.shape[1] or b.ndim not in (1, 2) or len(b) != len(A):
        raise ValueError(
            f"A must be square and b must have as many rows, but their shapes are {A.shape} and {b.shape}"
        )
    return _solve_symmetric(A, b, None)


def gradient(
    X: Any,
    y: Any,
    params: Any,
    *,
    family: FamilyArgument = "gaussian",
    link: LinkName | None = None,
    weights: Any = None,
    offset: Any = None,
    threads: int | None = None,
) -> Floats:
    """The gradient of deviance / 2 at `params`.

    >>> from fastreg import kernels
    >>> kernels.gradient([[1, 0], [1, 1]], [1, 3], [0, 0])
    array([-4., -3.])
    """
    has_default_options = family == "gaussian" and link is weights is offset is None
    if has_default_options and (result := compute_short_gradient(X, y, params, threads)) is not None:
        return result
    return _compute_derivatives(X, y, params, family, link, weights, offset, threads, False)[0]


def irls_step(
    X: Any,
    y: Any,
    params: Any,
    *,
    family: FamilyArgument = "binomial",
    link: LinkName | None = None,
    weights: Any = None,
    offset: Any = None,
    threads: int | None = None,
) -> Floats:
    """The parameters after one step of IRLS from `params`: ``(X'WX)^-1 X'Wz``.

    >>> from fastreg import kernels
    >>> kernels.irls_step([1, 1, 1, 1], [1, 1, 1, 0], [0])
    array([1.])
    """
    gradient, hessian = _compute_derivatives(X, y, params, family, link, weights, offset, threads, True)
    assert hessian is not None
    return np.asarray(params, float) - _solve_symmetric(hessian, gradient, threads)


def _compute_gram_by_blocks(problem: InMemoryProblem, threads: int | None) -> tuple[Floats, Floats]:
    if problem.n_targets <= _MAX_BLOCK_TARGETS:
        products = compute_raw_gram(problem.table, problem.is_single_target, threads)
        return problem.raise_invalid_column(products) if isinstance(products, int) else products
    factory, columns = SubsetFactory(problem), np.arange(1 + problem.width)
    cross_products = np.empty((problem.width, problem.n_targets))
    for targets in np.array_split(np.arange(problem.n_targets), -(-problem.n_targets // _MAX_BLOCK_TARGETS)):
        matrix, cross_products[:, targets] = _compute_gram_by_blocks(
            factory.create_subset(columns, targets), threads
        )
    return matrix, cross_products


def _compute_derivatives(
    X: Any, y: Any, params: Any, family: FamilyArgument, link: LinkName | None, weights: Any, offset: Any,
    threads: int | None, needs_matrix: bool,
) -> tuple[Floats, Floats | None]:  # fmt: skip
    resolved_family, params = resolve_family(family, link), _read_real_array(params, "params")
    table = view_plain_arrays(X, y, weights, offset)
    if table is not None and y is not None and params.shape == (table.width,):
        derivatives = compute_raw_derivatives(table, resolved_family.code, params, needs_matrix, threads)
        if derivatives is not None:
            return derivatives
    dataset = build_dataset(X, y, weights=weights, offset=offset, intercept=False)
    table = dataset.table
    _check_finite(params, "params")
    if table.n_targets != 1:
        raise ValueError(f"y must be one column, not {table.n_targets}")
    if params.shape != (table.width,):
        raise ValueError(
            f"params must contain one value for each of the {table.width} columns, "
            f"but its shape is {params.shape}"
        )
    if needs_matrix:
        check_design_width(dataset.schema, table.n_rows, _N_IRLS_MATRICES)
    derivatives = compute_raw_derivatives(table, resolved_family.code, params, needs_matrix, threads)
    if derivatives is None:
        check_dataset(dataset, resolved_family)
        raise ValueError(
            f"params cause an overflow, or give a mean outside the range of the {resolved_family.name} family"
        )
    return derivatives


def _solve_symmetric(A: Floats, b: Floats, threads: int | None) -> Floats:
    x = solve_positive_definite(A, b, threads)
    if x is None:
        _check_finite(A, "A")
        _check_finite(b, "b")
        raise ValueError("A must be symmetric")
    return x


def _read_real_array(values: Any, argument_name: str) -> Floats:
    """Return `values` as float64, with NaN for masked entries."""
    if type(values) is np.ndarray and values.dtype is _FLOAT64:
        return values
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{argument_name} must contain real numbers, not {array.dtype}")
    if np.ma.is_masked(values):
        array = np.where(values.mask, np.nan, array)
    return array.astype(np.float64, copy=False)


def _check_finite(array: Floats, argument_name: str) -> None:
    if not np.isfinite(array).all():
        index = ", ".join(map(str, np.argwhere(~np.isfinite(np.atleast_1d(array)))[0]))
        raise ValueError(f"{argument_name} must be finite, but {argument_name}[{index}] is not")
