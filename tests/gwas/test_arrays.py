"""Every genotype dtype and layout gives the same scan, and errors name the invalid argument."""

import _thread
import pickle
import threading

import numpy as np
import pytest

import fastreg as fr

from .support import assert_scans_agree, convert_to_int8, simulate_study

GENOTYPE_CONVERTERS = {
    "int8 variant-major": convert_to_int8,
    "int8 sample-major": lambda G: convert_to_int8(G, "C"),
    "int8 strided": lambda G: np.repeat(np.repeat(convert_to_int8(G), 2, 0), 2, 1)[::2, ::2],
    "int8 reversed": lambda G: convert_to_int8(G[:, ::-1])[:, ::-1],
    "float32": lambda G: G.astype(np.float32),
    "float16": lambda G: G.astype(np.float16, order="F"),
    "big-endian": lambda G: G.astype(">f8"),
    "masked": lambda G: np.ma.MaskedArray(np.nan_to_num(G, nan=1).astype(np.uint8), np.isnan(G)),
    "lists": lambda G: G.tolist(),
    "pandas": lambda G: pytest.importorskip("pandas").DataFrame(G).astype("Int8"),
    "polars": lambda G: pytest.importorskip("polars").DataFrame(G, nan_to_null=True),
}


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
@pytest.mark.parametrize("input_format", GENOTYPE_CONVERTERS)
def test_every_genotype_format_gives_the_same_result(input_format, family):
    G, y, C = simulate_study(1, family=family, missing_rate=0.01)
    assert_scans_agree(
        fr.scan(GENOTYPE_CONVERTERS[input_format](G), y, covariates=C, family=family),
        fr.scan(G, y, covariates=C, family=family),
    )


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("dtype", "special_value"), [("u1", 129), ("i1", 3), ("i8", 9), ("?", 1)])
def test_positive_values_above_two_are_dosages(dtype, special_value, order):
    G, y, _ = simulate_study(2)
    G[-1, -1] = special_value
    G = G.astype(dtype, order=order)
    assert_scans_agree(fr.scan(G, y), fr.scan(G.astype(float), y))


def test_a_read_only_memmap_is_scanned_in_place(tmp_path):
    G, y, _ = simulate_study(3, missing_rate=0.02)
    np.save(tmp_path / "G.npy", convert_to_int8(G))
    assert_scans_agree(fr.scan(np.load(tmp_path / "G.npy", mmap_mode="r"), y), fr.scan(G, y))


def test_text_covariates_become_indicators():
    G, y, C = simulate_study(4)
    site = np.arange(len(y)) % 3
    table = {"age": C[:, 0], "site": np.array(["a", "b", "c"], object)[site]}
    table["site"][0] = None
    coded = np.c_[C[:, 0], site == 1, site == 2]
    coded[0] = np.nan
    assert_scans_agree(fr.scan(G, y, covariates=table), fr.scan(G, y, covariates=coded))


def test_one_variant_and_zero_variants():
    G, y, _ = simulate_study(5)
    assert_scans_agree(fr.scan(G[:, 0], y), fr.scan(G[:, :1], y))
    assert fr.scan(G[:, :0], y).p_values.shape == (0,)


def test_the_result_is_read_only_picklable_and_converts_to_a_dataframe():
    pandas = pytest.importorskip("pandas")
    G, y, _ = simulate_study(6, n_variants=3)
    result = fr.scan(pandas.DataFrame(G, columns=list("abc")), pandas.DataFrame({"u": y, "v": -y}))
    with pytest.raises(ValueError, match="read-only"):
        result.coef[0] = 0
    frame = pickle.loads(pickle.dumps(result)).to_frame()
    assert result.variants is None
    assert list(frame["trait"] + frame["variant"]) == ["ua", "ub", "uc", "va", "vb", "vc"]
    assert np.array_equal(frame["coef"], result.coef.T.ravel())


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
@pytest.mark.parametrize("argument", ["G", "y", "covariates"])
def test_infinity_is_rejected_with_its_row_and_column(argument, family):
    G, y, C = simulate_study(7, family=family)
    {"G": G[:, 4], "y": y, "covariates": C[:, 1]}[argument][17] = np.inf
    location = {"G": "G .*column 4", "y": "y", "covariates": "covariates column 'x1'"}[argument]
    with pytest.raises(ValueError, match=f"^{location} .*row 17"):
        fr.scan(G, y, covariates=C, family=family)


def test_invalid_arguments_are_rejected():
    G, y, _ = simulate_study(8)
    for error, message, overrides in [
        (ValueError, "y has 203 rows, but G has 12; G must have a row for each sample", {"G": G.T}),
        (ValueError, "covariates has 5 rows", {"covariates": y[:5]}),
        (ValueError, "family must be 'gaussian' or 'binomial'", {"family": "poisson"}),
        (ValueError, "between 0 and 1 .*row 0 has 2", {"family": "binomial", "y": np.full(203, 2)}),
        (ValueError, "no samples to test", {"y": y * np.nan}),
        (ValueError, "has sample IDs", {"y": {"IID": np.arange(203), "y": y}}),
        (ValueError, "leave it out if it is an ID", {"covariates": {"name": [f"s{i}" for i in range(203)]}}),
        (ValueError, "threads", {"threads": 0}),
        (TypeError, "file only where G is a .bed", {"y": "traits.txt"}),
        (TypeError, "G must hold real numbers", {"G": G.astype(complex)}),
    ]:
        with pytest.raises(error, match=message):
            fr.scan(**{"G": G, "y": y} | overrides)


def test_pandas_indexes_that_differ_are_rejected():
    pandas = pytest.importorskip("pandas")
    G, y, C = simulate_study(9)
    with pytest.raises(ValueError, match="index of covariates differs"):
        fr.scan(G, pandas.Series(y), covariates=pandas.DataFrame(C)[::-1])


def test_the_progress_bar_counts_every_test(capsys):
    pytest.importorskip("tqdm")
    G, y, _ = simulate_study(10, n_variants=60)
    fr.scan(G, np.c_[y, y], progress=True)
    assert "120/120" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_keyboard_interrupt_cancels_a_scan_and_the_next_scan_succeeds(family):
    G, y, _ = simulate_study(11, n_samples=50_000, n_variants=1, family=family)
    timer = threading.Timer(0.1, _thread.interrupt_main)
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            fr.scan(np.broadcast_to(G, (50_000, 1_000_000)), y, family=family)
    finally:
        timer.cancel()
    assert fr.scan(G, y, family=family).status[0] == "ok"
