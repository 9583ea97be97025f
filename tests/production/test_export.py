"""Each engine's answer is compared with that of the table reader and the kernels."""

import datetime
import sqlite3
from contextlib import closing
from pathlib import Path

import duckdb
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest

import snugfit
from benchmarks import flights
from snugfit import Dataset, InputError
from tests.helpers import command, labelled, thorough
from tests.production import tables
from tests.production.tables import CITY, TERMS, options_for, orders

pytestmark = pytest.mark.usefixtures("quiet")
ENGINES = ["onnx", "duckdb", "sqlite", "postgres"]
TYPES = {"f": "double precision", "i": "bigint", "b": "boolean", "M": "timestamp"}


def by_onnx(model, frame, folder):
    snugfit.export(model, out=(path := folder / "model.onnx"))
    onnx.checker.check_model(path, full_check=True)
    session, inputs = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]), {}
    for each in session.get_inputs():
        column, is_text = frame[each.name], each.type == "tensor(string)"
        inputs[each.name] = np.array(
            column.astype("string").fillna("") if is_text else column, object if is_text else float
        )
    prediction, *numbers = session.run(None, inputs)
    found = pd.DataFrame(np.column_stack(numbers)[:, -len(model.coef_) :] if numbers else None)
    return pd.concat([pd.DataFrame(prediction), found], axis=1)


@pytest.fixture
def run(engine, request, tmp_path):
    """From a model and a frame to the exported model's columns."""

    def by_sql(model, frame, **options):
        snugfit.export(model, out=(path := tmp_path / "model.sql"), **options)
        query, table = path.read_text(), options.get("table", "data")
        if engine == "duckdb":
            with duckdb.connect() as connection:
                connection.register(table, frame)
                return connection.sql(query).df()
        if engine == "sqlite":
            with closing(sqlite3.connect(":memory:")) as connection:
                frame.to_sql(table, connection, index=False)
                return pd.read_sql(query, connection)
        from psycopg import sql

        connection, name = request.getfixturevalue("postgres"), sql.Identifier(table)
        columns = (
            sql.Identifier(x) + sql.SQL(" " + TYPES.get(frame[x].dtype.kind, "text")) for x in frame
        )
        with connection.transaction(force_rollback=True), connection.cursor() as cursor:
            cursor.execute(sql.SQL("CREATE TABLE {} ({})").format(name, sql.SQL(",").join(columns)))
            with cursor.copy(sql.SQL("COPY {} FROM STDIN").format(name)) as copy:
                for row in frame.astype(object).where(frame.notna(), None).to_numpy().tolist():
                    copy.write_row(row)
            rows = cursor.execute(query).fetchall()
            return pd.DataFrame(rows, columns=[each.name for each in cursor.description])

    return (lambda model, frame: by_onnx(model, frame, tmp_path)) if engine == "onnx" else by_sql


def assert_as_snugfit(found, model, frame):
    data = Dataset(frame) if model._model.encoding else frame
    predicted, first = model.predict(data), found.iloc[:, 0]
    if not hasattr(model, "classes_"):
        np.testing.assert_allclose(found.to_numpy(float).squeeze(), predicted, 1e-9, 1e-9)
        return
    assert first.tolist() == predicted.tolist()
    numbers = getattr(model, "predict_proba", model.decision_function)(data).reshape(len(frame), -1)
    np.testing.assert_allclose(found.iloc[:, 1:], numbers[:, -len(model.coef_) :], 1e-9, 1e-9)


@pytest.fixture(scope="module")
def flights_model(tmp_path_factory):
    """Real flights, of which the first carriers get hostile names."""
    flights.write_csv(path := tmp_path_factory.mktemp("flights") / "flights.csv")
    frame = pd.read_csv(path).sample(9000, random_state=0).reset_index(drop=True)
    frame["time_hour"] = pd.to_datetime(frame.time_hour).dt.tz_localize(None)
    frame["carrier"] = frame.carrier.replace({"UA": "it's; DROP TABLE data; --", "AA": 'A"A;'})
    for seed, name in enumerate(("time_hour", "distance", "dest")):
        frame[name] = frame[name].mask(np.random.default_rng(seed).random(len(frame)) < 0.03)
    terms = {
        "curve": ["time_hour", "sched_dep_time"],
        "pair": ["distance:carrier", "time_hour:sched_dep_time"],
    }
    model = snugfit.LogisticRegression().fit(Dataset(frame[:8000], target="late", **terms))
    assert not set(frame.tailnum[8000:]) <= set(frame.tailnum[:8000])
    return model, frame[8000:]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_real_flights(run, flights_model):
    assert_as_snugfit(run(*flights_model), *flights_model)


MODELS = {
    "logistic": (snugfit.LogisticRegression, "late", TERMS),
    "classes": (snugfit.LogisticRegression, "size", TERMS),
    "svm": (snugfit.LinearSVC, "size", {"keep_case": True}),
    "two": (snugfit.LinearSVC, "late", {"missing": ["18", "50%"]}),
    "exposure": (lambda: snugfit.PoissonRegressor(alpha=0.01), "claims", {"exposure": "years"}),
    "offset": (snugfit.Ridge, "cost", {"offset": "years", "cross": "placed:gift"}),
    "nothing": (lambda: snugfit.Lasso(99), "cost", {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_column_and_of_model(run, name):
    make, target, options = MODELS[name]
    model = make().set_params(tol=1e-2).fit(Dataset(orders(), **options_for(target, **options)))
    frame = pd.concat([orders()[:100], orders(200, 1, new=True)], ignore_index=True)
    assert_as_snugfit(run(model, frame), model, frame)


@pytest.mark.parametrize("engine", ENGINES)
def test_columns_of_text_as_an_import_of_csv_leaves_them(run, engine):
    model = snugfit.Ridge().fit(Dataset(orders(), **options_for("cost")))
    frame = orders(100, 1, new=True)
    frame["slot"] = pd.to_datetime(frame.slot, format="%H:%M").dt.strftime("%I:%M %p")
    frame["placed"] = frame.placed.dt.strftime("%Y-%m-%dT%H:%M:%SZ").where(
        frame.index % 2 == 0, "2024-02-29"
    )
    frame["shop"] = frame.shop.astype(float)
    texts = frame if engine == "onnx" else frame.astype("string").fillna(" NA")
    assert_as_snugfit(run(model, texts), model, frame)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("placed", "31/01/2024"),
        ("placed", "2024-01-31 05:30 PM"),
        ("slot", "noon"),
        ("price", "inf"),
    ],
)
def test_a_value_that_cannot_be_read_gives_no_prediction(run, engine, column, value):
    model = snugfit.LogisticRegression().fit(Dataset(orders(), **options_for("late")))
    frame = orders(3).astype({column: object})
    frame.loc[1, column] = value
    frame = frame.astype({column: "string"}).fillna({column: "nan"})
    if engine == "onnx":
        with pytest.raises(Exception, match=f'Column "{column}" holds a value that is not'):
            run(model, frame)
    else:
        assert run(model, frame).isna().to_numpy().tolist() == [[x] * 2 for x in (0, 1, 0)]


@pytest.mark.parametrize("engine", ENGINES[1:])
def test_only_text_in_the_form_of_a_number_is_one(run, engine):
    model = snugfit.Ridge().fit(Dataset(pd.DataFrame({"x": [0.5, 2], "y": [1, 4]}), target="y"))
    sound = ["1", "-1.5", "+.5", "2.", "1e3", "1.5E-2", "-1e+2", "\t7\t"]
    others = ["10-20", "2020-01-01", "e", "e5", "1e", "1e-", "1.234.567", "1e2.5", "1e2e3", "--1"]
    found = run(model, pd.DataFrame({"x": sound + others + ["+", "1+"]})).iloc[:, 0].astype(float)
    expected = np.array(list(map(float, sound))) * model.coef_[0] + model.intercept_
    np.testing.assert_allclose(found[: len(sound)], expected)
    assert found[len(sound) :].isna().all()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_few_times_of_day_are_known_with_a_type_too(run, engine):
    frame = pd.DataFrame({"x": ["9:00", "10:30", "5:05 PM"] * 30, "y": [0, 10, 20] * 30})
    model = snugfit.Ridge().fit(Dataset(frame, target="y"))
    typed = pd.DataFrame({"x": [datetime.time(9), datetime.time(10, 30), datetime.time(17, 5)]})
    for found in (
        model.predict(typed.to_dict("records")),
        model.predict(Dataset(typed)),
        run(model, typed.astype(str) + (" " if engine == "onnx" else "\t"))
        .iloc[:, 0]
        .astype(float),
    ):
        np.testing.assert_allclose(found, model.predict(frame[:3]))


def test_spellings_of_numbers_that_an_export_lacks_draw_warnings(tmp_path):
    (path := tmp_path / "a.csv").write_text("x;rate;y\n" + "1.000,5;5%;1\n12,5;7%;2\n" * 20)
    with pytest.warns(UserWarning, match="exported model") as caught:
        snugfit.export(snugfit.Ridge().fit(Dataset(path, target="y")), out=tmp_path / "a.sql")
    assert "decimal commas" in str(caught[-2].message)
    assert '"rate" without a unit' in str(caught[-1].message)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("columns", [4, thorough(1200)])
def test_a_model_of_a_frame_of_numbers(run, engine, columns):
    if engine == "postgres":
        columns = min(columns, 1000)  # a row of its tables holds 8160 bytes
    X, y = labelled("numbers", features=columns, rows=100)
    frame = pd.DataFrame(X).add_prefix("a'")
    model = snugfit.Ridge().fit(frame, np.column_stack([y, -y]))
    assert_as_snugfit(run(model, frame), model, frame)


@pytest.fixture(scope="module")
def searched():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(3000, 4)), columns=[*"abcd"])
    y = frame.a * frame.b * (1 + frame.c) + frame.c * frame.d + rng.normal(size=3000)
    model = snugfit.Ridge(auto_features=True).fit(Dataset(frame.assign(y=y), target="y"))
    assert snugfit.inspect(model)["triples"]
    return model, 1.5 * frame[:200]


@pytest.mark.thorough
@pytest.mark.parametrize("engine", ENGINES)
def test_triples(run, searched):
    assert_as_snugfit(run(*searched), *searched)


def test_arrays_are_one_input_to_onnx(tmp_path):
    X, y = labelled("numbers")
    snugfit.export(model := snugfit.Ridge().fit(X, y), out=tmp_path / "m.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"X": X})
    np.testing.assert_allclose(found, X @ model.coef_ + model.intercept_)


@pytest.mark.parametrize("engine", ENGINES[1:])
def test_names_stay_names(run):
    model = snugfit.Ridge().fit(Dataset(frame := orders(50), **options_for("cost")))
    found = run(model, frame, table='my "table"; --', keep=[CITY, "shop"])
    assert list(found) == [CITY, "shop", "prediction"]
    assert found.shop.tolist() == frame.shop.tolist()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_model_of_the_first_release(run):
    folder = Path(__file__).parents[1] / "fixtures/version-1"
    model, frame = snugfit.load(folder / "exportable.model"), pd.read_csv(folder / "orders.csv")
    found = run(model, frame).iloc[:, 1].to_numpy(float)
    np.testing.assert_allclose(found, np.loadtxt(folder / "exportable.txt"), 1e-9)


@pytest.mark.slow
def test_what_is_hashed_is_refused_by_name_with_a_way_to_train_that_is_not(tmp_path):
    frame, out = tables.with_notes(orders()), tmp_path / "m.sql"
    options = options_for("cost", max_levels=300, categorical="price", text="note")
    with pytest.raises(
        InputError, match=r'of "price" are hashed.*--max-levels.*of "note" are hashed'
    ):
        snugfit.export(snugfit.Ridge().fit(Dataset(frame, **options)), out=out)
    assert not out.exists()
    wide = pd.DataFrame({"id": np.arange(24_000) // 2, "y": np.arange(24_000) % 7})
    model = snugfit.Ridge().fit(Dataset(wide, target="y", categorical="id", max_levels=12_000))
    snugfit.export(model, out=out, table="wide")
    found = duckdb.sql(out.read_text()).df().prediction
    np.testing.assert_allclose(found, model.predict(wide), 1e-9)


def test_a_level_whose_name_was_cut_is_refused(tmp_path):
    frame = pd.DataFrame({"url": ["a" * 300, "b"] * 5, "y": range(10)})
    with pytest.raises(InputError, match=r'"url".*too long'):
        snugfit.export(snugfit.Ridge().fit(Dataset(frame, target="y")), out=tmp_path / "m.onnx")


def test_the_command(tmp_path):
    model = snugfit.Ridge().fit(Dataset(data := orders(50), **options_for("cost")))
    model.save(path := tmp_path / "model")
    command("export", path, "--out", tmp_path / "m.sql", "--keep", "shop").checked()
    found = duckdb.sql((tmp_path / "m.sql").read_text()).df()
    np.testing.assert_allclose(found.prediction, model.predict(data), 1e-9)
    assert "neither .onnx nor .sql" in command("export", path, "--out", tmp_path / "m.txt").stderr
    assert "for SQL" in command("export", path, "--out", tmp_path / "m.onnx", "--keep", "a").stderr
