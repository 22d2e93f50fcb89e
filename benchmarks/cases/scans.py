"""Scans of .pgen files, and score tests."""

from functools import partial

import numpy as np

import fastreg as fr

from .. import data
from ..harness import Baseline, Case, Comparison
from ..plink_studies import COVARIATE_COUNT, compare_with_plink, write_fileset, write_traits_and_covariates

MIN_SCORE_SPEED_UP = 20


def compare_score_scan(case_rate: float, sample_count: int, variant_count: int) -> Comparison:
    genotypes = write_fileset("bed", 0, sample_count, variant_count)
    X, latent = data.make_problem(sample_count, COVARIATE_COUNT)
    latent = latent / latent.std() + np.random.default_rng(0).logistic(size=sample_count)
    traits, covariates = write_traits_and_covariates(X, 1 * (latent > np.quantile(latent, 1 - case_rate)))
    run_scan = partial(fr.scan, genotypes, traits, covariates=covariates, family="binomial")
    return Comparison(
        lambda: run_scan(test="score").p_values,
        baseline=Baseline("the Wald scan", lambda: run_scan().p_values, 1 / MIN_SCORE_SPEED_UP),
    )


CASES = [
    Case("score", "`scan`, score test, balanced", 20_000, 20_000, partial(compare_score_scan, 0.5)),
    Case("score-rare", "`scan`, score test, 1% cases", 20_000, 20_000, partial(compare_score_scan, 0.01)),
    Case(
        "pgen",
        "`scan`, linear, `.pgen`",
        20_000,
        20_000,
        partial(compare_with_plink, "pgen", "gaussian", 0),
        target=2,
    ),
    Case(
        "pgen-dosages",
        "`scan`, linear, `.pgen` dosages",
        20_000,
        5_000,
        partial(compare_with_plink, "dosages", "gaussian", 0),
        target=2,
    ),
]
