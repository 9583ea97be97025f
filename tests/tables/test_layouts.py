"""Where a text file's header and rows are, and what its columns are."""

import datetime
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

import snugfit
from snugfit import Dataset, InputError, LogisticRegression, Ridge
from tests.helpers import command


@pytest.fixture
def write(tmp_path):
    def lines_to_file(lines, name="t.csv", encoding="utf-8"):
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines), encoding)
        return tmp_path / name

    return lines_to_file


@pytest.fixture
def numbers():
    a, b = np.random.default_rng(0).uniform(-99, 99, (2, 120)).round(2)
    return np.column_stack([a, b, 2 * a - b]).round(2).tolist()


def slopes(data):
    model = Ridge(alpha=1e-9).fit(data)
    named = zip(model.get_feature_names_out(), model.coef_.round(4), strict=True)
    return model.report_.rows, {name: slope for name, slope in named if "missing" not in name}


def kinds(source, **options):
    return {x["name"]: x["read_as"] for x in snugfit.inspect(Dataset(source, **options))["columns"]}


@pytest.mark.parametrize("sparse", [["5,,"], [",7,", "NA,,"], ["north,,", "5,,"]])
def test_sparse_first_rows_without_a_header_are_data_and_a_title_is_counted(write, numbers, sparse):
    rows = [",".join(map(str, row)) for row in numbers]
    model = Ridge().fit(Dataset(write(rows), target=2))
    is_title = sparse[0].startswith("north")
    assert (
        len(model.predict(Dataset(write(sparse + rows[:3], "new.csv"))))
        == 3 + len(sparse) - is_title
    )
    data = Dataset(write(["Gauges", *sparse, *rows]), target=2, header=False, skip_unlabelled=True)
    assert Ridge().fit(data).report_.skipped_rows == {
        "above the table": 1 + is_title,
        "without a label": len(sparse) - is_title,
    }


def test_every_row_that_is_left_out_is_in_the_summary_also_from_the_cache(write, tmp_path):
    rows = [f"{k},{k % 2}" for k in range(9)]
    path = write(["Sales", "", "n,y", *rows, ",", "n,y", "3,", ",", *rows, ""])
    options = ["--target", "y", "--skip-unlabelled"]
    counted = "1 row above the table, 1 row repeating the header, 1 row without a label, 2 rows"
    for _ in range(2):
        assert counted in command("train", path, *options, "--out", tmp_path / "m").checked().stdout
    assert counted in command("evaluate", tmp_path / "m", path, "--skip-unlabelled").stdout
    assert counted in command("inspect", path, *options).stdout
    assert counted in command("convert", path, *options, "--out", tmp_path / "s").stderr
    assert (
        "no prediction for 1 row above the table" in command("predict", tmp_path / "m", path).stderr
    )
    assert json.loads(command("inspect", tmp_path / "s", "--json").stdout)["rows"] == 18


@pytest.mark.parametrize("spare", [1, 2, 9])
def test_a_header_may_end_in_empty_names(write, numbers, spare):
    rows = [",".join(map(str, row)) + "," * spare for row in numbers]
    rows[7] += "stray"
    path = write(["Gauges" + "," * (2 + spare), "a,b,y" + "," * spare, *rows])
    assert slopes(Dataset(path, target="y")) == (120, {"a": 2, "b": -1})


@pytest.mark.parametrize("years", [("1990", "1991", "1992"), ("2020", "2010", "2000")])
@pytest.mark.parametrize("by_name", [False, True])
def test_a_header_may_be_years(write, numbers, years, by_name):
    path = write([",".join(map(str, row)) for row in [years, *numbers]])
    data = Dataset(path, target=years[2] if by_name else 2)
    assert slopes(data) == (120, {years[0]: 2, years[1]: -1})


def test_rows_of_years_are_no_header(write):
    assert (
        slopes(Dataset(write([f"{k},{k + 1},{k + 2}" for k in range(1990, 2000)]), target=2))[0]
        == 10
    )


@pytest.mark.parametrize("separator", ["\t", " ", ","])
def test_row_names_as_r_writes_them(write, numbers, separator):
    lines = [['"a"', '"b"', '"y"'], *([f'"{k}"', *row] for k, row in enumerate(numbers))]
    lines = [separator.join(map(str, line)) for line in lines]
    assert slopes(Dataset(write(lines), target="y")) == (120, {"a": 2, "b": -1})
    with pytest.raises(InputError, match=r"3 names above rows of 4 cells.*row names"):
        slopes(Dataset(path := write([line.replace('"', "") for line in lines]), target="y"))
    assert slopes(Dataset(path, target="y", header=True)) == (120, {"a": 2, "b": -1})


@pytest.mark.parametrize("separator", [None, " "])
@pytest.mark.parametrize("form", ["{:>9}{:>9}{:>11}", "{:<9}{:<9}{:<11}", "{} {} {}"])
@pytest.mark.parametrize("header", [False, True])
def test_columns_that_are_aligned_with_spaces(write, numbers, separator, form, header):
    lines = [form.format(*row) for row in ["aby"] * header + numbers]
    data = Dataset(write(lines, "t.txt"), target="y" if header else 2, separator=separator)
    assert slopes(data) == (120, dict(zip("ab" if header else "01", (2, -1), strict=True)))


def test_an_empty_cell_between_single_spaces_stays_a_cell(write):
    data = Dataset(write(["a b y", "1  0", "2 5 1", " 7 1"]), target="y", separator=" ")
    assert [column["missing"] for column in snugfit.inspect(data)["columns"][:2]] == [1 / 3] * 2


def test_arff_is_named(write):
    with pytest.raises(InputError, match="is ARFF"):
        kinds(
            write(["% Plants", "", "@RELATION plants", "@attribute a numeric", "@data", "1"]),
            target="a",
        )


@pytest.mark.parametrize(
    ("options", "separator", "encoding", "part"),
    [
        ({"quotes": False}, ",", "utf-8", '"long bolt'),
        ({"encoding": "cp1252"}, ",", "cp1252", "écrou"),
        ({"encoding": "utf-16"}, "\t", "utf-16", "écrou"),
        ({"separator": "~"}, "~", "utf-8", "bolt"),
        ({"decimal": ","}, ";", "utf-8", "bolt"),
    ],
)
def test_a_model_remembers_how_its_file_is_written_and_still_reads_a_plain_one(
    write, tmp_path, options, separator, encoding, part
):
    frame = pd.DataFrame({"part": [part, "nut"] * 9, "size": np.arange(18) % 5 * 1000 + 1001})
    frame["cost"] = 100 * (frame["part"] == part) + frame["size"] / 1000
    spell = (lambda n: f"{n:,}".replace(",", ".")) if "decimal" in options else str
    rows = [(name, spell(size), str(int(cost))) for name, size, cost in frame.to_numpy()]
    path = write(map(separator.join, [frame.columns, *rows]), encoding=encoding)
    Ridge(alpha=1e-9).fit(Dataset(path, target="cost", **options)).save(tmp_path / "m")
    model = snugfit.load(tmp_path / "m")
    assert model.predict(Dataset(path)) == pytest.approx(frame["cost"], abs=0.01)
    frame.to_csv(tmp_path / "plain.csv", sep="|")
    assert model.predict(Dataset(tmp_path / "plain.csv")) == pytest.approx(frame["cost"], abs=0.01)


@pytest.mark.parametrize(
    ("spell", "kind"),
    [
        ("{}xx", "categorical"),
        ("{}XXX", "categorical"),
        ("1{}x", "categorical"),
        ("{}x", "numeric"),
    ],
)
def test_codes_with_hidden_digits_are_categories(spell, kind):
    assert kinds(pd.DataFrame({"area": map(spell.format, range(100, 160))}))["area"] == kind


def test_a_word_for_a_missing_value_can_be_a_class(write):
    path = write(["x,region", *(f"{k % 3},{('EU', 'NA', 'AS')[k % 3]}" for k in range(30))])
    with pytest.raises(InputError, match=r"line 3.*--not-missing NA"):
        LogisticRegression().fit(Dataset(path, target="region"))
    model = LogisticRegression().fit(Dataset(path, target="region", not_missing="NA"))
    assert (list(model.classes_), model.score(Dataset(path))) == (["AS", "EU", "NA"], 1)


@pytest.mark.parametrize("level", ["None", "NA", "null"])
@pytest.mark.parametrize("dtype", ["str", "category"])
def test_beside_true_nulls_a_word_for_a_missing_value_is_a_level(tmp_path, level, dtype):
    frame = pd.DataFrame({"cover": ["full", level, None] * 9, "fee": [50, 10, 90] * 9})
    model = Ridge(alpha=1e-9).fit(Dataset(frame.astype({"cover": dtype}), target="fee"))
    frame.to_csv(tmp_path / "new.csv")
    assert model.predict(Dataset(tmp_path / "new.csv"))[:3] == pytest.approx([50, 10, 90])
    assert model.predict(pd.DataFrame({"cover": ["N/A"]})) == pytest.approx(90)
    for data in (
        Dataset(frame, target="fee", missing=level),
        Dataset(frame.fillna("nan"), target="fee"),
    ):
        assert Ridge(alpha=1e-9).fit(data).predict(frame)[:3] == pytest.approx([50, 50, 50])


@pytest.mark.parametrize("form", [None, "%H:%M:%S", "%I:%M %p"])
def test_times_of_day_count_by_the_hour(form):
    def table(seconds):
        times = [datetime.time(*divmod(each // 60, 60), each % 60) for each in seconds.tolist()]
        clock = [each.strftime(form) for each in times] if form else times
        return pa.table({"clock": clock, "load": (seconds // 3600) ** 2})

    seconds = np.random.default_rng(0).permutation(86_400)
    model = Ridge(alpha=1e-9).fit(Dataset(table(seconds[:900]), target="load"))
    assert model.score(table(seconds[900:999])) == pytest.approx(1)
    assert kinds(table(seconds[:900] // 1800 * 1800))["clock"] == "categorical"


@pytest.mark.parametrize("batch_bytes", [200, 5000])
def test_columns_that_start_late_get_their_kinds_however_the_rows_are_batched(
    orders, tmp_path, monkeypatch, batch_bytes
):
    frame = orders.copy()
    for name, start in {"price": 100, "placed": 200, "note": 300, "returned": 20}.items():
        frame.loc[:start, name] = None
    frame.assign(never=None).to_csv(path := tmp_path / "t.csv", index=False)
    data = Dataset(path, target="returned", skip_unlabelled=True, cross="city:placed")
    snugfit.convert(data, out=tmp_path / "whole")
    monkeypatch.setattr("snugfit.data.tables.reader.TableReader.batch_bytes", batch_bytes)
    monkeypatch.setattr("snugfit.data.encoding.sampling.SAMPLE_ROWS", 60)
    snugfit.convert(data, out=tmp_path / "batched")
    stores = [
        LogisticRegression(random_state=0).fit(Dataset(tmp_path / x)) for x in ("whole", "batched")
    ]
    assert stores[0].coef_.tobytes() == stores[1].coef_.tobytes()
    assert {"price", "placed in March", "note has torn"} <= set(stores[1].get_feature_names_out())


def test_digits_in_a_unit_are_part_of_it(write):
    model = Ridge(alpha=1e-9).fit(
        Dataset(write(["a,y", *(f"{k} mg/24h,{k}" for k in range(30))]), target="y")
    )
    assert model.predict(pd.DataFrame({"a": ["7 mg/24h"]})) == pytest.approx(7)
    with pytest.raises(InputError, match="mg/48h"):
        model.predict(pd.DataFrame({"a": ["7 mg/48h"]}))


def test_a_stated_separator_must_be_one_byte(write):
    with pytest.raises(InputError, match='the separator "→"'):
        kinds(write(["sep=→", "a", "ÒÒÒ"]), target="a")


@pytest.mark.parametrize("rows", [3, 100])
def test_none_among_numeric_labels_is_refused_however_the_rows_are_batched(rows):
    frame = pd.DataFrame({"x": range(60), "y": ["None"] * 20 + ["0", "1"] * 20})
    frames = [frame[start : start + rows] for start in range(0, 60, rows)]
    with pytest.raises(InputError, match=r'row 1: column "y" holds "None".*--missing None'):
        Ridge().fit(Dataset(frames, target="y"))
    model = Ridge().fit(Dataset(frames, target="y", missing="None", skip_unlabelled=True))
    assert model.report_.skipped_rows == {"without a label": 20}


def test_a_declared_category_of_digits_is_one_and_a_parquet_dictionary_is_not(tmp_path):
    frame = pd.DataFrame({"declared": pd.Categorical(["10", "20"] * 9), "plain": ["10", "20"] * 9})
    frame.to_parquet(tmp_path / "t.parquet")
    for source in (frame, tmp_path / "t.parquet"):
        assert kinds(source) == {"declared": "categorical", "plain": "numeric"}
