"""PLINK filesets are read exactly, or rejected with the cause."""

import shutil
import subprocess

import numpy as np
import pytest

import fastreg as fr

from .support import assert_scans_agree, simulate_study, write_bed


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
@pytest.mark.parametrize("n_samples", [96, 97, 98, 99, 4133])
def test_a_bed_equals_its_array(n_samples, family, tmp_path):
    G, y, C = simulate_study(n_samples, n_samples, family=family, missing_rate=0.02)
    G[:, 1], C[:, 0] = 0, np.nan_to_num(G[:, 2])
    result = fr.scan(write_bed(tmp_path, G), y, covariates=C, family=family)
    assert_scans_agree(result, fr.scan(G, y, covariates=C, family=family))


def test_a_bed_of_many_blocks_equals_its_array(tmp_path):
    G, y, _ = simulate_study(1, n_samples=50, n_variants=9000, missing_rate=0.01)
    assert_scans_agree(fr.scan(write_bed(tmp_path, G), y, threads=1), fr.scan(G, y))


def test_the_result_includes_the_bim_columns(tmp_path):
    pytest.importorskip("pandas")
    G, y, _ = simulate_study(2, n_variants=2)
    result = fr.scan(str(write_bed(tmp_path, G).with_suffix("")), y)
    expected = {
        "chromosome": ["1", "1"],
        "id": ["rs0", "rs1"],
        "position": [1, 101],
        "effect_allele": ["A", "A"],
        "other_allele": ["G", "G"],
    }
    assert {name: list(values) for name, values in result.variants.items()} == expected
    assert result.to_frame()[list(expected)].to_dict("list") == expected


def drop_first_lines(n_lines):
    return lambda data: b"".join(data.splitlines(keepends=True)[n_lines:])


@pytest.mark.parametrize(
    ("suffix", "corrupt_bytes", "message"),
    [
        (".bed", lambda data: data[:-1], "truncated"),
        (".bed", lambda data: data[:2], "truncated"),
        (".bed", lambda data: data + b"\0", "do not belong together"),
        (".bed", lambda data: b"chr1\t" + data, "not a PLINK 1 .bed"),
        (".bed", lambda data: data[:2] + b"\0" + data[3:], "sample-major"),
        (".bim", drop_first_lines(1), "the .bim should have 12 lines"),
        (".bim", lambda data: data[:-5], "study.bim is malformed"),
        (".bim", lambda data: b"", "study.bim is empty"),
        (".fam", drop_first_lines(8), "the .fam should have 201 to 204 lines"),
        (".fam", drop_first_lines(1), "the .fam lacks a line"),
    ],
)
def test_a_corrupt_fileset_is_rejected_with_the_cause(suffix, corrupt_bytes, message, tmp_path):
    G, y, _ = simulate_study(3)
    bed = write_bed(tmp_path, G)
    bed.with_suffix(suffix).write_bytes(corrupt_bytes(bed.with_suffix(suffix).read_bytes()))
    with pytest.raises(ValueError, match=message):
        fr.scan(bed, {"IID": [f"s{i}" for i in range(len(y))], "y": y})


def test_errors_name_a_missing_file_and_an_unsupported_format(tmp_path):
    G, y, _ = simulate_study(4)
    bed = write_bed(tmp_path, G)
    with pytest.raises(ValueError, match="make-bed"):
        fr.scan(bed.with_suffix(".bim").rename(tmp_path / "study.vcf"), y)
    with pytest.raises(FileNotFoundError, match=r"study\.bim"):
        fr.scan(bed, y)


@pytest.mark.skipif(not shutil.which("plink2"), reason="needs plink2")
@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_estimates_and_p_values_agree_with_plink2(family, tmp_path):
    pandas = pytest.importorskip("pandas")
    G, y, C = simulate_study(5, n_samples=1001, n_variants=50, family=family, missing_rate=0.02)
    bed, ids = write_bed(tmp_path, G), [f"s{i}" for i in range(1001)]
    table = pandas.DataFrame({"#FID": ids, "IID": ids, "y": y + 1, "age": C[:, 0]})
    table["site"] = np.array(["north", "south", "west"])[np.arange(1001) % 3]
    table.loc[:20, "y"] = -9
    for name, columns in {"traits": ["y"], "covariates": ["age", "site"]}.items():
        table[["#FID", "IID", *columns]].sample(990, random_state=len(name)).to_csv(
            tmp_path / name, sep="\t", index=False
        )
    options = "--bfile study --pheno traits --covar covariates --glm hide-covar omit-ref cols=+a1freq,+beta"
    subprocess.run(
        ["plink2", *options.split(), "--memory", "700"], cwd=tmp_path, check=True, capture_output=True
    )
    plink_result = pandas.read_csv(next(tmp_path.glob("*.glm.*")), sep="\t")
    scan_result = fr.scan(
        bed, tmp_path / "traits", covariates=tmp_path / "covariates", family=family
    ).to_frame()
    assert list(scan_result["effect_allele"]) == list(plink_result["A1"])
    assert list(scan_result["n_obs"]) == list(plink_result["OBS_CT"])
    # PLINK prints six digits, and fits logistic models in float32 to a loose tolerance.
    rtol = 1e-5 if family == "gaussian" else 2e-3
    np.testing.assert_allclose(scan_result["effect_allele_frequency"], plink_result["A1_FREQ"], rtol=1e-5)
    np.testing.assert_allclose(scan_result["coef"], plink_result["BETA"], rtol=rtol, atol=rtol / 100)
    np.testing.assert_allclose(scan_result["std_error"], plink_result["SE"], rtol=rtol)
    np.testing.assert_allclose(
        np.log(scan_result["p_value"]), np.log(plink_result["P"]), rtol=rtol, atol=1e-5
    )
