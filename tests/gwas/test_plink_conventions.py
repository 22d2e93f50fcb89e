"""Scans follow PLINK 2's conventions, checked against NumPy fits."""

import gzip
import warnings
from compression import zstd

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from tests.support import oracles

from .support import convert_to_int8, read_text_column, simulate_study, write_bed

N_SAMPLES = 121
G, Y, C = simulate_study(21, N_SAMPLES, n_variants=3)
IDS = [f"s{i}" for i in range(N_SAMPLES)]
parametrize_families = pytest.mark.parametrize("family", ["gaussian", "binomial"])


@pytest.fixture
def bed(tmp_path):
    return write_bed(tmp_path, G)


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def write_fam(bed, sexes, phenotypes=("-9",) * N_SAMPLES, header=()):
    rows = zip(IDS, sexes, phenotypes, strict=True)
    return write_lines(
        bed.with_suffix(".fam"), [*header, *(f"{id} {id} 0 0 {sex} {y}" for id, sex, y in rows)]
    )


def write_column(bed, values):
    rows = zip(IDS, values, strict=True)
    return write_lines(bed.with_name("column.txt"), ["IID c", "", *(f"{id} {value}" for id, value in rows)])


def assert_matches_reference(result, index, X, y, family):
    """The last column of `X` is the variant, and rows with a NaN are left out."""
    is_complete = ~np.isnan(np.c_[X, y]).any(axis=1)
    X, y = X[is_complete], y[is_complete]
    if family == "binomial":
        fit = oracles.fit_glm(X, y)
        expected = fit.params[-1], fit.std_errors[-1]
    else:
        X = np.c_[np.ones(len(y)), X]
        params, (rss,), *_ = np.linalg.lstsq(X, y)
        expected = params[-1], np.sqrt(rss / (len(y) - len(params)) * np.linalg.inv(X.T @ X)[-1, -1])
    assert (result.status[index], result.n_obs[index]) == ("ok", len(y))
    assert_allclose([result.coef[index], result.std_errors[index]], expected, rtol=1e-6)


@parametrize_families
@pytest.mark.parametrize("sex_codes", ["12", "120", "MfU", "10", "0"])
def test_sex_chromosomes_and_mitochondria_match_reference_fits(family, sex_codes, tmp_path):
    chromosomes = ["1", "X", "chrX", "Y", "2", "23", "24", "XY", "PAR1", "MT", "chrM", "26"]
    calls, y, covariates = simulate_study(3, N_SAMPLES, len(chromosomes), family, 0.02, n_covariates=1)
    sexes = np.random.default_rng(0).choice(list(sex_codes), N_SAMPLES)
    is_male, is_female = np.isin(sexes, ["1", "M"]), np.isin(sexes, ["2", "f"])
    bed = write_bed(tmp_path, calls)
    write_fam(bed, sexes)
    write_lines(bed.with_suffix(".bim"), [f"{code} v{j} 0 1 A G" for j, code in enumerate(chromosomes)])
    # The second trait is measured in no female, so its tests of X need no covariate of sex.
    traits = np.c_[y, np.where(is_female, np.nan, y)]
    result = fr.scan(bed, traits, covariates=covariates, family=family)
    for j, code in enumerate(chromosomes):
        for k, trait in enumerate(traits.T):
            X = np.c_[covariates, calls[:, j] / (2 if code in ("Y", "24", "MT", "chrM", "26") else 1)]
            if code in ("Y", "24"):
                X[is_female] = np.nan
            if code in ("X", "chrX", "23") and is_female.any() and k == 0:
                X = np.c_[np.where(is_male | is_female, is_male, np.nan), X]
            assert_matches_reference(result, (j, k), X, trait, family)


@parametrize_families
def test_sex_may_also_be_a_covariate_and_y_may_have_no_samples(family, bed):
    sexes, y = 1 + np.arange(N_SAMPLES) % 2, 1.0 * (Y > 0)
    write_fam(bed, sexes)
    write_lines(bed.with_suffix(".bim"), ["X a 0 1 A G", "Y b 0 1 A G", "Y c 0 1 A G"])
    result = fr.scan(bed, np.c_[y, np.where(sexes == 2, y, np.nan)], covariates=sexes, family=family)
    assert_matches_reference(result, (0, 0), np.c_[sexes, G[:, 0]], y, family)
    assert_matches_reference(result, (1, 0), G[sexes == 1, 1:2] / 2, y[sexes == 1], family)
    assert (result.status[1, 1], result.n_obs[1, 1]) == ("too_few_rows", 0)


@pytest.mark.parametrize(
    ("suffix", "header", "line_format"),
    [
        (".fam", [], "f s{i} 0 0 1"),
        (".fam", [], "f s{i} 0 0 1 -9 1.5"),
        (".fam", ["# comment", ""], "f s{i} 0 0 male -9"),
        (".fam", ["#FID IID PAT MAT SEX PHENO1"], "f s{i} 0 0 1 -9"),
        (".fam", ["fid iid father mother gender trait"], "f s{i} 0 0 1 -9"),
        (".fam", ["#IID SEX"], "s{i} 1"),
        (".bim", [], "1 rs{i} 1e+05 A G"),
        (".bim", [], "1 rs{i} 0.5 100000 A G extra"),
        (".bim", ["##source=x", "#CHROM POS ID REF ALT"], "1 100000 rs{i} G A"),
    ],
)
def test_each_table_layout_is_read(suffix, header, line_format, bed):
    n_lines = N_SAMPLES if suffix == ".fam" else 3
    write_lines(bed.with_suffix(suffix), [*header, *(line_format.format(i=i) for i in range(n_lines))])
    result = fr.scan(bed, {"IID": IDS, "y": Y})
    assert_matches_reference(result, 2, G[:, 2:], Y, "gaussian")
    expected = ["1", "rs2", 100000 if suffix == ".bim" else 201, "A", "G"]
    assert [values[2] for values in result.variants.values()] == expected


@pytest.mark.parametrize("header", ["V1 V2 V3 V4 V5 V6", "0 1 2 3 4 5", "family id father mother sex trait"])
def test_unrecognized_fam_header_is_rejected(header, bed):
    write_fam(bed, "1" * N_SAMPLES, header=[header])
    with pytest.raises(ValueError, match="not a sample"):
        fr.scan(bed, {"IID": IDS, "y": Y})


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["# comment", "1 a 0 1 A G", "", "1 b 0 x A G", "1 c 0 3 A G"], "line 4 is '1 b 0 x A G'"),
        (["1 a 0 1 A G", "1 b 2 A G", "1 c 0 3 A G"], "line 2 is"),
        (["1 a 1 A G", "1 b 0 2 A G", "1 c 0 3 A G"], "line 2 is"),
        (["1 a 0 1 A G", "1 b 0 2.5 A G", "1 c 0 3 A G"], "variant 'b' is 2.5"),
        (["#CHROM POS ID REF", "1 1 a A"], "no column named ALT"),
    ],
)
def test_bim_error_names_the_faulty_line(lines, message, bed):
    write_lines(bed.with_suffix(".bim"), lines)
    with pytest.raises(ValueError, match=message):
        fr.scan(bed, Y)


@pytest.mark.parametrize(("ending", "compress"), [(".gz", gzip.compress), (".zst", zstd.compress)])
def test_compressed_files_are_read(ending, compress, bed):
    for path in write_column(bed, Y), write_fam(bed, "1" * N_SAMPLES, Y), bed.with_suffix(".bim"):
        path.with_name(path.name + ending).write_bytes(compress(path.read_bytes()))
        path.unlink()
    for name in "column.txt", "study.fam":
        assert_matches_reference(fr.scan(bed, bed.with_name(name + ending)), 0, G[:, :1], Y, "gaussian")


@parametrize_families
@pytest.mark.parametrize("header", [[], ["#FID IID PAT MAT SEX PHENO1"], ["FID IID PID MID gender trait"]])
def test_zero_is_missing_in_a_case_control_fam(family, header, bed):
    codes = np.where(np.arange(N_SAMPLES) % 7, 1 + (Y > 0), 0)
    result = fr.scan(bed, write_fam(bed, "1" * N_SAMPLES, codes, header), family=family)
    assert_matches_reference(result, 0, G[:, :1], np.where(codes, codes - 1, np.nan), family)


def test_zero_is_a_value_in_a_quantitative_fam(bed):
    counts = np.arange(N_SAMPLES) % 4
    assert_matches_reference(
        fr.scan(bed, write_fam(bed, "1" * N_SAMPLES, counts)), 0, G[:, :1], counts, "gaussian"
    )


def test_only_uppercase_none_among_words_is_a_missing_category(bed):
    levels = ["none", "Null", "-", ".", "N/A", "1_2", "0xA"]
    path = write_lines(bed.with_name("c.txt"), ["IID c", *(f"s {text}" for text in [*levels, "NONE", "NA"])])
    assert read_text_column(path, "c").tolist() == [*levels, None, None]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *((text, f"row 7 contains '{text}'") for text in ["1_2", "0xA", "\uff11\uff12", "\u0661"]),
        ('"1.5', "unclosed quote in row 7"),
        ("1 2", "row 7 has 3"),
    ],
)
def test_phenotype_error_names_the_faulty_cell(text, message, bed):
    with pytest.raises(ValueError, match=rf"{message}.*line 10 of the file"):
        fr.scan(bed, write_column(bed, ["NA", *Y[1:7], text, *Y[8:]]))


@pytest.mark.parametrize("label", ["north", "North."])
def test_labels_that_differ_in_case_or_a_period_are_reported(label, bed):
    with pytest.warns(UserWarning, match=f"separate categories '{label}' and 'North'"):
        fr.scan(bed, Y, covariates=write_column(bed, [label, *["North", "South"] * 60]))


def test_stray_two_in_a_binary_trait_is_named(bed):
    codes = np.where(np.arange(N_SAMPLES) == 50, 2, Y > 0)
    with pytest.raises(ValueError, match="sample 's50' has 2"):
        fr.scan(bed, write_column(bed, codes), family="binomial")


def test_many_unmatched_ids_are_reported(bed):
    with pytest.warns(UserWarning, match="only 30 of the 121 .* 'S30' and the .fam's 's30'") as records:
        fr.scan(bed, {"IID": IDS[:30] + [id.upper() for id in IDS[30:]], "y": Y})
    assert records[0].filename == __file__


def test_scan_does_not_modify_warning_filters(bed, monkeypatch):
    trait_path = write_column(bed, Y)
    fr.scan(bed, trait_path)
    with monkeypatch.context() as patch:
        patch.delattr(warnings, "catch_warnings")
        fr.scan(bed, trait_path)


@parametrize_families
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("dtype", "code"), [("i1", -9), ("i1", -1), ("i2", -127), ("f4", -1), ("f8", -9)])
def test_negative_code_is_not_a_dosage(family, order, dtype, code):
    calls, y = G.astype(dtype, order=order), 1.0 * (Y > 0)
    calls[-1, 2] = code
    with pytest.raises(ValueError, match=f"negative code {code} in row 120 of column 2"):
        fr.scan(calls, y, family=family)
    result = fr.scan(np.ma.masked_less(calls, 0), y, family=family)
    assert_matches_reference(result, 2, G[:-1, 2:], y[:-1], family)


def test_missing_int8_call_stays_missing_beside_float_columns():
    calls = G.copy()
    calls[0, 0] = np.nan
    result = fr.scan({"a": convert_to_int8(calls[:, 0]), "b": calls[:, 1]}, Y)
    assert_matches_reference(result, 0, calls[:, :1], Y, "gaussian")


def test_centered_dosages_are_accepted():
    assert_allclose(fr.scan(G - [1, 0.7, 1], Y).t_values, fr.scan(G, Y).t_values, rtol=1e-9)


@pytest.mark.parametrize("missing_rate", [0, 0.05])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_trait_that_the_covariates_explain_has_no_test(missing_rate, dtype):
    calls, y, covariates = simulate_study(4, missing_rate=missing_rate)
    traits = np.c_[covariates[:, 0], covariates @ [0.3, -1.7] + 0.1, np.full(len(y), 0.1), y].astype(dtype)
    result = fr.scan(convert_to_int8(calls), traits, covariates=covariates)
    assert (result.status[:, :3] == "perfect_fit").all()
    assert np.isnan([result.std_errors[:, :3], result.p_values[:, :3]]).all()
    assert_matches_reference(
        result, (1, 3), np.c_[covariates, calls[:, 1]], traits[:, 3].astype(float), "gaussian"
    )


def test_perfect_fit_of_one_variant_has_no_test():
    calls, y = G.copy(), 0.3 * G[:, 0] + C[:, 0]
    result = fr.scan(calls, y, covariates=C)
    assert list(result.status) == ["perfect_fit", "ok", "ok"]
    assert_allclose(result.coef[0], 0.3)
    # The only sample that the covariates do not explain has no call of variant 1.
    y, calls[0, 1] = C[:, 0] + (np.arange(N_SAMPLES) == 0), np.nan
    assert list(fr.scan(calls, y, covariates=C).status) == ["ok", "perfect_fit", "ok"]


def test_binary_trait_that_is_also_a_covariate_has_no_test():
    result = fr.scan(G, Y > 0, covariates=np.c_[C, Y > 0], family="binomial")
    assert set(result.status) == {"separated"}
    assert np.isnan([result.coef, result.p_values]).all()
    assert set(result.n_obs) == {N_SAMPLES}
