import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import OneHotEncoder

import snugfit
from snugfit import Dataset, InputError, LogisticRegression, Ridge
from snugfit.data.encoding import profiles
from tests.helpers import read_all


def fit(source, target="returned", **options):
    return LogisticRegression(tol=1e-12, C=0.3).fit(Dataset(source, target=target, **options))


def named(model):
    return dict(zip(model.get_feature_names_out(), model.coef_[0], strict=True))


def kinds(source, **options):
    return {c["name"]: c["read_as"] for c in snugfit.inspect(Dataset(source, **options))["columns"]}


def by_hand(frame):
    numbers = frame[["price", "item count"]]
    times = frame["placed"].dt
    fields = [getattr(times, name) for name in ("year", "month", "day", "day_of_week", "hour")]
    return np.column_stack(
        [
            ((numbers - numbers.mean()) / numbers.std(ddof=0)).fillna(0),
            frame[["price", "placed", "note"]].isna(),
            OneHotEncoder(sparse_output=False).fit_transform(frame[["city", "zip"]]),
            *map(pd.get_dummies, fields),
            CountVectorizer(binary=True).fit_transform(frame["note"].fillna("")).toarray(),
        ]
    ).astype(float)


@pytest.mark.parametrize("weighted", [False, True])
def test_the_model_is_scikit_learns_on_features_made_by_hand(orders, weighted):
    weights = np.arange(len(orders)) % 4 / 2 if weighted else None
    model = fit(orders.assign(w=weights), weight="w") if weighted else fit(orders)
    peer = linear_model.LogisticRegression(C=0.3, solver="newton-cholesky", tol=1e-10)
    peer.fit(by_hand(orders), orders["returned"], weights)
    np.testing.assert_allclose(
        model.decision_function(orders), peer.decision_function(by_hand(orders)), atol=1e-4
    )
    assert model.classes_.tolist() == ["No", "Yes"]


def test_names_and_original_units_explain_a_score(orders):
    model = fit(orders)
    row = {
        "price": 1234.5,
        "item count": 3,
        "city": "Köln",
        "zip": "0123",
        "note": "Torn, torn box!",
    }
    coef = named(model)
    present = ["city=Köln", "zip=0123", "note has torn", "note has box", "placed in 2024"]
    present += ["placed in February", "placed on day 29", "placed on Thursday", "placed at hour 17"]
    expected = (
        model.intercept_
        + 1234.5 * coef["price"]
        + 3 * coef["item count"]
        + sum(map(coef.get, present))
    )
    assert all(map(coef.get, present))
    scored = model.decision_function(pd.DataFrame([row | {"placed": "2024-02-29 17:59"}]))
    assert scored == pytest.approx(expected)


def test_an_unseen_category_adds_nothing_and_a_missing_column_is_named(orders):
    model, row = fit(orders), orders.iloc[:1].assign(city="Paris")
    difference = model.decision_function(row) - model.decision_function(row.assign(city="Atlantis"))
    assert difference == pytest.approx(named(model)["city=Paris"])
    with pytest.raises(InputError, match='no column "zip", which the model needs'):
        model.predict(orders.drop(columns="zip"))


@pytest.mark.slow
def test_a_saved_model_takes_raw_rows_in_any_column_order(orders, tmp_path):
    model = fit(orders, cross="city:zip", bin="item count")
    model.save(tmp_path / "m")
    shuffled = orders[orders.columns[::-1]].drop(columns="returned").assign(extra=1)
    shuffled.rename(columns=str.upper).to_csv(tmp_path / "new.csv", index=False)
    scores = snugfit.load(tmp_path / "m").decision_function(Dataset(tmp_path / "new.csv"))
    np.testing.assert_allclose(scores, model.decision_function(orders), atol=1e-12)


def test_a_cross_learns_what_its_columns_cannot():
    frame = pd.DataFrame(np.random.default_rng(0).integers(2, size=(200, 2)), columns=["a", "b"])
    frame["y"] = frame["a"] != frame["b"]
    assert fit(frame, "y").score(frame) < 0.8
    crossed = fit(frame, "y", cross="a:b")
    assert crossed.score(frame) == 1
    assert crossed.predict(frame).dtype == bool
    assert named(crossed)["a:b=0:1"] > 0 > named(crossed)["a:b=1:1"]


def test_bins_follow_the_order_of_magnitude():
    counts = [0, 1, 2, 1000, 1001, 2000, -1000, None, 1e100]
    X, _ = read_all(Dataset(pd.DataFrame({"n": counts, "y": 0}), target="y", bin="n"))
    assert X.sum(axis=1).tolist() == [[1]] * 9
    assert X.indices[3] == X.indices[4]
    assert len(set(X.indices)) == 8


@pytest.mark.slow
def test_many_levels_are_hashed_whatever_the_limit_or_the_threads(tmp_path):
    levels = np.random.default_rng(0).integers(3 * profiles.ONE_HOT_LEVELS, size=500_000)
    pd.DataFrame({"user": [f"u{k}" for k in levels], "y": levels % 2}).to_csv(
        tmp_path / "t.csv", index=False
    )
    data = Dataset(tmp_path / "t.csv", target="y")
    snugfit.convert(data, out=tmp_path / "roomy", n_jobs=3)
    store = snugfit.convert(data, out=tmp_path / "tight", memory_limit="+70MB", n_jobs=1)
    assert (tmp_path / "roomy").read_bytes() == (tmp_path / "tight").read_bytes()
    assert "hashed" in snugfit.inspect(data)["columns"][0]["values"]
    model = LogisticRegression().fit(store)
    assert model.score(data) > 0.95
    assert f"user=u{levels[0]}" in model.get_feature_names_out()


def test_guesses_and_the_options_that_override_them(orders, tmp_path):
    orders.to_csv(path := tmp_path / "t.csv")  # with its index, which has no name
    assert kinds(path, target="returned") == {
        "price": "numeric", "item count": "numeric", "city": "categorical", "zip": "categorical",
        "placed": "date", "note": "text", "returned": "target",
    }  # fmt: skip
    options = {
        "categorical": ["Item_Count", "note"],
        "numeric": "zip",
        "text": 3,
        "ignore": "price,placed",
    }
    assert kinds(path, **options) == {
        "item count": "categorical", "city": "text", "zip": "numeric", "note": "categorical",
        "returned": "categorical", "price": "ignored", "placed": "ignored",
    }  # fmt: skip


def test_a_sentinel_can_be_declared_missing(orders):
    filled = orders.fillna({"price": -999, "city": "?"})
    np.testing.assert_allclose(
        fit(filled, missing=["-999", "?"]).coef_, fit(orders).coef_, atol=1e-4
    )


def test_letter_case_can_be_kept():
    frame = pd.DataFrame({"code": ["a", "A"] * 20, "y": [0, 1] * 20})
    assert (fit(frame, "y").score(frame), fit(frame, "y", keep_case=True).score(frame)) == (0.5, 1)


def test_ids_and_copies_of_the_target_are_flagged_and_nothing_else(orders):
    returned, rows = orders["returned"] == "Yes", np.arange(len(orders))
    assert snugfit.inspect(Dataset(orders, target="returned"))["warnings"] == []
    extra = {
        "row": rows,
        "key": [f"k{k}" for k in rows],
        "refund": returned * (rows + 0.5),
        "state": returned,
    }
    warnings = snugfit.inspect(Dataset(orders.assign(**extra), target="returned"))["warnings"]
    assert [(w.split('"')[1], "row id" in w) for w in warnings] == [
        ("row", True), ("key", True), ("refund", False), ("state", False),
    ]  # fmt: skip


def test_a_split_trains_on_one_side_and_scores_the_other(orders):
    frame = pd.DataFrame({"key": [f"k{k}" for k in range(4000)], "y": np.arange(4000) % 2})
    rest, held_out = Dataset(frame, target="y").split(0.25)
    model = LogisticRegression(C=10).fit(rest)
    result = model.evaluate(held_out)
    assert result["rows"] + model.report_.rows == 4000
    assert result["rows"] == pytest.approx(1000, abs=80) == model.predict(held_out).size
    assert (model.score(rest), result["auc"]) == (1, 0.5)  # each key can only be learned by heart


def test_float16_is_certified_for_the_rounded_data(orders):
    X, y = read_all(
        Dataset(
            orders.assign(returned=orders["returned"] == "Yes").astype({"returned": int}),
            target="returned",
        )
    )
    X.data = X.data.astype(np.float16).astype(float)
    half, exact = fit(orders, float16=True).report_, fit(orders).report_
    assert (half.float16, exact.float16) == (True, False)
    rounded = LogisticRegression(tol=1e-12, C=0.3).fit(X, y).report_.objective
    assert half.objective == pytest.approx(rounded, rel=1e-11) != exact.objective


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": None}, "name its column of labels with --target"),
        ({"target": "retuned"}, 'Did you mean "returned"'),
        ({"target": "price", "skip_unlabelled": True}, "look continuous"),
        ({"target": "city"}, "row .*has no label. Pass --skip-unlabelled"),
        ({"weight": "price"}, "row .* which is no weight"),
        ({"numeric": "city"}, 'row 1: column "city" holds'),
        ({"numeric": "zip", "text": "zip"}, "in both --numeric and --text"),
        ({"cross": "city"}, "two or more"),
        ({"cross": "city:returned"}, "not the target"),
        ({"ignore": "0-5"}, "no column to learn from"),
    ],
)
def test_options_that_cannot_work(orders, options, message):
    with pytest.raises(InputError, match=message):
        fit(orders, **options)


def test_data_of_another_kind_is_refused(orders, tmp_path):
    model = fit(orders)
    with pytest.raises(InputError, match="trained on a table"):
        model.predict(np.zeros((1, model.n_features_in_)))
    other = snugfit.convert(Dataset(orders[:100], target="returned"), out=tmp_path / "s")
    with pytest.raises(InputError, match="encoded otherwise"):
        model.predict(other)
    with pytest.raises(InputError, match='row 1: column "returned" holds "Maybe"'):
        model.evaluate(orders.assign(returned="Maybe"))


def test_another_column_can_hold_the_labels(orders):
    model = fit(orders)
    flipped = orders.assign(other=orders["returned"].map({"Yes": "no", "No": "yes"}))
    assert model.score(Dataset(flipped, target="other")) == pytest.approx(1 - model.score(orders))


def test_predictions_and_the_page_from_python(orders, tmp_path, capsys):
    model = fit(orders)
    snugfit.write_predictions(model, orders, out=tmp_path / "p.parquet", keep="zip")
    written = pd.read_parquet(tmp_path / "p.parquet")
    assert list(written["zip"]) == list(orders["zip"])
    assert list(written["prediction"]) == list(model.predict(orders))
    snugfit.write_report(model, orders, out=tmp_path / "r.html")
    assert f"AUC {model.evaluate(orders)['auc']:.4f}" in (tmp_path / "r.html").read_text()
    model.set_params(verbose=1).predict(Dataset(orders.assign(city="Atlantis")))
    assert 'In 100% of the rows, column "city"' in capsys.readouterr().err


def test_a_target_of_amounts_may_have_a_unit_and_is_no_set_of_classes():
    sizes = np.arange(300) + 20
    prices = [f"${1000 * size:,}" for size in sizes]

    def data(prices):
        return Dataset(pd.DataFrame({"size": sizes, "price": prices}), target="price", decimal=".")

    assert Ridge(alpha=0).fit(data(prices)).coef_[0] == pytest.approx(1000)
    with pytest.raises(InputError, match=r"row 300.*12O000"):
        Ridge().fit(data([*prices[:-1], "12O000"]))
    with pytest.raises(InputError, match="look like amounts"):
        LogisticRegression().fit(data(prices))
