"""Data that differs from the training data, weights, frames with labels apart, and warnings."""

import json
import pickle
import warnings
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn import metrics
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline

import snugfit
from snugfit import Dataset, InputError, LogisticRegression, Ridge
from snugfit.linear import evaluation
from tests.helpers import command, labelled

TRUTHS = [(True, False), (1, 0), (1.0, 0.0), ("t", "f"), ("Yes", "No"), ("TRUE", "FALSE")]


@pytest.mark.parametrize("keep_case", [False, True])
@pytest.mark.parametrize("trained", [TRUTHS[0], *TRUTHS[3:5]])
def test_true_and_false_may_be_served_in_any_spelling(trained, keep_case):
    frame = pd.DataFrame({"member": trained * 5, "fee": (3, 8) * 5})
    model = Ridge(alpha=1e-9).fit(Dataset(frame, target="fee", keep_case=keep_case))
    for served in TRUTHS:
        assert model.predict(pd.DataFrame({"member": served})) == pytest.approx([3, 8])


def test_a_number_takes_the_nearest_bin_that_was_seen():
    frame = pd.DataFrame({"n": [1, 2, 500, None], "y": [1, 2, 3, 4]})
    model = Ridge(alpha=1e-9).fit(Dataset(frame, target="y", bin="n"))
    served = pd.DataFrame({"n": [-7, 0, 4, 200, 1e30, None]})
    assert model.predict(served) == pytest.approx([1, 1, 2, 3, 3, 4])
    assert list(model.get_feature_names_out()) == [
        "n is 0.4142 to 1", "n is 1.828 to 3", "n is 361 to 511", "n is missing",
    ]  # fmt: skip


def test_a_date_takes_the_nearest_year_that_was_seen():
    days = pd.date_range("2015-01-01", "2021-12-31")
    days = days[days.year.isin([2015, 2020, 2021])]
    model = Ridge(alpha=1e-6).fit(Dataset(pd.DataFrame({"day": days, "y": days.year}), target="y"))
    served = pd.DataFrame({"day": ["1999-03-01", "2016-03-01", "2019-03-01", "2022-01-01"]})
    assert model.predict(served) == pytest.approx([2015, 2015, 2020, 2021])


@pytest.mark.parametrize("room", [None, 3000])
def test_weighted_metrics_are_scikit_learns(monkeypatch, tmp_path, room):
    if room:  # so that the scores are sorted on disk
        sort = evaluation.sorted_pieces
        monkeypatch.setattr(evaluation, "sorted_pieces", lambda x, n, _, *y: sort(x, n, 70, *y))
    X, y = labelled("counts", features=3)
    w = np.arange(300) % 7 / 3
    frame = pd.DataFrame(X.round()).add_prefix("x").assign(w=w)  # with ties
    data = Dataset(frame.assign(y=y > 0), target="y", weight="w")
    model = LogisticRegression().fit(data)
    assert model.evaluate(data) == pytest.approx(
        {
            "rows": 300,
            "log_loss": metrics.log_loss(y > 0, model.predict_proba(frame), sample_weight=w),
            "auc": metrics.roc_auc_score(y > 0, model.decision_function(frame), sample_weight=w),
            "accuracy": metrics.accuracy_score(y > 0, model.predict(frame), sample_weight=w),
        }
    )
    model = snugfit.PoissonRegressor().fit(Dataset(frame.assign(y=y), target="y", weight="w"))
    model.save(tmp_path / "m")
    frame.assign(y=y)[::2].to_csv(tmp_path / "new.csv")
    ran = command("evaluate", tmp_path / "m", tmp_path / "new.csv", "--weight", "w", "--json")
    found, pair = json.loads(ran.stdout), (y[::2], model.predict(frame)[::2])
    for name, metric in {
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
        "r2": metrics.r2_score,
        "deviance": metrics.mean_poisson_deviance,
    }.items():
        assert found[name] == pytest.approx(metric(*pair, sample_weight=w[::2]))
    assert found["d2"] == pytest.approx(
        metrics.d2_tweedie_score(*pair, sample_weight=w[::2], power=1)
    )


@pytest.fixture
def apart(orders):
    return orders.drop(columns="returned").astype({"city": "category"}), orders["returned"]


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_a_frame_with_labels_apart_gives_the_datasets_model(orders, apart, tmp_path, convert):
    (X, y), weights = apart, np.arange(400) % 3
    model = LogisticRegression(random_state=0).fit(convert(X), y, weights)
    data = Dataset(orders.assign(w=weights), target="returned", weight="w")
    expected = LogisticRegression(random_state=0).fit(data)
    model.save(tmp_path / "m")
    for each in (model, snugfit.load(tmp_path / "m"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(
            each.predict_proba(convert(X)), expected.predict_proba(X), atol=1e-9
        )
        assert each.evaluate(X, y) == pytest.approx(expected.evaluate(orders))
        assert each.score(Dataset(orders, target="returned")) == each.score(X, y)
    with pytest.raises(InputError, match="Pass them as y"):
        model.evaluate(orders)


@pytest.mark.slow
def test_labels_apart_stay_as_they_are(apart):
    X, _ = apart
    y = np.array(["b", "NA", "B", "a"])[np.arange(400) % 4]
    model = LogisticRegression().fit(X, y)
    assert (list(model.classes_), model.n_features_in_) == (["B", "NA", "a", "b"], 6)
    assert model.score(Dataset(X.assign(y=y), target="y")) == model.score(X, y)
    targets = np.column_stack([X["item count"], 1 - X["item count"]])
    np.testing.assert_allclose(Ridge(alpha=1e-6).fit(X, targets).predict(X), targets, atol=1e-3)
    with pytest.raises(InputError, match="one label for each of its 400 rows"):
        model.fit(X, y[1:])


@pytest.mark.slow
def test_a_frame_goes_through_a_pipeline_and_a_search(apart):
    X, y = apart[0][["city", "zip", "note"]].astype(object), apart[1]
    imputer = SimpleImputer(strategy="most_frequent").set_output(transform="pandas")
    pipeline, Cs = make_pipeline(imputer, LogisticRegression(tol=1e-8)), [0.01, 0.3, 100]
    search = GridSearchCV(pipeline, {"logisticregression__C": Cs}, scoring="roc_auc", cv=KFold(3))
    scores = search.fit(X, y).cv_results_["mean_test_score"]
    expected = []
    for train, test in KFold(3).split(X):
        rows = imputer.fit_transform(X.iloc[train]).assign(y=y)
        model = LogisticRegression(C=0.3, tol=1e-8).fit(Dataset(rows, target="y"))
        expected.append(model.evaluate(imputer.transform(X.iloc[test]).assign(y=y))["auc"])
    assert scores[1] == pytest.approx(np.mean(expected), abs=1e-3)  # rounding breaks ties
    assert scores[1] > 0.65


@pytest.mark.parametrize("dtype", [float, object, "Float64"])
def test_a_frame_of_numbers_is_still_an_array(dtype):
    X, y = labelled("numbers")
    frame = pd.DataFrame(X).astype({0: dtype}).assign(flag=X[:, 0] > 0).rename(columns=str)
    expected = Ridge().fit(np.column_stack([X, X[:, 0] > 0]), y)
    np.testing.assert_allclose(Ridge().fit(frame, y).coef_, expected.coef_)


def _caught(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    assert all(each.filename == __file__ for each in caught)
    return " ".join(str(each.message) for each in caught)


def test_a_newcomer_is_led_from_a_frame_to_a_dataset(orders, apart):
    with pytest.raises(InputError, match=r"pass Dataset\(X, target='returned'\)"):
        LogisticRegression().fit(orders, "returned")
    with pytest.raises(InputError, match="fitted with a separate y"):
        LogisticRegression().fit(*apart).evaluate(orders)
    assert [each["name"] for each in snugfit.inspect(orders)["columns"]] == list(orders)


def test_amounts_that_were_fitted_as_classes_are_named_as_the_cause():
    X, prices = np.arange(600.0)[:, None], 1000 * (1 + np.arange(600) % 30)
    with pytest.warns(UserWarning, match="each is taken for a class"):
        model = LogisticRegression().fit(X, prices)
    with pytest.raises(InputError, match=r"1500 is not one of .* choose a regression"):
        model.evaluate(X[:1], [1500])


def test_python_warns_of_ids_leaks_and_unseen_values_also_from_the_cache(orders, apart, tmp_path):
    (X, y), rng = apart, np.random.default_rng(0)
    extra = {"order": 10**8 + rng.integers(1, 5000, 400).cumsum(), "refund": y == "Yes"}
    orders.assign(**extra).to_csv(tmp_path / "t.csv")
    model, data = LogisticRegression(), Dataset(tmp_path / "t.csv", target="returned")
    for arguments in ([data], [data], [X.assign(**extra), y]):
        said = _caught(lambda: model.fit(*arguments))  # noqa: B023
        assert '"order" looks like a row id' in said
        assert '"refund" alone tells' in said
        assert (
            "--ignore order. In Python, --ignore is the argument ignore of snugfit.Dataset" in said
        )
    X = X.assign(amount=rng.integers(10**8, size=400))
    assert not _caught(lambda: model.fit(X, y).predict(X))
    assert 'column "city" has a value' in _caught(lambda: model.predict(X.assign(city="Oslo")))


def test_python_warns_of_amounts_as_classes_and_of_doubtful_penalties():
    X, y = labelled("numbers")

    def said(model, labels=y):
        return _caught(lambda: model.fit(X, labels))

    classes, quick = np.arange(300) % 30, LogisticRegression(tol=0.5)
    assert "choose a regression" in said(quick, 1000 + 50 * classes)
    assert "kept no feature" in said(snugfit.Lasso(alpha=99))
    assert "weakest penalty did best" in said(snugfit.LassoCV(alphas=[0.5, 0.3]))
    assert "strongest penalty did best" in said(snugfit.RidgeCV([0.1, 1]), y[::-1])
    assert "with Cs" in said(snugfit.LogisticRegressionCV(Cs=[1e-4, 1e-2]), y > 5)
    assert (
        not said(quick, classes) + said(snugfit.Lasso(0.1)) + said(snugfit.RidgeCV([1e-3, 1, 1e3]))
    )
    assert not _caught(lambda: snugfit.fit_path(snugfit.Lasso(), X, y, strengths=2))


def test_a_column_is_ignored_in_each_of_several_files(orders, tmp_path):
    for name in "ab":
        orders.to_csv(tmp_path / f"{name}.csv", index=False)
    model = LogisticRegression().fit(Dataset(tmp_path, target="returned", ignore="note"))
    assert model.report_.rows == 2 * len(orders)
    assert not any("note" in name for name in model.get_feature_names_out())


def test_python_warns_of_empty_columns_and_of_weights_that_go_unused(orders):
    frame = orders.assign(w=2.0, rare=orders["price"].where(orders.index < 9))
    model = LogisticRegression().fit(data := Dataset(frame, target="returned", weight="w"))
    assert not _caught(lambda: (model.evaluate(data), model.predict(frame.assign(rare=None))))
    assert "pass --weight w" in _caught(lambda: model.evaluate(frame))
    for name in ("price", "city", "placed", "note"):
        assert f'In 100% of the rows, column "{name}" is missing' in _caught(
            partial(model.predict, frame.assign(**{name: None}))
        )


@pytest.mark.parametrize("typed", [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize("zone", ["America/New_York", "UTC", "Europe/Paris"])
def test_python_warns_of_times_that_are_written_on_another_clock(typed, zone):
    def frame(start, zone, is_typed):
        times = pd.Series(pd.date_range(start, periods=30, freq="h", tz="UTC")).dt.tz_convert(zone)
        return pd.DataFrame({"t": times if is_typed else times.astype(str), "y": 1.0})

    model = Ridge().fit(Dataset(frame("2024-01-01", zone, typed[0]), target="y"))
    assert not _caught(lambda: model.predict(frame("2024-07-01", zone, typed[1])))
    other, offset = ("Europe/Paris", "+01:00") if zone == "UTC" else ("UTC", ",")
    assert f"at UTC{offset}" in _caught(lambda: model.predict(frame("2024-01-09", other, typed[1])))


@pytest.mark.parametrize("first", [45322, 20240101, 1706659200, 1706659200000])
def test_python_warns_of_dates_that_were_saved_as_numbers(first):
    frame = pd.DataFrame({"Order date": first + np.arange(9), "amount": first, "day": 3, "y": 1})
    said = _caught(lambda: Ridge().fit(Dataset(frame, target="y")))
    assert (said.count("Column"), "pass --date 'Order date'" in said) == (1, True)
    assert not _caught(lambda: Ridge().fit(Dataset(frame, target="y", numeric="Order date")))


@pytest.mark.parametrize("columns", [["price", "city"], ["item count"]])
def test_a_series_is_refused_with_both_ways_out(orders, columns):
    model = LogisticRegression().fit(X := orders[columns], orders["returned"])
    for series in (X.iloc[0], X[columns[0]], pl.from_pandas(X[columns[0]])):
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),  # of its lack of names
            pytest.raises(InputError, match=r"X is a Series.*iloc\[\[0\]\].*to_frame"),
        ):
            model.predict(series)
    assert model.predict(X.iloc[[0]]) == model.predict(X)[0]


def test_true_and_false_are_refused_for_labels_that_were_1_and_0(orders, tmp_path):
    frame = orders[["price"]].assign(late=orders["returned"] == "Yes")
    model = LogisticRegression().fit(Dataset(frame.astype({"late": int}), target="late"))
    frame.to_csv(path := tmp_path / "new.csv", index=False)
    with pytest.raises(InputError, match=r'new\.csv, line 2: column "late".*write 1 for True'):
        model.score(Dataset(path))
