"""The public functions that fit one model exactly: ols, glm and logistic."""

from typing import Any, Literal

from numpy import ndarray

from fastreg._design.schema import get_array_schema
from fastreg._model.families import (
    LINEAR,
    MULTINOMIAL,
    FamilyArgument,
    LinkName,
    resolve_family,
    resolve_glm_family,
)
from fastreg._model.specification import LEAST_SQUARES, Dispersion, MissingPolicy, ModelSpec, WeightKind
from fastreg._results.single_fit import Fit
from fastreg._solvers.least_squares.cholesky_solver import solve_small_ols
from fastreg._utils.foreign_spellings import explain_foreign_keywords
from fastreg._utils.public_module import set_public_module
lazy from fastreg._api.options import build_spec, read_start_params
lazy from fastreg._api.panel_arguments import resolve_panel_arguments
lazy from fastreg._api.penalty_options import BoundsOption, ColumnValuesOption
lazy from fastreg._api.problem_factory import build_fit, open_problem, set_single_target
lazy from fastreg._columns.data_arguments import DataArguments
lazy from fastreg._design.auxiliary_columns import wrap_label_list
lazy from fastreg._estimation import estimate
lazy from fastreg._model.covariance_types import CovTypeOption
lazy from fastreg._solvers.multinomial.reference_coding import count_classes


@set_public_module
def ols(
    X: Any,
    y: Any = None,
    *,
    data: Any = None,
    intercept: bool = True,
    weights: Any = None,
    weight_kind: WeightKind = "precision",
    offset: Any = None,
    l1: float = 0.0,
    l2: float = 0.0,
    penalty_factors: ColumnValuesOption | None = None,
    standardize: bool = False,
    bounds: BoundsOption | None = None,
    cov_type: CovTypeOption = "classical",
    clusters: Any = None,
    time: Any = None,
    max_lag: int | None = None,
    absorb: Any = None,
    endogenous: Any = None,
    instruments: Any = None,
    missing: MissingPolicy = "raise",
    threads: int | None = None,
    progress: bool = False,
) -> Fit:
    """Fit least squares.

    Parameters
    ----------
    X
        An array, table, sparse matrix or stream of chunks; with `data`, a formula or a list of column names.
    y
        One outcome, or k of them as the columns of a 2-D array, which are fitted in the same pass.
    data
        A table. `y`, `weights`, `offset` and `clusters` may then be names of its columns.
    intercept
        Whether to add an intercept. It is never penalised.
    weights, weight_kind : {"precision", "frequency"}
        A frequency weight of 3 repeats the row three times. A zero weight of either kind excludes the row.
    offset
        An array or scalar added to the linear predictor.
    l1, l2
        The lasso and ridge penalties: minimise ``deviance / 2 + l1 * sum(abs(coef)) + l2 / 2 * sum(coef ** 2)``.
        A penalised fit has no standard errors.
    penalty_factors
        Multipliers of both penalties: one for each coefficient, or a dict by column or term, with a default of 1.
    standardize
        Penalise each coefficient times its column's weighted standard deviation. `coef` keeps the columns' units.
    bounds
        ``(lower, upper)``, which must enclose 0. Each is a number, or is given like `penalty_factors`.
    cov_type : {"classical", "HC0", "HC1", "HC2", "HC3", "HAC"}
    clusters
        A label for each row, for cluster-robust errors. A list of names or a dict of columns clusters by several.
    time, max_lag
        For "HAC": the period of each row (by default its position), and the last lag that has a weight.
    absorb
        Factors whose fixed effects replace the intercept, given like `clusters`. ``"a:b"`` combines two columns.
        A formula lists them after a bar: ``"y ~ x | worker + year"``.
    endogenous, instruments
        The columns of two-stage least squares, or with `data` their names or terms. A formula lists them
        last: ``"y ~ x | schooling ~ distance"``.
    missing : {"raise", "drop"}
        How to handle rows that contain NaN, nulls or masked entries.
    threads
        The default is `runtime_info()["threads"]`. The result does not depend on it.
    progress
        Show a progress bar while reading chunks.

    Examples
    --------
    >>> import fastreg as fr
    >>> fit = fr.ols([[1, 0], [2, 1], [3, 0], [4, 1], [5, 0]], [2.9, 8.1, 7.1, 11.9, 11.0])
    >>> fit.params.round(2), fit.std_errors.round(2)
    (array([1., 2., 3.]), array([0.16, 0.04, 0.13]))
    """
    # Fast path: two arrays and default options need no Dataset or Problem, nor their imports.
    if (
        type(X) is type(y) is ndarray
        and data is None
        and weights is None
        and offset is None
        and clusters is None
        and time is None
        and max_lag is None
        and absorb is None
        and endogenous is None
        and instruments is None
        and (weight_kind, cov_type, missing) == ("precision", "classical", "raise")
        and type(l1) is type(l2) is float
        and not (l1 or l2)
        and penalty_factors is None
        and bounds is None
        and standardize is False
        and intercept is True
        and (results := solve_small_ols(X, y, threads))
    ):
        solution, width, n_targets = results
        return Fit(solution, LEAST_SQUARES, get_array_schema(width, n_targets))
    arguments = DataArguments(X, y, data, weights, offset, clusters, time, absorb, endogenous, instruments)
    spec = build_spec(
        arguments, LINEAR, "least squares", intercept=intercept, weight_kind=weight_kind, l2=l2, cov_type=cov_type,
        max_lag=max_lag, missing=missing,
        l1=l1, penalty_factors=penalty_factors, standardize=standardize, bounds=bounds,
    )  # fmt: skip
    arguments = resolve_panel_arguments(arguments, spec)
    return build_fit(estimate, open_problem(arguments, spec, threads, progress), spec)


@set_public_module
@explain_foreign_keywords
def glm(
    X: Any,
    y: Any = None,
    *,
    family: FamilyArgument | Literal["multinomial"],
    link: LinkName | None = None,
    start: Any = None,
    tol: float = 1e-6,
    max_iter: int = 100,
    dispersion: Dispersion = None,
    firth: bool = False,
    data: Any = None,
    intercept: bool = True,
    weights: Any = None,
    weight_kind: WeightKind = "precision",
    offset: Any = None,
    l1: float = 0.0,
    l2: float = 0.0,
    penalty_factors: ColumnValuesOption | None = None,
    standardize: bool = False,
    bounds: BoundsOption | None = None,
    cov_type: CovTypeOption = "classical",
    clusters: Any = None,
    time: Any = None,
    max_lag: int | None = None,
    absorb: Any = None,
    missing: MissingPolicy = "raise",
    threads: int | None = None,
    progress: bool = False,
) -> Fit:
    """Fit a generalised linear model by iteratively reweighted least squares.

    Parameters
    ----------
    family : {"gaussian", "binomial", "poisson", "gamma", "inverse_gaussian", "multinomial"}
        Or a `Tweedie` or `NegativeBinomial`, which estimates theta unless it is given one. "multinomial" takes
        labels as `y`, and gives a `MultinomialFit`.
    link : {"identity", "log", "logit", "probit", "cloglog", "inverse", "inverse_squared"}
        The default is identity for Gaussian, logit for binomial, and log for all the others.
    start
        The initial parameters, the intercept first.
    tol
        Stop at a step that changes no row's linear predictor by more than `tol` (relatively, for the identity
        and inverse links). That step is still taken, which leaves an error of about ``tol ** 2``.
    max_iter
        Raise ConvergenceError after this many steps.
    dispersion
        ``"pearson"`` estimates it where the family would fix it at 1, as in quasi-Poisson. A number fixes it.
    firth
        Use Firth's bias-reducing penalty, which is finite under separation. For the logit link.

    The other parameters are those of `ols`.

    Examples
    --------
    >>> import fastreg as fr
    >>> fr.glm([0, 0, 1, 1], [1, 3, 7, 9], family="poisson").predict([0, 1]).round(6)
    array([2., 8.])
    """
    arguments = DataArguments(X, y, data, weights, offset, clusters, time, absorb)
    spec = build_spec(
        arguments, resolve_glm_family(family, link), "IRLS", tol=tol, max_iter=max_iter, dispersion=dispersion,
        firth=firth, intercept=intercept, weight_kind=weight_kind, l2=l2, cov_type=cov_type, missing=missing,
        max_lag=max_lag,
        l1=l1, penalty_factors=penalty_factors, standardize=standardize, bounds=bounds,
    )  # fmt: skip
    return _fit_glm(arguments, spec, start, threads, progress)


@set_public_module
def logistic(
    X: Any,
    y: Any = None,
    *,
    link: LinkName | None = None,
    start: Any = None,
    tol: float = 1e-6,
    max_iter: int = 100,
    dispersion: Dispersion = None,
    firth: bool = False,
    data: Any = None,
    intercept: bool = True,
    weights: Any = None,
    weight_kind: WeightKind = "precision",
    offset: Any = None,
    l1: float = 0.0,
    l2: float = 0.0,
    penalty_factors: ColumnValuesOption | None = None,
    standardize: bool = False,
    bounds: BoundsOption | None = None,
    cov_type: CovTypeOption = "classical",
    clusters: Any = None,
    time: Any = None,
    max_lag: int | None = None,
    absorb: Any = None,
    missing: MissingPolicy = "raise",
    threads: int | None = None,
    progress: bool = False,
) -> Fit:
    """Fit `glm` with the binomial family.

    `y` is 0/1 or boolean, or proportions with the numbers of trials as `weights`.

    >>> import fastreg as fr
    >>> fr.logistic([0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 0, 1]).predict([0, 1]).round(6)
    array([0.25, 0.5 ])
    """
    # Forwarding these keyword arguments to `glm` would add 10% to the time of a small fit.
    arguments = DataArguments(X, y, data, weights, offset, clusters, time, absorb)
    spec = build_spec(
        arguments, resolve_family("binomial", link), "IRLS", tol=tol, max_iter=max_iter, dispersion=dispersion,
        firth=firth, intercept=intercept, weight_kind=weight_kind, l2=l2, cov_type=cov_type, missing=missing,
        max_lag=max_lag,
        l1=l1, penalty_factors=penalty_factors, standardize=standardize, bounds=bounds,
    )  # fmt: skip
    return _fit_glm(arguments, spec, start, threads, progress)


def _fit_glm(
    arguments: DataArguments, spec: ModelSpec, start: Any, threads: int | None, progress: bool
) -> Fit:
    arguments = resolve_panel_arguments(arguments, spec)
    if spec.family is MULTINOMIAL:
        if arguments.absorb is not None:
            raise ValueError(
                "family='multinomial' cannot absorb effects; write the factors as C(name) in the formula"
            )
        arguments = arguments._replace(y=wrap_label_list(arguments.y), has_class_outcome=True)
    problem = open_problem(arguments, spec, threads, progress)
    set_single_target(problem)
    if start is not None:
        class_shape = (count_classes(problem, spec) - 1,) if spec.family is MULTINOMIAL else ()
        start = read_start_params(start, problem.width, problem.intercept, class_shape)
    return build_fit(estimate, problem, spec, start)
