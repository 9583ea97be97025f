import csv
import json
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import snugfit
from tests.helpers import command as run


@pytest.fixture
def trained(tmp_path, orders):
    hostile = orders.rename(columns={"city": "<script>"}).replace({"Paris": "=1+1"})
    hostile["returned"] = hostile["returned"].replace({"Yes": "@<b>yes"})
    hostile.insert(0, "=id", [f"{k:05}" for k in range(len(orders))])
    hostile.to_csv(tmp_path / "t.csv", index=False)
    options = ["--target", "returned", "--ignore", "=id", "--validation", 0.25, "--json"]
    outputs = ["--out", tmp_path / "m", "--report", tmp_path / "r.html"]
    return hostile, json.loads(
        run("train", tmp_path / "t.csv", *options, *outputs).checked().stdout
    )


def test_predictions_keep_order_and_ids_and_text_stays_text(tmp_path, trained):
    frame, _ = trained
    expected = snugfit.load(tmp_path / "m").predict_proba(frame)[:, 1]
    (tmp_path / "t.csv").write_text(
        (tmp_path / "t.csv").read_text().replace("No\n", "No\n,,,,,,,\n")
    )
    command = ["predict", tmp_path / "m", tmp_path / "t.csv", "--keep", "=id,<script>,price"]
    header, *rows = csv.reader(run(*command).checked().stdout.splitlines())
    ids, cities, prices, labels, probabilities = zip(*rows, strict=True)
    assert header == ["'=id", "<script>", "price", "prediction", "probability"]
    assert list(ids) == list(frame["=id"])
    assert ("'=1+1" in cities, "=1+1" in cities, set(labels)) == (True, False, {"No", "'@<b>yes"})
    assert min(float(price) for price in prices if price) == frame["price"].min() < 0
    np.testing.assert_allclose(np.array(probabilities, float), expected)

    run(*command, "--out", tmp_path / "p.parquet").checked()
    written = pd.read_parquet(tmp_path / "p.parquet")
    assert list(written["<script>"].fillna("")) == list(frame["<script>"].fillna(""))
    np.testing.assert_allclose(written["probability"], expected)


class _Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, text):
        self.text += text


def test_the_page_is_self_contained_and_text_stays_text(tmp_path, trained):
    _, result = trained
    page = _Page((tmp_path / "r.html").read_text())
    assert not {"script", "b", "link", "img"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert page.tags.count("svg") == 6
    for words in (
        "<script>",
        "=1+1",
        "@<b>yes",
        "solving",
        f"AUC {result['validation']['auc']:.4f}",
    ):
        assert words in page.text
    assert result["rows"] + result["validation"]["rows"] == 400


def test_inspect_shows_a_model_and_data(tmp_path, trained):
    shown = run("inspect", tmp_path / "m").checked().stdout
    assert "certified" in shown
    assert "note has torn" in shown
    shown = run("inspect", tmp_path / "t.csv", "--target", "returned").checked().stdout
    assert 'Column "=id" looks like a row id' in shown
    assert "4 levels, one-hot" in shown


@pytest.mark.slow
def test_standard_input_with_a_validation_file(tmp_path, orders, cache_folder):
    orders[300:].to_csv(tmp_path / "v.csv", index=False, sep=";", decimal=",")
    options = [
        "--target",
        "returned",
        "--validation",
        tmp_path / "v.csv",
        "--out",
        tmp_path / "m",
        "--json",
    ]
    command = [sys.executable, "-m", "snugfit", "train", "-", *options]
    ran = subprocess.run(
        command, input=orders[:300].to_csv().encode(), capture_output=True, check=True
    )
    scores = snugfit.load(tmp_path / "m").decision_function(orders[300:])
    expected = metrics.roc_auc_score(orders["returned"][300:], scores)
    assert json.loads(ran.stdout)["validation"]["auc"] == pytest.approx(expected)
    assert sum(path.is_file() for path in cache_folder.rglob("*")) == 1  # the validation file's


def test_a_validation_file_that_lacks_a_column_is_refused_before_the_fit(tmp_path, orders):
    orders.to_csv(tmp_path / "t.csv")
    orders.drop(columns="zip").to_csv(tmp_path / "v.csv")
    options = ["--target", "returned", "--validation", tmp_path / "v.csv", "--out", tmp_path / "m"]
    assert 'v.csv has no column "zip"' in run("train", tmp_path / "t.csv", *options).stderr
    assert not (tmp_path / "m").exists()


@pytest.mark.parametrize("has_weights", [False, True])
def test_validation_is_weighted_if_it_has_the_weights(tmp_path, orders, has_weights):
    frame = orders.assign(w=1 + 9 * (orders["returned"] == "Yes"))
    frame.to_csv(tmp_path / "t.csv")
    (frame if has_weights else orders).to_csv(tmp_path / "v.csv")
    options = ["--target", "returned", "--weight", "w", "--validation", tmp_path / "v.csv"]
    ran = run("train", tmp_path / "t.csv", *options, "--out", tmp_path / "m", "--json").checked()
    predicted, weights = (
        snugfit.load(tmp_path / "m").predict(orders),
        frame["w"] if has_weights else None,
    )
    expected = metrics.accuracy_score(orders["returned"], predicted, sample_weight=weights)
    assert json.loads(ran.stdout)["validation"]["accuracy"] == pytest.approx(expected)
    assert ("count equally" in ran.stderr) != has_weights


SALES = "brand,litres,sold\n" + "".join(f"b{k % 7},{k % 31},{k % 2}\n" for k in range(300))


def _train_on(folder, text, *options):
    (folder / "t.csv").write_text(text)
    return run("train", folder / "t.csv", "--target", "sold", "--out", folder / "m", *options)


@pytest.mark.parametrize("row", ["Total,4400,150\n", '"GRAND TOTAL:",,150', ",Sum,150\r\n,,\r\n"])
def test_a_last_row_of_totals_is_refused_but_for_predictions(tmp_path, row):
    assert "line 302: the last row starts with" in _train_on(tmp_path, SALES + row).stderr
    _train_on(tmp_path, SALES).checked()
    (tmp_path / "new.csv").write_text(SALES + "Total,4400,1\n")
    assert "the last row" in run("evaluate", tmp_path / "m", tmp_path / "new.csv").stderr
    assert run("predict", tmp_path / "m", tmp_path / "new.csv").stdout.count("\n") == 302


def test_rows_that_only_resemble_totals_or_the_header_are_data(tmp_path):
    for text in (
        SALES.replace("b3", "Total") + "Total,5,1\n",
        SALES + '"b\nbrand,litres,sold\nTotal",5,1\n',
    ):
        assert json.loads(_train_on(tmp_path, text, "--json").checked().stdout)["rows"] == 301
    assert any(
        "litres,sold" in name for name in snugfit.load(tmp_path / "m").get_feature_names_out()
    )


def test_slips_with_labels_files_and_names_are_explained(tmp_path):
    ran = _train_on(tmp_path, SALES + "b1,5,11\n").checked()
    assert 'line 302: the label "11" is in only 1 of the rows' in ran.stderr
    assert "one of 3 classes" in ran.stdout
    assert "warning" not in _train_on(tmp_path, SALES).stderr
    (tmp_path / "new.csv").write_text(SALES.replace(",0\n", ",no\n"))
    assert "as in training" in run("evaluate", tmp_path / "m", tmp_path / "new.csv").stderr
    assert "a table's name" in _train_on(tmp_path, SALES, "--out", tmp_path / "new.csv").stderr
    assert "is JSON" in _train_on(tmp_path, '{"brand": "b1", "sold": 0}\n' * 9).stderr
    assert "is LIBSVM" in _train_on(tmp_path, "1 3:1 7:0.5\n0 2:1 4:1\n").stderr
