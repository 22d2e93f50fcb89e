"""Align the rows of a table to the samples of a .fam or a .psam, by ID and never by position."""

from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.categorical import CategoricalColumn
from fastreg._columns.column_reader import Column, as_float64, as_single_array
from fastreg._columns.frame_adapters import Frame
from fastreg._gwas.phenotype_reader import get_id_kind
from fastreg._gwas.plink_filesets import PlinkFilesets
from fastreg._utils.call_stack import warn_at_caller

# PLINK's code for a missing phenotype or covariate.
_MISSING_CODE = -9
# If another value is this close to the code, then -9 may be a measurement.
_AMBIGUITY_DISTANCE = 1
# One list of samples is often a subset of the other, up to a few exclusions. If more than this fraction of the
# shorter list is unmatched, the two probably spell some IDs differently.
_MAX_UNMATCHED_FRACTION = 0.1


def align_columns_to_samples(frame: Frame, names: list[str], filesets: PlinkFilesets) -> dict[str, Column]:
    """Return the columns `names` in the order of the filesets' samples. One that `frame` lacks is missing."""
    id_column_names = {kind: name for name in frame.names if (kind := get_id_kind(name))}
    if "IID" not in id_column_names:
        raise ValueError(
            f"{frame.argument_name} has no column named IID, so its rows cannot be matched to the "
            f"{filesets.sample_suffix}; add one, or pass an array that is in {filesets.sample_suffix} order"
        )
    frame.select_columns([*id_column_names.values(), *names])
    rows = _match_sample_ids(frame, id_column_names, filesets)
    return {
        name: _align_column(frame.read_column(name), rows, f"{frame.argument_name} column {name!r}")
        for name in names
    }


def _match_sample_ids(
    frame: Frame, id_column_names: dict[str, str], filesets: PlinkFilesets
) -> NDArray[np.intp]:
    """Return the row index in `frame` of each sample of the filesets, or -1 if it has none."""
    suffix, fileset_columns = (
        filesets.sample_suffix,
        [("FID", filesets.samples.fids), ("IID", filesets.samples.iids)],
    )
    id_column_pairs = [
        _normalize_ids(frame, id_column_names[kind], fileset_ids)
        for kind, fileset_ids in fileset_columns
        if kind in id_column_names and fileset_ids is not None
    ]
    table_ids, fileset_ids = (
        list(map(" ".join, zip(*id_columns, strict=True)))
        for id_columns in zip(*id_column_pairs, strict=True)
    )
    row_by_id = dict(zip(table_ids, range(len(table_ids)), strict=True))
    if len(row_by_id) < len(table_ids):
        row = next(row for row, sample_id in enumerate(table_ids) if row_by_id[sample_id] != row)
        raise ValueError(
            f"{frame.argument_name} has the duplicate ID {table_ids[row]!r}, in rows {row} and "
            f"{row_by_id[table_ids[row]]}; keep one row for each sample"
        )
    rows = np.fromiter(map(row_by_id.get, fileset_ids, repeat(-1)), np.intp, len(fileset_ids))
    match_counts = np.bincount(rows + 1, minlength=len(table_ids) + 1)[1:]
    if (match_counts > 1).any():
        raise ValueError(
            f"the ID {table_ids[match_counts.argmax()]!r} of {frame.argument_name} is a duplicate in the {suffix}, "
            f"where it matches {match_counts.max()} samples; give both FID and IID, as text, "
            "and make each pair unique"
        )
    if not match_counts.all():
        _check_leading_zero_mismatches(
            frame.argument_name,
            [table_ids[i] for i in np.flatnonzero(match_counts == 0)],
            fileset_ids,
            rows,
            suffix,
        )
    if not match_counts.any():
        example = f"its first is {table_ids[0]!r}" if table_ids else "it has no rows"
        advice = "; without its FID column it is matched on IID alone" if "FID" in id_column_names else ""
        raise ValueError(
            f"no sample ID of {frame.argument_name} matches one in the {suffix}: {example}, and the {suffix}'s "
            f"first is {fileset_ids[0]!r}{advice}"
        )
    n_matches = np.count_nonzero(match_counts)
    if n_matches < (1 - _MAX_UNMATCHED_FRACTION) * min(len(table_ids), len(fileset_ids)):
        warn_at_caller(
            f"only {n_matches:,} of the {len(table_ids):,} sample IDs of {frame.argument_name} match one of the "
            f"{len(fileset_ids):,} in the {suffix}, and the other samples are not tested: for example, its "
            f"{table_ids[match_counts.argmin()]!r} and the {suffix}'s {fileset_ids[rows.argmin()]!r} have no match",
            UserWarning,
        )
    return rows


def _normalize_ids(frame: Frame, name: str, fileset_ids: list[str]) -> tuple[list[str], list[str]]:
    """Return column `name` and `fileset_ids` as strings, without leading zeros if the column is numeric."""
    native = frame.get_native_column(frame.get_column_position(name))
    if type(native) is np.ndarray and set(map(type, table_ids := native.tolist())) == {str}:
        return table_ids, fileset_ids
    labels = frame.read_categorical(name)
    levels = labels.list_levels()
    if (labels.codes < 0).any():
        raise ValueError(
            f"{frame.argument_name} column {name!r} is missing in row {labels.codes.argmin()}; fill it in"
        )
    formatted_levels = [_format_id(level) for level in levels]
    if not any(isinstance(level, str | bytes) for level in levels):
        fileset_ids = list(map(_strip_leading_zeros, fileset_ids))
    return [formatted_levels[code] for code in labels.codes.tolist()], fileset_ids


def _format_id(label: Any) -> str:
    if isinstance(label, bytes):
        return label.decode()
    return str(int(label)) if isinstance(label, float) and label.is_integer() else str(label)


def _strip_leading_zeros(text: str) -> str:
    return " ".join(part.lstrip("0") or "0" if part.isdecimal() else part for part in text.split(" "))


def _check_leading_zero_mismatches(
    argument_name: str, unmatched_ids: list[str], fileset_ids: list[str], rows: NDArray[np.intp], suffix: str
) -> None:
    """Spreadsheets strip leading zeros from numeric IDs only, which would silently drop those samples."""
    unmatched_fileset_ids = {
        _strip_leading_zeros(fileset_ids[i]): fileset_ids[i] for i in np.flatnonzero(rows < 0)
    }
    for sample_id in unmatched_ids:
        if fileset_id := unmatched_fileset_ids.get(_strip_leading_zeros(sample_id)):
            raise ValueError(
                f"the ID {sample_id!r} of {argument_name} does not match {fileset_id!r} of the {suffix}, "
                f"from which it differs only in leading zeros; write the IDs exactly as the {suffix} has them"
            )


def _align_column(column: Column, rows: NDArray[np.intp], argument_name: str) -> Column:
    if isinstance(column, CategoricalColumn):
        is_missing_level = np.array(
            [*(level in (_MISSING_CODE, str(_MISSING_CODE)) for level in column.list_levels()), True]
        )
        aligned = CategoricalColumn(column.codes[rows], column.levels, column.has_declared_order)
        return aligned.mask_rows((rows < 0) | is_missing_level[aligned.codes])
    values = as_float64(column)
    is_missing_code = values == _MISSING_CODE
    if (
        is_missing_code.any()
        and (is_near_code := ~is_missing_code & (np.abs(values - _MISSING_CODE) <= _AMBIGUITY_DISTANCE)).any()
    ):
        raise ValueError(
            f"{argument_name} is ambiguous: -9 in row {is_missing_code.argmax()} is PLINK's missing value, "
            f"but row {is_near_code.argmax()} contains {values[is_near_code.argmax()]:g}. "
            "Write NA where it is missing; if -9 is a value, add a constant to the column"
        )
    is_missing = (rows < 0) | (is_missing_code | np.isnan(values))[rows]
    numbers = np.asarray(as_single_array(column))[rows]
    return np.ma.MaskedArray(numbers, is_missing) if is_missing.any() else numbers
