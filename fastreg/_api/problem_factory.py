"""The steps common to all single fits: create the Problem, and convert its Solution to a Fit."""

from collections.abc import Callable
from functools import partial

from fastreg._api.convergence_error import ConvergenceError
from fastreg._columns.data_arguments import DataArguments
from fastreg._design.dataset_builder import build_argument_dataset
from fastreg._design.width_limits import check_design_width
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._exceptions import CollinearityWarning, SeparationWarning
from fastreg._model.solution import NotConvergedError, Solution
from fastreg._model.specification import ModelSpec
from fastreg._results.fit_factory import create_fit
from fastreg._results.single_fit import Fit
from fastreg._solvers.in_memory_problem import InMemoryProblem
from fastreg._solvers.problem_interface import Problem
from fastreg._streaming.stream_types import check_repeatable, is_stream
from fastreg._utils.array_types import Floats
from fastreg._utils.call_stack import warn_at_caller
from fastreg._utils.formula_threads import FORMULA_THREADS
from fastreg._utils.validation import check_has_target, check_single_target
lazy from fastreg._design.count_outcomes import resolve_cbind
lazy from fastreg._design.instruments import remove_instruments
lazy from fastreg._solvers.contrast_solution import solve_with_contrasts
lazy from fastreg._solvers.fixed_effects.absorbed_problem import FixedEffectProblem
lazy from fastreg._streaming.absorbed_stream import FixedEffectStreamProblem
lazy from fastreg._streaming.map_reduce import FirstPassOptions
lazy from fastreg._streaming.stream_problem import StreamProblem

# The approximate peak number of p x p matrices in a fit on two threads.
N_FIT_MATRICES = 12
# Keeps the warning about a wide design readable.
_MAX_NAMES_IN_WARNING = 20


def open_problem(
    arguments: DataArguments,
    spec: ModelSpec,
    threads: int | None,
    progress: bool,
    n_matrices: int = N_FIT_MATRICES,
) -> Problem:
    """Create the Problem for `arguments`. Raise ValueError if `n_matrices` p x p matrices are too large."""
    if arguments.data is not None:
        arguments = resolve_cbind(arguments, spec)
    # With a penalty, every level of a categorical column gets a column.
    all_levels = spec.penalty.shrinks
    is_gradient_descent = spec.method == "gradient descent"
    # A bound does not commute with a change of basis, and absorbed effects make every column dense anyway.
    may_defer_contrasts = not is_gradient_descent and spec.penalty.bounds is None and arguments.absorb is None
    if is_stream(arguments.X, arguments.data, progress):
        if is_gradient_descent or arguments.has_class_outcome:
            first_pass_options = FirstPassOptions()
        elif spec.family.is_linear:
            is_single_pass = (
                not spec.covariance.is_robust and arguments.absorb is arguments.endogenous is None
            )
            first_pass_options = FirstPassOptions(is_single_pass=is_single_pass)
        else:
            first_pass_options = FirstPassOptions(glm_spec=spec)
        if not first_pass_options.is_single_pass:
            check_repeatable(arguments.X, arguments.data)
        return (StreamProblem if arguments.absorb is None else FixedEffectStreamProblem)(
            arguments,
            first_pass_options,
            n_matrices,
            missing=spec.missing,
            threads=threads,
            intercept=spec.intercept,
            all_levels=all_levels,
            progress=progress,
            may_defer_contrasts=may_defer_contrasts and not arguments.has_class_outcome,
        )
    if arguments.data is None:
        dataset = build_argument_dataset(arguments, spec.missing, spec.intercept, all_levels)
    else:
        with FORMULA_THREADS.set(threads):
            dataset = build_argument_dataset(
                arguments,
                spec.missing,
                spec.intercept,
                all_levels,
                may_defer_contrasts=may_defer_contrasts,
            )
    check_has_target(dataset.table.n_targets)
    # Except by gradient descent or with absorb, a penalised in-memory problem can be solved matrix-free.
    if n_matrices and (is_gradient_descent or not spec.penalty or arguments.absorb is not None):
        check_design_width(dataset.schema, dataset.table.n_rows, n_matrices)
    if arguments.absorb is not None:
        return FixedEffectProblem(dataset, ExecutionContext(threads))
    return InMemoryProblem(dataset, ExecutionContext(threads))


def set_single_target(problem: Problem) -> None:
    """Raise unless there is one target. A `y` of shape (n, 1) then gives results without a target axis."""
    check_single_target(problem.n_targets)
    problem.is_single_target = True


def build_fit(
    solve: Callable[[Problem, ModelSpec, Floats | None], Solution],
    problem: Problem,
    spec: ModelSpec,
    start: Floats | None = None,
) -> Fit:
    """Run `solve`, and warn about aliased and separated columns."""
    spec = spec.bind_data(problem.intercept, problem.has_offset)
    schema = problem.schema
    if schema.design is not None:
        if contrasts := problem.get_deferred_contrasts():
            schema, solve = contrasts.schema, partial(solve_with_contrasts, solve, contrasts)
        assert schema.design is not None
        schema.design.check_custom_contrasts()
        if schema.design.has_instruments:
            schema = remove_instruments(schema)
    try:
        solution = solve(problem, spec, start)
    except NotConvergedError as error:
        raise ConvergenceError(str(error), create_fit(error.solution, spec, schema)) from None
    fit = create_fit(solution, spec, schema)
    if solution.degeneracy is None:
        return fit
    if fit.aliased:
        warn_at_caller(
            f"columns excluded as linear combinations of earlier columns: {_format_names(fit.aliased)}. "
            "Their estimates are NaN",
            CollinearityWarning,
        )
    if fit.separated:
        warn_at_caller(
            "infinite estimates for columns that predict some outcomes perfectly: "
            f"{_format_names(fit.separated)}. The other estimates are their limiting values; "
            f"l2{' or firth' * (spec.family.name == 'binomial')} would give finite estimates",
            SeparationWarning,
        )
    return fit


def _format_names(names: tuple[str, ...]) -> str:
    n_omitted = len(names) - _MAX_NAMES_IN_WARNING
    return ", ".join(names[:_MAX_NAMES_IN_WARNING]) + (f" and {n_omitted} more" if n_omitted > 0 else "")
