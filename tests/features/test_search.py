"""`auto_features`, on data whose true terms are known."""

import json

import numpy as np
import pandas as pd
import pytest
import sklearn.metrics

import snugfit
from snugfit.execution import sampling
from snugfit.linear.search import screening
from tests.helpers import command, labelled, thorough

TRUE_PAIRS = {"age × speed", "speed × road"}


@pytest.mark.slow
def test_it_finds_the_true_terms_and_comes_near_the_noise(trips, tmp_path):
    trips("cost", 2000).to_csv(path := tmp_path / "t.csv", index=False)
    options = (
        path,
        "--target",
        "cost",
        "--model",
        "ridge",
        "--validation",
        0.2,
        "--out",
        tmp_path / "m",
    )
    plain = command("train", *options).checked().stdout
    found = json.loads(command("train", *options, "--auto-features", "--json").checked().stdout)
    assert "--auto-features" in plain
    assert set(found["pairs"][:2]) == TRUE_PAIRS
    assert {"age", "day"} <= set(found["curves"])
    assert found["validation"]["rmse"] < 0.4
    assert found["converged"]
    model = snugfit.load(tmp_path / "m")
    assert (model.auto_features, model.alpha_) == (True, found["settings"]["strength"])


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, thorough(1), thorough(2)])
def test_a_straight_truth_gets_no_curve_and_no_pair(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(1000, 8))
    model = snugfit.Ridge(auto_features=True).fit(X, X.sum(axis=1) + rng.normal(size=1000))
    facts = snugfit.inspect(model)
    assert (facts["curves"], facts["pairs"]) == ([], [])
    np.testing.assert_allclose(model.predict(np.eye(8)), 1, atol=0.2)


@pytest.mark.slow
def test_a_pair_without_any_main_effect_is_found_in_an_array():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (1500, 5))
    y = np.where(X[:, 1] * X[:, 3] > 0, "same", "other")
    model = snugfit.LogisticRegression(auto_features=True).fit(X[:1000], y[:1000])
    assert snugfit.inspect(model)["pairs"][0] == "x1 × x3"
    assert model.score(X[1000:], y[1000:]) > 0.93
    assert model.n_features_in_ == 5
    with pytest.raises(snugfit.InputError, match=r"X has 4 features, but .* expecting 5"):
        model.predict(X[:, :4])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "target"),
    [
        (snugfit.PoissonRegressor(), "claims"),
        thorough(snugfit.LinearSVC(loss="hinge", class_weight="balanced"), "crash"),
        thorough(snugfit.Lasso(), "cost"),
        thorough(snugfit.QuantileRegressor(alpha=1e-3), "cost"),
        thorough(snugfit.LogisticRegression(), "road"),
        thorough(snugfit.LinearSVC(), "road"),
    ],
    ids=repr,
)
def test_every_kind_of_model_gains(trips, model, target):
    known, new = (trips("cost" if target == "road" else target, 1500, seed) for seed in (0, 1))
    X, y = known.drop(columns=target), known[target]
    model.set_params(**{"alpha": 1e-3} if hasattr(model, "alpha") else {})
    plain = model.fit(X, y).score(new.drop(columns=target), new[target])
    model.set_params(auto_features=True).fit(X, y)
    assert model.score(new.drop(columns=target), new[target]) > plain + 0.03
    assert model.report_.converged


@pytest.mark.thorough
def test_the_choice_depends_on_neither_the_threads_nor_the_units(trips):
    frame = trips("cost").assign(weight=1.0)
    first, second = (
        snugfit.Ridge(auto_features=True, n_jobs=jobs).fit(
            snugfit.Dataset(x, target="cost", weight="weight")
        )
        for jobs, x in ((1, frame), (3, frame.assign(cost=frame.cost * 2**40, weight=2.0**-20)))
    )
    assert first._model.expansion.digest == second._model.expansion.digest
    assert second.alpha_ == pytest.approx(first.alpha_ * 2.0**-20)


@pytest.mark.slow
def test_a_sample_chooses_for_many_more_rows_and_named_terms_stay(trips, monkeypatch):
    monkeypatch.setattr(sampling, "MOST_ENTRIES", 12_000)
    frame = trips("cost", 24_000).drop(columns="day")
    data, held = snugfit.Dataset(frame, target="cost", pair="road:colour").split(0.1)
    model = snugfit.Ridge(auto_features=True).fit(data)
    assert set(snugfit.inspect(model)["pairs"]) >= {"road × colour", *TRUE_PAIRS}
    assert model.evaluate(held)["rmse"] < 0.6  # the step in time is now noise


@pytest.mark.slow
def test_text_gets_n_grams_and_a_stream_is_read_once():
    rng = np.random.default_rng(0)
    words = rng.choice(["not", "good", "bad", "very", "plot", "so"], (600, 5))
    frame = pd.DataFrame({"review": [" ".join(each) for each in words]})
    frame["liked"] = frame.review.str.contains("very good|not bad")
    data, held = snugfit.Dataset(iter([frame[:300], frame[300:]]), target="liked").split(0.2)
    assert snugfit.LogisticRegression(auto_features=True).fit(data).score(held) > 0.97


def test_sparse_data_gets_only_its_penalty_chosen():
    X, y = labelled("signs", rows=600, sparse=True)
    model = snugfit.LogisticRegression(auto_features=True).fit(X, y)
    assert (model.report_.feature_search, model.report_.features) == (None, 12)
    assert model.C_ == snugfit.LogisticRegression(C="auto").fit(X, y).C_


def test_what_the_switch_cannot_serve_is_refused(trips, tmp_path):
    X, y = labelled("numbers")
    with pytest.raises(snugfit.InputError, match="needs 50"):
        snugfit.Ridge(auto_features=True).fit(X[:20], y[:20])
    with pytest.raises(snugfit.InputError, match="one target"):
        snugfit.Ridge(auto_features=True).fit(X, np.column_stack([y, y]))
    with pytest.raises(snugfit.InputError, match="no path"):
        snugfit.fit_path(snugfit.Ridge(auto_features=True), X, y)
    ran = command("train", "t.csv", "--auto-features", "-C", 1, "--out", tmp_path / "m")
    assert "Drop -C" in ran.stderr


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["numbers", "dates"])
def test_by_time_the_choice_beats_the_plain_fit_on_later_rows(kind):
    rng, days = np.random.default_rng(0), np.arange(600)
    frame = pd.DataFrame({"x": rng.normal(size=600), "t": 1.5 * days})
    frame["y"] = days / 100 + frame.x**2 + rng.normal(0, 0.3, 600)
    frame["t"] = (
        pd.Timestamp("2020-01-01") + pd.to_timedelta(9 * days, "D") if kind == "dates" else frame.t
    )
    model = snugfit.Ridge(auto_features=True).fit(
        snugfit.Dataset(frame[:400], target="y", time="t")
    )
    plain = snugfit.Ridge().fit(snugfit.Dataset(frame[:400], target="y"))
    assert model.evaluate(frame[400:])["rmse"] < 0.7 * plain.evaluate(frame[400:])["rmse"]
    assert kind == "dates" or snugfit.inspect(model)["curves"] == ["x"]


@pytest.mark.slow
def test_of_many_columns_those_that_matter_are_paired(monkeypatch):
    monkeypatch.setattr(screening, "MOST_VARIABLES", 4)
    X = np.random.default_rng(0).integers(2, size=(1000, 40))
    y = X[:, [3, 11, 20, 37]].sum(axis=1) + X[:, 3] * X[:, 20] + X[:, 11] * X[:, 37]
    pairs = snugfit.inspect(snugfit.Ridge(auto_features=True).fit(X, y))["pairs"]
    assert set(pairs[:2]) == {"x3 × x20", "x11 × x37"}


@pytest.mark.slow
def test_a_rare_class_is_not_lost_from_the_sample(monkeypatch):
    monkeypatch.setattr(sampling, "MOST_ENTRIES", 1000)
    x = np.random.default_rng(0).normal(size=(100_000, 1))
    model = snugfit.LogisticRegression(auto_features=True).fit(x, y := np.abs(x[:, 0]) > 3.5)
    assert sklearn.metrics.roc_auc_score(y, model.decision_function(x)) > 0.99


@pytest.mark.slow
def test_frames_and_arrays_of_numbers_stand_in_for_each_other():
    X, y = labelled("numbers", features=2)
    frame = pd.DataFrame(X, columns=["b", "a"])
    for known, other in ((frame, X), (X, frame)):
        model = snugfit.Ridge(auto_features=True).fit(known, y)
        with pytest.warns(UserWarning, match="feature names"):
            np.testing.assert_allclose(model.predict(other), model.predict(known), 1e-13)


@pytest.mark.slow
def test_a_product_of_three_columns_gets_a_triple_which_is_saved_and_drawn(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"size": rng.uniform(0, 2, 1200), "noise": rng.normal(size=1200)})
    grade, shade = rng.integers(1, 5, (2, 1200))
    frame = frame.assign(
        grade=np.char.add("g", grade.astype(str)), shade=np.char.add("s", shade.astype(str))
    )
    frame["y"] = frame["size"] * grade * shade + rng.normal(0, 0.2, 1200)
    data, held = snugfit.Dataset(frame, target="y").split(0.2)
    snugfit.Ridge(auto_features=True).fit(data).save(tmp_path / "m")
    model = snugfit.load(tmp_path / "m")
    triple = snugfit.inspect(model)["triples"][0]
    assert set(triple.split(" × ")) == {"size", "grade", "shade"}
    assert model.evaluate(held)["rmse"] < 0.35  # pairs alone leave 0.75
    snugfit.write_report(model, data, out=tmp_path / "r.html")
    assert f"<h2>{triple}</h2>" in (tmp_path / "r.html").read_text()
