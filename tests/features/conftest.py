import numpy as np
import pandas as pd
import pytest


def generated_trips(rows, seed=0):
    """`score` has a curve in age, a step in time, and the pairs age × speed and speed × road."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.uniform(18, 80, rows),
            "speed": rng.normal(60, 15, rows),
            "noise": rng.exponential(size=rows) * (rng.random(rows) < 0.3),
            "road": rng.choice(["city", "rural", "motorway"], rows),
            "colour": rng.choice(["red", "blue", "grey", "white"], rows),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 700, rows), "D"),
        }
    )
    age, speed = (frame.age - 50) / 20, (frame.speed - 60) / 15
    frame["score"] = age**2 + age * speed + speed * (frame.road == "city")
    frame["score"] += frame.day > "2025-03-15"
    frame["cost"] = frame.score + rng.normal(0, 0.3, rows)
    frame["crash"] = np.where(frame.score + rng.logistic(size=rows) > 1, "yes", "no")
    frame["claims"] = rng.poisson(np.exp(frame.score / 4))
    return frame


@pytest.fixture
def trips():
    """Gives the columns to learn from, and one target."""

    def make(target, rows=1500, seed=0):
        frame = generated_trips(rows, seed)
        return frame.drop(columns=list({"score", "cost", "crash", "claims"} - {target}))

    return make
