"""Arrays and labels in an archive round-trip exactly, and corruption is detected."""

import datetime as dt
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest

from fastreg._columns.categorical import make_object_array
from fastreg._serialization.json_file import read_document, write_document
from fastreg._serialization.label_codec import read_labels, serialize_labels

OSLO = ZoneInfo("Europe/Oslo")
OBJECT_LABELS = [
    ["", "Tromsø", "a\0", "\ud800"],
    [1, -(2**63)],
    [1, 2**70],
    [True, False],
    [0.1, -np.inf],
    [("a", 1), ("b", 2)],
    [("a",), (1, (2.5, None)), ()],
    [dt.date(1, 1, 1), dt.date(2024, 2, 29)],
    [dt.datetime(2024, 10, 27, 2, 30, tzinfo=OSLO, fold=fold) for fold in (0, 1)],
    [pd.Timestamp("2024-01-01 00:00:00.000000001", tz=OSLO), pd.Timestamp("2024"), pd.Timedelta(1)],
    [
        b"a",
        Decimal("0.10"),
        Fraction(1, 3),
        1j,
        frozenset([1]),
        pd.Period("2024Q1"),
        pd.Interval(0, 1),
        "a",
        1,
    ],
    [],
]
ARRAY_LABELS = [np.array([1, 2], dtype) for dtype in ("u8", "f4", "M8[ns]", "m8[D]", "U3", "S3", "?")]


@pytest.mark.parametrize("labels", [*map(make_object_array, OBJECT_LABELS), *ARRAY_LABELS], ids=ascii)
def test_labels_keep_their_types_and_values(labels, tmp_path):
    write_document(tmp_path / "file", "grouped", {"labels": serialize_labels(labels, "groups")})
    loaded = read_labels(read_document(tmp_path / "file")[1].read_object("labels"), len(labels))
    assert loaded.dtype == labels.dtype
    assert list(map(repr, loaded)) == list(map(repr, labels))


def test_a_label_of_a_custom_class_raises():
    with pytest.raises(ValueError, match="groups cannot be saved"):
        serialize_labels(make_object_array([object()]), "groups")


def test_no_corrupt_byte_changes_the_values(tmp_path):
    path, values = tmp_path / "file", np.array([[0.1, np.nan], [-np.inf, -0.0]])
    write_document(path, "grouped", {"values": values})
    assert np.load(path)["0"].tobytes() == values.tobytes()
    original = path.read_bytes()
    for index in range(len(original)):
        path.write_bytes(original[:index] + bytes([original[index] ^ 0x21]) + original[index + 1 :])
        try:
            loaded = read_document(path)[1].read_array("values", 2, 2)
        except ValueError:
            continue
        assert loaded.tobytes() == values.tobytes()
