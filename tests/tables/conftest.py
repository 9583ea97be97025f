import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def orders():
    """A table with a column of each kind, and holes."""
    rng, rows = np.random.default_rng(0), 400
    frame = pd.DataFrame(
        {
            "price": rng.lognormal(7, 1, rows).round(2) - 500,
            "item count": rng.integers(1, 9, rows),
            "city": rng.choice(["Paris", "São Paulo", "New York, NY", "Köln"], rows),
            "zip": rng.choice(["00123", "123", "0123", "98765"], rows),
            "placed": pd.Timestamp("2023-11-01")
            + pd.to_timedelta(rng.integers(0, 3000, rows), "h"),
            "note": [
                " ".join(rng.choice(["late", "gift", "box", "torn", "ok", "été"], 4))
                for _ in range(rows)
            ],
        }
    )
    scores = (
        frame["price"] / 1500 + (frame["city"] == "Paris") + 2 * frame["note"].str.contains("torn")
    )
    frame["returned"] = np.where(scores + rng.logistic(size=rows) > 2, "Yes", "No")
    for name in ("price", "city", "placed", "note"):
        frame[name] = frame[name].mask(rng.random(rows) < 0.05)
    return frame
