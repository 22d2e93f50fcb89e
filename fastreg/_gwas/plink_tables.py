"""Parse the .fam or .psam and the .bim or .pvar of a fileset, in each layout that PLINK 2 accepts."""

import sys
from collections.abc import Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from fastreg._gwas.text_files import open_text

FAM_COLUMNS = ("FID", "IID", "PAT", "MAT", "SEX", "PHENO1")
_BIM_COLUMNS = ("CHROM", "ID", "CM", "POS", "ALT", "REF")
# A .fam may lack its phenotype, and a .bim its centimorgans.
_SHORT_COLUMN_COUNT = 5
_HEADER_STARTS = ("#FID", "#IID", "#CHROM")
_MALE_CODES, _FEMALE_CODES = ("1", "M", "m"), ("2", "F", "f")
_UNKNOWN_CODES = ("0", "-9", "NA", ".", "U", "u")
_VARIANT_FIELDS = {
    "chromosome": "CHROM",
    "id": "ID",
    "position": "POS",
    "effect_allele": "ALT",
    "other_allele": "REF",
}


class Samples(NamedTuple):
    """The lines of a .fam or a .psam, which may have no FID. `is_male` is 1, 0, or NaN where the sex is unknown."""

    fids: list[str] | None
    iids: list[str]
    is_male: NDArray[np.float64]

    def is_identical_to(self, other: Samples) -> bool:
        has_same_ids = self.fids == other.fids and self.iids == other.iids
        return has_same_ids and np.array_equal(self.is_male, other.is_male, equal_nan=True)


def read_samples(path: Path) -> Samples:
    with open_text(path) as file:
        header, first_line = _read_preamble(file, path)
        names = header or FAM_COLUMNS
        records = _read_records(chain([first_line], file), path, names, ["IID"], ["FID", "PAT", "SEX"])
    columns = {name: records[name].tolist() for name in records.dtype.names or ()}
    if not header:
        _check_first_sample(path, first_line, columns)
    sexes = np.array(columns.get("SEX", ["0"] * len(records)))
    is_male = np.select([np.isin(sexes, _MALE_CODES), np.isin(sexes, _FEMALE_CODES)], [1.0, 0.0], np.nan)
    return Samples(columns.get("FID"), columns["IID"], is_male)


def _check_first_sample(path: Path, first_line: str, columns: dict[str, list[str]]) -> None:
    """A header that is read as a sample shifts all the others, and the size of the .bed need not show it."""
    sex, father = columns["SEX"][0], columns["PAT"][0]
    is_sex_code = sex in _MALE_CODES + _FEMALE_CODES + _UNKNOWN_CODES or columns["SEX"].count(sex) > 1
    if not is_sex_code and father not in _UNKNOWN_CODES and father not in columns["IID"]:
        raise ValueError(
            f"{path} starts with {first_line.strip()[:80]!r}, which is not a sample, since {sex!r} is not a sex "
            "code; remove that line if it is a header, or start it with #"
        )


def read_variants(path: Path) -> dict[str, NDArray[Any]]:
    """Return the chromosome, id, position, effect_allele and other_allele of each line of a .bim or a .pvar."""
    with open_text(path) as file:
        header, first_line = _read_preamble(file, path)
        is_short = not header and len(first_line.split()) == _SHORT_COLUMN_COUNT
        names = header or tuple(name for name in _BIM_COLUMNS if name != "CM" or not is_short)
        # After a short first line, a longer one has its position in another column, so it must not be accepted.
        records = _read_records(
            chain([first_line], file), path, names, list(_VARIANT_FIELDS.values()), [], is_short
        )
    variants = {field: records[name].copy() for field, name in _VARIANT_FIELDS.items()}
    variants["chromosome"][:] = list(map(sys.intern, variants["chromosome"]))
    with np.errstate(invalid="ignore"):
        variants["position"] = records["POS"].astype(np.int64)
    if (is_invalid := variants["position"] != records["POS"]).any():
        record = records[is_invalid.argmax()]
        raise ValueError(
            f"{path} is malformed: the position of variant {record['ID']!r} is {record['POS']}, not an integer"
        )
    return variants


def split_alt_alleles(variants: dict[str, NDArray[Any]]) -> tuple[dict[str, NDArray[Any]], NDArray[np.intp]]:
    """Return `variants` with a row for each ALT allele, and the number of those on each line."""
    alt_fields = variants["effect_allele"].tolist()
    alt_counts = 1 + np.fromiter(map(str.count, alt_fields, repeat(",")), np.intp, len(alt_fields))
    if alt_counts.max() > 1:
        variants = {field: np.repeat(values, alt_counts) for field, values in variants.items()}
        variants["effect_allele"][:] = ",".join(alt_fields).split(",")
    return variants, alt_counts


def _read_preamble(file: TextIO, path: Path) -> tuple[tuple[str, ...] | None, str]:
    """Consume the comments and the header. Return the header's column names, if any, and the first record."""
    header = None
    for line in file:
        fields = line.upper().split()
        if fields and (fields[0] in _HEADER_STARTS or fields[:2] == ["FID", "IID"]):
            # Other programs write the standard columns under other names.
            header = FAM_COLUMNS if fields[0] == "FID" else (fields[0].removeprefix("#"), *fields[1:])
        elif fields and not fields[0].startswith("#"):
            return header, line
    raise ValueError(f"{path} is empty")


def _read_records(
    lines: Iterator[str],
    path: Path,
    names: tuple[str, ...],
    required_names: list[str],
    optional_names: list[str],
    rejects_extra_fields: bool = False,
) -> NDArray[Any]:
    """Return a structured array of the required and optional columns among `names`, the file's columns."""
    if absent_names := [name for name in required_names if name not in names]:
        raise ValueError(f"{path} is malformed: its header has no column named {absent_names[0]}")
    indices = sorted(names.index(name) for name in required_names + optional_names if name in names)
    # Positions are parsed as floats, since R writes 100000 as 1e+05.
    dtype = [(names[index], "f8" if names[index] == "POS" else "O") for index in indices]
    options: dict[str, Any] = {
        "comments": None,
        "ndmin": 1,
        "usecols": None if rejects_extra_fields else indices,
    }
    last_line = ""

    def track_lines() -> Iterator[str]:
        nonlocal last_line
        for line in lines:
            last_line = line
            yield line

    try:
        return np.loadtxt(track_lines(), dtype, **options)
    except UnicodeDecodeError:
        raise
    except ValueError as error:
        # loadtxt stops at the faulty line, but its row number leaves out the blank lines and the preamble.
        with open_text(path) as file:
            line_number = next(number for number, line in enumerate(file, 1) if line == last_line)
        raise ValueError(
            f"{path} is malformed: line {line_number} is {last_line.strip()[:80]!r}, but must contain "
            f"{' '.join(names[: indices[-1] + 1])}, separated by spaces or tabs"
            + ", with a number for POS"
            * ("POS" in names)
        ) from error
