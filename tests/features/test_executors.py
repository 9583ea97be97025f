"""Curves, pairs, text, an exposure and a split together, on threads, on Dask and on a GPU."""

import dask.dataframe as dd
import distributed
import numpy as np
import pytest
import torch

import snugfit
from benchmarks.cluster import NO_DASHBOARD
from snugfit.data.encoding import learning, profiles
from tests.helpers import OnAGpu, labelled, thorough
from tests.platforms import needs_triton

OPTIONS = {"target": "claims", "exposure": "years", "curve": "age,day", "pair": "speed:road"}
OPTIONS |= {"text": "note", "ngrams": 2, "tfidf": True}


@pytest.fixture
def frame(trips, monkeypatch):
    monkeypatch.setattr(profiles, "ONE_HOT_LEVELS", 50)  # for few buckets
    monkeypatch.setattr(learning, "BUCKETS_PER_LEVEL", 2)
    frame = trips("claims", 600)
    frame["note"] = frame.colour + " " + frame.road + " road"
    return frame.assign(years=1 + frame.index % 3 / 2, driver=frame.index % 40)


@pytest.fixture
def client():
    options = {"processes": False, "memory_limit": 0, **NO_DASHBOARD}
    with distributed.Client(n_workers=2, threads_per_worker=1, **options) as client:
        yield client


def assert_same(model, alone, frame):
    assert (model.report_.converged, model.report_.rows) == (True, alone.report_.rows)
    assert model.report_.objective == pytest.approx(alone.report_.objective, rel=2 * model.tol)
    np.testing.assert_allclose(model.predict(frame), alone.predict(frame), 0.03)


@pytest.mark.parametrize("route", ["chosen", "dual"])
def test_threads_change_no_bit(frame, cramp, force, route):
    cramp(30_000)
    force(route)
    data, _ = snugfit.Dataset(frame, group="driver", **OPTIONS).split(0.2)
    first, second = (
        snugfit.PoissonRegressor(alpha=0.05, n_jobs=jobs, random_state=0).fit(data)
        for jobs in (1, 3)
    )
    np.testing.assert_array_equal(first.coef_, second.coef_)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "split"), [("chosen", {"time": "day"}), ("dual", {"group": "driver"})]
)
def test_workers_reach_the_optimum_of_one_machine(frame, client, force, tmp_path, route, split):
    spread, local = (
        snugfit.Dataset(each, **OPTIONS, **split).split(0.2)
        for each in (dd.from_pandas(frame, 3), frame)
    )
    alone = snugfit.PoissonRegressor(alpha=0.05, tol=1e-7).fit(local[0])
    force(route)
    model = snugfit.PoissonRegressor(alpha=0.05, tol=1e-5).fit(spread[0])
    assert model.report_.bytes_moved["from_workers"] > 0
    assert_same(model, alone, frame)
    assert model.evaluate(spread[1]) == pytest.approx(model.evaluate(local[1]))
    snugfit.write_report(model, spread[1], out=tmp_path / "r.html")
    assert "speed × road" in (tmp_path / "r.html").read_text()


@pytest.mark.thorough
def test_workers_choose_what_one_machine_does(trips, client):
    frame = trips("cost")
    model, alone = (
        snugfit.Ridge(auto_features=True).fit(snugfit.Dataset(each, target="cost"))
        for each in (dd.from_pandas(frame, 3), frame)
    )
    assert model.report_.bytes_moved["from_workers"] > 0
    assert snugfit.inspect(model)["pairs"] == snugfit.inspect(alone)["pairs"] != []
    assert model.report_.objective == pytest.approx(alone.report_.objective, rel=2 * model.tol)


@pytest.mark.parametrize("route", ["chosen", thorough("dual")])
@needs_triton
def test_a_gpu_reaches_the_cpus_optimum(frame, force, quickly, route):
    data, _ = snugfit.Dataset(frame, time="day", **OPTIONS).split(0.2)
    alone = snugfit.PoissonRegressor(alpha=0.05, tol=1e-7, device="cpu").fit(data)
    force(route)
    model = snugfit.PoissonRegressor(alpha=0.05, tol=1e-5, device="cuda").fit(data)
    assert model.report_.device == "cuda"
    assert_same(model, alone, frame)


@needs_triton
def test_a_gpu_scores_folds_by_group_as_the_cpu_does(trips, quickly):
    frame = trips("cost", 300).drop(columns="day").assign(driver=np.arange(300) % 30)
    data = snugfit.Dataset(frame, target="cost", group="driver", offset="noise", curve="age")
    on_gpu, on_cpu = (
        snugfit.RidgeCV([3.0], cv=2, tol=1e-8, device=each).fit(data) for each in ("cuda", "cpu")
    )
    assert on_gpu.report_.device == "cuda"
    assert on_gpu.best_score_ == pytest.approx(on_cpu.best_score_, rel=1e-4)


@needs_triton
def test_rows_that_are_on_a_gpu_keep_the_weights_of_their_exposure(quickly):
    (X, y), years = labelled("counts", features=3), 0.2 + np.arange(300) % 5
    model = snugfit.PoissonRegressor(alpha=0.01, tol=1e-8)
    expected, objective = (
        model.fit(X, y, exposure=years).predict(X, exposure=years),
        model.report_.objective,
    )
    model.set_params(device="cuda").fit(held := OnAGpu(torch.tensor(X)), y, exposure=years)
    assert (model.report_.device, model.report_.objective) == ("cuda", pytest.approx(objective))
    np.testing.assert_allclose(model.predict(held, exposure=years), expected, 1e-3)


@needs_triton
def test_a_gpu_does_not_round_the_hats_of_float16_rows(trips, quickly):
    data = snugfit.Dataset(trips("cost", 300), target="cost", curve="age", float16=True)
    on_gpu, on_cpu = (snugfit.Ridge(tol=1e-9, device=x).fit(data).report_ for x in ("cuda", "cpu"))
    assert on_gpu.objective == pytest.approx(on_cpu.objective, rel=1e-8)
