"""Subsets, intervals, the inflation factor and the files of a scan's result."""

import csv
import pickle
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import fastreg as fr
from fastreg._gwas.text_files import open_text
from fastreg._serialization import gwas_ssf
from fastreg._serialization.decimal_format import format_numbers

from .support import assert_identical_scans, fit_single_variant, simulate_study, write_bed

G, Y, C = simulate_study(1, n_samples=400, n_variants=7)
G[:, 1] = 0
TRAITS = np.c_[Y, G[:, 4] + Y / 100]


@pytest.fixture
def result(tmp_path):
    bed = write_bed(tmp_path, G)
    chromosomes, names = ["chr1", "2", "X", "PAR1", "chrY", "26", "scaffold_7"], ["rs10", *"bcdef", "."]
    lines = [
        f"{code} {name} 0 {j + 5} A GT\n"
        for j, (code, name) in enumerate(zip(chromosomes, names, strict=True))
    ]
    bed.with_suffix(".bim").write_text("".join(lines))
    return fr.scan(bed, TRAITS)


@pytest.mark.parametrize("key", [np.isin(range(7), [2, 4, 6]), slice(2, None, 2), [2, 4, -1]], ids=str)
def test_a_subset_keeps_its_variants(key, result):
    subset = result[key]
    assert np.array_equal(subset.p_values, result.p_values[2::2])
    assert list(subset.variants["id"]) == ["c", "e", "."]
    assert list(subset[1:]["y1"].variant_indices) == [4, 6]
    assert np.array_equal(subset["y1"].coef, result.coef[2::2, 1])
    assert subset["y1"].trait_names == subset["y1"]["y1"].trait_names == ("y1",)


def test_a_mask_of_tests_keeps_the_variants_of_any_trait(result):
    assert list(result[result.p_values < 1e-6].variant_indices) == [0, 4]
    assert np.isnan(result[[]].genomic_inflation).all()


def test_a_subset_of_an_array_scan_keeps_its_labels():
    pytest.importorskip("pandas")
    assert fr.scan(G, Y)[3:5].to_frame()["variant"].tolist() == [3, 4]
    assert fr.scan({"a": G[:, 0], "b": G[:, 2]}, Y)[1:].to_frame()["variant"].tolist() == ["b"]


@pytest.mark.parametrize(
    ("key", "error"),
    [(0, TypeError), ([0.5], TypeError), ([7], IndexError), ([True], IndexError), ("z", KeyError)],
)
def test_an_invalid_index_is_rejected(key, error, result):
    with pytest.raises(error):
        result[key]


def test_intervals_and_inflation_match_their_definitions():
    result = fr.scan(G, TRAITS, covariates=C)
    assert_allclose(
        result.conf_int(0.9)[3, :, 1], fit_single_variant(G[:, 3], TRAITS[:, 1], C).conf_int(0.9)[-1]
    )
    expected = np.nanmedian(stats.chi2.isf(result.p_values, 1), axis=0) / stats.chi2.median(1)
    assert_allclose(result.genomic_inflation, expected)
    assert type(result["y0"].genomic_inflation) is float


@pytest.mark.parametrize("name", ["table.tsv", "table.tsv.gz", "table.tsv.zst"])
def test_summary_statistics_follow_gwas_ssf(name, result, tmp_path, monkeypatch):
    monkeypatch.setattr(gwas_ssf, "_ROWS_PER_CHUNK", 4)
    result["y1"].write_summary_statistics(tmp_path / name)
    with open_text(tmp_path / name) as file:
        columns = {header: cells for header, *cells in zip(*csv.reader(file, delimiter="\t"), strict=True)}
    assert " ".join(list(columns)[:8]) == (
        "chromosome base_pair_location effect_allele other_allele beta standard_error effect_allele_frequency p_value"
    )
    assert columns["chromosome"] == ["1", "23", "23", "24", "25", "scaffold_7"]
    assert [columns[key][0] for key in ("variant_id", "rsid", "n", "id")] == [
        "1_5_GT_A",
        "rs10",
        "400",
        "rs10",
    ]
    assert set(columns["rsid"][1:]) == {"NA"}
    tested = result["y1"][result.status[:, 1] == "ok"]
    assert_allclose(list(map(float, columns["beta"])), tested.coef, rtol=1e-9)
    assert_allclose(list(map(float, columns["standard_error"])), tested.std_errors, rtol=1e-9)
    assert tested.log10_p_values.min() < -400
    assert_allclose([float(Decimal(p).log10()) for p in columns["p_value"]], tested.log10_p_values, atol=1e-9)


@given(st.floats(allow_nan=False, allow_infinity=False), st.integers(-(10**5), 0))
def test_numbers_are_formatted_to_ten_digits(value, exponent):
    (text,) = format_numbers(np.array([value]), np.array([exponent], float))
    assert abs(Decimal(text).scaleb(-exponent) - Decimal(value)) <= abs(Decimal(value)) * Decimal("5.1e-10")


def test_a_failed_write_keeps_the_existing_file(result, tmp_path, monkeypatch):
    path = tmp_path / "table.tsv"
    path.write_text("old")
    with pytest.raises(ValueError, match=r"result\['y0'\]"):
        result.write_summary_statistics(path)
    with pytest.raises(ValueError, match="a scan of an array"):
        fr.scan(G, Y).write_summary_statistics(path)
    monkeypatch.delattr(gwas_ssf, "format_numbers")
    with pytest.raises(NameError):
        result["y0"].write_summary_statistics(path)
    assert path.read_text() == "old"


def test_saved_and_pickled_results_are_identical(result, tmp_path):
    score_result = fr.scan({"a": G[:, 0], "b": G[:, 1]}, Y > 1, family="binomial", test="score", min_mac=1)
    for original in result, result["y1"][3:], result[[]], score_result, fr.scan(G, Y[:, None]):
        original.save(tmp_path / "scan.zip")
        for copy in fr.load(tmp_path / "scan.zip"), pickle.loads(pickle.dumps(original)):
            assert type(copy) is fr.ScanResult
            assert_identical_scans(copy, original)
            np.testing.assert_equal(copy._dump_state(), original._dump_state())
