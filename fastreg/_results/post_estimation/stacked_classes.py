"""A multinomial fit as one vector of coefficients, named ``"class:name"``, for the Wald tests."""

from dataclasses import replace

import numpy as np

from fastreg._design.schema import Schema
from fastreg._model.solution import Degeneracy
from fastreg._results.axis_names import list_axis_names
from fastreg._results.fit_statistics import FitStatistics
from fastreg._results.name_lookup import NameLookup, Term, build_name_lookup


def qualify_names(fit: FitStatistics) -> tuple[str, ...]:
    """The name of each entry of ``fit.params.T.ravel()``."""
    return tuple(f"{label}:{name}" for label in list_axis_names(fit._schema) for name in fit.names)


class StackedClasses(FitStatistics):
    """A fit without an intercept or a shift, whose columns are the raw parameters of one class after the other."""

    __slots__ = ("class_fit",)

    def __init__(self, fit: FitStatistics) -> None:
        self.class_fit, solution = fit, fit._solution

        def stack(values: np.ndarray) -> np.ndarray:
            return np.insert(values[fit._params_slice].T.ravel(), 0, 0)

        factor = np.nan_to_num(np.insert(fit._unshifted_inverse_factor, 0, 0, axis=0))
        degeneracy, n_equations = solution.degeneracy, len(list_axis_names(fit._schema))
        if degeneracy is not None:
            dependencies = degeneracy.dependencies * (np.arange(len(solution.params)) > 0)
            degeneracy = Degeneracy(
                stack(np.repeat(degeneracy.aliased[:, None], n_equations, axis=1)),
                np.insert(np.kron(np.eye(n_equations), dependencies[:, fit._params_slice]), 0, 0, axis=1),
                np.empty((0, len(factor))),
                stack(np.broadcast_to(degeneracy.limits.T, solution.params.T.shape).T),
            )
        stacked = replace(
            solution,
            params=stack(solution.params),
            centered_intercept=0.0,
            shift=np.zeros(len(factor) + 1),
            inverse_cholesky_factor=factor,
            intercept_factor_row=factor[0],
            unscaled_std_errors=stack(np.asarray(solution.unscaled_std_errors)),
            degeneracy=degeneracy,
        )
        names = qualify_names(fit)
        super().__init__(
            stacked, fit._spec._replace(intercept=False), Schema(len(names), names, fit.target_names)
        )


@build_name_lookup.register
def _build_class_lookup(fit: StackedClasses) -> NameLookup:
    """A name without a class stands for its coefficients in every class."""
    lookup, labels = build_name_lookup(fit.class_fit), list_axis_names(fit.class_fit._schema)
    starts = range(0, len(fit.names), len(lookup.names))

    def repeat_positions(positions: list[int]) -> list[int]:
        return [start + j for start in starts for j in positions]

    terms = [Term(term.name, term.variables, repeat_positions(term.positions)) for term in lookup.terms]
    stacked = NameLookup(fit.names, terms)
    for name, positions in lookup.positions_by_name.items():
        stacked.positions_by_name.setdefault(name, repeat_positions(positions))
        for label, start in zip(labels, starts, strict=True):
            stacked.positions_by_name.setdefault(f"{label}:{name}", [start + j for j in positions])
    return stacked


def stack_classes(fit: FitStatistics) -> FitStatistics:
    """`fit` with one vector of coefficients."""
    return StackedClasses(fit) if fit.family == "multinomial" else fit
