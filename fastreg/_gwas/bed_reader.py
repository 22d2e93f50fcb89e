"""Read the genotype calls of a PLINK 1 .bed, one block of variants at a time."""

from collections.abc import Generator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastreg._gwas.genotype_block import GenotypeBlock

MAGIC_NUMBER, VARIANT_MAJOR_MODE = b"\x6c\x1b", b"\x01"
_HEADER_BYTES = 3


class BedReader:
    """The .bed at `path`. `n_samples` and `n_variants` are the line counts of its .fam and its .bim."""

    def __init__(self, path: Path, n_samples: int, n_variants: int) -> None:
        self.path, self.n_samples, self.n_variants = path, n_samples, n_variants
        self._bytes_per_variant = (n_samples + 3) // 4
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
        if header != MAGIC_NUMBER + VARIANT_MAJOR_MODE:
            raise ValueError(f"{path} {_describe_invalid_header(header)}")
        self._check_file_size()

    def _check_file_size(self) -> None:
        file_size = self.path.stat().st_size
        expected_size = _HEADER_BYTES + self.n_variants * self._bytes_per_variant
        if file_size == expected_size:
            return
        data_bytes, causes = file_size - _HEADER_BYTES, []
        if file_size < expected_size:
            causes.append("the .bed is truncated")
        if data_bytes and self._bytes_per_variant and not data_bytes % self._bytes_per_variant:
            causes.append(f"the .bim should have {data_bytes // self._bytes_per_variant:,} lines")
        if data_bytes and self.n_variants and not data_bytes % self.n_variants:
            max_samples = 4 * data_bytes // self.n_variants
            causes.append(f"the .fam should have {max_samples - 3:,} to {max_samples:,} lines")
        raise ValueError(
            f"{self.path} has {file_size:,} bytes, but the {self.n_samples:,} samples of its .fam "
            f"and the {self.n_variants:,} variants of its .bim need {expected_size:,}: "
            + ", or ".join(causes or ["the files do not belong together"])
        )

    def iterate_blocks(
        self, variants: range, variants_per_block: int, threads: int | None
    ) -> Generator[GenotypeBlock]:
        """Yield blocks of `variants_per_block` variants, in one buffer that the next block overwrites."""
        buffer = np.empty((min(variants_per_block, len(variants)), self._bytes_per_variant), np.uint8)
        with self.path.open("rb") as file:
            file.seek(_HEADER_BYTES + variants.start * self._bytes_per_variant)
            for first_variant in variants[::variants_per_block]:
                block = buffer[: variants.stop - first_variant]
                if file.readinto(block.data) != block.size:
                    raise ValueError(f"{self.path} was truncated while it was being read")
                self._check_padding(block[:, -1])
                yield GenotypeBlock(block.T, self.n_samples, True)

    def _check_padding(self, last_bytes: NDArray[np.uint8]) -> None:
        """Detect a .fam that lacks a line although the size of the .bed matches.

        The calls of the last sample then lie in the padding bits of each variant's last byte, which writers
        fill with one code, nearly always 0.
        """
        padding_bits = last_bytes >> 2 * (self.n_samples % 4) if self.n_samples % 4 else last_bytes[:0]
        if len(np.unique(padding_bits & 3)) > 2:
            raise ValueError(
                f"{self.path} contains calls for more than the {self.n_samples:,} samples of its .fam, "
                "so the .fam lacks a line or belongs to another study"
            )


def _describe_invalid_header(header: bytes) -> str:
    if header == MAGIC_NUMBER + b"\x00":
        return "is in the old sample-major layout; `plink --make-bed` rewrites it"
    if len(header) < _HEADER_BYTES and MAGIC_NUMBER.startswith(header):
        return f"is truncated: it has only {len(header)} bytes"
    return f"is not a PLINK 1 .bed file: it starts with the bytes {header.hex(' ')}, and not 6c 1b 01"
