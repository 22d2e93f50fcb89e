"""Write summary statistics in GWAS-SSF, the tab-separated format of the GWAS Catalog."""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
lazy import gzip
lazy from compression import zstd

import numpy as np

from fastreg._model.chromosome_codes import normalize_chromosome
from fastreg._serialization.decimal_format import format_numbers
from fastreg._utils.array_types import Floats
from fastreg._utils.atomic_write import open_atomically

# The mandatory columns in their order, the recommended ones, and the variant's ID in its fileset.
_COLUMN_NAMES = (
    "chromosome", "base_pair_location", "effect_allele", "other_allele", "beta", "standard_error",
    "effect_allele_frequency", "p_value", "variant_id", "rsid", "n", "id",
)  # fmt: skip
_NUMBER_BY_CHROMOSOME = {"X": "23", "XY": "23", "Y": "24", "MT": "25"}
_RSID_PATTERN = re.compile(r"rs[0-9]+")
_ROWS_PER_CHUNK = 1 << 14
# Both formats allow concatenated members. Digits compress little better at higher levels, and much more slowly.
_COMPRESSOR_BY_SUFFIX: dict[str, Callable[[], Callable[[bytes], bytes]]] = {
    ".gz": lambda: partial(gzip.compress, compresslevel=1),
    ".zst": lambda: zstd.compress,
}


def write_gwas_ssf(
    path: str | os.PathLike[str],
    variants: dict[str, np.ndarray],
    coef: Floats,
    std_errors: Floats,
    frequencies: Floats,
    log10_p_values: Floats,
    n_obs: Floats,
) -> None:
    """The format allows no missing estimate or p-value, so variants that lack one are left out."""
    if Path(path).suffix == ".bgz":
        raise ValueError(
            f"path={os.fspath(path)!r} names a BGZF file; write .tsv and run bgzip on it, or write .gz"
        )
    compress = _COMPRESSOR_BY_SUFFIX.get(Path(path).suffix, lambda: bytes)()
    tested_rows = np.flatnonzero(np.isfinite(coef) & np.isfinite(std_errors) & np.isfinite(log10_p_values))
    with open_atomically(path) as file:
        file.write(compress("\t".join(_COLUMN_NAMES).encode() + b"\n"))
        for start in range(0, len(tested_rows), _ROWS_PER_CHUNK):
            rows = tested_rows[start : start + _ROWS_PER_CHUNK]
            chromosomes = _number_chromosomes(variants["chromosome"][rows].tolist())
            positions = list(map(str, variants["position"][rows].tolist()))
            ids, effect_alleles, other_alleles = (
                variants[name][rows].tolist() for name in ("id", "effect_allele", "other_allele")
            )
            # Formatting from the logarithm keeps p-values that float64 cannot hold.
            exponents = np.floor(log10_p_values[rows])
            columns = (
                chromosomes,
                positions,
                effect_alleles,
                other_alleles,
                *(
                    format_numbers(values[rows], np.zeros(len(rows)))
                    for values in (coef, std_errors, frequencies)
                ),
                format_numbers(10 ** (log10_p_values[rows] - exponents), exponents),
                map("_".join, zip(chromosomes, positions, other_alleles, effect_alleles, strict=True)),
                [name if _RSID_PATTERN.fullmatch(name) else "NA" for name in ids],
                map(str, n_obs[rows].astype(np.int64).tolist()),
                ids,
            )
            file.write(compress("\n".join(map("\t".join, zip(*columns, strict=True))).encode() + b"\n"))


def _number_chromosomes(codes: list[str]) -> list[str]:
    names = {code: normalize_chromosome(code) for code in set(codes)}
    numbers = {code: _NUMBER_BY_CHROMOSOME.get(name, name) for code, name in names.items()}
    return list(map(numbers.__getitem__, codes))
