"""Fit a directory of Parquet files without loading it, save an Accumulator to update later, and save the fit."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

import fastreg as fr

SURCHARGES = {"centre": 0.0, "harbour": 1.5, "airport": 6.0}


def simulate_trips(month: int, trip_count: int = 100_000) -> pa.Table:
    """Simulated taxi trips. The airport is served only from the fourth month on."""
    rng = np.random.default_rng(month)
    zone = rng.integers(2 if month < 4 else 3, size=trip_count)
    km = rng.gamma(2, 3, trip_count)
    fare = 3 + 1.8 * km + np.array(list(SURCHARGES.values()))[zone] + rng.normal(0, 2, trip_count)
    tipped = rng.random(trip_count) < 1 / (1 + np.exp(1 - 0.1 * km))
    return pa.table({"km": km, "zone": np.array(list(SURCHARGES))[zone], "fare": fare, "tipped": tipped})


with tempfile.TemporaryDirectory() as directory_name:
    directory = Path(directory_name)
    (directory / "trips").mkdir()
    for month in range(1, 7):
        pq.write_table(simulate_trips(month), directory / "trips" / f"{month}.parquet")
    trips = ds.dataset(directory / "trips")

    print("Fares, in one pass over three of the four columns\n")
    fares = fr.ols("fare ~ km + C(zone, contr.treatment('centre'))", data=trips)
    print(fares.summary())

    print("\n\nTips, in a few passes\n")
    fr.logistic(["km", "zone"], "tipped", data=trips).save(directory / "tips.json")
    tips = fr.load(directory / "tips.json")
    print(tips.summary())
    print(f"Probability of a tip after 20 km: {tips.predict({'km': 20, 'zone': 'airport'})[0]:.1%}")

    accumulator = fr.Accumulator()
    for batch in trips.to_batches(columns=["km", "zone", "fare"]):
        accumulator.update(["km", "zone"], "fare", data=batch)
    accumulator.save(directory / "sums.json")
    updated = fr.load(directory / "sums.json").update(["km", "zone"], "fare", data=simulate_trips(7)).fit()
    print(
        f"\nWith a seventh month added to the saved sums: {updated.coef[0]:.4f} per km, {updated.n_obs:,} trips"
    )
