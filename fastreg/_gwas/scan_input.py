"""Convert the arguments of a scan to validated genotypes, traits and covariates on the same samples."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.categorical import CategoricalColumn
from fastreg._columns.column_reader import Column, as_float64, as_single_array
from fastreg._design.auxiliary_columns import check_indexes_equal
from fastreg._design.term_limits import check_term_width
from fastreg._engine.table import CategoricalColumns
from fastreg._gwas.genotype_array import GenotypeArray, require_numeric
from fastreg._gwas.plink_filesets import PlinkFilesets, open_filesets
from fastreg._gwas.sample_table import SampleTable, check_selection, is_list_of_tables, is_path
from fastreg._utils.optional_imports import is_library_instance

# A text column with more levels than this, and than half its values, holds IDs or misparsed numbers.
_MAX_UNCHECKED_LEVELS = 20


class ScanArguments(NamedTuple):
    """The data arguments of `scan`. `traits` and `covariate_names` are None to select every column."""

    G: Any
    y: Any
    covariates: Any
    traits: list[str] | None
    covariate_names: list[str] | None


def prepare_scan_inputs(arguments: ScanArguments, is_binary: bool) -> list[ScanInput]:
    """Return one input for an array, and one for each run of filesets that have the same samples."""
    G = arguments.G
    if not is_path(G) and not (isinstance(G, list | tuple) and any(map(is_path, G))):
        return [ScanInput(GenotypeArray(G), arguments, is_binary)]
    paths = [G] if is_path(G) else G
    if other_items := [item for item in paths if not is_path(item)]:
        raise TypeError(
            f"G is a list of filesets, so each item must be a path, not {type(other_items[0]).__name__}"
        )
    inputs = [ScanInput(filesets, arguments, is_binary) for filesets in open_filesets(paths)]
    if len(inputs) > 1 and not all(scan_input.is_matched_by_id for scan_input in inputs):
        raise ValueError(
            "the filesets of G differ in their samples, so y and covariates cannot be arrays in the order of "
            "those; pass tables or files with an IID column"
        )
    return inputs


class ScanInput:
    """The genotypes, traits and covariates of one scan.

    `traits` holds one column for each trait, and `covariates` the parts of a Table whose columns are
    `column_names`. `has_missing_values` is False only if neither has a missing value, and
    `is_matched_by_id` is True if all their rows were matched to the samples by ID.
    """

    def __init__(
        self, genotypes: GenotypeArray | PlinkFilesets, arguments: ScanArguments, is_binary: bool
    ) -> None:
        self.genotypes, self.n_samples, G = genotypes, genotypes.n_samples, arguments.G
        self._indexes = [("G", G.index)] if is_library_instance(G, "pandas", "DataFrame", "Series") else []
        self.has_missing_values = False
        self.traits: list[Any] = []
        self.covariates: list[Any] = []
        self.column_names: list[str] = []
        self._add_traits(arguments.y, arguments.traits, is_binary)
        if arguments.covariates is not None:
            self._add_covariates(arguments.covariates, arguments.covariate_names)
        check_indexes_equal(self._indexes)

    def _add_traits(self, y: Any, names: list[str] | None, is_binary: bool) -> None:
        table = SampleTable(y, "y", self.genotypes)
        check_selection(names, [table], "traits")
        traits, is_matched_by_id = table.read_columns(names), table.is_matched_by_id
        if not traits:
            raise ValueError("y has no traits")
        self._indexes += table.pandas_indexes
        self.is_matched_by_id = is_matched_by_id
        self.is_single_target = len(traits) == 1 and (names is not None or not table.is_matrix)
        self.trait_names = tuple(traits)
        is_finite = _is_finite_array(y)
        self.has_missing_values |= not is_finite
        for name, column in traits.items():
            argument_name = "y" if name == "y" else f"y column {name!r}"
            values: Any = column
            if not is_finite:
                values = require_numeric(column, argument_name)
                values = self._validate_finite(values, argument_name, is_matched_by_id)
            self.traits.append(
                self._encode_binary_trait(values, argument_name, is_matched_by_id) if is_binary else values
            )

    def _add_covariates(self, covariates: Any, names: list[str] | None) -> None:
        if names is None and _is_finite_array(covariates) and covariates.shape[:-1] == (self.n_samples,):
            self.covariates.append(covariates)
            self.column_names += [f"x{j}" for j in range(covariates.shape[1])]
            self.is_matched_by_id = False
            return
        self.has_missing_values = True
        sources = covariates if is_list_of_tables(covariates) else [covariates]
        tables = [SampleTable(source, "covariates", self.genotypes) for source in sources]
        check_selection(names, tables, "covariate_names")
        for table in tables:
            self._add_covariate_columns(table.read_columns(names), table.is_matched_by_id)
            self._indexes += table.pandas_indexes
            self.is_matched_by_id &= table.is_matched_by_id

    def _add_covariate_columns(self, columns: dict[str, Column], is_matched_by_id: bool) -> None:
        for name, column in columns.items():
            argument_name = f"covariates column {name!r}"
            if (
                (column.codes < 0) if isinstance(column, CategoricalColumn) else np.isnan(as_float64(column))
            ).all():
                raise ValueError(
                    f"{argument_name} is missing for every sample, which leaves none to test; drop it"
                )
            part = (
                _encode_indicators(column, argument_name)
                if isinstance(column, CategoricalColumn)
                else self._validate_finite(column, argument_name, is_matched_by_id)
            )
            self.covariates.append(part)
            self.column_names += [name] * (part.width if isinstance(part, CategoricalColumns) else 1)

    def _validate_finite(self, column: Any, argument_name: str, is_matched_by_id: bool) -> NDArray[Any]:
        column = as_single_array(column)
        self._check_rows(
            np.isinf(as_float64(column)),
            column,
            f"{argument_name} must be finite or missing",
            is_matched_by_id,
        )
        return column

    def _encode_binary_trait(
        self, column: NDArray[Any], argument_name: str, is_matched_by_id: bool
    ) -> NDArray[Any]:
        values = as_float64(column)
        requirement = f"{argument_name} must be between 0 and 1 for the binomial family"
        if is_matched_by_id and (values == 2).any():
            if np.count_nonzero(values == 0) > np.count_nonzero(values == 2):
                # The less frequent code is the likelier error.
                requirement = f"{argument_name} must be coded 0/1, or 1/2 with NA or -9 in place of PLINK's 0"
                self._check_rows(values == 2, values, requirement, is_matched_by_id)
            requirement = f"{argument_name} is coded 1/2, so other values must be NA or -9 (PLINK's 0 too)"
            self._check_rows(
                (values != 1) & (values != 2) & ~np.isnan(values), values, requirement, is_matched_by_id
            )
            return values - 1
        self._check_rows((values < 0) | (values > 1), values, requirement, is_matched_by_id)
        return values

    def _check_rows(
        self, is_invalid: NDArray[np.bool_], values: NDArray[Any], requirement: str, is_matched_by_id: bool
    ) -> None:
        if is_invalid.any():
            row = int(is_invalid.argmax())
            location = f"row {row}"
            if is_matched_by_id and isinstance(self.genotypes, PlinkFilesets):
                location = f"sample {self.genotypes.samples.iids[row]!r}"
            raise ValueError(f"{requirement}, but {location} has {values[row]:g}")


def _is_finite_array(value: Any) -> bool:
    if type(value) is not np.ndarray or value.dtype.char not in "df" or not value.size:
        return False
    return bool(np.isfinite(value).all())


def _encode_indicators(labels: CategoricalColumn, argument_name: str) -> CategoricalColumns:
    """Encode all levels but the first as indicators. No result depends on the reference level."""
    observed_levels = labels.find_used_codes(None)
    if len(observed_levels) > max(_MAX_UNCHECKED_LEVELS, np.count_nonzero(labels.codes >= 0) / 2):
        raise ValueError(
            f"{argument_name} is text with {len(observed_levels):,} different values, "
            f"such as {labels.list_levels()[observed_levels[0]]!r}; "
            "leave it out if it is an ID, or convert it if it holds numbers"
        )
    check_term_width(argument_name, len(observed_levels))
    column_indices = np.full(len(labels.levels), -1, np.int32)
    column_indices[observed_levels] = np.arange(len(observed_levels)) - 1
    return CategoricalColumns(labels.codes, column_indices, max(len(observed_levels) - 1, 0))
