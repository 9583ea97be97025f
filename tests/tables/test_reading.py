"""However a table is saved, it gives the clean file's features or a message with the cause."""

import csv
import gzip
import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from snugfit import Dataset, InputError, LogisticRegression, inspect
from snugfit.data.opening import open_source
from snugfit.data.tables import reader
from snugfit.runtime.job import start_job
from tests.helpers import read_all


def features(source, target="returned", **options):
    """The encoded rows, each with its label."""
    data = Dataset(source, target=target, **options)
    with start_job() as job, open_source(data, None, job) as opened:
        labels = np.concatenate(
            [opened.read(k).labels.copy() for k in range(opened.block_rows.size)]
        )
        labels = labels if opened.label_names is None else opened.label_names[labels]
    return read_all(data, encode=np.zeros_like)[0], [str(label).lower() for label in labels]


def assert_same(left, right):
    assert left[1] == right[1]
    assert left[0].shape == right[0].shape
    assert abs(left[0] - right[0]).max() < 1e-9


@pytest.fixture(params=[None, 300], ids=["whole", "in small batches"])
def batch_bytes(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(reader.TableReader, "batch_bytes", request.param * 3)


def _csv(frame, **options):
    return frame.to_csv(index=False, **options)


def _respelled(frame, column, spell):
    return frame.assign(
        **{column: [v if pd.isna(v) else spell(k, v) for k, v in enumerate(frame[column])]}
    )


def _german(number):
    return f"{number:,.2f}".translate(str.maketrans(",.", ".,"))


SPELLINGS = {
    "tabs": lambda f: _csv(f, sep="\t"),
    "pipes": lambda f: _csv(f, sep="|"),
    "semicolons, decimal commas": lambda f: _csv(f, sep=";", decimal=","),
    "thousands points": lambda f: _csv(_respelled(f, "price", lambda _, v: _german(v)), sep=";"),
    "thousands commas, dollars": lambda f: _csv(_respelled(f, "price", lambda _, v: f"${v:,.2f}")),
    "brackets": lambda f: _csv(_respelled(f, "price", lambda _, v: f"({-v})" if v < 0 else v)),
    "units": lambda f: _csv(_respelled(f, "price", lambda _, v: f"{v} EUR")),
    "sep line": lambda f: "sep=;\n" + _csv(f, sep=";"),
    "bom, crlf": lambda f: "\ufeff" + _csv(f, lineterminator="\r\n"),
    "cr": lambda f: _csv(f, lineterminator="\r"),
    "no last newline": lambda f: _csv(f).rstrip(),
    "all quoted": lambda f: _csv(f, quoting=csv.QUOTE_ALL),
    "space, then quote": lambda f: _csv(f, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "quoted newlines": lambda f: _csv(_respelled(f, "note", lambda _, v: v.replace(" ", '\n" ,'))),
    "blank rows": lambda f: _csv(f).replace("No\n", "No\n\n,,,,,,\n  \n,,\n"),
    "joined by cat": lambda f: _csv(f[:150]) + _csv(f[150:300]) + "\ufeff" + _csv(f[300:]),
    "joined by cat, crlf": lambda f: (_csv(f[:9]) + _csv(f[9:])).replace("\n", "\r\n"),
    "title": lambda f: 'Orders, as exported\n\n"by ""the"" shop",,,,,,\n' + _csv(f),
    "trailing separator": lambda f: _csv(f).replace("\n", ",\n"),
    "trailing separator in rows": lambda f: re.sub("(Yes|No)\n", "\\1,\n", _csv(f)),
    "names": lambda f: _csv(f.rename(columns=lambda name: f" {name.upper().replace(' ', '_')} ")),
    "labels": lambda f: _csv(
        _respelled(f, "returned", lambda k, v: [v, f"{v.lower()} ", v.upper()][k % 3])
    ),
    "categories": lambda f: _csv(
        _respelled(f, "city", lambda k, v: [v, f"\xa0{v.upper()} "][k % 2])
    ),
    "NA": lambda f: _csv(f, na_rep="NA"),
    "null": lambda f: _csv(f, na_rep=" null"),
    "whole numbers with a point": lambda f: _csv(f.astype({"item count": float})),
    "iso with a zone": lambda f: _csv(f, date_format="%Y-%m-%dT%H:%M:%S+02:00"),
    "day first": lambda f: _csv(f, date_format="%d/%m/%Y %H:%M"),
    "month first": lambda f: _csv(f, date_format="%m/%d/%y %I:%M:%S %p"),
    "dots": lambda f: _csv(f, date_format="%d.%m.%Y %H:%M"),
    "month names": lambda f: _csv(f, date_format="%a, %B %d, %Y %H:%M"),
    "short month names": lambda f: _csv(f, date_format="%d-%b-%Y %H:%M"),
}


def _file(tmp_path, text, name="t.csv", encoding="utf-8"):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_bytes(text.encode(encoding))
    return tmp_path / name


@pytest.fixture(scope="module")
def few(orders):
    return orders[:120]


@pytest.mark.slow
@pytest.mark.usefixtures("batch_bytes")
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_frames_features(tmp_path, few, spelling):
    assert_same(features(_file(tmp_path, SPELLINGS[spelling](few))), features(few))


def _write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 50)


WRITERS = {
    "t.parquet": lambda table, path: pa.parquet.write_table(table, path, row_group_size=70),
    "t.feather": pa.feather.write_feather,
    "t.arrow": lambda table, path: pl.from_arrow(table).write_ipc(path),
    "t.arrows": _write_stream,
    "t.CSV.GZ": lambda table, path: path.write_bytes(
        gzip.compress(_csv(table.to_pandas()).encode())
    ),
}


@pytest.mark.usefixtures("batch_bytes")
@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_frames_features_or_is_refused_when_cut(tmp_path, few, name):
    WRITERS[name](pa.Table.from_pandas(few.astype({"city": "category"})), path := tmp_path / name)
    assert_same(features(path), features(few))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="cannot be read as"):
        features(path)


@pytest.mark.usefixtures("batch_bytes")
@pytest.mark.parametrize("spelling", ["%d/%m/%Y", "%m/%d/%Y", "%m.%d.%Y"])
@pytest.mark.parametrize("kind", ["frame", "stream", "t.parquet"])
def test_text_dates_in_a_typed_source_reveal_their_order(tmp_path, kind, spelling):
    days = pd.date_range("2024-01-02", periods=90)  # the first few could be read either way
    clean = pd.DataFrame({"day": days, "returned": days.day % 3 == 0})
    source = written = clean.assign(day=days.strftime(spelling))
    if kind == "stream":
        source = pa.table(written).to_reader(max_chunksize=5)
    elif kind != "frame":
        written.to_parquet(source := tmp_path / kind)
    assert_same(features(source), features(clean))


def test_a_model_keeps_a_frames_order_of_dates_and_names_another_as_the_cause():
    days = pd.date_range("2024-01-02", periods=90)
    clean, y = pd.DataFrame({"day": days}), days.month == 1
    model = LogisticRegression().fit(clean.assign(day=days.strftime("%d/%m/%Y")), y)
    expected = model.decision_function(clean)
    second_of_january = pd.DataFrame({"day": ["02/01/2024"]})
    assert model.decision_function(second_of_january) == pytest.approx(expected[0])
    american = clean.assign(day=days.strftime("%m/%d/%Y"))
    with pytest.raises(InputError, match=r"01/13/2024.*day first.*--month-first"):
        model.predict(american)
    assert model.decision_function(Dataset(american, day_first=False)) == pytest.approx(expected)


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.table, lambda frame: frame.astype(object)])
def test_other_frames(few, convert):
    assert_same(features(convert(few)), features(few))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_one_option(tmp_path, few, encoding):
    path = _file(tmp_path, _csv(few), encoding=encoding)
    with pytest.raises(InputError, match=r"not UTF-8.*--encoding"):
        features(path)
    assert_same(features(path, encoding=encoding), features(few))


def test_files_match_by_name_whatever_their_order_and_format(tmp_path, few):
    _file(tmp_path, _csv(few[:50]), "a.csv")
    _file(tmp_path, _csv(few[50:90][few.columns[::-1]], sep=";", decimal=","), "b.csv")
    few[90:].sample(frac=1, axis=1, random_state=0).to_parquet(tmp_path / "c.parquet")
    assert_same(features(tmp_path), features(few))
    _file(tmp_path, _csv(few.drop(columns="zip")), "d.csv")
    with pytest.raises(InputError, match=r'd\.csv has no column "zip"'):
        features(tmp_path)
    _file(tmp_path, _csv(few.assign(new=1)), "d.csv")
    with pytest.raises(InputError, match=r'd\.csv has the column "new", which .*a\.csv lacks'):
        features(tmp_path)
    assert len(features(tmp_path, ignore="new")[1]) == 240


def test_partition_folders_are_columns(tmp_path, few):
    frame = few.dropna(subset="city").sort_values("city")
    frame = frame[[*frame.columns.drop("city"), "city"]]
    pa.parquet.write_to_dataset(pa.table(frame), tmp_path / "run=1", partition_cols=["city"])
    assert_same(features(tmp_path / "run=1"), features(frame))


def test_a_table_without_a_header_goes_by_position(tmp_path, few):
    frame = few[["returned", *few.columns[:-1]]].replace({"returned": {"Yes": "1", "No": "0"}})
    train = _file(tmp_path, _csv(frame, sep="\t", header=False), "train.txt")
    assert_same(features(train, 0), features(frame))
    assert_same(features(_file(tmp_path, _csv(frame)), 0), features(frame))
    model = LogisticRegression().fit(Dataset(train, target=0, bin="1-2"))
    test = _file(tmp_path, _csv(frame.drop(columns="returned"), sep="\t", header=False), "test.txt")
    np.testing.assert_array_equal(
        model.predict_proba(Dataset(test)), model.predict_proba(Dataset(train))
    )
    with pytest.raises(InputError, match="no header and 2 columns, where 7"):
        model.predict(Dataset(_file(tmp_path, "1\t2\n")))


def _after_a_million(tmp_path, value):
    return _file(tmp_path, "n,y\n" + "1,0\n2,1\n" * 500_000 + f"{value},1\n")


def test_a_fraction_after_a_million_whole_numbers_is_read(tmp_path):
    X, _ = read_all(Dataset(_after_a_million(tmp_path, 3.5), target="y"))
    assert (X[-1, 0] - X[0, 0]) / (X[1, 0] - X[0, 0]) == pytest.approx(2.5)


@pytest.mark.parametrize("value", ["many", "00123", "1234567890123456789", "inf"])
def test_anything_else_there_is_refused_by_file_line_and_column(tmp_path, value):
    path = _after_a_million(tmp_path, value)
    with pytest.raises(
        InputError, match=f't.csv, line 1000002: column "n" holds "{value}".*--categorical n'
    ):
        read_all(Dataset(path, target="y"))
    assert len(set(read_all(Dataset(path, target="y", categorical="n"))[0].indices)) == 3


@pytest.mark.parametrize("codes", [["00123", "123", "0123"], [10**18 + k for k in range(3)]])
def test_codes_keep_their_identity(tmp_path, codes):
    frame = pd.DataFrame({"code": codes, "y": [0, 1, 0]})
    for source in (frame, _file(tmp_path, _csv(frame))):
        assert sorted(read_all(Dataset(source, target="y"))[0].indices) == [0, 1, 2]


def test_a_column_that_starts_empty_is_read_by_what_follows(tmp_path):
    X, _ = read_all(Dataset(_file(tmp_path, "n,y\n" + ",0\n" * 500_000 + "1,0\n3,1\n"), target="y"))
    assert X[-3:].toarray().tolist() == [[0, 1], [-1, 0], [1, 0]]


@pytest.mark.parametrize(
    ("text", "message", "options", "expected"),
    [
        ("a;y\n1.234;0\n5;1\n", "line 2.*--decimal", {"decimal": ","}, "a,y\n1234,0\n5,1\n"),
        ('a,y\n"1,234",0\n5,1\n', "line 2.*--decimal", {"decimal": "."}, "a,y\n1234,0\n5,1\n"),
        ("a,y\n01/02/2024,0\n", "line 2.*--day-first", {"day_first": True}, "a,y\n2024-02-01,0\n"),
        (
            "a,y\n1,0\n2,1\n3,1\n4,1\n?,0\n",
            "line 6.*--missing '\\?'",
            {"missing": "?"},
            "a,y\n1,0\n2,1\n3,1\n4,1\n,0\n",
        ),
        (
            "a,y\n1,0\n2,1\n3,\n",
            "line 4.*--skip-unlabelled",
            {"skip_unlabelled": True},
            "a,y\n1,0\n2,1\n",
        ),
        (
            'a\ty\n"x\t0\nz\t1\n"x" y\t0\n',
            "line 2.*--no-quotes",
            {"quotes": False},
            "a,y\nx,0\nz,1\nx y,0\n",
        ),
    ],
)
def test_what_is_ambiguous_names_the_option_that_mends_it(
    tmp_path, text, message, options, expected
):
    with pytest.raises(InputError, match=message):
        features(_file(tmp_path, text), "y")
    assert_same(
        features(tmp_path / "t.csv", "y", **options),
        features(_file(tmp_path, expected, "e.csv"), "y"),
    )


@pytest.mark.usefixtures("batch_bytes")
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,a", "the row has 2 cells, and the table has 3"),
        ("1,a,0,0", "the row has 4 cells"),
        ('1,"a,0', "a quote is left open"),
        ("x,a,0", 'column "n" holds "x"'),
    ],
)
def test_lines_are_counted_through_titles_blank_rows_and_quoted_breaks(tmp_path, row, message):
    body = "".join(f'{k},"two\r\nlines",1\r\n\r\n,,\r\n' for k in range(50))
    with pytest.raises(InputError, match=f"t.csv, line 203: {message}"):
        features(_file(tmp_path, f"Title\r\nn,s,y\r\n{body}{row}\r\n5,a,0\r\n"), "y")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no rows"),
        ("a,y\n", "a header and no rows"),
        ("a,a,y\n1,2,0\n", '2 columns named "a"'),
    ],
)
def test_files_that_are_no_tables(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        features(_file(tmp_path, text), "y")


def test_a_nested_column_can_be_ignored():
    frame = pa.table({"tags": [[1], [2]], "n": [1, 2], "y": [0, 1]})
    with pytest.raises(InputError, match=r'"tags" is of the type list.*--ignore tags'):
        features(frame, "y")
    assert features(frame, "y", ignore="tags")[0].toarray().tolist() == [[-1, 0], [1, 0]]


def test_numbers_are_dates_on_request(tmp_path):
    spellings = ["2024-01-31", "20240131", "45322", "45322.01", "1706659200", "1706659200000"]
    path = _file(tmp_path, "day,y\n" + "".join(f"{each},0\n" for each in spellings))
    X, _ = features(path, "y", date="day")
    assert (X.toarray() == X[0].toarray()).all()


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a,y\n1,0\n2,1\n1e30,0\n", {"missing": "1e30"}, "a,y\n1,0\n2,1\n,0\n"),
        ("a;y\n1,5;0\n2;1\n-9,0;0\n", {"missing": "-9,0"}, "a,y\n1.5,0\n2,1\n,0\n"),
        ("a,y\n1,0\n2,1\ninf,0\n", {"missing": "inf"}, "a,y\n1,0\n2,1\n,0\n"),
        ("a,y\n0,0\n5%,1\n12%,0\n", {}, "a,y\n0,0\n5,1\n12,0\n"),
        ("a,y\n01.02.2024,0\n", {"day_first": False}, "a,y\n2024-01-02,0\n"),
        ("a,y\n01.02.2024,0\n02.13.2024,0\n", {}, "a,y\n2024-01-02,0\n2024-02-13,0\n"),
    ],
)
def test_sentinels_signs_and_dotted_dates(tmp_path, text, options, expected):
    read = features(_file(tmp_path, text), "y", **options)
    assert_same(read, features(_file(tmp_path, expected, "e.csv"), "y"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('tags,a,y\n"1,2","1,234",0\n', "--decimal"),
        ("a,y\n24-01-31,0\n", "may start with its year"),
        ("a,y\n5%,0\n0.12,1\n", "line 3.*no % sign"),
    ],
)
def test_weak_evidence_settles_nothing(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        features(_file(tmp_path, text), "y")


@pytest.mark.parametrize(
    ("train", "options", "new", "message"),
    [
        ("a\ty\n1.234\t0\n5\t1\n", {"decimal": ","}, {"a": ["1.234"]}, "--decimal"),
        ("a,y\n00123,0\n5,1\n", {}, {"a": [123]}, "cannot hold the model's codes"),
        ("a,y\n9007199254740993,0\n5,1\n", {}, {"a": [2.0**53]}, "cannot hold the model's codes"),
        ("a,y\n5%,0\n7%,1\n", {}, {"a": [0.05]}, "no % sign"),
        ("X,x,y\n1,2,0\n2,1,1\n", {}, {"x": [1]}, 'no column "X"'),
    ],
)
def test_new_data_is_never_read_otherwise_than_the_models(tmp_path, train, options, new, message):
    model = LogisticRegression().fit(Dataset(_file(tmp_path, train), target="y", **options))
    with pytest.raises(InputError, match=message):
        model.predict(pd.DataFrame(new))


def test_floats_can_be_the_codes_that_they_hold_exactly():
    frame = pd.DataFrame({"id": [1234567890123456, 2234567890123456, None] * 9, "y": [0, 1, 1] * 9})
    model = LogisticRegression().fit(Dataset(frame, target="y", categorical="id"))
    assert model.predict(frame).tolist() == frame["y"].tolist()


def test_sparse_and_mixed_pandas_columns():
    plain = pd.DataFrame({"a": [0, 0, 3], "b": ["1", "x", "x"], "y": [0, 1, 0]})
    odd = plain.assign(a=pd.arrays.SparseArray([0, 0, 3]), b=pd.Categorical([1, "x", "x"]))
    assert_same(features(odd, "y"), features(plain, "y"))


def test_quotes_that_swallow_rows_are_refused_unless_they_are_meant(tmp_path):
    path = _file(tmp_path, 'y,d,x\n0,a,1\n1,"big,2\n0,a,3\n1,a,4\n0,tv 5",5\n1,a,6\n')
    with pytest.raises(InputError, match=r"line 3: a quote is left open.*--no-quotes.*--quotes"):
        features(path, "y")
    assert [len(features(path, "y", quotes=quotes)[1]) for quotes in (False, True)] == [6, 3]


def test_periods_intervals_and_phone_numbers_are_categories(few):
    frame = few[["returned"]].assign(
        month=few["placed"].dt.to_period("M"), band=pd.cut(few["price"], 3), phone="+447700900012"
    )
    columns = inspect(Dataset(frame, target="returned"))["columns"]
    assert [column["read_as"] for column in columns] == [*["categorical"] * 3, "target"]


def test_the_same_instants_in_another_zone_score_the_same(few):
    frame = few.assign(placed=few["placed"].dt.tz_localize("Asia/Tokyo"))
    model = LogisticRegression().fit(Dataset(frame, target="returned"))
    moved = frame.assign(placed=frame["placed"].dt.tz_convert("UTC"))
    np.testing.assert_array_equal(model.predict_proba(moved), model.predict_proba(frame))
