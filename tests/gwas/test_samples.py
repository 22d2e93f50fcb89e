"""Tables and text files are matched to the .fam by ID."""

import numpy as np
import pytest

import fastreg as fr

from .support import assert_scans_agree, read_text_column, simulate_study, write_bed

N_SAMPLES = 120
G, Y, C = simulate_study(1, N_SAMPLES, n_variants=4)
IDS = [f"{i:03}" for i in range(N_SAMPLES)]
LISTED_ROWS = np.random.default_rng(0).permutation(N_SAMPLES)[:110]
Y_IN_FAM_ORDER = np.where(np.isin(np.arange(N_SAMPLES), LISTED_ROWS), Y, np.nan)


@pytest.fixture
def bed(tmp_path):
    return write_bed(tmp_path, G, IDS)


def format_trait_file(header="FID IID y", row="{id} {id} {y}", end="\n"):
    lines = [row.format(id=IDS[i], y=Y[i], i=i) for i in LISTED_ROWS]
    return end.join([header, *lines, ""])


def write_text_file(bed, content, name="traits.txt"):
    path = bed.with_name(name)
    path.write_bytes(content.encode())
    return path


@pytest.mark.parametrize(
    "content",
    [
        format_trait_file(),
        format_trait_file("#FID\tIID\ty", "{id}\t{id}\t{y}", "\r\n"),
        format_trait_file("#IID y", "  {id}    {y} ", "\r"),
        format_trait_file("FID\tIID\ty", "{id} {id}\t\t{y}"),
        format_trait_file("\ufeffy,iid", "{y}, {id}") + ",\n\n",
        format_trait_file('"","IID","body height"', '"{i}","{id}",{y}'),
        format_trait_file('"FID" "IID" "y"', '"{id}" "{id}" {y}'),
        format_trait_file("Heights, second visit\n\nIID;y;", "{id};{y};"),
        format_trait_file("#IID\tPAT\tMAT\ty", "{id}\t0\t0\t{y}") + "unknown_id\t0\t0\t1\n",
        format_trait_file(""),
    ],
    ids=lambda content: repr(content[:24]),
)
def test_common_delimiters_headers_and_line_endings_are_parsed(content, bed):
    assert_scans_agree(fr.scan(bed, write_text_file(bed, content)), fr.scan(G, Y_IN_FAM_ORDER))


@pytest.mark.parametrize("marker", ["NA", "nan", "-9", "-9.0", "", ".", "#N/A"])
def test_each_missing_value_marker_is_recognized(marker, bed):
    missing_lines = "".join(f"{id},{marker}\n" for i, id in enumerate(IDS) if i not in LISTED_ROWS)
    assert_scans_agree(
        fr.scan(bed, write_text_file(bed, format_trait_file("IID,y", "{id},{y}") + missing_lines)),
        fr.scan(G, Y_IN_FAM_ORDER),
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("9007199254740993", 2.0**53),
        ("0.1000000000000000055511151231257827021181583404541015625", 0.1),
        ("4.9e-324", 5e-324),
        ("1e999", np.inf),
        ("-0", -0.0),
        ("+.5E1", 5.0),
        (" 2. ", 2.0),
        ("TRUE", 1.0),
        ("false", 0.0),
        ("None", np.nan),
    ],
)
def test_each_numeric_notation_is_correctly_rounded(text, expected, bed):
    path = write_text_file(bed, f"IID,y\na,1.5\nb,{text}\nc,NA\n")
    assert read_text_column(path, "y").tobytes() == np.array([1.5, expected, np.nan]).tobytes()


def test_labels_that_end_in_a_digit_are_categories(bed):
    path = write_text_file(bed, "IID,site\na,caf\u00e91\nb,cafe\u03011\nc,-9\nd,7\ne,NA\n")
    labels = read_text_column(path, "site")
    assert labels.tolist() == ["caf\u00e91", "caf\u00e91", None, "7", None]


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
@pytest.mark.parametrize("id_type", [str, int, float])
def test_shuffled_tables_are_matched(library, id_type, bed):
    module = pytest.importorskip(library)
    create_table = module.table if library == "pyarrow" else module.DataFrame
    traits = create_table({"IID": [id_type(IDS[i]) for i in LISTED_ROWS], "y": Y[LISTED_ROWS]})
    covariates = create_table({"FID": IDS[::-1], "IID": IDS[::-1], "age": C[::-1, 0]})
    assert_scans_agree(
        fr.scan(bed, traits, covariates=covariates), fr.scan(G, Y_IN_FAM_ORDER, covariates=C[:, 0])
    )


def test_a_pandas_index_is_matched_if_named_and_otherwise_rejected(bed):
    series = pytest.importorskip("pandas").Series(Y, IDS).iloc[LISTED_ROWS]
    assert_scans_agree(fr.scan(bed, series.rename_axis("IID")), fr.scan(G, Y_IN_FAM_ORDER))
    with pytest.raises(ValueError, match="name the index IID"):
        fr.scan(bed, series)


def test_text_covariates_and_their_missing_values(bed):
    site = np.arange(N_SAMPLES) % 4
    names = ["New York", "Oslo", "Lima", "NA"]
    lines = [f"{IDS[i]}\t{names[site[i]]}\t{C[i, 0]}\n" for i in reversed(range(N_SAMPLES))]
    coded = np.c_[site == 1, site == 2, np.where(site == 3, np.nan, C[:, 0])]
    result = fr.scan(bed, Y, covariates=write_text_file(bed, "IID\tsite\tage\n" + "".join(lines)))
    assert_scans_agree(result, fr.scan(G, Y, covariates=coded))


def test_a_binary_trait_may_be_coded_one_and_two(bed):
    case = np.where(np.arange(N_SAMPLES) < 5, np.nan, Y > 0)
    expected = fr.scan(G, case, family="binomial")
    for coded in (case, case + 1):
        assert_scans_agree(
            fr.scan(bed, {"IID": IDS, "y": np.nan_to_num(coded, nan=-9)}, family="binomial"), expected
        )
    with pytest.raises(ValueError, match=r"coded 1/2.*sample '000' has 0"):
        fr.scan(bed, {"IID": IDS, "y": np.nan_to_num(case + 1)}, family="binomial")


def test_the_fam_can_supply_the_trait(bed):
    fam = write_text_file(
        bed, "".join(f"{id} {id} 0 0 1 {y}\n" for id, y in zip(IDS, Y, strict=True)), "study.fam"
    )
    assert_scans_agree(fr.scan(bed, fam), fr.scan(G, Y))


def test_fids_distinguish_equal_iids(tmp_path):
    fids, iids = [f"f{i // 2}" for i in range(N_SAMPLES)], ["1", "2"] * (N_SAMPLES // 2)
    bed = write_bed(tmp_path, G, iids, fids)
    assert_scans_agree(fr.scan(bed, {"FID": fids[::-1], "IID": iids[::-1], "y": Y[::-1]}), fr.scan(G, Y))
    with pytest.raises(ValueError, match=r"duplicate in the \.fam"):
        fr.scan(bed, {"IID": ["1", "2"], "y": [0.5, 1.5]})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_trait_file("sample y", "{id} {y}"), "no column named IID"),
        (format_trait_file("family person y"), "no column named IID"),
        (
            format_trait_file() + f"{IDS[LISTED_ROWS[3]]} {IDS[LISTED_ROWS[3]]} 1\n",
            "duplicate ID .* rows 3 and 110",
        ),
        (format_trait_file(row="0 s{id} {y}"), "no sample ID .* matches"),
        (format_trait_file(row="{i} {i} {y}"), "leading zeros"),
        (format_trait_file() + "a b\n", "3 columns, but row 110 has 2"),
        (format_trait_file("FID IID y z"), "4 columns, but row 0 has 3"),
        (format_trait_file() + "a b 1.2.3\n", "row 110 contains '1.2.3'"),
        (format_trait_file("IID;y", "{id};{y}").replace(".", ","), "write plain numbers"),
        (format_trait_file() + "a b -9\nc d -8.5\n", "ambiguous: -9 in row 110"),
        (format_trait_file("IID y y", "{id} {y} 1"), "more than one column named 'y'"),
        (format_trait_file("IID y z", "{id} {y} NA"), "column 'z' is missing for every sample"),
        ("IID\tsite\n000\tNew York\n001\tOslo\t\n", "2 columns, but row 1 has 3"),
        ("FID IID y\n", "no samples"),
        ("", "no column named IID"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_an_ambiguous_or_malformed_file_is_rejected(content, message, bed):
    with pytest.raises(ValueError, match=message):
        fr.scan(bed, Y, covariates=write_text_file(bed, content))


def test_a_table_without_ids_is_rejected(bed):
    with pytest.raises(ValueError, match="no column named IID"):
        fr.scan(bed, {"y": Y})
