"""Fits on a GPU. Without one, kernels are interpreted, or emulated where `quickly` says so."""

import re
import sys
from functools import partial
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
import torch
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from torch.multiprocessing.reductions import StorageWeakRef

import snugfit
from benchmarks import batches, emulation, fashion
from benchmarks.gpu_counts import counting, scored_by
from snugfit.data import arrays
from snugfit.execution.gpu import budget, device, libraries
from snugfit.execution.gpu.arena import Arena
from snugfit.linear.objective.bounds import FLOAT32_ROUNDING
from snugfit.linear.solvers import placement
from snugfit.memory import meter
from tests.helpers import OnAGpu, labelled, thorough, write_libsvm
from tests.linear.references import CASES, stated_objective

ON_CUDA = {"device": "cuda", "random_state": 0}
interpreted = pytest.mark.skipif(not device.is_interpreted(), reason="it stands in for a GPU")
ONE_SCORE = [name for name, case in CASES.items() if case.labels != "classes"]
BY_DUAL_ASCENT = [name for name in ONE_SCORE if name not in ("quantile", "hinge-l1")]


@pytest.fixture(autouse=True)
def stale_memory(monkeypatch):
    take = Arena.take

    def stale(arena, *shape, **kind):
        tensor = take(arena, *shape, **kind)
        tensor.view(torch.uint8).fill_(255)  # NaN, or an index of -1
        if tensor.is_cuda:  # or a copy on another stream could come first
            torch.cuda.current_stream().synchronize()
        return tensor

    monkeypatch.setattr(Arena, "take", stale)


def _limit(size):
    return size if device.is_interpreted() else f"+{size + 4 * 2**20}"


def _problem(name, sparse=False, **shape):
    case = CASES[name]
    X, y = labelled(case.labels, sparse=sparse, **shape)
    return case.estimator(**case.parameters), X.astype(np.float32), y


def _fit_on_both(model, X, y, weights=None, data=None, counts=None, **parameters):
    """Checks the GPU's certificate against the CPU's optimum, and returns its report."""
    best = clone(model).set_params(tol=1e-7, device="cpu").fit(X, y, weights)
    del (counts or [])[1:]
    model.set_params(**ON_CUDA, **parameters).fit(*(data or (X, y, weights)))
    reached, lowest = (
        stated_objective(each, X.astype(float), y, weights) for each in (model, best)
    )
    assert np.any(best.coef_)
    assert -1e-7 <= 1 - lowest / reached <= model.gap_ + 1e-13
    assert model.report_.objective == pytest.approx(reached, rel=1e-12)
    assert (model.report_.device, model.report_.converged) == ("cuda", True)
    return model.report_


def _assert_that_the_host_only_launches(counts, rows_to_certify=0):
    assert [each["rows"] for each in counts[1:]] == [0] * (len(counts) - 2) + [rows_to_certify]
    assert all(1 <= each["waits"] <= 3 for each in counts[1:-1])
    assert counts[-1]["waits"] <= 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "route", "sparse"),
    [
        pytest.param(name, route, place % 2 == 1, marks=[pytest.mark.thorough] * is_slow)
        for route, names in (("primal", CASES), ("dual", BY_DUAL_ASCENT))
        for place, name in enumerate(names)
        for is_slow in [route == "dual" and name not in ("logistic-net", "hinge", "poisson")]
    ],
)
def test_every_family_reaches_the_cpus_optimum_and_the_host_only_launches(
    force, name, route, sparse
):
    model, X, y = _problem(name, sparse, rows=60, features=6)
    tol = 1e-6 if name in ONE_SCORE and name not in BY_DUAL_ASCENT else 1e-9  # what rounding allows
    best = clone(model).set_params(tol=tol).fit(X := 0.3 * X if route == "dual" else X, y)
    force(route)
    with counting() as counts:
        report = model.set_params(**ON_CUDA, tol=1e-3).fit(X, y).report_
    reached, lowest = (stated_objective(each, X.astype(float), y) for each in (model, best))
    assert -1e-8 <= 1 - lowest / reached <= report.gap <= 1e-3
    assert (report.route == "dual ascent") == (route == "dual")
    _assert_that_the_host_only_launches(counts)


@pytest.mark.parametrize(
    ("name", "route"),
    [("hinge", "dual"), ("lasso", "dual"), ("svr", "wide"), ("multinomial", "sampled")],
)
@pytest.mark.parametrize("sparse", [False, True])
def test_float64_rows_are_rounded_for_all_but_one_last_pass(force, quickly, name, route, sparse):
    case = CASES[name]
    X, y = labelled(case.labels, sparse=sparse)
    model, weights = case.estimator(**case.parameters), np.arange(300) % 3 / 0.7
    force(route)
    with counting() as counts:
        _fit_on_both(model, X, y, weights, counts=counts, tol=1e-3)
    _assert_that_the_host_only_launches(counts, rows_to_certify=300)


@pytest.mark.parametrize("name", ["ridge", "lasso", "logistic", "poisson", "hinge", "multinomial"])
@pytest.mark.parametrize("route", ["chosen", "dual"])
def test_what_float32_cannot_hold_is_finished_in_float64(force, quickly, name, route):
    case = CASES[name]
    X, y = labelled(case.labels)
    model = case.estimator(**case.parameters)
    best = clone(model).set_params(tol=1e-9).fit(X, y)
    X[:, 1] += 1e8  # which leaves it no digit
    force(route if case.labels != "classes" else "sampled", patience=50)
    report = model.set_params(**ON_CUDA).fit(X, y).report_
    assert report.converged
    assert report.objective == pytest.approx(best.report_.objective, rel=report.gap + 1e-6)


@pytest.mark.parametrize(
    ("name", "mean", "scale"),
    [("logistic", 1.7e9, 1e7), ("ridge", 1.7e9, 100), ("ridge", 1.7e18, 1e15), ("ridge", 0, 1e40)],
)
def test_a_time_or_a_huge_feature_wastes_no_passes_in_float32(quickly, name, mean, scale):
    model, X, y = _problem(name)
    X = X.astype(float)
    X[:, 1] = mean + scale * X[:, 1]
    theirs, ours = (model.set_params(device=on).fit(X, y).report_ for on in ("cpu", "cuda"))
    assert ours.passes <= theirs.passes + 3
    assert ours.objective == pytest.approx(theirs.objective, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "offset", "weight"), [("svr", 1e9, 1), ("ridge", 1e11, 1), ("lasso", 0, 1e-50)]
)
def test_targets_and_weights_that_float32_would_lose_take_float64(quickly, name, offset, weight):
    model, X, y = _problem(name)
    best = clone(model).set_params(tol=1e-9).fit(X, y := y + offset - offset)
    report = model.set_params(**ON_CUDA).fit(X, y + offset, np.full(300, weight)).report_
    reached = stated_objective(model, X.astype(float), y, intercept=model.intercept_ - offset)
    assert 1 - best.report_.objective / reached <= report.gap + 1e-12 <= 1e-4
    assert report.passes < 40


@pytest.mark.parametrize("distinct", [3, 10])
def test_wide_sparse_rows_of_low_rank(quickly, distinct):
    X = scipy.sparse.random_array((distinct, 3000), density=0.004, format="csr", rng=1)
    X, y = X[np.arange(90) % distinct], np.arange(90) % distinct % 3
    assert _fit_on_both(snugfit.LogisticRegression(), X, y).passes < 25


@pytest.mark.parametrize(("name", "route"), [("logistic", "dual"), ("lasso", "chosen")])
def test_a_tolerance_below_float32s_is_met(force, quickly, name, route):
    force(route, patience=50)
    assert _fit_on_both(*_problem(name), tol=1e-11).gap <= 1e-11


@pytest.mark.parametrize("passes", [1, 2, 3])
@pytest.mark.parametrize("route", ["dual", "primal"])
def test_the_last_pass_that_is_allowed_is_a_proof(force, quickly, route, passes):
    model, X, y = _problem("logistic")
    lowest = stated_objective(clone(model).fit(X, y), X.astype(float), y)
    force(route)
    with pytest.warns(ConvergenceWarning):
        report = model.set_params(**ON_CUDA, max_iter=passes).fit(X, y).report_
    assert report.objective == pytest.approx(stated_objective(model, X.astype(float), y), 1e-12)
    assert 1 - lowest / report.objective <= report.gap
    assert (report.passes, np.any(model.coef_)) == (passes, passes > 1 + (route != "dual"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "route", "sparse", "side"),
    [
        ("hinge", "dual", True, "host"),
        ("hinge", "dual", False, "device"),
        thorough("svr", "dual", False, "host"),
        thorough("svr", "dual", True, "device"),
        ("poisson", "dual", True, "device"),
        thorough("hinge", "primal", False, "host"),
        ("multinomial-l1", "sampled", False, "host"),
        thorough("multinomial-l1", "primal", True, "device"),
    ],
)
def test_rows_that_do_not_fit_are_scored_by_either_side(
    cramp, force, quickly, name, route, sparse, side
):
    model, X, y = _problem(name, sparse, rows=2400, features=40 if sparse else 16)
    cramp(40_000)
    force(route)
    limit = 300_000 if sparse and name == "multinomial-l1" else 110_000
    with scored_by(side):
        report = _fit_on_both(model, 0.3 * X, y, tol=1e-3, device_memory_limit=_limit(limit))
    assert limit / 2 < report.peak_device_memory <= limit


@pytest.mark.thorough
@pytest.mark.parametrize(("sparse", "side"), [(False, "device"), (True, "host")])
def test_the_real_kernels_keep_a_working_set_of_rows_that_stream(monkeypatch, force, sparse, side):
    model, X, y = _problem("hinge", sparse, rows=800, features=32)
    monkeypatch.setattr(budget, "_SHARE", 8)  # for fewer launches
    force("dual")
    with scored_by(side), counting() as counts:
        _fit_on_both(
            model.set_params(C=0.003),
            X,
            y,
            counts=counts,
            tol=3e-3,
            device_memory_limit=_limit(90_000),
        )
    assert len(counts) > 4
    assert all(each["rows"] >= 800 for each in counts[1:])


@pytest.mark.slow
@pytest.mark.parametrize("side", ["host", "device", None])
@pytest.mark.parametrize("name", ["lasso", thorough("logistic-net")])
def test_wide_rows_leave_a_working_set_of_columns_on_the_device(quickly, name, side):
    model, X, y = _problem(name, rows=120, features=3000)
    model.set_params(**({"alpha": 3.0} if name == "lasso" else {"C": 0.2}))
    limit = 700_000 if side else 10**8
    with scored_by(side), counting() as counts:
        report = _fit_on_both(model, X, y, counts=counts, device_memory_limit=_limit(limit))
    assert report.peak_device_memory <= limit
    assert report.bytes_moved["memory_to_working_set"] == 0, "it made a Gram matrix"
    if side == "host":
        assert report.bytes_moved["memory_to_device"] < 1.5 * X.nbytes
    elif not side:
        _assert_that_the_host_only_launches(counts)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["binary", thorough("float16")])
def test_disk_memory_and_device_work_at_once_and_a_stopped_fit_goes_on(
    cramp, force, quickly, tmp_path, kind
):
    X, y = labelled("signs", rows=900, features=16, sparse=kind == "binary")
    X = (X != 0).astype(float) if kind == "binary" else X.astype(np.float16).astype(float)
    cramp(30_000, spill=True)
    text = snugfit.Dataset(write_libsvm(tmp_path / "text", X, y), float16=kind == "float16")
    store = snugfit.convert(text, out=tmp_path / "store")
    model = snugfit.LinearSVC(loss="hinge", C=0.003, checkpoint=tmp_path, **ON_CUDA)
    force("dual")
    with pytest.warns(ConvergenceWarning):
        first = model.set_params(max_iter=2, device_memory_limit=_limit(55_000)).fit(store).report_
    report = model.set_params(max_iter=50, tol=1e-2).fit(store).report_
    best = snugfit.LinearSVC(loss="hinge", C=0.003, tol=1e-9).fit(X, y)
    assert (
        0 <= 1 - stated_objective(best, X, y) / stated_objective(model, X, y) <= report.gap <= 1e-2
    )
    assert report.gap_by_pass[:2] == first.gap_by_pass
    assert report.bytes_moved["disk_to_memory"] > 0
    assert report.peak_device_memory <= 55_000 < report.bytes_moved["memory_to_device"]
    model.save(tmp_path / "model")
    assert snugfit.load(tmp_path / "model").report_ == report


@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")])
@pytest.mark.parametrize("route", ["dual", "primal"])
def test_an_interrupted_fit_goes_on_on_either_device(force, quickly, tmp_path, route, devices):
    model, X, y = _problem("logistic", sparse=True)
    force(route)
    model.set_params(device=devices[0], checkpoint=tmp_path, random_state=0, tol=1e-6)
    stop = mock.patch(
        "snugfit.runtime.progress.Progress.passed", side_effect=[0, 0, KeyboardInterrupt]
    )
    with stop, pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    gaps = model.set_params(device=devices[1]).fit(X, y).report_.gap_by_pass
    assert gaps[3] < 0.4 < gaps[0]
    assert len(gaps) < 25
    lowest = stated_objective(
        _problem("logistic")[0].set_params(tol=1e-12).fit(X, y), X.astype(float), y
    )
    assert 1 - lowest / model.report_.objective <= gaps[-1] <= 1e-6
    assert model.report_.objective == pytest.approx(
        stated_objective(model, X.astype(float), y), 1e-12
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "labels", "route"),
    [
        (snugfit.LassoCV(alphas=3, cv=2), "numbers", "chosen"),
        (
            snugfit.LogisticRegressionCV(Cs=[0.01, 1], cv=2, class_weight="balanced"),
            "classes",
            "chosen",
        ),
        (snugfit.LogisticRegressionCV(Cs=[0.01, 0.1], cv=2), "signs", "dual"),
    ],
)
def test_paths_and_folds_share_passes_and_one_upload(request, force, model, labels, route):
    X, y = labelled(labels, rows=90, features=6)
    X = X.astype(np.float32)
    theirs = clone(model).set_params(tol=1e-8).fit(X, y)
    force(route)
    request.getfixturevalue("quickly") if route == "dual" else None
    with counting() as counts:
        ours = clone(model).set_params(**ON_CUDA, tol=1e-6).fit(X, y)
    scores = (each.report_.cross_validation["scores"] for each in (ours, theirs))
    np.testing.assert_allclose(*scores, rtol=2e-3)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=3e-3)
    _assert_that_the_host_only_launches(counts)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [10**8, thorough(110_000)])
def test_classes_against_the_rest_and_several_targets(force, quickly, limit):
    X, y = labelled("classes", rows=1500)
    X = np.column_stack([X, y == 1])  # or the middle class would have no weights to find
    force("dual")
    _fit_on_both(
        snugfit.LinearSVC(loss="hinge", C=0.003), X, y, tol=1e-3, device_memory_limit=_limit(limit)
    )
    Y, model = np.column_stack([y, X[:, 0] ** 2]), snugfit.Ridge(300, tol=1e-6)
    found = clone(model).set_params(**ON_CUDA, device_memory_limit=_limit(limit)).fit(X, Y)
    np.testing.assert_allclose(found.coef_, model.fit(X, Y).coef_, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("multinomial", lambda X: X.float()),
        ("lasso", lambda X: X.T.contiguous().T),
        ("squared-svr", lambda X: X.half().repeat_interleave(2, 1)[:, ::2]),
        ("logistic", lambda X: (3 * X).to(torch.int16)),
    ],
)
def test_an_array_on_the_gpu_stays_there(monkeypatch, quickly, name, form):
    model, X, y = _problem(name, rows=1500)
    tensor, weights = form(torch.tensor(X).double()), np.arange(1500) % 3 * 1.0
    X = tensor.double().numpy()
    data = [OnAGpu(each) for each in (tensor, *map(torch.tensor, (y, weights)))]
    monkeypatch.setattr(arrays._TensorSource, "_read_rows", None)
    _fit_on_both(model, X, y, weights, data)
    assert (
        model.set_params(device="auto")
        .fit(*data)
        .report_.device_reason.endswith("the data is there")
    )
    scores = getattr(model, "decision_function", model.predict)
    np.testing.assert_allclose(scores(data[0]), scores(X), 1e-12, 1e-12)
    assert model.score(*data) == pytest.approx(model.score(X, y, weights))


def test_an_array_on_the_gpu_is_checked_and_can_be_fitted_by_the_cpu():
    model, X, y = _problem("ridge")
    tensor = torch.tensor(X)
    np.testing.assert_array_equal(
        model.set_params(device="cpu").fit(OnAGpu(tensor), y).coef_, clone(model).fit(X, y).coef_
    )
    tensor[7, 2] = torch.nan
    for wrong, words in (
        (tensor, "row 7, column 2: the value is NaN"),
        (tensor[0], "1 dimensions"),
    ):
        with pytest.raises(snugfit.InputError, match=words):
            model.fit(OnAGpu(wrong), y)


@interpreted
@pytest.mark.thorough
@pytest.mark.parametrize("side", ["host", "device"])
@pytest.mark.parametrize("loss", ["hinge", "lasso"])
def test_an_eighth_resident_sends_far_fewer_bytes_than_batches(loss, side):
    images = partial(fashion.generated_pixels_and_classes, 20_000)
    X, y = fashion.relu_features(*((200, 10_000) if loss == "hinge" else (8000, 800)), images)
    model, rule = batches.contest(loss, X, y)
    with emulation.emulated(emulation.TUNING._replace(side=64)), scored_by(side):
        report = model.set_params(**ON_CUDA, device_memory_limit=X.nbytes // 8).fit(X, y).report_
    assert report.peak_device_memory <= X.nbytes // 8
    sent = 10 * report.bytes_moved["memory_to_device"] / X.nbytes
    passes, gap = batches.run(rule(8), report.gap, sent)
    assert passes > sent
    assert gap < 0.9, "a rule that gets nowhere is no rival"


@pytest.mark.slow
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("name", "route"),
    [(name, "dual") for name in ("hinge", "lasso")]
    + [
        (name, route)
        for name in ("svr", "multinomial", "multinomial-l1")
        for route in ("sampled", "wide")
    ],
)
def test_a_small_device_limit_is_refused_with_one_that_does(force, quickly, name, route, sparse):
    model, X, y = _problem(name, sparse)
    force(route)
    with pytest.raises(snugfit.MemoryLimitError, match="device memory limit of") as refusal:
        model.set_params(**ON_CUDA, tol=0.1, device_memory_limit=100).fit(X, y)
    report = model.set_params(device_memory_limit=refusal.value.needed).fit(X, y).report_
    assert report.converged
    assert 100 < report.peak_device_memory <= refusal.value.needed


@pytest.mark.parametrize(("name", "route"), [("hinge", "dual"), ("lasso", "chosen")])
def test_a_fit_in_inference_mode_returns_the_devices_memory_at_once(
    monkeypatch, cramp, force, quickly, name, route
):
    model, X, y = _problem(name, rows=100, features=200)
    blocks, start = [], Arena.__init__

    def noted(arena, *given):
        start(arena, *given)
        blocks.append(StorageWeakRef(arena._block.untyped_storage()))

    monkeypatch.setattr(Arena, "__init__", noted)
    cramp(10_000)
    force(route)
    with torch.inference_mode(), device._without_collection():
        model.set_params(**ON_CUDA, n_jobs=2, tol=0.1).fit(X, y)
        assert [each.expired() for each in blocks] == [True]


def test_auto_goes_on_without_a_gpu_that_has_no_room_for_the_next_route(
    monkeypatch, force, quickly
):
    model, X, y = _problem("hinge", rows=6000)
    monkeypatch.setattr(placement, "WORTHWHILE_SECONDS", 0)
    force("dual", patience=6)
    report = model.set_params(tol=1e-8, device_memory_limit=_limit(165_000)).fit(X, y).report_
    assert (report.route, report.device_reason) == ("Newton", "the limits have no room for a GPU")
    assert report.gap_by_pass[0] == pytest.approx(1 + FLOAT32_ROUNDING, abs=1e-9), "an estimate"


def test_auto_says_why_it_takes_a_device(monkeypatch):
    X, y = labelled("numbers")

    def reason(**given):
        report = snugfit.Ridge(**given).fit(X, y).report_
        return f"{report.device}: {report.device_reason}"

    assert reason().startswith("cpu: too small a job")
    monkeypatch.setattr(placement, "WORTHWHILE_SECONDS", 0)
    monkeypatch.setattr(libraries, "has_driver", lambda: False)
    assert reason() == "cpu: no GPU is present"
    monkeypatch.setattr(libraries, "has_driver", lambda: True)
    assert re.fullmatch("cuda: .* the CPU would take about 0 s", reason())
    assert reason(device="cpu") == "cpu: as asked"
    assert reason(device_memory_limit=10) == "cpu: the limits have no room for a GPU"
    monkeypatch.setattr(meter, "resident", lambda: 10**9)  # whatever earlier tests left to free
    assert reason(memory_limit="+100MB") == "cpu: the limits have no room for a GPU"


def test_cuda_without_a_gpu_or_the_extra_is_refused_before_the_data_is_read(monkeypatch, tmp_path):
    (tmp_path / "bad.svm").write_text("1 1:x\n")
    model, nothing = snugfit.Ridge(device="cuda"), snugfit.Dataset(tmp_path / "bad.svm")
    monkeypatch.setattr(libraries, "has_driver", lambda: True)
    monkeypatch.setattr(device, "is_interpreted", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(snugfit.InputError, match="PyTorch finds no GPU"):
        model.fit(nothing)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(snugfit.InputError, match=r"snugfit\[gpu\]"):
        model.fit(nothing)


@pytest.mark.parametrize(
    ("capability", "words"), [((6, 1), "needs a newer GPU than the card"), ((7, 5), "no image")]
)
def test_a_gpu_from_volta_on_is_judged_by_a_first_kernel(monkeypatch, capability, words):
    monkeypatch.setattr(device, "is_interpreted", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "card")
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=RuntimeError("no image")))
    assert words in device.obstacle()
