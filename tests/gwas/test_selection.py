"""The selection of columns and of variants, and the parser of text columns."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastreg as fr
from fastreg._gwas import phenotype_reader
from fastreg._gwas.scan_driver import ScanDriver
from fastreg._gwas.text_columns import parse_decimals, split_columns

from .support import assert_scans_agree, convert_to_int8, simulate_study, write_bed, write_table

G, Y, C = simulate_study(1, n_samples=250, n_variants=4)
IDS = [f"s{i}" for i in range(250)]


@pytest.fixture
def bed(tmp_path):
    return write_bed(tmp_path, G)


def test_unselected_columns_are_not_parsed(bed):
    columns = {
        "IID": IDS,
        "typo": ["1.2.3", *Y[1:]],
        "b": C[:, 1],
        "y": Y,
        "empty": ["NA"] * 250,
        "a": C[:, 0],
    }
    for table in columns, write_table(bed.with_name("samples.tsv"), columns):
        for traits in "y", ["y"]:
            result = fr.scan(bed, table, traits=traits, covariates=table, covariate_names=("a", "b"))
            assert_scans_agree(result, fr.scan(G, Y, covariates=C))
        result = fr.scan(bed, table, traits=["y", "b"])
        assert result.trait_names == ("y", "b")
        assert_scans_agree(result, fr.scan(G, np.c_[Y, C[:, 1]]))
    assert_scans_agree(fr.scan(G, {"text": IDS, "y": Y}, traits="y"), fr.scan(G, Y))


def test_a_list_of_covariate_tables_is_joined_by_id(bed):
    tables = [
        write_table(bed.with_name("pcs.eigenvec"), {"#IID": IDS[:5:-1], "PC1": C[:5:-1, 0]}),
        {"IID": IDS, "age": C[:, 1]},
    ]
    assert_scans_agree(fr.scan(bed, Y, covariates=tables), fr.scan(G[6:], Y[6:], covariates=C[6:]))
    assert_scans_agree(
        fr.scan(bed, Y, covariates=tables, covariate_names="age"), fr.scan(G, Y, covariates=C[:, 1])
    )
    records = [{"IID": iid, "age": age} for iid, age in zip(IDS, C[:, 1], strict=True)]
    assert_scans_agree(fr.scan(bed, Y, covariates=records), fr.scan(G, Y, covariates=C[:, 1]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"traits": "heigth"}, "traits lists 'heigth'.*'height'"),
        ({"traits": "IID"}, "no column of data"),
        ({"traits": ["height"] * 2}, "more than once"),
        ({"traits": []}, "no traits"),
        ({"traits": 0}, "must be a column name"),
        ({"covariate_names": "age"}, "covariates, which is None"),
        ({"covariates": [{"IID": IDS, "age": Y}] * 2, "covariate_names": "age"}, "2 tables have"),
        ({"min_maf": 5}, "min_maf must be a fraction from 0 to 0.5, not 5"),
        ({"min_mac": -1}, "min_mac must be"),
        ({"max_missing": np.nan}, "max_missing must be"),
        ({"test": "score"}, "needs family='binomial'"),
        ({"test": "spa"}, "'wald' or 'score'"),
        ({"firth_threshold": 0.01}, "needs test='score'"),
    ],
)
def test_an_invalid_option_is_rejected(options, message, bed):
    with pytest.raises((ValueError, TypeError), match=message):
        fr.scan(bed, {"IID": IDS, "height": Y}, **options)


def test_a_file_of_several_chunks_is_read_and_its_lines_are_counted(bed, monkeypatch):
    monkeypatch.setattr(phenotype_reader, "_CHUNK_CHARACTERS", 10)
    sites = ["7", "8"] * 50 + ["New York", "Oslo", ""] * 50
    path = write_table(bed.with_name("samples.tsv"), {"IID": IDS, "site": sites, "y": Y})
    result = fr.scan(bed, path, traits="y", covariates=path, covariate_names="site")
    assert_scans_agree(result, fr.scan(G, Y, covariates={"site": [site or None for site in sites]}))
    path.write_text(path.read_text() + "\n# comment\nextra\tOslo\t1.2.3")
    with pytest.raises(ValueError, match=r"row 250 contains '1\.2\.3' \(line 254 of"):
        fr.scan(bed, path, traits="y")


def test_decimals_are_correctly_rounded():
    rng = np.random.default_rng(0)
    values = rng.normal(size=20_000) * 10.0 ** rng.integers(-5, 20, 20_000)
    texts = [format(value, style) for value in values.tolist() for style in ("", ".17e", ".6g")]
    texts += [str(2**power + 2 ** (power - 53) + offset) for power in range(53, 60) for offset in (-1, 0, 1)]
    numbers, remaining_rows = parse_decimals("".join(f"{text}\n" for text in texts).encode())
    assert len(remaining_rows) < len(texts) / 10
    assert np.array_equal(
        np.delete(numbers, remaining_rows), np.delete(list(map(float, texts)), remaining_rows)
    )


@given(st.text("0019.eE+- ", max_size=25))
def test_only_valid_decimals_are_parsed(text):
    (number,), remaining_rows = parse_decimals(f"{text}\n".encode())
    assert len(remaining_rows) or number == float(text)


@given(st.text('a\u00e9", \t', max_size=12), st.sampled_from([",", "\t", None]))
def test_cells_are_split_as_numpy_splits_them(text, separator):
    line = f"{text}x\n"
    cells = np.loadtxt([line], object, None, separator, quotechar='"', ndmin=1).tolist()
    columns, bad_index = split_columns([line], separator, len(cells), list(range(len(cells))))
    if "\n" in cells[-1]:
        assert bad_index == 0
    else:
        assert columns == [f"{cell}\n".encode() for cell in cells]


@pytest.mark.parametrize(
    "options", [{}, {"family": "binomial"}, {"family": "binomial", "test": "score"}], ids=str
)
@pytest.mark.parametrize("convert_genotypes", [convert_to_int8, np.asarray])
@pytest.mark.parametrize("limits", [{"min_maf": 0.05}, {"min_mac": 8}, {"max_missing": 0.1}], ids=str)
def test_filters_apply_to_the_samples_of_each_trait(limits, convert_genotypes, options):
    rng = np.random.default_rng(2)
    calls = rng.binomial(2, rng.choice([0, 0.02, 0.05, 0.95, 0.5], 200), (200, 200)).astype(float)
    calls[rng.random(calls.shape) < rng.choice([0, 0.1], 200)] = np.nan
    calls[:, 0], calls[:, 1] = np.nan, np.arange(200) < 20
    traits = 1.0 * (rng.random((200, 2)) < 0.4)
    traits[:100, 1] = np.nan
    result = fr.scan(convert_genotypes(calls), traits, **limits, **options)
    unfiltered = fr.scan(convert_genotypes(calls), traits, **options)
    for k, rows in enumerate([calls, calls[100:]]):
        counts = np.minimum(np.nansum(rows, axis=0), np.nansum(2 - rows, axis=0))
        is_filtered = (
            (counts < limits.get("min_mac", 0))
            | (counts / np.maximum(2 * np.isfinite(rows).sum(axis=0), 1) < limits.get("min_maf", 0))
            | (np.isnan(rows).mean(axis=0) > limits.get("max_missing", 1))
        )
        assert np.array_equal(result.status[:, k], np.where(is_filtered, "filtered", unfiltered.status[:, k]))
        for name in "coef", "std_errors", "p_values":
            expected = np.where(is_filtered, np.nan, getattr(unfiltered, name)[:, k])
            np.testing.assert_array_equal(getattr(result, name)[:, k], expected)
    np.testing.assert_allclose(result.effect_allele_frequency, unfiltered.effect_allele_frequency, rtol=1e-13)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_a_filtered_variant_needs_no_fit(family, monkeypatch):
    monkeypatch.delattr(ScanDriver, "_run_fallback_test")
    singleton = np.arange(250) == 0
    assert fr.scan(singleton, Y > 0, covariates=singleton, family=family, min_mac=2).status[0] == "filtered"


def test_a_haploid_allele_is_counted_once(tmp_path):
    bed = write_bed(tmp_path, np.tile(2.0 * (np.arange(250) < 5), (2, 1)).T)
    bed.with_suffix(".bim").write_text("1 a 0 1 A G\nMT b 0 1 A G\n")
    assert list(fr.scan(bed, Y, min_mac=5).status) == ["ok", "ok"]
    assert list(fr.scan(bed, Y, min_mac=6).status) == ["ok", "filtered"]


@pytest.mark.parametrize("offset", [-0.7, 10])
def test_a_frequency_filter_needs_allele_counts(offset):
    with pytest.raises(ValueError, match="dosages from 0 to 2"):
        fr.scan(G + offset, Y, min_maf=0.01)
