"""Fits on Dask. Most use workers that are threads; the last kills one that is a process."""

import gc
import io
import json
import sys
import threading
import time

import dask.array as da
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import KFold

import snugfit
from benchmarks import clicks, process
from benchmarks.cluster import MODELS, NO_DASHBOARD
from snugfit.data.distributed import peers, worker
from snugfit.data.distributed.cluster import Cluster
from snugfit.data.encoding import profiles
from snugfit.linear.solvers.dual.replica import Replica
from snugfit.runtime.progress import PlainLines
from tests.helpers import command, labelled, write_libsvm
from tests.linear.references import CASES, optimum, stated_objective
from tests.platforms import needs_triton


@pytest.fixture
def client():
    options = {"processes": False, "memory_limit": 0, **NO_DASHBOARD}
    with distributed.Client(n_workers=3, threads_per_worker=1, **options) as client:
        yield client
    assert not worker._kept


def _assert_same_optimum(model, alone):
    assert model.report_.converged
    assert model.report_.bytes_moved["from_workers"] > 0
    assert (model.report_.rows, model.coef_.shape) == (alone.report_.rows, alone.coef_.shape)
    gaps = max(model.gap_ + alone.gap_, 1e-9)
    assert model.report_.objective == pytest.approx(alone.report_.objective, rel=gaps)


@pytest.mark.parametrize(
    "name", ["multinomial-l1", "hinge", "lasso", "poisson", "gamma-net", "tweedie", "quantile"]
)
def test_weighted_parts_sorted_by_label_give_the_peers_optimum(client, name):
    case = CASES[name]
    X, y = labelled(case.labels, sparse=name == "lasso")
    X, y, weights = X[np.argsort(y)], np.sort(y), np.arange(300) % 3
    parts = da.from_array(X, ((10, 0, 90, 200), 5), asarray=False)
    model = case.estimator(**case.parameters, tol=1e-3).fit(parts, da.from_array(y, 77), weights)
    reached = stated_objective(model, X, y, weights)
    assert -1e-8 <= 1 - optimum(case, X, y, weights) / reached <= model.gap_ <= 1e-3
    assert model.report_.bytes_moved["to_workers"] > 0


def test_frames_with_words_for_labels_are_fitted_and_scored(client):
    X, y = labelled("classes")
    X, y = pd.DataFrame(X).add_prefix("x"), pd.Series(np.array(["b", "a", "ccc"])[np.sort(y)])
    parts, labels = dd.from_pandas(X, 4), dd.from_pandas(y, 4)
    model, alone = (snugfit.LogisticRegression().fit(*each) for each in ((parts, labels), (X, y)))
    _assert_same_optimum(model, alone)
    assert list(model.feature_names_in_) == list(X.columns)
    np.testing.assert_allclose(model.predict_proba(parts), alone.predict_proba(X), atol=1e-8)
    assert model.evaluate(parts, labels) == pytest.approx(alone.evaluate(X, y))


@pytest.mark.parametrize(
    "model", [snugfit.RidgeCV(), snugfit.LassoCV(alphas=3, cv=KFold(2))], ids=repr
)
def test_cross_validation_scores_as_on_one_machine(client, model):
    X, y = labelled("numbers")
    y += 1e6 + np.arange(300) / 100
    spread = clone(model).fit(da.from_array(X, 100), da.from_array(y, 100))
    for key in ("strengths", "scores"):
        found, expected = (each.report_.cross_validation[key] for each in (spread, model.fit(X, y)))
        np.testing.assert_allclose(found, expected, 1e-6)


@pytest.mark.parametrize("form", ["text", "store"])
def test_one_file_is_cut_into_parts_that_agree_on_its_columns(client, cramp, tmp_path, form):
    X, y = labelled("signs", sparse=True)
    X = X.toarray()
    X[:200] = X[:200] != 0  # only the last part has values, the first column and the last
    X[:250, [0, -1]] = 0
    path = write_libsvm(tmp_path / "a.svm", X, y, first_index=0)
    path.write_text("# only a comment\n" * 250 + path.read_text())
    if form == "store":
        snugfit.convert(snugfit.Dataset(path), out=(path := tmp_path / "store"))
    rest, held = snugfit.Dataset(path, client=client).split(0.2)
    own_rest, own_held = snugfit.Dataset(path).split(0.2)
    model, alone = (snugfit.LogisticRegression().fit(each) for each in (rest, own_rest))
    _assert_same_optimum(model, alone)
    assert model.evaluate(held) == pytest.approx(alone.evaluate(own_held))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["files", "frame"])
def test_a_table_gets_the_encoding_of_one_machine(client, monkeypatch, tmp_path, form):
    monkeypatch.setattr(profiles, "ONE_HOT_LEVELS", 150)
    monkeypatch.setattr(profiles, "NAMED_LEVELS", 120)
    rng, rows = np.random.default_rng(0), np.arange(600)
    frame = pd.DataFrame(
        {
            "size": np.where(rows % 7, rng.normal(rows / 100), np.nan),
            "shop": [f"s{k}" for k in rng.integers(5, size=600) + rows // 100],
            "early": [f"e{k}" for k in rows % 400],
            "late": [f"l{k}" for k in np.where(rows < 400, rows % 20, rows)],
            "together": [f"t{k}" for k in rows // 2],
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(2 * rows, "D"),
            "leak": (rows > 170) * 1.5,
            "y": np.where(rows > 170, "yes", "no"),
        }
    )
    for k in range(3):
        frame[200 * k : 200 * (k + 1)].to_csv(tmp_path / f"{k}.csv", index=False)
    source = tmp_path if form == "files" else dd.from_pandas(frame, 5)
    notes = []
    monkeypatch.setattr(PlainLines, "note", lambda _, text: notes.append(text))
    data = snugfit.Dataset(source, target="y", client=client)
    model = snugfit.LogisticRegression(verbose=1).fit(data)
    alone = snugfit.LogisticRegression().fit(snugfit.Dataset(frame, target="y"))
    assert list(model.get_feature_names_out()) == list(alone.get_feature_names_out())
    _assert_same_optimum(model, alone)
    assert [note for note in notes if '"leak" alone tells' in note]
    np.testing.assert_allclose(model.decision_function(data), model.decision_function(frame))


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wide", "dual"])
@pytest.mark.parametrize("name", ["logistic", "hinge"])
def test_a_lost_part_changes_no_optimum(client, force, monkeypatch, name, route):
    force(route)
    case, spoiled = CASES[name], []
    X, y = labelled("signs")

    def lose(_, stage):
        for parts in worker._kept.values() if stage == "Pass 3" and not spoiled else ():
            spoiled.extend(parts.pop(name) for name in list(parts) if 0 in np.ravel(name))

    monkeypatch.setattr(PlainLines, "stage", lose)
    model = case.estimator(**case.parameters, tol=1e-3, verbose=1)
    model.fit(da.from_array(X, (100, -1)), y)
    for each in spoiled:
        each.close()
    assert spoiled
    assert -1e-8 <= 1 - optimum(case, X, y) / stated_objective(model, X, y) <= model.gap_ <= 1e-3


@pytest.mark.slow
def test_the_pass_that_a_loss_cut_short_is_freed_before_the_next(client, force, monkeypatch):
    force("dual")
    reset, left = Cluster.reset, []

    def lose(_, stage):
        for parts in worker._kept.values() if stage == "Pass 3" and not left else ():
            for name in [name for name in parts if 2 in np.ravel(name)]:
                parts.pop(name).close()

    def reset_and_count(cluster):
        reset(cluster)
        left.append(sum(type(each) is Replica for each in gc.get_objects()))

    monkeypatch.setattr(PlainLines, "stage", lose)
    monkeypatch.setattr(Cluster, "reset", reset_and_count)
    X, y = labelled("signs")
    gc.collect()
    gc.disable()  # or it might come by chance
    try:
        snugfit.LogisticRegression(verbose=1).fit(da.from_array(X, (100, -1)), y)
    finally:
        gc.enable()
    assert left == [0]


@pytest.mark.slow
def test_workers_that_are_lost_again_and_again_end_the_fit(client, force, monkeypatch):
    force("dual")
    monkeypatch.setattr(PlainLines, "stage", lambda *_: list(map(worker.reset, worker._kept)))
    X, y = labelled("signs")
    with pytest.raises(snugfit.InputError, match="Workers were lost 5 times in one pass"):
        snugfit.LogisticRegression(verbose=1).fit(da.from_array(X, (100, -1)), y)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Logistic", pytest.param("Hinge", marks=pytest.mark.thorough)])
def test_a_sorted_log_takes_one_machines_route_and_about_its_passes(client, tmp_path, name):
    X, y = clicks.matrix(30_000)
    mixed = snugfit.convert(X, y, out=tmp_path / "mixed")
    snugfit.convert(X[np.argsort(y)], np.sort(y), out=tmp_path / "sorted")
    alone, traffic = MODELS[name]().fit(mixed), []
    for _ in range(2):
        model = MODELS[name]().fit(snugfit.Dataset(tmp_path / "sorted", client=client))
        _assert_same_optimum(model, alone)
        assert model.report_.route == alone.report_.route == "dual ascent"
        assert model.report_.passes <= 1.5 * alone.report_.passes
        moved = model.report_.bytes_moved
        traffic.append((moved["to_workers"] + moved["from_workers"]) / model.report_.passes)
        client.cluster.scale(2)
        while len(client.nthreads()) > 2:
            time.sleep(0.05)
    assert traffic[0] < 1.2 * traffic[1]


def test_a_frames_partitions_are_read_in_its_spelling(client):
    frame = pd.DataFrame({"x": ["1.000", "2.000", "3.000", "4.000"], "y": [1, 2, 3, 4]})
    data = snugfit.Dataset(dd.from_pandas(frame, 2), target="y", decimal=",", numeric="x")
    assert snugfit.Ridge(0).fit(data).coef_[0] == pytest.approx(1e-3)


def test_the_parts_of_a_client_that_is_gone_are_released(client):
    worker.keep("Client-gone key", 0, orphan := io.BytesIO())
    snugfit.Ridge().fit(da.ones((4, 1)), np.arange(4))
    assert orphan.closed


@pytest.mark.slow
@pytest.mark.parametrize(("name", "route"), [("logistic", "dual"), ("multinomial-l1", "chosen")])
@needs_triton
def test_workers_make_the_passes_on_their_gpus(client, force, quickly, tmp_path, name, route):
    case = CASES[name]
    X, y = labelled(case.labels, sparse=route == "dual")
    X, y = X[np.argsort(y)].astype(np.float32), np.sort(y)
    force(route)
    model = case.estimator(**case.parameters, device="cuda", checkpoint=tmp_path)
    report = model.fit(da.from_array(X, ((40, 110, 150), 12), asarray=False), y).report_
    X = X.astype(float)
    assert -1e-8 <= 1 - optimum(case, X, y) / stated_objective(model, X, y) <= report.gap <= 1e-4
    assert (report.device, report.route == "dual ascent") == ("cuda", route == "dual")
    assert report.bytes_moved["memory_to_device"] > 0 < report.peak_device_memory


@pytest.mark.slow
@pytest.mark.parametrize("route", ["dual", "primal"])
@needs_triton
def test_a_fit_on_gpus_goes_on_from_its_weights_when_a_worker_is_lost(
    client, force, quickly, monkeypatch, route
):
    X, y = labelled("signs")
    alone = snugfit.LogisticRegression(C=0.1, tol=1e-6).fit(X, y)
    force(route)

    def passed(_, number, gap):
        if number == 3:
            client.retire_workers(list(client.nthreads())[:1], close_workers=True)

    monkeypatch.setattr(PlainLines, "passed", passed)
    model = clone(alone).set_params(device="cuda", verbose=1).fit(da.from_array(X, 100), y)
    _assert_same_optimum(model, alone)
    assert len(client.nthreads()) == 2
    assert model.report_.route_reason == "overridden"
    assert model.report_.passes < (16 if route == "dual" else 9)
    for thread in (each for each in threading.enumerate() if each.name == "snugfit"):
        thread.join(10)
        assert not thread.is_alive(), "the lost worker's call would hold its room for good"


def test_a_worker_that_closes_before_it_reaches_a_peer_counts_as_lost(client):
    closing, other, _ = client.cluster.workers.values()
    client.retire_workers([closing.address], close_workers=True)
    client.sync(closing.finished)
    call = peers.Collective("a call", [closing.address, other.address], None, b"")
    with pytest.raises(ConnectionError):
        next(peers.Peers(closing, call, 0).results_below())


def test_faults_name_their_place(client, tmp_path):
    (path := tmp_path / "a.svm").write_text("1 1:1\n0 2:1\n" * 15 + "1 1:x\n")
    X, y = np.ones((6, 2)), np.arange(6.0)
    X[4, 1] = np.nan
    for arguments, words in [
        ([snugfit.Dataset(path, client=client)], "a.svm, line 31: "),
        ([da.from_array(X, 3), y], "Partition 1: X, row 1, column 1: the value is NaN"),
        ([da.ones((6, 2), chunks=3), y[:5]], "y has 5 rows, and X has 6"),
        ([da.ones((0, 2)), y[:0]], "X has no rows"),
        ([snugfit.Dataset(path, client=7)], "Give an open Dask client"),
        ([snugfit.Dataset(path, client="nowhere://")], "There is no Dask scheduler at"),
    ]:
        with pytest.raises(snugfit.InputError, match=words):
            snugfit.Ridge().fit(*arguments)


def test_without_a_client_dask_collections_are_read_here():
    X, y = labelled("numbers")
    frame, coef = pd.DataFrame(X).assign(y=y), snugfit.Ridge().fit(X, y).coef_
    np.testing.assert_allclose(snugfit.Ridge().fit(da.from_array(X, 99), y).coef_, coef)
    whole, cut = (snugfit.Dataset(each, target="y") for each in (frame, dd.from_pandas(frame, 3)))
    np.testing.assert_allclose(*(snugfit.Ridge().fit(each).coef_ for each in (whole, cut)))


def test_the_command_takes_a_scheduler(client, tmp_path):
    path = write_libsvm(tmp_path / "a.svm", *labelled("signs"))
    options = ["train", path, "--out", tmp_path / "m", "--validation", 0.2, "--json"]
    spread, alone = (
        json.loads(command(*options, *more).checked().stdout)
        for more in (["--scheduler", client.scheduler.address], [])
    )
    assert spread["bytes_moved"]["from_workers"] > 0
    assert spread["validation"] == pytest.approx(alone["validation"])


@pytest.mark.thorough
def test_a_worker_is_killed_and_none_passes_its_limit(tmp_path):
    call = f"killing(Path({str(tmp_path)!r}), 30_000)"
    script = f"from benchmarks.cluster import *; print(json.dumps({call}))"
    found = json.loads(process.run(sys.executable, "-c", script).checked().stdout)
    assert found["lost"] == 1
    assert found["gap"] <= 1e-4
    assert abs(found["excess"]) <= 1e-4
    assert max(found["peaks"]) <= found["spill"]
