from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import OneHotEncoder

import snugfit
from snugfit import Dataset
from snugfit.linear import explaining
from tests.helpers import command, labelled, problem, write_libsvm
from tests.production.tables import CITY, TERMS, as_records, options_for, orders, with_notes

pytestmark = pytest.mark.usefixtures("quiet")
NEW = with_notes(orders(2500, 1, new=True))


@pytest.fixture(scope="module", params=["late", "size"])
def model(request):
    options = options_for(request.param, text="note", tfidf=True, **TERMS)
    return snugfit.LogisticRegression(tol=1e-2).fit(Dataset(with_notes(orders()), **options))


def test_contributions_sum_to_the_score_and_features_give_it(model):
    scores, (values, columns) = model.decision_function(NEW), model.explain(NEW)
    assert columns == [*NEW.columns[:9], "note", "(intercept)"]
    np.testing.assert_allclose(values.sum(axis=1), scores, 0, 1e-9)
    np.testing.assert_allclose(model.explain(as_records(NEW[:50])).values, values[:50], 0, 1e-9)
    features = model.transform(NEW)
    assert features.shape == (len(NEW), model.get_feature_names_out().size)
    np.testing.assert_allclose(
        (features @ model.coef_.T + model.intercept_).squeeze(), scores, 0, 1e-9
    )
    assert abs(model.transform(as_records(NEW[:50])) - features[:50]).max() < 1e-9


def test_blocks_are_the_matrix_in_parts_and_a_split_gives_its_own_rows(model, monkeypatch):
    monkeypatch.setattr(explaining, "_BLOCK_ENTRIES", 50_000)
    blocks = list(model.transform_blocks(NEW))
    assert len(blocks) > 1
    assert (scipy.sparse.vstack(blocks) != model.transform(NEW)).nnz == 0
    _, held = Dataset(NEW).split(0.3)
    np.testing.assert_allclose(
        model.explain(held).values.sum(1), model.decision_function(held), 0, 1e-9
    )


def test_each_column_gets_its_own_terms_and_half_of_a_crosss():
    frame = orders().dropna()[["price", "shop", "gift", "cost"]]
    model = snugfit.Ridge().fit(
        Dataset(frame, target="cost", categorical="shop", cross="shop:gift")
    )
    weights = dict(zip(model.get_feature_names_out(), model.coef_, strict=True))
    price, shop, gift, _ = model.explain({"price": 30, "shop": 7, "gift": True}).values[0]
    assert price == pytest.approx(weights["price"] * (30 - frame.price.mean()))
    assert shop == pytest.approx(weights["shop=7"] + weights["shop:gift=7:true"] / 2)
    assert gift == pytest.approx(weights["gift=true"] + weights["shop:gift=7:true"] / 2)


def test_features_are_those_of_scikit_learns_encoder():
    frame = orders(3000).dropna()[[CITY, "price", "cost"]]
    model = snugfit.Ridge().fit(Dataset(frame, target="cost"))
    peer = make_column_transformer(
        (OneHotEncoder(), [CITY]), ("passthrough", ["price"]), sparse_threshold=0
    )
    ours, theirs = model.transform(frame).toarray(), peer.fit_transform(frame)
    assert sorted(ours[:, ours.any(axis=0)].T.round(9).tolist()) == sorted(
        theirs.T.round(9).tolist()
    )


@pytest.mark.parametrize("rows", [30, 20_000])
@pytest.mark.parametrize("sparse", [False, True])
def test_arrays(rows, sparse):
    X, y = labelled("numbers", rows=rows, sparse=sparse)
    model = snugfit.Ridge().fit(X, y)
    values, dense = model.explain(X).values, X.toarray() if sparse else X
    assert scipy.sparse.issparse(values) == sparse
    expected = np.column_stack([dense * model.coef_, np.full(rows, model.intercept_)])
    np.testing.assert_allclose(values.toarray() if sparse else values, expected)
    np.testing.assert_array_equal(model.transform(X).toarray(), dense)


def test_the_command_explains_the_class_that_it_predicts(model, tmp_path):
    model.save(tmp_path / "model")
    NEW.to_parquet(data := tmp_path / "new.parquet")
    out = tmp_path / "out.csv"
    command(
        "predict", tmp_path / "model", data, "--explain", "--keep", "shop", "--out", out
    ).checked()
    found, scores = pd.read_csv(out), model.decision_function(NEW).reshape(len(NEW), -1)
    np.testing.assert_allclose(found.score, scores.max(axis=1), 0, 1e-9)
    parts = found.filter(regex="^(intercept|contribution_)")
    np.testing.assert_allclose(parts.sum(axis=1), found.score, 0, 1e-9)
    values = model.explain(NEW).values.reshape(len(NEW), -1, scores.shape[1])
    np.testing.assert_allclose(
        found.contribution_price, values[found.index, 0, scores.argmax(1)], 0, 1e-9
    )


def test_the_command_lists_the_contributions_of_sparse_rows(tmp_path):
    X, y = problem(sparse=True)
    model = snugfit.LinearSVC().fit(data := Dataset(write_libsvm(tmp_path / "data.svm", X, y)))
    snugfit.write_predictions(model, data, out=tmp_path / "out.csv", explain=True)
    found = pd.read_csv(tmp_path / "out.csv").fillna("")
    listed = [dict(each.split(":") for each in row.split()) for row in found.contributions]
    sums = [sum(map(float, each.values())) for each in listed]
    np.testing.assert_allclose(sums + found.intercept, model.decision_function(X), 0, 1e-9)
    assert list(map(int, listed[0])) == (X[[0]].indices + 1).tolist()


def test_a_model_of_the_first_release():
    folder = Path(__file__).parents[1] / "fixtures/version-1"
    model, expected = snugfit.load(folder / "orders.model"), np.loadtxt(folder / "scores.txt")
    records = as_records(pd.read_csv(folder / "orders.csv", dtype=str))
    for rows in (Dataset(folder / "orders.csv"), Dataset(folder / "orders.store"), records):
        np.testing.assert_allclose(model.explain(rows).values.sum(axis=1), expected, 0, 1e-9)
