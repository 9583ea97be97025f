"""A table with a column of each kind, whose names and levels would break a careless query."""

import numpy as np
import pandas as pd

CITY, NOTE = 'city"; --', "note"
CITIES = [
    "O'Hare; DROP TABLE data",
    "São Paulo",
    "ÅRE",
    "a:b",
    "back\\slash",
    "50%",
    "m²",
    "Ürümqi",
]


def orders(rows=600, seed=0, *, new=False):
    """With `new`, some levels are unseen or spelled otherwise, and some numbers are far out."""
    rng = np.random.default_rng(seed)
    others = ["Lyon", " são paulo ", "Åre", "ÜRÜMQI", "N/A"] * new
    frame = pd.DataFrame(
        {
            "price": rng.lognormal(3, 1 + new, rows).round(2),
            "age": rng.integers(18 - 9 * new, 80, rows).astype(float),
            "views": rng.geometric(0.02 / (1 + 9 * new), rows) - 3.0,
            CITY: rng.choice(CITIES + others, rows),
            "shop": rng.integers(0, 20 + 2 * new, rows),
            "gift": rng.random(rows) < 0.3,
            "placed": pd.Timestamp("2023-11-01" if not new else "2022-12-01")
            + pd.to_timedelta(rng.integers(0, 9000 * (1 + 3 * new), rows), "h"),
            "slot": [f"{h}:{m:02}" for h, m in rng.integers(0, [24, 60], (rows, 2))],
            "years": rng.uniform(0.2, 2, rows),
        }
    )
    score = np.sin(frame.age / 9) + (frame[CITY] == "ÅRE") * np.log(frame.price) / 2 + frame.gift
    frame["cost"] = score + rng.normal(size=rows)
    frame["claims"] = rng.poisson(np.exp(score / 3) * frame.years)
    frame["late"] = np.where(frame.cost > 0.7, "it's late", "no")
    frame["size"] = np.digitize(frame.cost, [0, 1])
    for name in ("price", "age", "views", CITY, "placed", "slot"):
        frame[name] = frame[name].mask(rng.random(rows) < 0.04)
    return frame


TARGETS = ["cost", "claims", "late", "size"]
KINDS = {"bin": "views", "categorical": "shop"}
TERMS = {
    "curve": ["price", "placed"],
    "pair": ["age:price", f"{CITY}:price", "placed:gift", "slot:views"],
    "cross": [f"{CITY}:gift", "views:slot", "age:shop"],
}


def options_for(target, **others):
    return {"target": target, "ignore": [x for x in TARGETS if x != target]} | KINDS | others


def with_notes(frame, seed=0):
    rng, words = np.random.default_rng(seed), ["Late", "gift,", "box", "été", "ΟΔΟΣ", "a—b", "7"]
    notes = [" ".join(rng.choice(words, rng.integers(0, 9))) for _ in range(len(frame))]
    return frame.assign(note=notes)


def as_records(frame):
    return frame.to_dict("records")
