"""Write plink_reference.json. Run ``python -m tests.reference.make_plink_reference`` with plink2 on PATH."""

import csv
import json
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tests.gwas.support import write_pgen, write_table

REFERENCE_PATH = Path(__file__).with_name("plink_reference.json")
CHROMOSOMES = ["1", "1", "1", "PAR1", "X", "X", "X", "Y", "Y", "MT", "MT"]
N_SAMPLES = 900


def write_study(output_directory):
    """Write study.pgen, with dosages and missing calls, and samples.tsv. RandomState's stream is frozen."""
    rng = np.random.RandomState(0)
    is_male = rng.rand(N_SAMPLES, 1) < 0.5
    is_haploid = np.isin(CHROMOSOMES, ["Y", "MT"]) | (is_male & np.isin(CHROMOSOMES, ["X"]))
    first, second = 1 * (rng.rand(2, N_SAMPLES, len(CHROMOSOMES)) < rng.uniform(0.2, 0.7, len(CHROMOSOMES)))
    G = np.abs(first + np.where(is_haploid, first, second) - rng.randint(5000, size=first.shape) / 2**14)
    age = rng.normal(size=N_SAMPLES)
    eta = 0.3 * (G[:, ::2] - 1).sum(axis=1) + 0.5 * age + is_male[:, 0]
    G[(rng.rand(*G.shape) < 0.02) | (~is_male & np.isin(CHROMOSOMES, ["Y"]))] = np.nan
    write_pgen(output_directory / "study.pgen", G, chromosomes=CHROMOSOMES, sexes=list(2 - is_male[:, 0]))
    columns = {
        "#IID": [f"s{i}" for i in range(N_SAMPLES)],
        "gaussian": eta + rng.normal(size=N_SAMPLES),
        "binomial": 1 + (eta + rng.logistic(size=N_SAMPLES) > 0),
        "age": age,
    }
    write_table(output_directory / "samples.tsv", columns)


def run_plink(output_directory, family):
    options = (
        f"--pfile study --pheno samples.tsv --pheno-name {family} --covar samples.tsv --covar-name age "
        "--glm hide-covar omit-ref cols=+beta --memory 700"
    )
    subprocess.run(["plink2", *options.split()], cwd=output_directory, check=True, capture_output=True)
    with next(output_directory.glob(f"plink2.{family}.glm.*")).open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    return {name: [float(row[name]) for row in rows] for name in ("OBS_CT", "BETA", "SE", "P")}


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        write_study(Path(directory))
        reference = {family: run_plink(Path(directory), family) for family in ("gaussian", "binomial")}
    version = subprocess.run(
        ["plink2", "--version"], check=True, capture_output=True, text=True
    ).stdout.strip()
    REFERENCE_PATH.write_text(json.dumps({"version": version} | reference) + "\n")
