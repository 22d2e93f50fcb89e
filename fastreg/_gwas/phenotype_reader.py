"""Parse PLINK phenotype and covariate files, which have one line for each sample, into columns."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, compress, dropwhile, islice
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.categorical import make_object_array
from fastreg._columns.frame_adapters import Frame
from fastreg._gwas.plink_tables import FAM_COLUMNS
from fastreg._gwas.text_columns import parse_decimals, split_columns
from fastreg._gwas.text_files import get_format_suffix, open_text
from fastreg._utils.call_stack import warn_at_caller

# Among categories, PLINK takes only NONE as missing, since "none" or "-" may be a level. It rejects NA, NaN and
# -9 there. They, and the markers that spreadsheets and pandas write, are missing in any column and in any case.
_MISSING_CATEGORY = "NONE"
_MISSING_MARKERS = frozenset(["", "na", "nan", "#n/a", "<na>"])
_MISSING_NUMBER_MARKERS = _MISSING_MARKERS | {".", "-", "n/a", "null", "none"}
_BOOLEANS = {"true": "1", "false": "0"}
_SEPARATORS = "\t,;|"
# The columns of a .psam, other than FID and IID, that identify samples and so are not data.
PEDIGREE_COLUMNS = ("SID", "PAT", "MAT")
_EMPTY_ROW_CHARACTERS = ' "\n' + _SEPARATORS
_BLANK_PATTERN = re.compile(r"[^\S\t\n]")
_SAMPLE_TABLE_SUFFIXES = (".fam", ".psam")
# The file is read in chunks of this size, so that memory holds only its selected columns.
_CHUNK_CHARACTERS = 1 << 20
# The header is searched for in this many lines, below any titles and comments.
_MAX_PREAMBLE_LINES = 100
_FORMATTED_NUMBER_PATTERN = re.compile(r"[-+\u2212(<>$€£]*\s*[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?\s*[%)$€£-]?")


def get_id_kind(name: str) -> str | None:
    """Return 'FID' or 'IID' if `name` is a spelling of that column's name, and otherwise None."""
    normalized_name = name.strip().lstrip("#").strip().upper()
    return normalized_name if normalized_name in ("FID", "IID") else None


class PhenotypeFile(Frame):
    """A text file, of which only the header is read until `select_columns` is called, once.

    ID columns are strings, and the others floats, or strings with None for missing. `has_traits` says
    whether the file is read for traits, and not for covariates. `sex_names` holds the name of a .psam's SEX.
    """

    __slots__ = ("_chunks", "_has_case_codes", "_header", "_line_numbers", "sex_names")

    def __init__(self, path: Path, argument_name: str, known_iids: Collection[str], has_traits: bool) -> None:
        suffix, chunks = get_format_suffix(path), _iterate_chunks(path)
        lines, line_numbers = next(chunks, ([], np.empty(0, int)))
        self._header = header = _find_header(lines, argument_name, known_iids, suffix)
        self._chunks = chain([(lines[header.n_lines :], line_numbers[header.n_lines :])], chunks)
        self._line_numbers: list[NDArray[np.intp]] = []
        self._has_case_codes = suffix == ".fam" or (suffix == ".psam" and has_traits)
        names = header.names
        self.sex_names = [
            name for name in names if suffix in _SAMPLE_TABLE_SUFFIXES and name.upper() == "SEX"
        ]
        if suffix == ".fam":
            # PLINK reads one phenotype from a .fam, and ignores any further columns.
            names = [name for name in names[: len(FAM_COLUMNS)] if name not in self.sex_names]
        Frame.__init__(self, {}, argument_name, tuple(filter(None, names)), 0)

    def get_native_column(self, position: int) -> NDArray[Any]:
        return self.table[self.names[position]]

    def select_columns(self, names: Sequence[str]) -> None:
        self.get_column_positions(tuple(names))
        file_names = self._header.names
        column_indices = [file_names.index(name) for name in names]
        if len(names) == len(self.names):
            # R and pandas write their row labels first, under no name. Any other such column must be empty.
            column_indices += [index for index, name in enumerate(file_names) if index and not name]
        for column_index, pieces in zip(column_indices, self._read_text_columns(column_indices), strict=True):
            name, column = file_names[column_index], b"".join(pieces)
            pieces.clear()
            if get_id_kind(name):
                self.table[name] = make_object_array(map(str.strip, _decode_cells(column)))
            elif name:
                values = _parse_column(column, f"{self.argument_name} column {name!r}", self._describe_line)
                if name in self.sex_names and values.dtype != object:
                    values[values == 0] = np.nan
                self.table[name] = _mask_unknown_case_status(values) if self._has_case_codes else values
            elif column.strip():
                raise ValueError(
                    f"column {column_index} of {self.argument_name} has values but no name; give it one"
                )

    def _read_text_columns(self, column_indices: list[int]) -> list[list[bytes]]:
        """Return the pieces of each text column, one from each chunk of the file."""
        pieces_by_column: list[list[bytes]] = [[] for _ in column_indices]
        for lines, line_numbers in self._chunks:
            is_data = [line[0] != "#" for line in lines]
            lines = list(compress(lines, is_data))
            self._line_numbers.append(line_numbers[np.array(is_data, bool)])
            separator = self._header.choose_separator(lines)
            if separator is None:
                lines = [line if line.isascii() else _BLANK_PATTERN.sub(" ", line) for line in lines]
            columns, bad_index = split_columns(lines, separator, len(self._header.names), column_indices)
            if bad_index >= 0:
                # One faulty line hides that a chunk is tab-delimited. Report the split that gets further.
                if (bad_tab_index := split_columns(lines, "\t", len(self._header.names), [])[1]) > bad_index:
                    separator, bad_index = "\t", bad_tab_index
                raise self._make_line_error(self.n_rows + bad_index, lines[bad_index].rstrip("\n"), separator)
            for pieces, column in zip(pieces_by_column, columns, strict=True):
                pieces.append(column)
            self.n_rows += len(lines)
        if not self.n_rows:
            raise ValueError(f"{self.argument_name} has a header but no samples")
        return pieces_by_column

    def _describe_line(self, row: int) -> str:
        return f"line {np.concatenate(self._line_numbers)[row]} of the file"

    def _make_line_error(self, row: int, line: str, separator: str | None) -> ValueError:
        location = f"{line[:80]!r} ({self._describe_line(row)})"
        if line.count('"') % 2:
            return ValueError(
                f"{self.argument_name} has an unclosed quote in row {row}: {location}; "
                "write each sample on one line"
            )
        return ValueError(
            f"{self.argument_name} has {len(self._header.names)} columns, but row {row} has "
            f"{len(_split_line(line, separator))}: {location}; write NA for a missing value, and quote text "
            "that contains the separator"
        )


class _Header(NamedTuple):
    """The column names, their `separator` (None for any whitespace), and the number of lines before the data."""

    names: list[str]
    separator: str | None
    n_lines: int
    line: str = ""

    def choose_separator(self, data_lines: list[str]) -> str | None:
        """If tabs and any whitespace both split the header into `names`, the data decide between them."""
        if self.separator in ("\t", None) and self.line.rstrip("\n").split("\t") == self.line.split():
            return "\t" if self.line and _is_tab_delimited(self.line, data_lines) else None
        return self.separator


def _iterate_chunks(path: Path) -> Iterator[tuple[list[str], NDArray[np.intp]]]:
    """Yield lines that are not empty, each with its newline, and their numbers from 1."""
    first_line_number = 1
    with open_text(path) as file:
        while lines := list(islice(file, _MAX_PREAMBLE_LINES)) + file.readlines(_CHUNK_CHARACTERS):
            lines[-1] = lines[-1].removesuffix("\n") + "\n"
            has_content = [
                line[0] not in _EMPTY_ROW_CHARACTERS or bool(line.lstrip(_EMPTY_ROW_CHARACTERS))
                for line in lines
            ]
            yield list(compress(lines, has_content)), first_line_number + np.flatnonzero(has_content)
            first_line_number += len(lines)


def _decode_cells(column: bytes) -> list[str]:
    return column.decode().split("\n")[:-1]


def _mask_unknown_case_status(values: NDArray[Any]) -> NDArray[Any]:
    """In a .fam or a .psam, 1 is a control, 2 is a case, and 0 is missing unless the phenotype has other values."""
    if (
        values.dtype == object
        or 2 not in values
        or not np.isin(values[~np.isnan(values)], (-9, 0, 1, 2)).all()
    ):
        return values
    return np.where(values == 0, np.nan, values)


def _split_line(line: str, separator: str | None) -> list[str]:
    cells = np.loadtxt([line], object, None, separator, quotechar='"', ndmin=1)
    return [cell.strip() for cell in cells]


def _find_header(lines: list[str], argument_name: str, known_iids: Collection[str], suffix: str) -> _Header:
    for line_index, line in enumerate(islice(lines, _MAX_PREAMBLE_LINES)):
        data_lines = lines[line_index + 1 :]
        for separator in [*(candidate for candidate in _SEPARATORS if candidate in line), None]:
            names = _split_line(line, separator)
            if "IID" in map(get_id_kind, names) and (
                separator != "\t" or _is_tab_delimited(line, data_lines)
            ):
                if suffix == ".fam" and not line.startswith("#"):
                    names[: len(FAM_COLUMNS)] = FAM_COLUMNS[: len(names)]
                return _Header(names, separator, line_index + 1, line)
    # PLINK 1 files need no header, and then start with FID and IID.
    lines = list(dropwhile(lambda line: line[0] == "#", lines))
    for separator in [*_SEPARATORS, None] if lines else []:
        fields = _split_line(lines[0], separator)
        if len(fields) > 2 and (fields[1] in known_iids or _parse_number(fields[-1]) is not None):
            id_names = FAM_COLUMNS[:-1] if suffix in _SAMPLE_TABLE_SUFFIXES else FAM_COLUMNS[:2]
            names = [*id_names, *(f"PHENO{k + 1}" for k in range(len(fields) - len(id_names)))]
            return _Header(names, separator, 0)
    raise ValueError(
        f"{argument_name} has no column named IID, so its rows cannot be matched to the samples of G; "
        "give it a header such as 'FID IID height'"
    )


def _is_tab_delimited(header: str, data_lines: list[str]) -> bool:
    """PLINK splits on any whitespace, so its files may mix tabs with spaces or align with runs of tabs."""
    n_tabs, text = header.count("\t"), "".join(data_lines)
    if text.count("\t") != n_tabs * len(data_lines):
        return False
    return " " not in text or any(len(line.split()) != n_tabs + 1 for line in [header, *data_lines])


def _parse_column(column: bytes, argument_name: str, describe_line: Callable[[int], str]) -> NDArray[Any]:
    """Return floats if every cell is a number, a boolean or missing, and otherwise category labels."""
    numbers, remaining_rows = parse_decimals(column)
    if not len(remaining_rows):
        return numbers
    texts = _decode_cells(column)
    remaining_texts = [texts[row] for row in remaining_rows.tolist()]
    number_by_text = {text: _parse_number(text) for text in dict.fromkeys(remaining_texts)}
    if None not in number_by_text.values():
        numbers[remaining_rows] = [number_by_text[text] for text in remaining_texts]
        return numbers

    label_by_text = {text: _parse_label(text) for text in set(texts)}
    labels = [label_by_text[text] for text in texts]
    # A numeric column with a typo, or in another notation, must not be read as categorical.
    text_counts = Counter(text for text in texts if not _is_missing_number(text))
    n_numeric = sum(
        count
        for text, count in text_counts.items()
        if _FORMATTED_NUMBER_PATTERN.fullmatch(label_by_text[text] or "")
    )
    if 2 * n_numeric > text_counts.total():
        row = next(row for row, text in enumerate(texts) if number_by_text.get(text, 0) is None)
        raise ValueError(
            f"{argument_name} is mostly numeric, but row {row} contains {texts[row].strip()!r} "
            f"({describe_line(row)}); write plain numbers in ASCII digits, such as -1234.5, "
            "and NA where one is missing. "
            "If they are categories, start each with a letter"
        )
    _warn_of_similar_labels(dict.fromkeys(filter(None, labels)), argument_name)
    return make_object_array(labels)


def _warn_of_similar_labels(labels: Iterable[str], argument_name: str) -> None:
    """PLINK keeps such labels apart, but they are more often one category that was typed in two ways."""
    label_by_key: dict[str, str] = {}
    for label in labels:
        if (first_label := label_by_key.setdefault(label.casefold().rstrip("."), label)) != label:
            warn_at_caller(
                f"{argument_name} has the separate categories {first_label!r} and {label!r}; "
                "spell them identically if they are one category",
                UserWarning,
            )
            return


def _has_plain_digits(text: str) -> bool:
    """Python's float() also accepts underscores and the digits of other scripts, and PLINK does not."""
    return text.isascii() and "_" not in text


def _is_missing_number(text: str) -> bool:
    return text.strip().lower() in _MISSING_NUMBER_MARKERS or text.strip() == "-9"


def _parse_number(text: str) -> float | None:
    """Return NaN for a missing-value marker, and None for other non-numeric text."""
    token = text.strip().lower()
    if token in _MISSING_NUMBER_MARKERS:
        return np.nan
    try:
        return float(_BOOLEANS.get(token, token)) if _has_plain_digits(token) else None
    except ValueError:
        return None


def _parse_label(text: str) -> str | None:
    """Return None for a missing value. Unicode-equivalent spellings map to the same label."""
    label = normalize("NFKC", text).strip()
    return None if label.lower() in _MISSING_MARKERS or label in (_MISSING_CATEGORY, "-9") else label
