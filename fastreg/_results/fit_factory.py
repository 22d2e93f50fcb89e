"""Choose the class of a single fit."""

from fastreg._results.single_fit import Fit
lazy from fastreg._design.schema import Schema
lazy from fastreg._model.solution import Solution
lazy from fastreg._model.specification import ModelSpec
lazy from fastreg._results.multinomial_fit import MultinomialFit


def create_fit(solution: Solution, spec: ModelSpec, schema: Schema) -> Fit:
    """The `spec` of the result holds an estimated theta as a fixed one, which its residuals and effects use."""
    if solution.theta is not None:
        return Fit(solution, spec.bind_theta(solution.theta.value), schema)
    return (MultinomialFit if spec.family.name == "multinomial" else Fit)(solution, spec, schema)
