import json
import warnings

import numpy as np
import pandas as pd
import pytest

import snugfit
from snugfit import Dataset
from tests.helpers import command
from tests.production import tables
from tests.production.tables import CITY, TERMS, as_records, options_for


def orders(rows, seed=0):
    return tables.orders(rows, seed).assign(shop=np.random.default_rng(seed).integers(0, 320, rows))


def said(call, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*arguments)
    return "\n".join(str(each.message) for each in caught)


@pytest.fixture(scope="module")
def model():
    options = options_for("cost", max_levels=300, curve=TERMS["curve"])
    return snugfit.Ridge().fit(Dataset(orders(3000), **options))


def moved(rows=1000):
    frame = orders(rows, 1)
    frame.loc[frame.index % 10 < 3, CITY] = "Lyon"
    frame.loc[frame.index % 10 < 2, "price"] = 1e6
    frame.loc[frame.index % 10 < 6, "shop"] += 1000
    return frame.assign(age=frame.age.where(frame.index % 2 == 0))


def test_evaluate_gives_the_shares(model):
    frame, training = moved(), orders(3000)
    found = {(x["column"], x["kind"]): x for x in model.evaluate(frame)["drift"]}
    outside = (frame.price > training.price.max()) | (frame.price < training.price.min())
    assert {key: each["share"] for key, each in found.items()} == pytest.approx(
        {
            (CITY, "unseen"): 0.3,
            ("shop", "unseen"): 0.6,  # which is hashed
            ("price", "out of range"): outside.mean(),
            ("age", "missing"): frame.age.isna().mean(),
        },
        abs=0.02,  # an unseen level may fall into another's bucket
    )
    assert found["age", "missing"]["training_share"] == training.age.isna().mean()


def test_every_way_to_predict_says_the_same(model, tmp_path):
    frame, out = moved(), tmp_path / "out.csv"
    expected = said(model.predict, frame)
    assert expected.count("\n") == 3
    assert f"{orders(3000).price.max():.6g}. Check its unit" in expected
    assert said(model.predict, as_records(frame)) == expected
    assert said(lambda: snugfit.write_predictions(model, frame, out=out)) == expected
    model.save(tmp_path / "model")
    frame.to_csv(path := tmp_path / "new.csv", index=False)
    for _ in range(2):  # the second time from the cache
        ran = command("evaluate", tmp_path / "model", path, "--json").checked()
        assert all(f"warning: {line}" in ran.stderr for line in expected.splitlines())
        assert len(json.loads(ran.stdout)["drift"]) == 4


@pytest.mark.parametrize("rows", [20, 60, 500])
def test_rows_of_the_same_kind_draw_no_warning(model, rows):
    assert not any(said(model.predict, as_records(orders(rows, seed))) for seed in range(1, 15))


def test_nor_does_a_long_tail_or_a_sample_of_sorted_rows():
    rng, rows = np.random.default_rng(0), 150_000
    frame = (
        pd.DataFrame(rng.normal(size=(rows, 8))).add_prefix("x").assign(user=rng.zipf(1.3, rows))
    )
    frame.loc[: rows // 3, "x1"] = np.nan
    model = snugfit.Ridge(tol=0.1).fit(Dataset(frame[::20], target="x0", categorical="user"))
    assert "drift" not in model.evaluate(frame)
    assert "x1" in said(model.predict, frame[rows // 2 :])
