"""Simulated studies as PLINK filesets, and their scans by fastreg and by PLINK 2."""

import shutil
import subprocess
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
lazy import pandas as pd
lazy import pgenlib

import fastreg as fr

from . import data
from .external import PeerUnavailableError
from .harness import Call, Comparison, Peer

COVARIATE_COUNT = 10
# The two-bit codes of a .bed for 0, 1 and 2 copies, and for -9, whose index wraps around to 3.
_BED_CODES = np.array([3, 2, 0, 1], np.uint8)


@lru_cache(maxsize=1)
def write_fileset(storage: str, missing_rate: float, sample_count: int, variant_count: int) -> Path:
    """`storage` is "bed", "pgen" for hard calls, or "dosages" for a .pgen in which a third are not integers."""
    calls, rng = data.draw_genotypes(sample_count, variant_count).T, np.random.default_rng(0)
    if missing_rate:
        calls = calls.copy()
        calls.reshape(-1)[rng.integers(calls.size, size=int(missing_rate * calls.size))] = -9
    path = data.make_temporary_directory() / ("study.bed" if storage == "bed" else "study.pgen")
    if storage == "bed":
        with path.open("wb") as file:
            file.write(b"\x6c\x1b\x01")
            for row in calls:
                codes = np.pad(_BED_CODES[row & 3], (0, -sample_count % 4))
                file.write(codes[::4] | codes[1::4] << 2 | codes[2::4] << 4 | codes[3::4] << 6)
    else:
        has_dosages = storage == "dosages"
        with pgenlib.PgenWriter(
            bytes(path), sample_count, variant_count, False, dosage_present=has_dosages
        ) as writer:
            for row in calls:
                if has_dosages:
                    errors = np.maximum(rng.random(sample_count, np.float32) - 2 / 3, 0)
                    writer.append_dosages(np.where(row < 0, row, np.abs(row - errors)))
                else:
                    writer.append_biallelic(row)
    # PLINK 2 reads a .psam and a .pvar without a header as a .fam and a .bim.
    sample_suffix, variant_suffix = (".fam", ".bim") if storage == "bed" else (".psam", ".pvar")
    path.with_suffix(sample_suffix).write_text("".join(f"s{i} s{i} 0 0 0 -9\n" for i in range(sample_count)))
    path.with_suffix(variant_suffix).write_text(
        "".join(f"1 v{j} 0 {j + 1} A G\n" for j in range(variant_count))
    )
    return path


def _write_sample_table(path: Path, values: dict[str, np.ndarray]) -> Path:
    table = pd.DataFrame(values)
    ids = [f"s{i}" for i in table.index]
    pd.DataFrame({"#FID": ids, "IID": ids}).join(table).to_csv(path, sep="\t", index=False)
    return path


def _make_plink_peer(genotypes: Path, traits: Path, covariates: Path) -> Peer:
    output_directory = data.make_temporary_directory()
    command = [
        "plink2", "--bfile" if genotypes.suffix == ".bed" else "--pfile", genotypes.with_suffix(""),
        "--pheno", traits, "--covar", covariates,
        "--covar-variance-standardize", "--glm", "hide-covar", "omit-ref", "--out", output_directory / "scan",
    ]  # fmt: skip

    def prepare_call() -> Call:
        if not shutil.which("plink2"):
            raise PeerUnavailableError("no plink2 on PATH; install it with the system's package manager")
        return partial(subprocess.run, command, check=True, capture_output=True)

    def read_answer(_: Any) -> np.ndarray:
        return pd.read_csv(next(output_directory.glob("*.glm.*")), sep="\t").filter(like="_STAT").to_numpy()

    return Peer("PLINK 2", prepare_call, read_answer)


def write_traits_and_covariates(X: np.ndarray, y: np.ndarray) -> tuple[Path, Path]:
    directory = data.make_temporary_directory()
    return (
        _write_sample_table(directory / "traits.tsv", {"y": y}),
        _write_sample_table(directory / "covariates.tsv", data.split_named_columns(X)),
    )


def compare_with_plink(
    storage: str, family: str, missing_rate: float, sample_count: int, variant_count: int
) -> Comparison:
    genotypes = write_fileset(storage, missing_rate, sample_count, variant_count)
    X, y = data.make_problem(sample_count, COVARIATE_COUNT, family)
    traits, covariates = write_traits_and_covariates(X, y.astype(int) + 1 if family == "binomial" else y)
    return Comparison(
        lambda: fr.scan(genotypes, traits, covariates=covariates, family=family).t_values,
        [_make_plink_peer(genotypes, traits, covariates)],
        tolerance=1e-3,  # PLINK prints six digits, and fits logistic models in float32
    )
