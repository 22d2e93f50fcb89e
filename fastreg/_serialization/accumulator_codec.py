"""Conversion between an accumulator's Gram statistics and the content of its JSON file."""

import os

import numpy as np

from fastreg._serialization.fit_codec import read_schema
from fastreg._serialization.json_file import serialize_numbers, write_document
from fastreg._serialization.json_reader import JsonReader
from fastreg._serialization.schema_codec import serialize_schema
from fastreg._solvers.gram_statistics import GramStatistics


def save_gram_statistics(statistics: GramStatistics | None, path: str | os.PathLike[str]) -> None:
    if statistics is None:
        write_document(path, "accumulator", {"n_rows": 0})
        return
    high, low = statistics.high_low[:, np.tri(len(statistics.shift), dtype=bool)]
    content = {
        "n_rows": statistics.n_rows,
        "schema": serialize_schema(statistics.schema),
        "intercept": statistics.intercept,
        "target_axis": not statistics.is_single_target,
        "offset": statistics.has_offset,
        "missing": "drop" if statistics.drops_missing else "raise",
        "log_weight": serialize_numbers(statistics.log_weight),
        "shift": serialize_numbers(statistics.shift),
        "roundoff": serialize_numbers(statistics.roundoff),
        "gram_high": serialize_numbers(high),
        "gram_low": serialize_numbers(low),
    }
    write_document(path, "accumulator", content)


def read_gram_statistics(content: JsonReader) -> GramStatistics | None:
    if not content.read_count("n_rows"):
        return None
    schema = read_schema(content)
    n_columns = 1 + schema.width + len(schema.target_names)
    triangles = [
        content.read_array(name, n_columns * (n_columns + 1) // 2, finite=True)
        for name in ("gram_high", "gram_low")
    ]
    high_low, (rows, columns) = np.empty((2, n_columns, n_columns)), np.tril_indices(n_columns)
    high_low[:, rows, columns] = high_low[:, columns, rows] = triangles
    content.check_field(high_low[0, 0, 0] > 0, "gram_high", "a positive total weight as the first entry")
    shift = content.read_array("shift", n_columns, finite=True)
    content.check_field(shift[0] == 0, "shift", "0 as the first entry")
    return GramStatistics(
        schema=schema,
        high_low=high_low,
        shift=shift,
        roundoff=content.read_array("roundoff", n_columns, finite=True),
        n_rows=content.read_count("n_rows"),
        log_weight=content.read_number("log_weight"),
        intercept=content.read_typed("intercept", bool),
        is_single_target=not content.read_typed("target_axis", bool),
        has_offset=content.read_typed("offset", bool),
        drops_missing=content.read_choice("missing", ("raise", "drop")) == "drop",
    )
