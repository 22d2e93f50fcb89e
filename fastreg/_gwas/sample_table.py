"""Select the named columns of a scan's `y` or `covariates`, with a row for each sample of the genotypes."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fastreg._columns.arrays import as_numeric_array
from fastreg._columns.column_reader import Column, read_column
from fastreg._columns.frame_adapters import Frame, as_frame
from fastreg._columns.name_suggestions import describe_alternatives
from fastreg._columns.series_adapters import is_series
from fastreg._columns.sparse import is_sparse
from fastreg._gwas.genotype_array import GenotypeArray
from fastreg._gwas.phenotype_reader import PEDIGREE_COLUMNS, PhenotypeFile, get_id_kind
from fastreg._gwas.plink_filesets import PlinkFilesets
from fastreg._gwas.sample_matching import align_columns_to_samples
from fastreg._utils.optional_imports import is_library_instance


class SampleTable:
    """A file, table, series or array whose data columns are `names`. `is_matrix` marks a 2-D array."""

    def __init__(self, value: Any, argument_name: str, genotypes: GenotypeArray | PlinkFilesets) -> None:
        self._argument_name, self._genotypes = argument_name, genotypes
        self._columns: dict[str, Column] = {}
        self.pandas_indexes: list[tuple[str, Any]] = []
        self.is_matrix = False
        if isinstance(genotypes, PlinkFilesets):
            self._frame = _open_frame_with_ids(value, argument_name, genotypes)
        else:
            self._frame = _open_frame_without_ids(value, argument_name)
        self.is_matched_by_id = self._frame is not None and isinstance(genotypes, PlinkFilesets)
        if self._frame is not None:
            excluded_names = PEDIGREE_COLUMNS if self.is_matched_by_id else ()
            self.names = [
                name for name in self._frame.names if not get_id_kind(name) and name not in excluded_names
            ]
            return
        if is_series(value):
            if is_library_instance(value, "pandas", "Series"):
                self.pandas_indexes = [(argument_name, value.index)]
            self._columns = {
                str(getattr(value, "name", None) or argument_name): read_column(value, argument_name)
            }
        else:
            array = as_numeric_array(value.toarray() if is_sparse(value) else value, argument_name)
            self.is_matrix, prefix = array.ndim > 1, "y" if argument_name == "y" else "x"
            self._columns = (
                {f"{prefix}{j}": values for j, values in enumerate(array.T.copy())}
                if self.is_matrix
                else {argument_name: array}
            )
        self.names = list(self._columns)

    def read_columns(self, selection: list[str] | None) -> dict[str, Column]:
        """Return those of the columns in `selection` that this table has. Call this only once."""
        frame, names = self._frame, self.names
        if selection is not None:
            names = list(filter(set(names).__contains__, selection))
        elif self._argument_name == "y" and isinstance(frame, PhenotypeFile):
            names = [name for name in names if name not in frame.sex_names]
        if selection is not None and not names:
            return {}
        if frame is None:
            columns = {name: self._columns[name] for name in names}
        elif isinstance(self._genotypes, PlinkFilesets):
            return align_columns_to_samples(frame, names, self._genotypes)
        else:
            frame.select_columns(names)
            self.pandas_indexes = frame.get_pandas_indexes()
            columns = {name: frame.read_column(name) for name in names}
        for column in columns.values():
            self._check_row_count(len(column))
        return columns

    def _check_row_count(self, n_rows: int) -> None:
        genotypes = self._genotypes
        if n_rows != genotypes.n_samples:
            source = f"the {genotypes.sample_suffix}" if isinstance(genotypes, PlinkFilesets) else "G"
            is_transposed = source == "G" and n_rows == genotypes.n_variants
            raise ValueError(
                f"{self._argument_name} has {n_rows} rows, but {source} has {genotypes.n_samples}"
                + "; G must have a row for each sample" * is_transposed
            )


def check_selection(selection: list[str] | None, tables: list[SampleTable], argument_name: str) -> None:
    """Each name in `selection` must be a data column of exactly one of `tables`."""
    name_sets = [set(table.names) for table in tables] if selection else []
    for name in selection or ():
        n_tables = sum(name in names for names in name_sets)
        if not n_tables:
            hint = describe_alternatives(name, tuple(name for table in tables for name in table.names))
            raise ValueError(
                f"{argument_name} lists {name!r}, but there is no column of data with that name; {hint}"
            )
        if n_tables > 1:
            raise ValueError(
                f"{argument_name} lists {name!r}, which {n_tables} tables have; rename all but one"
            )


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def is_list_of_tables(value: Any) -> bool:
    """A list of rows, whether they are lists or mappings of scalars, is one table."""

    def is_table(item: Any) -> bool:
        if isinstance(item, Mapping):
            return any(np.ndim(column) for column in item.values())
        return is_path(item) or hasattr(type(item), "columns")

    return isinstance(value, list | tuple) and any(map(is_table, (*value[:1], *value[-1:])))


def _open_frame_with_ids(value: Any, argument_name: str, filesets: PlinkFilesets) -> Frame | None:
    """Return a file or table as a frame, with pandas ID index levels as columns; None for an array."""
    if is_path(value):
        return PhenotypeFile(
            Path(value),
            f"{argument_name} file {os.fspath(value)!r}",
            filesets.samples.iids,
            argument_name == "y",
        )
    if is_library_instance(value, "pandas", "DataFrame", "Series"):
        id_columns = {get_id_kind(str(name)) for name in getattr(value, "columns", ())}
        levels = [name for name in value.index.names if get_id_kind(str(name)) not in (None, *id_columns)]
        if levels:
            value = value.reset_index(levels)
        elif value.ndim == 1 and not np.array_equal(value.index, np.arange(len(value))):
            raise ValueError(
                f"{argument_name} has a pandas index, so its rows may not be in {filesets.sample_suffix} order; "
                "name the index IID to match on it, or use to_numpy() to match rows by position"
            )
    return as_frame(value, argument_name)


def _open_frame_without_ids(value: Any, argument_name: str) -> Frame | None:
    if is_path(value):
        raise TypeError(
            f"{argument_name} can be a file only where G is a .bed or a .pgen, whose samples have IDs to match it on"
        )
    frame = as_frame(value, argument_name)
    if frame is not None and any(map(get_id_kind, frame.names)):
        raise ValueError(
            f"{argument_name} has sample IDs, but the array G has none to match them to; "
            "put its rows in G's order and drop the ID columns"
        )
    return frame
