"""Find the files of PLINK filesets, and join consecutive filesets that have the same samples."""

import os
from collections.abc import Generator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg._gwas.bed_reader import BedReader
from fastreg._gwas.chromosomes import ChromosomeKind, group_variants_by_kind
from fastreg._gwas.genotype_block import GenotypeBlock
from fastreg._gwas.pgen_reader import PgenReader
from fastreg._gwas.plink_tables import Samples, read_samples, read_variants, split_alt_alleles
from fastreg._gwas.text_files import COMPRESSION_SUFFIXES, get_format_suffix

# The tables of samples and of variants, by the suffix of the genotypes. A .pgen may have those of a .bed.
_TABLE_SUFFIXES = {".bed": ([".fam"], [".bim"]), ".pgen": ([".psam", ".fam"], [".pvar", ".bim"])}


class PlinkFilesets:
    """Filesets that have the same `samples`, as one sequence of variants. `sample_suffix` is .fam or .psam."""

    variant_names = None

    def __init__(self, samples: Samples, sample_suffix: str) -> None:
        self.samples, self.sample_suffix = samples, sample_suffix
        self.n_samples, self.n_variants = len(samples.iids), 0
        self._readers: list[tuple[range, BedReader | PgenReader]] = []
        self._variant_tables: list[dict[str, NDArray[Any]]] = []

    def append_fileset(self, genotype_path: Path) -> None:
        variants = read_variants(_find_table(genotype_path, _TABLE_SUFFIXES[genotype_path.suffix][1]))
        reader: BedReader | PgenReader
        if genotype_path.suffix == ".bed":
            reader = BedReader(genotype_path, self.n_samples, len(variants["id"]))
        else:
            variants, alt_counts = split_alt_alleles(variants)
            reader = PgenReader(genotype_path, self.n_samples, alt_counts)
        self._readers.append((range(self.n_variants, self.n_variants + len(variants["id"])), reader))
        self._variant_tables.append(variants)
        self.n_variants += len(variants["id"])

    @cached_property
    def variants(self) -> dict[str, NDArray[Any]]:
        """The columns of all the variant tables. No fileset may be appended once this has been read."""
        tables = self._variant_tables
        return {name: np.concatenate([table.pop(name) for table in tables]) for name in list(tables[0])}

    @property
    def ranges_by_kind(self) -> dict[ChromosomeKind, list[range]]:
        return group_variants_by_kind(self.variants["chromosome"])

    def iterate_blocks(
        self, variants: range, variants_per_block: int, threads: int | None
    ) -> Generator[GenotypeBlock]:
        """Yield blocks of at most `variants_per_block` variants. Each is valid until the next is requested."""
        for file_variants, reader in self._readers:
            first = file_variants.start
            if overlap := range(
                max(variants.start - first, 0), min(variants.stop - first, len(file_variants))
            ):
                yield from reader.iterate_blocks(overlap, variants_per_block, threads)


def open_filesets(paths: Sequence[str | os.PathLike[str]]) -> list[PlinkFilesets]:
    """Each of `paths` names a .bed or a .pgen, with or without its suffix."""
    groups: list[PlinkFilesets] = []
    genotype_paths = [_find_genotype_file(Path(path)) for path in paths]
    for index, genotype_path in enumerate(genotype_paths):
        if genotype_path in genotype_paths[:index]:
            raise ValueError(f"G lists {str(genotype_path)!r} twice; list each fileset once")
        sample_path = _find_table(genotype_path, _TABLE_SUFFIXES[genotype_path.suffix][0])
        samples = read_samples(sample_path)
        if not groups or not samples.is_identical_to(groups[-1].samples):
            groups.append(PlinkFilesets(samples, get_format_suffix(sample_path)))
        groups[-1].append_fileset(genotype_path)
    return groups


def _find_genotype_file(path: Path) -> Path:
    candidates = [path] if path.suffix in _TABLE_SUFFIXES else [Path(f"{path}{s}") for s in _TABLE_SUFFIXES]
    for candidate in candidates:
        if candidate.exists():
            return candidate
    if path.exists():
        raise ValueError(
            f"G must be an array or the path of a PLINK .bed or .pgen, not {str(path)!r}; "
            "`plink2 --make-pgen` or `--make-bed` converts VCF and BGEN files"
        )
    raise FileNotFoundError(f"G names no fileset: there is no {' and no '.join(map(str, candidates))}")


def _find_table(genotype_path: Path, suffixes: list[str]) -> Path:
    """Return the first table with one of `suffixes` that exists beside the genotypes, compressed or not."""
    paths = [
        genotype_path.with_suffix(suffix + ending)
        for suffix in suffixes
        for ending in ("", *COMPRESSION_SUFFIXES)
    ]
    return next(filter(Path.exists, paths), paths[0])
