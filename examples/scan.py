"""Simulate a study as one .pgen for each chromosome, scan it, and write summary statistics and manhattan.png.

Needs pgenlib, pandas and Matplotlib. The data are simulated, since people's genotypes are not public.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pgenlib

import fastreg as fr
from fastreg import plot

SAMPLE_COUNT, CHROMOSOME_COUNT, VARIANTS_PER_CHROMOSOME = 3000, 22, 300
# By chromosome, the causal variant and its effects on LDL and HDL cholesterol, in mmol/L for each allele.
EFFECTS = {1: (120, 0.25, 0), 11: (210, 0.22, -0.1), 16: (90, 0, 0.14), 19: (40, -0.35, 0)}

rng = np.random.default_rng(0)
ids = [f"{i:05}" for i in range(SAMPLE_COUNT)]


def simulate_dosages():
    """Each allele is usually a copy of its neighbour, so variants near a causal one are associated too."""
    alleles = rng.random((VARIANTS_PER_CHROMOSOME, 2, SAMPLE_COUNT), np.float32) < 0.3
    for j in range(1, VARIANTS_PER_CHROMOSOME):
        np.copyto(alleles[j], alleles[j - 1], where=rng.random((2, SAMPLE_COUNT), np.float32) < 0.9)
    alleles[::50, :, 20:] = False
    imputation_errors = rng.random((VARIANTS_PER_CHROMOSOME, SAMPLE_COUNT), np.float32) ** 200
    return np.abs(alleles.sum(axis=1, dtype=np.float32) - imputation_errors)


def write_fileset(path, chromosome, dosages):
    with pgenlib.PgenWriter(bytes(path), SAMPLE_COUNT, len(dosages), False, dosage_present=True) as writer:
        writer.append_dosages_batch(dosages)
    path.with_suffix(".psam").write_text("\n".join(["#IID", *ids, ""]))
    lines = [f"{chromosome}\t{(j + 1) * 250_000}\tv{chromosome}_{j}\tG\tA\n" for j in range(len(dosages))]
    path.with_suffix(".pvar").write_text("".join(["#CHROM\tPOS\tID\tREF\tALT\n", *lines]))


samples = pd.DataFrame({"IID": ids, "sex": rng.choice(["F", "M"], SAMPLE_COUNT)})
samples["age"] = rng.integers(40, 70, SAMPLE_COUNT)
samples["ldl"] = 2.5 + 0.02 * samples["age"] + rng.normal(0, 0.8, SAMPLE_COUNT)
samples["hdl"] = 1.6 - 0.3 * (samples["sex"] == "M") + rng.normal(0, 0.35, SAMPLE_COUNT)

with TemporaryDirectory() as directory:
    filesets = [Path(directory, f"chr{chromosome}.pgen") for chromosome in range(1, CHROMOSOME_COUNT + 1)]
    for chromosome, path in enumerate(filesets, 1):
        write_fileset(path, chromosome, dosages := simulate_dosages())
        if chromosome in EFFECTS:
            variant, *effects = EFFECTS[chromosome]
            samples[["ldl", "hdl"]] += np.outer(dosages[variant], effects)
    # Samples are matched by ID, so the file may be shuffled and incomplete.
    phenotypes = Path(directory, "phenotypes.tsv.gz")
    samples.sample(frac=0.98, random_state=0).to_csv(phenotypes, sep="\t", index=False)

    result = fr.scan(
        filesets,
        phenotypes,
        traits=["ldl", "hdl"],
        covariates=phenotypes,
        covariate_names=["age", "sex"],
        min_maf=0.01,
    )

print(result)
for trait in result.trait_names:
    result[trait].write_summary_statistics(f"{trait}.tsv.gz")
    print(f"Wrote {trait}.tsv.gz; the genomic inflation is {result[trait].genomic_inflation:.2f}")
hits = result[result.p_values < 5e-8].to_frame().query("p_value < 5e-8")
lead_variants = hits.loc[hits.groupby(["trait", "chromosome"])["p_value"].idxmin()]
print(
    lead_variants[["trait", "chromosome", "id", "n_obs", "coef", "std_error", "p_value"]].to_string(
        index=False
    )
)

figure, (manhattan_axes, qq_axes) = plt.subplots(
    1, 2, figsize=(14, 4), width_ratios=[3, 1], layout="constrained"
)
plot.manhattan(result, max_labels=10, ax=manhattan_axes)
plot.qq(result, ax=qq_axes)
figure.savefig("manhattan.png", dpi=120)
print("Wrote manhattan.png")
