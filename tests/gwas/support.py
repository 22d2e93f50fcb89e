"""Simulated studies, PLINK file writers, and reference fits for the scan tests."""

import warnings

import numpy as np
import pytest

import fastreg as fr
from fastreg._gwas.phenotype_reader import PhenotypeFile


def simulate_study(seed, n_samples=203, n_variants=12, family="gaussian", missing_rate=0.0, n_covariates=2):
    """Return genotypes (floats, with NaN for missing calls), a trait and covariates."""
    rng = np.random.default_rng(seed)
    G = rng.binomial(2, rng.uniform(0.2, 0.7, n_variants), (n_samples, n_variants)).astype(float)
    C = rng.standard_normal((n_samples, n_covariates))
    eta = 0.5 * C[:, :2].sum(axis=1) + 0.5 * (G[:, 0] - 1)
    y = (
        eta + rng.standard_normal(n_samples)
        if family == "gaussian"
        else 1.0 * (eta + rng.logistic(size=n_samples) > 0)
    )
    G[rng.random(G.shape) < missing_rate] = np.nan
    return G, y, C * 10 + 50


def convert_to_int8(G, order="F"):
    return np.nan_to_num(G, nan=-127).astype(np.int8, order=order)


def write_bed(output_directory, G, iids=None, fids=None):
    """Write a fileset from the format's definition, and return the path of its .bed."""
    n_samples, n_variants = G.shape
    iids = iids or [f"s{i}" for i in range(n_samples)]
    codes = np.zeros((n_variants, -(-n_samples // 4) * 4), np.uint8)
    codes[:, :n_samples] = np.select([G.T == 2, G.T == 1, G.T == 0], [0, 2, 3], 1)
    packed = (codes.reshape(n_variants, -1, 4) << np.uint8([0, 2, 4, 6])).sum(axis=2, dtype=np.uint8)
    bed = output_directory / "study.bed"
    bed.write_bytes(b"\x6c\x1b\x01" + packed.tobytes())
    samples = zip(fids or iids, iids, strict=True)
    bed.with_suffix(".fam").write_text("".join(f"{fid} {iid} 0 0 0 -9\n" for fid, iid in samples))
    bed.with_suffix(".bim").write_text(
        "".join(f"1\trs{j}\t0\t{100 * j + 1}\tA\tG\n" for j in range(n_variants))
    )
    return bed


def fit_single_variant(g, y, C, family="gaussian", **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return fr.glm(np.c_[C, g], y, family=family, missing="drop", **options)


def assert_within_tolerance(result, index, coef, std_error, family):
    """Check the documented accuracy guarantee for the test at `index`."""
    coef_tolerance, std_error_tolerance, rtol = (
        (1e-10, 1e-8, 1e-9) if family == "gaussian" else (1e-8, 1e-6, 1e-6)
    )
    assert abs(result.coef[index] - coef) <= max(
        coef_tolerance * abs(coef), std_error_tolerance * std_error
    ), (
        index,
        result.coef[index],
        coef,
    )
    np.testing.assert_allclose(result.std_errors[index], std_error, rtol=rtol)


def assert_scans_agree(result, expected):
    assert np.array_equal(result.n_obs, expected.n_obs)
    assert np.array_equal(result.status, expected.status)
    np.testing.assert_allclose(result.t_values, expected.t_values, rtol=1e-8, atol=1e-8)
    np.testing.assert_allclose(result.std_errors, expected.std_errors, rtol=1e-7)
    np.testing.assert_allclose(result.effect_allele_frequency, expected.effect_allele_frequency, rtol=1e-12)


def write_pgen_tables(pgen, iids, chromosomes, alts=None, sexes=None):
    sample_lines = [f"{iid}\t{sex}\n" for iid, sex in zip(iids, sexes or ["NA"] * len(iids), strict=True)]
    pgen.with_suffix(".psam").write_text("#IID\tSEX\n" + "".join(sample_lines))
    variant_lines = [
        f"{chromosome}\t{100 * j + 1}\trs{j}\tG\t{alt}\tnote=two words\n"
        for j, (chromosome, alt) in enumerate(zip(chromosomes, alts or "A" * len(chromosomes), strict=True))
    ]
    header = "##fileformat=PVARv1.0\n#CHROM\tPOS\tID\tREF\tALT\tINFO\n"
    pgen.with_suffix(".pvar").write_text(header + "".join(variant_lines))
    return pgen


def write_pgen(pgen, G, iids=None, chromosomes=None, sexes=None):
    """Write hard calls if `G` has only integers and NaN, and otherwise dosages, which are multiples of 2^-14."""
    pgenlib = pytest.importorskip("pgenlib")
    n_samples, n_variants = G.shape
    calls = np.nan_to_num(G.T, nan=-9).astype(np.float32, order="C")
    has_dosages = bool((calls % 1).any())
    with pgenlib.PgenWriter(bytes(pgen), n_samples, n_variants, False, dosage_present=has_dosages) as writer:
        if has_dosages:
            writer.append_dosages_batch(calls)
        else:
            writer.append_biallelic_batch(calls.astype(np.int8))
    iids = iids or [f"s{i}" for i in range(n_samples)]
    return write_pgen_tables(pgen, iids, chromosomes or "1" * n_variants, sexes=sexes)


def convert_to_dosages(G, seed=0):
    """Move each call by up to a quarter, in steps that a .pgen stores exactly."""
    return np.abs(G - np.random.default_rng(seed).integers(4097, size=G.shape) / 2**14)


def assert_identical_scans(result, expected):
    for name in "coef", "std_errors", "t_values", "n_obs", "effect_allele_frequency", "status":
        np.testing.assert_array_equal(getattr(result, name), getattr(expected, name))


def write_table(path, columns):
    rows = zip(*columns.values(), strict=True)
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in [columns, *rows]))
    return path


def read_text_column(path, name):
    file = PhenotypeFile(path, "covariates", [], False)
    file.select_columns([name])
    return file.get_native_column(file.get_column_position(name))
