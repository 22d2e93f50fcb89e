"""A .pgen, and a list of filesets, give the tests of the same calls in an array."""

import json
import threading
from compression import zstd

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from tests.reference.make_plink_reference import REFERENCE_PATH, write_study

from .support import (
    assert_identical_scans,
    assert_scans_agree,
    convert_to_dosages,
    simulate_study,
    write_bed,
    write_pgen,
    write_pgen_tables,
    write_table,
)

pgenlib = pytest.importorskip("pgenlib")
OPTIONS = [{}, {"family": "binomial"}, {"family": "binomial", "test": "score"}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("convert_genotypes", [np.asarray, convert_to_dosages])
@pytest.mark.parametrize("n_samples", [97, 4133])
def test_a_pgen_equals_its_array(n_samples, convert_genotypes, options, tmp_path):
    G, y, C = simulate_study(n_samples, n_samples, family="binomial", missing_rate=0.02)
    G = convert_genotypes(G)
    G[:, 1], C[:, 0], y[3] = 0, np.nan_to_num(G[:, 2]), np.nan
    result = fr.scan(write_pgen(tmp_path / "study.pgen", G).with_suffix(""), y, covariates=C, **options)
    assert_scans_agree(result, fr.scan(G, y, covariates=C, **options))
    assert [values[2] for values in result.variants.values()] == ["1", "rs2", 201, "A", "G"]


@pytest.mark.parametrize("options", [OPTIONS[0], OPTIONS[2]], ids=str)
@pytest.mark.parametrize("convert_genotypes", [np.asarray, convert_to_dosages])
def test_bits_do_not_depend_on_the_threads(convert_genotypes, options, tmp_path):
    G, y, C = simulate_study(1, 1100, 4201, family="binomial", missing_rate=0.001)
    pgen = write_pgen(tmp_path / "study.pgen", G := convert_genotypes(G))
    serial, parallel = (fr.scan(pgen, y, covariates=C, threads=threads, **options) for threads in (1, 5))
    assert_identical_scans(parallel, serial)
    assert_scans_agree(serial, fr.scan(G, y, covariates=C, **options))


def test_a_dosage_in_the_second_block_of_the_index_is_used(tmp_path):
    G, y, _ = simulate_study(2, n_samples=20, n_variants=66_000)
    G[:, -1] = convert_to_dosages(G[:, -1])
    assert_allclose(fr.scan(write_pgen(tmp_path / "s.pgen", G), y).coef[-1], np.polyfit(G[:, -1], y, 1)[0])


@pytest.mark.parametrize("is_phased", [False, True])
def test_each_alt_allele_is_tested_against_all_others(is_phased, tmp_path):
    rng, alts, pgen = np.random.default_rng(3), ["A", "A,C,TT", "C", "T,A"], tmp_path / "study.pgen"
    alleles = np.array([rng.integers(alt.count(",") + 2, size=(150, 2)) for alt in alts], np.int32)
    alleles[:, :5] = -9
    with pgenlib.PgenWriter(bytes(pgen), 150, 4, False, 4, hardcall_phase_present=is_phased) as writer:
        for record, alt in zip(alleles, alts, strict=True):
            writer.append_alleles(record.ravel(), is_phased, alt.count(",") + 2)
    write_pgen_tables(pgen, range(150), "1122", alts)
    rows = [(0, 1), (1, 1), (1, 2), (1, 3), (2, 1), (3, 1), (3, 2)]
    G, y = np.array([(alleles[j] == allele).sum(axis=1) for j, allele in rows]).T, rng.normal(size=150)
    result = fr.scan(pgen, y)
    assert_scans_agree(result, fr.scan(G[5:], y[5:]))
    assert list(result.variants["effect_allele"]) == ["A", "A", "C", "TT", "C", "T", "A"]
    assert list(result.variants["id"]) == [f"rs{j}" for j, _ in rows]


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_dosages_on_x_y_and_mt_agree_with_plink2(family, tmp_path):
    write_study(tmp_path)
    expected, samples = json.loads(REFERENCE_PATH.read_text())[family], tmp_path / "samples.tsv"
    result = fr.scan(
        tmp_path / "study.pgen",
        samples,
        traits=family,
        covariates=samples,
        covariate_names="age",
        family=family,
    )
    # PLINK prints six digits, and fits logistic models in float32 to a loose tolerance.
    rtol = 1e-5 if family == "gaussian" else 1e-3
    assert result.n_obs.tolist() == expected["OBS_CT"]
    assert_allclose(result.coef, expected["BETA"], rtol=rtol)
    assert_allclose(result.std_errors, expected["SE"], rtol=rtol)
    assert_allclose(result.log10_p_values, np.log10(expected["P"]), rtol=rtol)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_list_of_filesets_equals_their_concatenation(options, tmp_path):
    G, y, C = simulate_study(4, family="binomial", missing_rate=0.01)
    G[:, 8:] = convert_to_dosages(G[:, 8:])
    ids, chromosomes, sexes = [f"s{i}" for i in range(203)], [*"11112XXXX2Y2"], [1, 2] * 101 + [1]
    paths = [
        write_pgen(tmp_path / f"{j}.pgen", G[:, j : j + 4], None, chromosomes[j : j + 4], sexes)
        for j in (0, 4, 8)
    ]
    expected = fr.scan(
        write_pgen(tmp_path / "all.pgen", G, None, chromosomes, sexes), y, covariates=C, **options
    )
    assert_scans_agree(fr.scan(paths, y, covariates=C, **options), expected)
    paths[0] = write_bed(tmp_path, G[::-1, :4], ids[::-1])
    result = fr.scan(
        paths, {"IID": ids, "y": y}, covariates={"IID": ids, "a": C[:, 0], "b": C[:, 1]}, **options
    )
    assert_scans_agree(result, expected)
    assert list(result.variants["chromosome"]) == chromosomes
    with pytest.raises(ValueError, match="differ in their samples"):
        fr.scan(paths, {"IID": ids, "y": y}, covariates=C, **options)


def test_progress_and_interrupts_span_the_filesets(tmp_path, monkeypatch):
    tqdm = pytest.importorskip("tqdm.auto").tqdm
    G, y, _ = simulate_study(5, n_samples=3000, n_variants=200)
    paths, updates = [write_pgen(tmp_path / f"{k}.pgen", G) for k in range(3)], []

    def record_update(bar, n_tests):
        updates.append((bar.total, n_tests))
        if len(updates) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(tqdm, "update", record_update)
    earlier_threads = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        fr.scan(paths, np.c_[y, -y], progress=True, threads=2)
    assert updates == [(1200, 400)] * 2
    new_threads = set(threading.enumerate()) - earlier_threads
    assert not [thread for thread in new_threads if thread.name.startswith("ThreadPoolExecutor")]


def test_a_compressed_pvar_and_the_tables_of_a_bed_are_found(tmp_path):
    G, y, _ = simulate_study(6)
    pgen = write_pgen(tmp_path / "study.pgen", G)
    (tmp_path / "study.pvar.zst").write_bytes(zstd.compress(pgen.with_suffix(".pvar").read_bytes()))
    pgen.with_suffix(".pvar").unlink()
    assert_scans_agree(fr.scan(pgen, y), fr.scan(G, y))
    for path in pgen.with_suffix(".psam"), tmp_path / "study.pvar.zst":
        path.unlink()
    write_bed(tmp_path, G)
    assert_scans_agree(fr.scan(pgen, y), fr.scan(G, y))


@pytest.mark.parametrize(
    ("suffix", "corrupt_bytes", "message"),
    [
        (".pgen", lambda data: data[:-30], "truncated"),
        (".pgen", lambda data: data[:20], "truncated"),
        (".pgen", lambda data: b"", "not a PLINK 2 .pgen"),
        (".psam", lambda data: data + b"extra\t1\n", "203 samples and 12 variants, but its .psam has 204"),
        (".pvar", lambda data: data + b"1\t5\tv\tA\tG\t.\n", "its .pvar 13"),
    ],
)
def test_a_corrupt_pgen_is_rejected_with_the_cause(suffix, corrupt_bytes, message, tmp_path):
    G, y, _ = simulate_study(7)
    path = write_pgen(tmp_path / "study.pgen", G).with_suffix(suffix)
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        fr.scan(tmp_path / "study.pgen", y)


def test_an_invalid_list_of_filesets_is_rejected(tmp_path):
    G, y, _ = simulate_study(8)
    pgen = write_pgen(tmp_path / "study.pgen", G)
    with pytest.raises(ValueError, match="twice"):
        fr.scan([pgen, pgen.with_suffix("")], y)
    with pytest.raises(FileNotFoundError, match=r"chr2\.bed and no .*chr2\.pgen"):
        fr.scan([pgen, tmp_path / "chr2"], y)
    with pytest.raises(TypeError, match="each item must be a path"):
        fr.scan([pgen, G], y)


def test_the_sex_of_a_psam_is_a_covariate_but_not_a_trait(tmp_path):
    G, y, _ = simulate_study(9, family="binomial")
    pgen, sexes, codes = write_pgen(tmp_path / "study.pgen", G), np.arange(203) % 3, y + 1
    codes[:4] = 0
    psam = write_table(pgen.with_suffix(".psam"), {"#IID": range(203), "SEX": sexes, "case": codes})
    result = fr.scan(pgen, psam, covariates=psam, covariate_names=["SEX"], family="binomial")
    assert result.trait_names == ("case",)
    y, sexes = np.where(codes, y, np.nan), np.where(sexes, sexes, np.nan)
    assert_scans_agree(result, fr.scan(G, y, covariates=sexes, family="binomial"))
    assert set(fr.scan(pgen, G[:, 0], covariates=psam, covariate_names="case").n_obs) == {203}
    assert fr.scan(pgen, psam, traits="SEX").trait_names == ("SEX",)


def test_a_psam_without_fid_is_matched_on_iid(tmp_path):
    G, y, _ = simulate_study(10)
    ids = [f"s{i}" for i in range(203)]
    result = fr.scan(write_pgen(tmp_path / "study.pgen", G), {"FID": ids, "IID": ids, "y": y})
    assert_scans_agree(result, fr.scan(G, y))
