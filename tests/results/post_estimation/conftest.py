import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def data():
    rng = np.random.default_rng(3)
    row_count = 240
    table = pd.DataFrame(
        {
            "x": rng.uniform(0.5, 4, row_count),
            "z": rng.normal(size=row_count),
            "city": rng.choice(["Bergen", "Oslo", "San José"], row_count),
            "flag": rng.random(row_count) < 0.4,
            "dummy": rng.integers(2, size=row_count),
            "years": rng.integers(1, 6, row_count),
            "w": rng.integers(0, 4, row_count),
        }
    )
    signal = 0.3 * table.x - 0.4 * table.z + 0.5 * (table.city == "Oslo") * table.z + 0.4 * table.flag - 0.7
    return table.assign(
        y=signal + rng.normal(size=row_count),
        event=signal > rng.logistic(size=row_count),
        k=rng.poisson(np.exp(signal)),
    )
