"""The registry of file formats."""

import subprocess
import sys

import numpy as np
import pytest

import snugfit
from snugfit import Dataset, InputError, LogisticRegression
from snugfit.data import formats
from snugfit.data.formats import FileFormat

READER = "tests.tables.json_lines:JsonLinesReader"


@pytest.mark.parametrize(
    "added", [FileFormat(READER, suffix=".jsonl"), FileFormat(READER, b'{"price"')]
)
def test_one_line_registers_a_format(tmp_path, monkeypatch, orders, web, added):
    frame = orders.drop(columns="placed")
    frame.to_json(path := tmp_path / "orders.jsonl", orient="records", lines=True)
    with pytest.raises(InputError, match="is JSON, which snugfit does not read"):
        LogisticRegression().fit(Dataset(path, target="returned"))

    monkeypatch.setattr(formats, "FORMATS", [*formats.FORMATS, added])
    expected = LogisticRegression(random_state=0).fit(Dataset(frame, target="returned"))
    for source in (path, f"{web.url}/{path.name}"):
        model = LogisticRegression(random_state=0).fit(Dataset(source, target="returned"))
        np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-9)
    # Without a target, only the registry says that this is a table.
    np.testing.assert_allclose(
        model.predict_proba(Dataset(path)), expected.predict_proba(frame), atol=1e-9
    )


@pytest.mark.slow
def test_libsvm_and_predict_only_do_not_import_pyarrow(tmp_path, orders):
    (tmp_path / "rows.svm").write_text("1 1:2\n0 2:1\n")
    table = Dataset(orders[["price", "returned"]], target="returned")
    LogisticRegression().fit(table).save(tmp_path / "model")
    script = """
import sys, snugfit
snugfit.load("model", predict_only=True).predict({"price": 3.0})
snugfit.convert(snugfit.Dataset("rows.svm"), out="rows.store")
assert "snugfit.data.formats" in sys.modules and "pyarrow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("first", ["PAR1", "ARROW1"])
def test_a_csv_whose_header_starts_like_another_format_is_text(tmp_path, first):
    (path := tmp_path / "table.csv").write_text(f"{first},y\n1,2\n2,4\n3,6\n")
    model = snugfit.Ridge(alpha=0).fit(snugfit.Dataset(path, target="y"))
    assert model.predict({first: 5}) == pytest.approx(10)
