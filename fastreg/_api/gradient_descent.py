"""The public function that fits a model by gradient descent."""

from typing import Any

from fastreg._api.options import build_spec
from fastreg._api.problem_factory import N_FIT_MATRICES, build_fit, open_problem, set_single_target
from fastreg._columns.data_arguments import DataArguments
from fastreg._model.families import FamilyArgument, LinkName, resolve_family
from fastreg._model.specification import MissingPolicy, WeightKind
from fastreg._results.single_fit import Fit
from fastreg._solvers.gradient_descent.driver import DescentOptions, solve_gradient_descent
from fastreg._utils.public_module import set_public_module
from fastreg._utils.validation import check_count, check_number

# A fixed learning rate converges more slowly than the automatic steps, so its default `tol` is larger.
_DEFAULT_FIXED_RATE_TOL = 1e-8
_DEFAULT_AUTOMATIC_RATE_TOL = 1e-11
# The defaults of `max_iter`, without and with `batch_size`.
_DEFAULT_MAX_STEPS = 10_000
_DEFAULT_MAX_EPOCHS = 1_000


@set_public_module
def gradient_descent(
    X: Any,
    y: Any = None,
    *,
    family: FamilyArgument = "gaussian",
    link: LinkName | None = None,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    tol: float | None = None,
    max_iter: int | None = None,
    seed: int = 0,
    data: Any = None,
    intercept: bool = True,
    weights: Any = None,
    weight_kind: WeightKind = "precision",
    offset: Any = None,
    l2: float = 0.0,
    missing: MissingPolicy = "raise",
    threads: int | None = None,
    progress: bool = False,
) -> Fit:
    """Minimise ``deviance / 2 + l2 / 2 * sum(coef ** 2)`` by gradient descent.

    Parameters
    ----------
    learning_rate
        A fixed step size: start at zero, and subtract `learning_rate` times the gradient, which is summed
        over the rows. With None, the scaling, step size and momentum are chosen automatically.
    batch_size
        Step after each batch of this many rows, shuffled from `seed`.
    tol
        Stop when the distance to the optimum, relative to the residuals, is at most `tol`. The default is
        1e-8 with a `learning_rate`, and 1e-11 without. 0 runs exactly `max_iter` steps.
    max_iter
        The maximum number of steps (by default 10,000), or of epochs with `batch_size` (by default 1,000).

    The other parameters are those of `ols` and `glm`. The fit has a `history`, and no standard errors.

    Examples
    --------
    >>> import fastreg as fr
    >>> fr.gradient_descent([0, 1, 2, 3], [1, 3, 5, 7], learning_rate=0.05).params.round(4)
    array([1., 2.])
    """
    fixed_rate = 0.0 if learning_rate is None else check_number(learning_rate, "learning_rate", positive=True)
    batch_size = None if batch_size is None else check_count(batch_size, "batch_size")
    schedule = DescentOptions(fixed_rate, batch_size, check_count(seed, "seed", minimum=0), progress)
    default_tol = _DEFAULT_FIXED_RATE_TOL if fixed_rate else _DEFAULT_AUTOMATIC_RATE_TOL
    tol = default_tol if tol is None else check_number(tol, "tol")
    if max_iter is None:
        max_iter = _DEFAULT_MAX_EPOCHS if batch_size else _DEFAULT_MAX_STEPS
    arguments = DataArguments(X, y, data, weights, offset)
    spec = build_spec(
        arguments, resolve_family(family, link), "gradient descent", max_iter=max_iter, intercept=intercept,
        weight_kind=weight_kind, l2=l2, missing=missing,
    )  # fmt: skip
    # Only the automatic step size and the convergence test need a p x p matrix.
    problem = open_problem(arguments, spec, threads, False, N_FIT_MATRICES if tol or not fixed_rate else 0)
    set_single_target(problem)
    return build_fit(
        lambda problem, spec, _: solve_gradient_descent(problem, spec, schedule),
        problem,
        spec._replace(tol=tol),
    )
