"""Read the hard calls or dosages of a PLINK 2 .pgen through pgenlib, one block of variants at a time."""

import os
import struct
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any
lazy from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from fastreg._gwas.bed_reader import MAGIC_NUMBER, VARIANT_MAJOR_MODE
from fastreg._gwas.genotype_block import GenotypeBlock, encode_bed_rows
from fastreg._utils.optional_imports import import_optional_dependency
from fastreg._utils.resource_limits import get_default_thread_count

# The magic number, the storage mode, the counts of variants and samples, and the format of the index.
_HEADER = struct.Struct("<2scIIB")
_HARD_CALL_MODES = (VARIANT_MAJOR_MODE, b"\x02")
_VARIABLE_WIDTH_MODE = b"\x10"
_VARIANTS_PER_INDEX_BLOCK = 1 << 16
# The bits of a record's type that are set if it stores dosages.
_DOSAGE_TYPE_BITS = 0x60
_MISSING_DOSAGE = -9
# Hard calls are read as bytes and packed while this many are in the L2 cache.
_STAGING_CALLS = 1 << 18
# A block of dosages has about this many, but enough variants to share the cost of reading the covariates.
_BLOCK_DOSAGES, _MIN_BLOCK_VARIANTS = 1 << 22, 32
# A further thread is worth starting for this many calls of a block.
_CALLS_PER_THREAD = 1 << 18
# Each reader holds its own copy of the file's index, and more than this many exhaust the memory's bandwidth.
_MAX_READERS = 16


class PgenReader:
    """The .pgen at `path`, with `n_samples` samples and `alt_counts[j]` ALT alleles in record j.

    Each ALT allele is a variant, whose calls count that allele against all the others.
    """

    def __init__(self, path: Path, n_samples: int, alt_counts: NDArray[np.intp]) -> None:
        self.path, self.n_samples, self._n_records = path, n_samples, len(alt_counts)
        self._records = np.repeat(np.arange(self._n_records, dtype=np.uint32), alt_counts)
        self._allele_offsets = None
        if len(self._records) > self._n_records:
            self._allele_offsets = np.r_[0, np.cumsum(alt_counts + 1)].astype(np.uintp)
        with path.open("rb") as file:
            self._has_dosages = self._read_header(file)
        self._open_reader().close()

    def _read_header(self, file: IO[bytes]) -> bool:
        """Check the counts, and return False if no record has dosages, which pgenlib does not tell."""
        header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
        magic_number, mode, n_records, n_samples, index_format = _HEADER.unpack(header)
        if magic_number != MAGIC_NUMBER:
            raise ValueError(
                f"{self.path} is not a PLINK 2 .pgen file: it starts with the bytes {magic_number.hex(' ')}, "
                "and not 6c 1b"
            )
        if mode != VARIANT_MAJOR_MODE and (n_samples, n_records) != (self.n_samples, self._n_records):
            raise ValueError(
                f"{self.path} has {n_samples:,} samples and {n_records:,} variants, but its .psam has "
                f"{self.n_samples:,} and its .pvar {self._n_records:,}: the files do not belong together"
            )
        # Bit 3 of the format marks a special index, and bit 2 records' types of 8 bits instead of 4.
        if mode != _VARIABLE_WIDTH_MODE or index_format & 8:
            return mode not in _HARD_CALL_MODES
        if not index_format & 4:
            return False
        block_starts = range(0, n_records, _VARIANTS_PER_INDEX_BLOCK)
        file.seek(8 * len(block_starts), os.SEEK_CUR)
        # A block of the index has the records' types, lengths and allele counts, and optionally a flag for each.
        other_bits = 8 * (1 + (index_format & 3) + (index_format >> 4 & 3)) + (index_format >> 6 == 3)
        for start in block_starts:
            n_types = min(_VARIANTS_PER_INDEX_BLOCK, n_records - start)
            if (np.frombuffer(file.read(n_types), np.uint8) & _DOSAGE_TYPE_BITS).any():
                return True
            file.seek(n_types * other_bits // 8, os.SEEK_CUR)
        return False

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            reason = error.args[0].decode(errors="replace") if type(error.args[0]) is bytes else str(error)
            message = f"{self.path} is truncated, corrupt or does not match its .pvar"
            if self._has_dosages and self._allele_offsets is not None:
                message += (
                    ", or has dosages of a multi-allelic variant, which pgenlib cannot read and "
                    "`bcftools norm -m-` splits"
                )
            raise ValueError(f"{message} (pgenlib: {reason.strip()})") from error

    def _open_reader(self) -> Any:
        pgenlib = import_optional_dependency("pgenlib", "A .pgen file")
        with self._translate_errors():
            return pgenlib.PgenReader(
                os.fsencode(self.path), self.n_samples, self._n_records, None, self._allele_offsets
            )

    def iterate_blocks(
        self, variants: range, variants_per_block: int, threads: int | None
    ) -> Generator[GenotypeBlock]:
        """Yield blocks of at most `variants_per_block` variants, in one buffer that the next block overwrites."""
        n_threads = threads or get_default_thread_count()
        buffer: NDArray[Any]
        if self._has_dosages:
            max_variants = max(_BLOCK_DOSAGES // self.n_samples, _MIN_BLOCK_VARIANTS, n_threads)
            buffer = np.empty(
                (min(variants_per_block, max_variants, len(variants)), self.n_samples), np.float32
            )
        else:
            buffer = np.empty((min(variants_per_block, len(variants)), (self.n_samples + 3) // 4), np.uint8)
        n_readers = min(
            n_threads, _MAX_READERS, len(buffer), len(buffer) * self.n_samples // _CALLS_PER_THREAD + 1
        )
        with ExitStack() as stack:
            readers = [stack.enter_context(self._open_reader()) for _ in range(n_readers)]
            # The package's own pool cannot call pgenlib, whose methods need the GIL to start.
            executor = stack.enter_context(ThreadPoolExecutor(n_readers))
            for start in variants[:: len(buffer)]:
                block = buffer[: variants.stop - start]
                bounds = [len(block) * k // n_readers for k in range(n_readers + 1)]
                tasks = [
                    (reader, start + bounds[k], block[bounds[k] : bounds[k + 1]])
                    for k, reader in enumerate(readers)
                ]
                futures = [executor.submit(self._read_variants, *task) for task in tasks[1:]]
                self._read_variants(*tasks[0])
                for future in futures:
                    future.result()
                yield GenotypeBlock(block.T, self.n_samples, not self._has_dosages, _MISSING_DOSAGE)

    def _read_variants(self, reader: Any, start: int, out: NDArray[Any]) -> None:
        """Fill each row of `out` with one variant from `start` on: its dosages, or its calls as in a .bed."""
        with self._translate_errors():
            if self._has_dosages:
                self._read_alleles(reader.read_dosages_list, start, out)
                return
            staging = np.zeros((_STAGING_CALLS // self.n_samples + 1, 4 * out.shape[1]), np.int8)
            for first in range(0, len(out), len(staging)):
                calls = staging[: len(out) - first]
                self._read_alleles(reader.read_list, start + first, calls)
                encode_bed_rows(calls, out[first : first + len(calls)])

    def _read_alleles(self, read_records: Any, start: int, out: NDArray[Any]) -> None:
        records = self._records[start : start + len(out)]
        read_records(records, out)
        if self._allele_offsets is not None:
            alleles = 1 + np.arange(start, start + len(out)) - self._records.searchsorted(records)
            for row in np.flatnonzero(alleles > 1):
                read_records(records[row : row + 1], out[row : row + 1], alleles[row])
