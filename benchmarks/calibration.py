"""False positives of the binary scans at 1 case for 100 controls. Run ``python -m benchmarks.calibration``.

It prints the table in docs/scan.md, in a few minutes. No variant has an effect, and a covariate has the odds ratio e.
"""

import numpy as np

import fastreg as fr

CASE_COUNT, SAMPLE_COUNT, VARIANT_COUNT = 50, 5050, 20_000
ALLELE_FREQUENCIES = 0.002, 0.02
LEVELS = 1e-2, 1e-3, 1e-4, 1e-5
# Each trait is a new draw of the cases, for the same variants. The Wald scan is too slow for as many.
TRAIT_COUNT_BY_TEST = {"score": 250, "wald": 2}


def count_false_positives(G: np.ndarray, test: str, rng: np.random.Generator) -> np.ndarray:
    """The number of p-values below each of LEVELS."""
    options = {"firth_threshold": 0} if test == "score" else {}
    counts = np.zeros(len(LEVELS), int)
    for _ in range(TRAIT_COUNT_BY_TEST[test]):
        risk = rng.normal(size=SAMPLE_COUNT)
        liability = risk + rng.logistic(size=SAMPLE_COUNT)
        is_case = liability >= np.sort(liability)[-CASE_COUNT]
        p_values = fr.scan(G, is_case, covariates=risk, family="binomial", test=test, **options).p_values
        counts += np.count_nonzero(p_values[:, None] < LEVELS, axis=0)
    return counts


def main() -> None:
    rng = np.random.default_rng(0)
    print("| Test | Allele frequency |", " | ".join(f"p < {level:.0e}" for level in LEVELS), "|")
    print("| --- " * (2 + len(LEVELS)) + "|")
    for frequency in ALLELE_FREQUENCIES:
        G = np.array(
            [rng.binomial(2, frequency, SAMPLE_COUNT).astype(np.int8) for _ in range(VARIANT_COUNT)]
        ).T
        for test, trait_count in TRAIT_COUNT_BY_TEST.items():
            counts, test_count = count_false_positives(G, test, rng), trait_count * VARIANT_COUNT
            cells = (
                f"{count:,} / {level * test_count:,g}" for count, level in zip(counts, LEVELS, strict=True)
            )
            print(f"| `{test}` | {frequency} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
