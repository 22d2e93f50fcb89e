"""PLINK 2's rules for X, Y and MT: their ploidy, the samples that they test, and the covariate of sex."""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg._model.chromosome_codes import normalize_chromosome
from fastreg._utils.array_types import Floats


class ChromosomeKind(IntEnum):
    """The pseudo-autosomal regions (XY, PAR1 and PAR2) and unplaced contigs count as autosomes."""

    AUTOSOME = 0
    X = 1
    Y = 2
    MT = 3

    @property
    def is_haploid(self) -> bool:
        return self in (ChromosomeKind.Y, ChromosomeKind.MT)


_KIND_BY_NAME = {"X": ChromosomeKind.X, "Y": ChromosomeKind.Y, "MT": ChromosomeKind.MT}


def group_variants_by_kind(chromosomes: NDArray[Any]) -> dict[ChromosomeKind, list[range]]:
    """Return the maximal ranges of consecutive variants of each kind that occurs in `chromosomes`."""
    starts = [0, *(np.flatnonzero(chromosomes[1:] != chromosomes[:-1]) + 1).tolist()]
    ranges_by_kind: dict[ChromosomeKind, list[range]] = {}
    for start, stop in zip(starts, [*starts[1:], len(chromosomes)], strict=True):
        kind = _KIND_BY_NAME.get(normalize_chromosome(chromosomes[start]), ChromosomeKind.AUTOSOME)
        ranges = ranges_by_kind.setdefault(kind, [])
        ranges.append(range(ranges.pop().start if ranges and ranges[-1].stop == start else start, stop))
    return ranges_by_kind


def build_sex_covariate(
    kind: ChromosomeKind, is_male: Floats, is_complete: NDArray[np.bool_]
) -> Floats | None:
    """Return the covariate that `kind` adds, which is NaN for the samples that it excludes, or None.

    `is_male` is NaN where the sex is unknown, and `is_complete` marks the samples that an autosome tests.
    """
    has_males, has_females = (np.any(is_male[is_complete] == code) for code in (1, 0))
    if kind is ChromosomeKind.X and has_males and has_females:
        return is_male
    if kind is ChromosomeKind.Y and has_females:
        # A constant is aliased with the intercept, so its only effect is to exclude the females.
        return np.where(is_male == 0, np.nan, 0)
    return None
