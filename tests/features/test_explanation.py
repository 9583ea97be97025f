"""The report's account of a model, against effects that are known."""

import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest

import snugfit
from snugfit.data.opening import open_source
from snugfit.report.effects import effects_of
from snugfit.runtime.job import start_job


def effects(model, data):
    with start_job() as job, open_source(data, None, job, trained=model._model.trained) as source:
        return {each.name: each for each in effects_of(model._model, source, job)}


def test_spreads_curves_bars_and_heat_maps_are_the_true_ones():
    rng, rows = np.random.default_rng(0), 5000
    frame = pd.DataFrame(rng.uniform(-1, 1, (rows, 2)), columns=["a", "b"])
    frame["shop"] = rng.choice(["x", "y", "rare"], rows, p=[0.499, 0.499, 0.002])
    frame["y"] = 3 * frame.a**2 + 2 * frame.a * frame.b + frame.b + 5 * (frame.shop == "rare")
    data = snugfit.Dataset(frame, target="y", curve="a", pair="a:b")
    found = effects(snugfit.Ridge(0.01).fit(data), data)
    spreads = {"a": 3 * (4 / 45) ** 0.5, "a × b": 2 / 3, "b": 3**-0.5, "shop": 5 * 0.002**0.5}
    assert list(found) == list(spreads)
    assert {x: y.spread for x, y in found.items()} == pytest.approx(spreads, abs=0.06)
    (curve,), (bars,), (heat,) = (found[name].charts for name in ("a", "shop", "a × b"))
    points = curve.points * frame.a.std() + frame.a.mean()
    np.testing.assert_allclose(curve.effects, 3 * points**2 - 1, atol=0.1)
    assert (bars.names[-1], bars.effects[-1]) == ("rare", pytest.approx(5, abs=0.05))
    middles = np.linspace(-1, 1, 25)[1::2]
    np.testing.assert_allclose(heat.effects, 2 * np.outer(middles, middles), atol=0.2)


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.names, self.texts = set(), []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.names |= {tag, *(name for name, _ in attributes)}

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize("target", ["crash", "road"])
def test_names_and_levels_stay_text(trips, tmp_path, target):
    frame = trips("crash", 400).rename(columns={"age": "<script>"})
    frame["colour"] += '"><img onerror=x>'
    frame["note"] = (
        np.where(frame.crash == "yes", "very bad luck ", "all went well ") + frame.colour.str[:3]
    )
    frame["opened"] = (frame.day + pd.to_timedelta(frame.index, "min")).dt.strftime("%H:%M")
    options = {
        "curve": "<script>",
        "pair": "<script>:colour,day:opened,noise:colour",
        "bin": "noise",
    }
    data = snugfit.Dataset(frame, target=target, text="note", ngrams=2, tfidf=True, **options)
    snugfit.write_report(snugfit.LogisticRegression().fit(data), data, out=tmp_path / "r.html")
    tags = Tags(page := (tmp_path / "r.html").read_text())
    assert not tags.names & {"script", "img", "onerror"}
    assert {"<script>", "<script> × colour", 'red"><img onerror=x>', "bad luck"} <= {*tags.texts}
    assert not re.search(r"bucket|\bnan\b", page)


def test_features_of_an_array_are_ranked_by_their_spread(tmp_path):
    X = np.random.default_rng(0).normal(size=(200, 2)) * [0.01, 10]
    model = snugfit.Ridge(0).fit(X, y := X @ [5, 0.1])
    snugfit.write_report(model, X, y, out=tmp_path / "r.html")
    texts = Tags((tmp_path / "r.html").read_text()).texts
    assert texts.index("x1") < texts.index("x0")
    assert float(texts[texts.index("x1") + 2]) == pytest.approx(0.1 * X[:, 1].std(), abs=1e-4)
