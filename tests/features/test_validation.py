"""Splits and folds by time and by group, and choosing the penalty without a grid."""

import numpy as np
import pandas as pd
import pytest
import sklearn.linear_model

import snugfit
from tests.helpers import command, labelled


@pytest.fixture
def visits():
    """Each user has a level of their own, which nothing else tells. `row` gives away the row."""
    rng, rows = np.random.default_rng(0), 600
    users, days = rng.integers(60, size=rows), rng.integers(100, size=rows)
    frame = pd.DataFrame({"user": [f"u{k}" for k in users], "row": rng.permutation(rows) / rows})
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")
    return frame.assign(week=days // 7, y=rng.normal(size=60)[users] + rng.normal(0, 0.1, rows))


def rows_of(side, frame):
    model = snugfit.Ridge(0, tol=1e-12).fit(
        snugfit.Dataset(frame[["row"]].assign(y=frame.row), target="y")
    )
    return frame[frame.row.round(5).isin(model.predict(side).round(5))]


@pytest.mark.slow
@pytest.mark.parametrize("column", ["day", "week"])
def test_a_split_by_time_holds_out_the_latest_rows(visits, cramp, column):
    cramp(2000)
    options = {"time": column, "ignore": ["day", "week"], "numeric": "week"}
    sides = snugfit.Dataset(visits, target="y", **options).split(0.25)
    rest, held = (rows_of(side, visits) for side in sides)
    assert rest[column].max() < held[column].min()
    assert len(rest) + len(held) == len(visits)
    assert len(held) == pytest.approx(150, abs=25)
    model = snugfit.Ridge().fit(sides[0])
    assert model.report_.rows == len(rest)
    assert model.evaluate(sides[1]) == pytest.approx(model.evaluate(held))


@pytest.mark.parametrize("form", ["frame", "store"])
def test_a_split_by_group_keeps_each_group_whole(visits, tmp_path, form):
    data = snugfit.Dataset(visits, target="y", group="user")
    rest, held = (rows_of(side, visits) for side in data.split(0.3))
    assert not set(rest.user) & set(held.user)
    assert len(rest) + len(held) == len(visits)
    sides = (snugfit.convert(data, out=tmp_path / "s") if form == "store" else data).split(0.3)
    model = snugfit.Ridge().fit(sides[0])
    assert model.evaluate(sides[1]) == pytest.approx(model.evaluate(held))
    assert model.score(sides[1]) < 0.1 < 0.9 < model.score(sides[0])


def test_folds_by_time_train_on_the_past_alone(visits):
    visits = visits.assign(week=np.arange(600) % 4)
    data = snugfit.Dataset(visits, target="y", time="week", ignore=["day", "week", "user"])
    model = snugfit.LassoCV(alphas=[1e-9], cv=3, tol=1e-9).fit(data)
    expected = []
    for week in (3, 2, 1):
        past, now = visits[visits.week < week], visits[visits.week == week]
        peer = sklearn.linear_model.LinearRegression().fit(past[["row"]], past.y)
        expected.append(((peer.predict(now[["row"]]) - now.y) ** 2).mean())
    np.testing.assert_allclose(model.mse_path_, expected, 1e-6)


@pytest.mark.parametrize("cv", [None, 4])
def test_folds_by_group_give_no_credit_for_knowing_a_user(visits, cv):
    scores = [
        -snugfit.RidgeCV(cv=cv).fit(snugfit.Dataset(visits, target="y", **group)).best_score_
        for group in ({}, {"group": "user"})
    ]
    assert scores[0] < 0.05 < 0.9 * visits.y.var() < scores[1]


def test_times_that_cannot_split_the_rows_are_refused(visits, tmp_path):
    def train(frame, *options):
        frame.to_csv(path := tmp_path / "v.csv", index=False)
        options = "--target", "y", "--model", "ridge", "--out", tmp_path / "m", *options
        return command("train", path, *options).stderr

    holed = visits.assign(day=visits.day.mask(visits.index == 4))
    assert 'line 6: column "day"' in train(holed, "--time", "day", "--validation", 0.2)
    assert "only one time" in train(visits.assign(week=1), "--time", "week", "--validation", 0.2)
    assert "3 times, too few for 5" in train(
        visits.assign(week=visits.week % 3), "--time", "week", "--cv", 5
    )
    assert "only one group" in train(
        visits.assign(user="u"), "--group", "user", "--validation", 0.2
    )
    assert "Choose one" in train(visits, "--group", "user", "--time", "day")


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_the_penalty_is_found_whatever_the_features_units(scale):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 80))
    y = X @ rng.normal(0, 0.2, 80) + rng.normal(size=200)
    model = snugfit.Ridge("auto").fit(scale * X, y)
    assert 1 / 4 < model.alpha_ / scale**2 / 25 < 4  # the noise's variance over the weights'
    expected = sklearn.linear_model.Ridge(model.alpha_).fit(scale * X, y).coef_
    np.testing.assert_allclose(model.coef_, expected, atol=1e-3 / scale)


@pytest.mark.parametrize(
    ("model", "labels"),
    [
        (snugfit.LogisticRegression(C="auto"), "classes"),
        (snugfit.GammaRegressor(alpha="auto"), "amounts"),
        (snugfit.Lasso("auto"), "numbers"),
    ],
    ids=repr,
)
def test_auto_takes_the_best_of_the_strengths_that_it_tried(model, labels):
    account = model.fit(*labelled(labels)).report_.cross_validation
    best = account["strengths"][0][np.mean(account["scores"][0], axis=1).argmax()]
    assert getattr(model, "C_", None) == best if labels == "classes" else model.alpha_ == best
    assert min(account["strengths"][0]) < best < max(account["strengths"][0])


@pytest.mark.parametrize("groups", [2, 5, 7])
@pytest.mark.parametrize("prefix", "abc")
def test_every_fold_gets_a_group_however_few_there_are(visits, groups, prefix):
    frame = visits[["row", "y"]].assign(site=[f"{prefix}{k % groups}" for k in range(600)])
    data = snugfit.Dataset(frame, target="y", group="site")
    scores = snugfit.Ridge("auto").fit(data).report_.cross_validation["scores"]
    assert np.shape(scores)[2] == min(groups, 5)
    assert snugfit.Ridge().fit(data.split(0.2)[0]).report_.rows == pytest.approx(
        600 - 600 / groups, abs=1
    )


@pytest.mark.parametrize(
    "model", [snugfit.Ridge(tol=1e-9), snugfit.Lasso(0.01, tol=1e-9)], ids=repr
)
def test_a_year_that_is_only_held_out_counts_as_the_nearest_trained_one(model):
    days = pd.date_range("2020-01-01", "2023-12-31")
    frame = pd.DataFrame({"day": days, "y": 3.0 * (days.year - 2020)})
    rest, held = snugfit.Dataset(frame, target="y", time="day").split(0.25)
    found = model.fit(rest).predict(held)
    expected = model.fit(snugfit.Dataset(frame[days.year < 2023], target="y")).predict(frame[-365:])
    np.testing.assert_allclose(found, expected, atol=1e-3)
