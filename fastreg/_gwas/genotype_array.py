"""Read genotypes from an array, a memmap or a table, one block of variants at a time."""

from collections.abc import Generator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.arrays import as_numeric_array
from fastreg._columns.categorical import CategoricalColumn, is_masked
from fastreg._columns.column_reader import Column, as_single_array, read_column
from fastreg._columns.frame_adapters import as_frame
from fastreg._columns.series_adapters import is_series
from fastreg._columns.sparse import is_sparse
from fastreg._gwas.chromosomes import ChromosomeKind
from fastreg._gwas.genotype_block import GenotypeBlock

# The number of calls that the search for negative codes reads at a time, which bounds its temporaries.
_CALLS_PER_SEARCH_BLOCK = 1 << 20
_MISSING_INT8 = -127


class GenotypeArray:
    """Genotypes in an array, memmap or table, with the interface of `PlinkFilesets`."""

    def __init__(self, G: Any) -> None:
        if is_sparse(G):
            raise TypeError("G must be a dense array or the path of a PLINK .bed or .pgen; use G.toarray()")
        self.variants = self.variant_names = None
        self._is_validated = False
        self._columns: list[NDArray[Any]] = []
        if (frame := as_frame(G, "G")) is not None:
            frame.select_columns(frame.names)
            self.variant_names = frame.names
            self.n_samples, self.n_variants = frame.n_rows, len(frame.names)
            if (blocks := frame.get_matrix_views(frame.names)) is None or len(blocks) != 1:
                self._columns = [
                    require_numeric(frame.read_column(name), f"G column {name!r}") for name in frame.names
                ]
                return
            G = blocks[0]
        elif is_series(G):
            G = require_numeric(read_column(G, "G"), "G")
        array = as_numeric_array(G, "G")
        self._array = array[:, None] if array.ndim == 1 else array
        self.n_samples, self.n_variants = self._array.shape

    @property
    def ranges_by_kind(self) -> dict[ChromosomeKind, list[range]]:
        return {ChromosomeKind.AUTOSOME: [range(self.n_variants)]}

    def iterate_blocks(
        self, variants: range, variants_per_block: int, threads: int | None
    ) -> Generator[GenotypeBlock]:
        """Yield blocks of `variants_per_block` variants. Raise after a block whose tests read a negative code."""
        for first_variant in variants[::variants_per_block]:
            calls = self._read_calls(first_variant, min(first_variant + variants_per_block, variants.stop))
            yield (block := GenotypeBlock(calls, self.n_samples, False))
            if block.may_have_negative_calls and not self._is_validated:
                self._check_negative_calls()
                self._is_validated = True

    def _read_calls(self, start: int, stop: int) -> NDArray[Any]:
        """Return the variants from `start` to `stop`: a view of an array, or a copy of table columns."""
        if not (columns := self._columns[start:stop]):
            return self._array[:, start:stop]
        if any(column.dtype != columns[0].dtype for column in columns):
            # Stacking converts int8 to a wider dtype, in which its missing code would be a value.
            columns = [
                np.ma.masked_equal(column, _MISSING_INT8) if column.dtype == np.int8 else column
                for column in columns
            ]
        return np.ma.vstack(columns).T if any(map(is_masked, columns)) else np.array(columns).T

    def _check_negative_calls(self) -> None:
        """Negative values are codes such as -1 or -9 if all are integers, and otherwise centred dosages."""
        variants_per_block, first_code = _CALLS_PER_SEARCH_BLOCK // self.n_samples + 1, None
        for start in range(0, self.n_variants, variants_per_block):
            calls = np.ma.filled(self._read_calls(start, start + variants_per_block), 0)
            is_negative = (calls < 0) & ((calls != _MISSING_INT8) | (calls.dtype != np.int8))
            if calls.dtype.kind == "f" and np.modf(calls[is_negative])[0].any():
                return
            if first_code is None and is_negative.any():
                column, row = divmod(int(is_negative.T.argmax()), self.n_samples)
                first_code = f"{calls[row, column]:g} in row {row} of column {start + column}"
                if calls.dtype.kind != "f":
                    break
        if first_code is not None:
            raise ValueError(
                f"G has the negative code {first_code}, which is not a dosage. If it means a missing call, "
                "write NaN, or -127 in int8, or pass np.ma.masked_less(G, 0). If the calls are centred, "
                "as in -1/0/1, add a constant to G, which changes no test"
            )


def require_numeric(column: Column, argument_name: str) -> NDArray[Any]:
    if isinstance(column, CategoricalColumn):
        examples = ", ".join(map(repr, column.list_levels()[:3]))
        raise TypeError(
            f"{argument_name} must hold numbers, not categories ({examples}); "
            "code them as numbers, or drop it"
        )
    return as_single_array(column)
