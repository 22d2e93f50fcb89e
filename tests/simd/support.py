"""Helpers that call the kernels through single passes."""

import numpy as np

from fastreg._engine.pass_request import PassSpec
from fastreg._engine.predictor import Predictor
from fastreg._engine.reductions import OutputKind, ReductionKind, SumStatistic
from fastreg._engine.table import Table
from fastreg._engine.table_source import TableSource
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._model.families import Family

EPSILON = 2.0**-52


def run_pass(table, job, size, **options):
    return TableSource(table, ExecutionContext(1)).compute_sums(PassSpec(job, size, **options))


def make_column(value):
    return np.array([float(value)])


def apply_inverse_link(link, eta):
    predictor = Predictor(Family("gaussian", link).code, np.zeros(2), np.array([[0.0, 1.0]]), 1, 0)
    return predictor.predict_table(Table(len(eta), [eta]), OutputKind.MEAN, True)[0]


def compute_row_terms(family, y, eta, weight=None):
    """One row's deviance, score, expected curvature, observed curvature and squared Pearson residual."""
    table = Table(1, [], [make_column(y)], None if weight is None else make_column(weight))
    expected, observed = (
        run_pass(
            table,
            ReductionKind.NEWTON,
            1,
            family=family.code,
            vectors=make_column(eta)[None],
            use_observed_hessian=observed,
        )
        for observed in (False, True)
    )
    return {
        "deviance": expected.totals[SumStatistic.DEVIANCE],
        "score": expected.gradient[0],
        "expected": expected.matrix[0, 0],
        "observed": observed.matrix[0, 0],
        "pearson": expected.totals[SumStatistic.PEARSON],
    }
