"""Small calls are read by plain Python. A `Dataset` of the same rows is the independent answer."""

import datetime
import decimal
import multiprocessing
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars
import pyarrow
import pytest
import scipy.sparse
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import snugfit
from benchmarks import process
from snugfit import Dataset, InputError
from snugfit.memory import meter
from tests.helpers import labelled
from tests.platforms import posix_only
from tests.production.tables import CITY, TERMS, as_records, options_for, orders, with_notes

pytestmark = pytest.mark.usefixtures("quiet")
NEW = with_notes(orders(150, 1, new=True), 1)


def fitted(target="late", make=snugfit.LogisticRegression, **options):
    data = Dataset(with_notes(orders()), **options_for(target, text="note", **options))
    return make(tol=1e-2).fit(data)


@pytest.fixture(scope="module")
def model():
    return fitted(**TERMS)


@pytest.fixture
def without_jobs(monkeypatch):
    here = threading.get_ident()

    def only_elsewhere(function):
        def guarded(*arguments):
            assert threading.get_ident() != here, function.__name__
            return function(*arguments)  # for a thread that an earlier test left

        return guarded

    def forbid():
        for owner, name in ((meter, "resident"), (meter, "available"), (threading.Thread, "start")):
            monkeypatch.setattr(owner, name, only_elsewhere(getattr(owner, name)))

    return forbid


@pytest.mark.parametrize(
    "options",
    [
        TERMS,
        {"max_levels": 300, "cross": "shop:placed", "categorical": "slot", "ngrams": 3},
        {"char_ngrams": 3, "ngrams": 2, "tfidf": True, "keep_case": True, "target": "size"},
        {"missing": ["18", "50%"], "not_missing": "n/a"},
        {"exposure": "years", "target": "claims", "make": snugfit.PoissonRegressor},
    ],
)
def test_records_and_small_frames_score_as_a_table_does(options, without_jobs):
    model = fitted(**options)
    score = getattr(model, "decision_function", model.predict)
    expected, arrow = score(Dataset(NEW)), pyarrow.Table.from_pandas(NEW[:9])
    without_jobs()
    np.testing.assert_allclose(score(as_records(NEW)), expected, 1e-11, 1e-11)
    np.testing.assert_allclose(score(as_records(NEW)[3]), expected[3:4], 1e-11, 1e-11)
    for frame in (NEW[:9], arrow, polars.from_arrow(arrow)):
        np.testing.assert_allclose(score(frame), expected[:9], 1e-11, 1e-11)


SPELLINGS = {
    "price": ["12", " 1,234.5 ", "(12)", "1e3", "NA", "", "+.5", "1 234", "−7", "12,5"],  # noqa: RUF001
    "placed": [
        *("2024-02-29", "2024-02-29T17:05:00Z", "2024-02-29 23:59:59-05:00", "31/01/2024", "n/a"),
        *("1/31/24 5:30 PM", "05.03.2024", "3 Mar 2024", "March 3rd, 2024", "20240131", "45322.5"),
        *("1706659200", "1706659200000", "Mon, 04 Mar 2024 12:00:00 GMT", "1901-01-01", "13/1/69"),
    ],
    "slot": ["5:30 pm", "12:00 AM", "23:59:59", ""],
    CITY: ["åre", "A\u030are", "\u00a0M2 ", "None", "İ", "\tA:B\n"],
    "shop": ["3", "3.00", "03", "3.5", "-0.0"],
    "gift": ["yes", "N", "1", "0.0", "TRUE"],
    "note": ["ÉTÉ!οδος", "a\u2014b\u3000box", "...", "null", "ﬁ 7.0"],
}


@pytest.mark.parametrize("column", SPELLINGS)
def test_text_is_read_as_in_a_frame(model, column):
    for value in SPELLINGS[column]:
        frame = NEW[:1].assign(**{column: value})
        expected = model.decision_function(Dataset(frame))
        assert model.decision_function(as_records(frame)) == pytest.approx(expected, 1e-11), value


@pytest.mark.slow
def test_any_script_gives_the_keys_of_a_table():
    rng = np.random.default_rng(0)
    alphabet = [x for x in map(chr, range(1, 0x3100)) if x.isprintable() or x.isspace()]
    texts = ["".join(rng.choice(alphabet, 4)) for _ in range(2000)] + ["ΟΔΟΣ", "İ", "ẞ", "\x1cx"]
    frame = pd.DataFrame({"level": texts, "text": texts[::-1], "y": rng.normal(size=len(texts))})
    data = Dataset(frame, target="y", categorical="level", text="text", char_ngrams=2)
    model = snugfit.Ridge(tol=1e-2).fit(data)
    np.testing.assert_allclose(model.predict(as_records(frame)), model.predict(data), 1e-11, 1e-11)


@pytest.mark.parametrize(
    ("column", "value", "plain"),
    [
        ("price", decimal.Decimal("12.5"), 12.5),
        ("price", np.float32(2.5), 2.5),
        ("price", pd.NA, None),
        ("shop", np.int8(3), "3"),
        ("shop", 3.0, "3"),
        ("gift", np.True_, "true"),
        ("placed", datetime.date(2024, 2, 29), "2024-02-29"),
        ("placed", np.datetime64("2024-02-29T17:05:00.123456789"), "2024-02-29 17:00"),
        ("placed", np.datetime64("NaT"), None),
        ("placed", pd.NaT, None),
        ("slot", datetime.time(17, 5), "17:05"),
    ],
)
def test_values_of_other_types(model, column, value, plain):
    row = as_records(NEW)[0]
    expected = model.decision_function(Dataset(NEW[:1].assign(**{column: [plain]})))
    assert model.decision_function(row | {column: value}) == pytest.approx(expected, 1e-11)


def test_a_time_with_a_zone_is_moved_to_the_models():
    times = pd.date_range("2024-01-01", periods=96, freq="h", tz="Europe/Paris")
    model = snugfit.Ridge().fit(Dataset(pd.DataFrame({"t": times, "y": times.hour}), target="y"))
    assert model.predict({"t": times[5].tz_convert("UTC")}) == model.predict(
        {"t": "2024-01-01 05:00"}
    )
    with pytest.warns(UserWarning, match="has times at UTC,"):
        model.predict({"t": "2024-01-01T04:00:00Z"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"price": "dear"}, 'Row 1: column "price" holds "dear", which is not a finite number'),
        ({"price": 10**400}, "too large"),
        ({"price": "12kg"}, "not a finite number"),
        ({"price": [1, 2]}, "not a single value"),
        ({"placed": "01/02/2024"}, "either of two days. Fix it"),
        ({"placed": "2023-02-29"}, "not a date"),
        ({"slot": "25:00"}, "not a time of day"),
    ],
)
def test_a_bad_value_is_refused_by_row_and_column(model, change, message):
    row = as_records(NEW)[0]
    with pytest.raises(InputError, match=message):
        model.predict([row, row | change])


def test_keys_match_as_a_header_does_and_none_may_be_left_out(model):
    row = as_records(NEW)[0]
    shouted = {f" {name.upper()}": value for name, value in row.items()}
    assert model.decision_function(shouted) == model.decision_function(row)
    row["prize"] = row.pop("price")
    with pytest.raises(InputError, match=r'no column "price".*Did you mean "prize"'):
        model.predict(row)
    with pytest.raises(InputError, match="Row 1 is a list"):
        model.predict([shouted, [1]])


def test_a_number_is_not_taken_for_a_code():
    frame = pd.DataFrame({"zip": ["00123", "98765"] * 5, "y": range(10)})
    model = snugfit.Ridge().fit(Dataset(frame, target="y"))
    for rows in ({"zip": 123}, pd.DataFrame({"zip": [123]})):
        with pytest.raises(InputError, match="00123"):
            model.predict(rows)


def test_arrays_and_their_kin(without_jobs):
    X, y = labelled("numbers")
    frame = pd.DataFrame(X).add_prefix("c")
    plain, named = snugfit.Ridge().fit(X, y), snugfit.Ridge().fit(frame, y)
    without_jobs()
    plain.coef_[0] = named.coef_[0] = 5  # changes in place count, as in scikit-learn
    expected = X @ plain.coef_ + plain.intercept_
    for rows in (X, X.tolist(), scipy.sparse.csr_matrix(X)):
        np.testing.assert_allclose(plain.predict(rows), expected)
    for rows in (frame, as_records(frame.iloc[:, ::-1])):
        np.testing.assert_allclose(named.predict(rows), expected)
    with pytest.raises(InputError, match='Row 0: column "c3" holds "None"'):
        named.predict(as_records(frame)[0] | {"c3": None})


def _score_in_a_child(model, rows, results):
    results.put(model.decision_function(rows))


@pytest.mark.filterwarnings("ignore:.*fork")
@posix_only
def test_many_threads_and_forks(model):
    rows, expected = as_records(NEW[:19]), model.decision_function(Dataset(NEW[:19]))
    fresh, context = pickle.loads(pickle.dumps(model)), multiprocessing.get_context("fork")
    vars(fresh._model).pop("small_reader", None)
    with ThreadPoolExecutor(8) as pool:
        found, results = pool.map(fresh.decision_function, rows * 50), context.Queue()
        child = context.Process(target=_score_in_a_child, args=(fresh, rows, results))
        child.start()
        np.testing.assert_allclose(results.get(timeout=60), expected, 1e-11)
        child.join()
        np.testing.assert_allclose(np.concatenate(list(found)), np.tile(expected, 50), 1e-11)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("only", "absent"), [(False, "numba"), (True, "numba sklearn scipy pyarrow pandas psutil")]
)
def test_loading_imports_little_and_needs_no_folder(model, tmp_path, only, absent):
    model.save(path := tmp_path / "model")
    row = as_records(NEW.astype("string").fillna(""))[0]
    script = f"""import snugfit, sys
model = snugfit.load({str(path)!r}, predict_only={only})
print(model.predict_proba({row!a})[0, 1], model.explain({row!a}).values.size, *sys.modules)"""
    ran = process.run(sys.executable, "-c", script, env={"SNUGFIT_CACHE_DIR": "/dev/null/cache"})
    probability, _, *modules = ran.checked().stdout.split()
    assert float(probability) == pytest.approx(model.predict_proba(Dataset(NEW[:1]))[0, 1])
    assert not set(absent.split()) & set(modules)


def test_a_model_that_only_predicts_says_what_it_takes(model, tmp_path):
    model.save(tmp_path / "model")
    light = snugfit.load(tmp_path / "model", predict_only=True)
    assert light.predict(NEW[:5]).tolist() == model.predict(Dataset(NEW[:5])).tolist()
    with pytest.raises(InputError, match="Load the model without it"):
        light.predict(Dataset(NEW))


def test_a_pipeline_may_still_ask_for_frames():
    X, y = labelled("numbers")
    pipeline = make_pipeline(StandardScaler(), snugfit.Ridge()).set_output(transform="pandas")
    assert pipeline.fit(X, y).score(X, y) > 0.5


def test_a_column_may_have_the_name_of_an_attribute_of_tables():
    frame = pd.DataFrame({"column_names": [1.0, 2, 3], "b": [0.0, 1, 5]})
    for training in (frame, frame.assign(b=list("xyz"))):
        model = snugfit.Ridge().fit(training, [1, 2, 4])
        assert model.predict(training).mean() == pytest.approx(7 / 3, 1e-4)


def test_weights_of_another_width_are_not_broadcast():
    model = snugfit.Ridge().fit(X := np.eye(3), [1, 2, 4])
    model.coef_ = np.array([2.0])
    with pytest.raises(ValueError, match="3 features"):
        model.predict(X)


def test_a_pickle_holds_no_caches_and_may_lack_baselines():
    model = snugfit.Ridge().fit(Dataset(orders(), **options_for("cost")))
    expected = model.predict(records := as_records(NEW))
    del model._model.encoding.baselines
    saved = pickle.dumps(model)
    assert b"RecordEncoder" not in saved
    np.testing.assert_array_equal(pickle.loads(saved).predict(records), expected)
