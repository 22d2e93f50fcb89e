"""Fit rows that are stored on the workers of a Dask cluster. Only sums are sent to the client."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
from distributed import Client, LocalCluster

import fastreg as fr

TRUE_COEFFICIENTS = np.array([0.5, -0.25, 0.0, 1.0])


def main() -> None:
    rng = da.random.default_rng(0)
    X = rng.standard_normal((1_000_000, len(TRUE_COEFFICIENTS)), chunks=(125_000, -1)).persist()
    probability = 1 / (1 + da.exp(1 - X @ TRUE_COEFFICIENTS))
    y = (rng.random(len(X), chunks=125_000) < probability).persist()
    print(f"Dask arrays, simulated with an intercept of -1 and slopes of {TRUE_COEFFICIENTS}\n")
    print(fr.logistic(X, y).summary())

    frame = dd.from_dask_array(da.hstack([X, y[:, None]]), columns=["a", "b", "c", "d", "clicked"])
    print("\n\nA Dask DataFrame, with a formula and robust errors\n")
    print(fr.logistic("clicked ~ a * b + d", data=frame, cov_type="HC1").summary())


if __name__ == "__main__":
    # On a real cluster, give Client the scheduler's address. Every machine needs fastreg installed.
    with LocalCluster(n_workers=2, host="127.0.0.1", dashboard_address=None) as cluster, Client(cluster):
        main()
