"""Evaluation of a multinomial fit on new rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from fastreg._engine.linear_operator import apply_inverse_link
from fastreg._engine.reductions import SEPARATION_TOLERANCE
from fastreg._engine.table import Table
from fastreg._model.families import LINEAR
from fastreg._results.prediction import OUTPUT_LINEAR, FitPredictor, UnseenPolicy, check_new_values
from fastreg._utils.array_types import Floats
lazy from fastreg._design.schema import Schema
lazy from fastreg._model.solution import Solution
lazy from fastreg._model.specification import ModelSpec


def list_class_vectors(solution: Solution) -> Floats:
    """A row of coefficients of the shifted columns for each class, then the same for each separating direction."""
    n_columns, n_equations = solution.params.shape
    directions = solution.get_separating_directions().reshape(-1, n_columns, n_equations).mT
    vectors = np.concatenate([solution.get_shifted_coefficients(with_target_shift=False)[None], directions])
    return np.insert(vectors, 0, 0, axis=1).reshape(-1, n_columns)


def build_class_predictor(solution: Solution, spec: ModelSpec, schema: Schema) -> FitPredictor:
    """A linear predictor with an output for each of `list_class_vectors`."""
    coef, n_columns, degeneracy = list_class_vectors(solution).T, len(solution.params), solution.degeneracy
    outputs = replace(
        solution,
        params=coef,
        centered_intercept=coef[0],
        shift=np.append(solution.shift[:n_columns], np.zeros(coef.shape[1])),
        degeneracy=degeneracy and degeneracy._replace(directions=np.empty((0, n_columns))),
    )
    return FitPredictor(outputs, spec._replace(family=LINEAR), schema)


def compute_log_odds(outputs: Floats, n_classes: int) -> Floats:
    """The log-odds of each class after the first. The first direction that changes one makes it infinite."""
    eta, *eta_changes = np.hsplit(outputs, outputs.shape[1] // n_classes)
    for eta_change in reversed(eta_changes):
        eta = np.where(np.abs(eta_change) > SEPARATION_TOLERANCE, np.copysign(np.inf, eta_change), eta)
    return np.ascontiguousarray(eta[:, 1:])


def compute_limit_etas(outputs: Floats, n_classes: int) -> Floats:
    """The eta of each class, or -inf where a separating direction favours another class that remains."""
    eta, *eta_changes = np.hsplit(outputs, outputs.shape[1] // n_classes)
    for eta_change in eta_changes:
        largest = np.where(eta == -np.inf, -np.inf, eta_change).max(axis=1, keepdims=True)
        eta = np.where(eta_change < largest - SEPARATION_TOLERANCE, -np.inf, eta)
    return eta


def compute_probabilities(outputs: Floats, n_classes: int, threads: int | None = None) -> Floats:
    eta = compute_limit_etas(outputs, n_classes)
    probabilities, has_non_finite = apply_inverse_link(eta, 0, True, threads)
    if has_non_finite:
        probabilities[np.isnan(eta).any(axis=1)] = np.nan
    return probabilities


def evaluate_labelled_rows(
    predictor: FitPredictor, X: Any, y: Any, weights: Any, unseen: UnseenPolicy
) -> tuple[Floats, Floats, Floats]:
    """Return the outputs of `predictor`, and each row's class index and weight, with NaN where missing."""
    table = predictor.encode_table(X, y, weights, None, unseen)
    check_new_values(predictor.spec, predictor.schema, table)
    outputs = predictor.compute_output(OUTPUT_LINEAR, Table(table.n_rows, table.parts), unseen)
    columns = Table(table.n_rows, (), table.targets, table.weights).read_dense_rows(0, table.n_rows)
    return outputs, columns[:, 0], columns[:, 1]
