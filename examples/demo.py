"""Fit two real data sets, then time a large fit against NumPy."""

import statistics
import time

import numpy as np
from sklearn.datasets import load_breast_cancer, load_diabetes

import fastreg as fr

print("Diabetes progression after one year (Efron, Hastie, Johnstone and Tibshirani, 2004)\n")
patients = load_diabetes(as_frame=True, scaled=False).frame
print(fr.ols(["age", "sex", "bmi", "bp", "s3", "s5"], "target", data=patients).summary())

print("\n\nWhether a breast mass is malignant (Wolberg, Street and Mangasarian, 1995)\n")
masses = load_breast_cancer(as_frame=True).frame
masses["malignant"] = masses["target"] == 0
features = ["mean radius", "mean texture", "mean smoothness", "mean concavity"]
fit = fr.logistic(features, "malignant", data=masses)
print(fit.summary())
print(f"Classified correctly, in sample: {np.mean(fit.predict_class(masses) == masses['malignant']):.1%}")

rng = np.random.default_rng(0)
X = rng.standard_normal((1_000_000, 20))
y = 1 + X @ rng.standard_normal(20) + rng.standard_normal(len(X))


def solve_normal_equations():
    sums = np.ones(len(X)) @ X
    gram = np.block([[len(X), sums], [sums[:, None], X.T @ X]])
    return np.linalg.solve(gram, np.r_[y.sum(), y @ X])


solvers = {"fastreg": lambda: fr.ols(X, y).params, "NumPy normal equations": solve_normal_equations}
durations = {name: [] for name in solvers}
for _ in range(5):
    for name, call in solvers.items():
        time.sleep(0.15)  # lets OpenBLAS's threads stop spinning
        start = time.perf_counter()
        call()
        durations[name].append(time.perf_counter() - start)

info = fr.runtime_info()
print(f"\n\nLeast squares on 1,000,000 x 20 (CPU target {info['target']}, {info['threads']} threads)\n")
medians = {name: statistics.median(seconds) for name, seconds in durations.items()}
for name, seconds in medians.items():
    print(f"{name:<24}{1000 * seconds:7.1f} ms")
fastreg_seconds, numpy_seconds = medians.values()
difference = np.abs(fr.ols(X, y).params - solve_normal_equations()).max()
print(f"Speed-up {numpy_seconds / fastreg_seconds:.1f}x; the estimates differ by at most {difference:.0e}.")
