"""The real kernels: on a GPU if there is one, and otherwise under Triton's interpreter."""

import collections
import re
import sys
from contextlib import closing
from functools import partial
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
import torch
import triton
import triton.language as tl
from sklearn.exceptions import ConvergenceWarning
from triton.runtime import interpreter

import snugfit
from benchmarks import batches, fashion, process
from benchmarks.gpu import arithmetic_on_the_cpu
from snugfit.data.opening import open_source
from snugfit.data.rows import Rows, score_rows
from snugfit.linear.backends import gram
from snugfit.linear.backends.ascent import Batch, Live
from snugfit.linear.backends.gpu import device, libraries
from snugfit.linear.backends.gpu.arena import Arena
from snugfit.linear.backends.gpu.backend import Gpu
from snugfit.linear.backends.gpu.formulas import FORMULAS
from snugfit.linear.backends.gpu.merging import merge_duals
from snugfit.linear.backends.gpu.row_pages import RowPages
from snugfit.linear.objective.hinge import Hinge
from snugfit.linear.objective.loss import row_gaps
from snugfit.linear.objective.problem import LOSSES, Problem
from snugfit.linear.solvers import placement
from snugfit.runtime.job import start_job
from tests.helpers import (
    EPSILON,
    MARGIN_LOSSES,
    labelled,
    objective,
    reference_optimum,
    thorough,
    write_libsvm,
)
from tests.linear.references import CASES, stated_objective

ON_CUDA = {"device": "cuda", "random_state": 0}
interpreted = pytest.mark.skipif(not device.is_interpreted(), reason="it stands in for a GPU")


@pytest.fixture
def kernels_only(monkeypatch):
    """The CPU may score and certify, but it updates no dual and sums no Gram matrix."""

    def only_score(_loss, given, _features, model, batch, scores, *_):
        score_rows(batch.rows, model.table["frozen"].copy(), given.intercept, scores)

    monkeypatch.setattr("snugfit.linear.backends.batches.advance", only_score)
    monkeypatch.setattr("snugfit.linear.backends.backend.ascend", lambda *_: None)
    take = Arena.take

    def stale(arena, *shape, **kind):
        tensor = take(arena, *shape, **kind)
        tensor.view(torch.uint8).fill_(255)  # NaN, or an index of -1
        device.Device().finish()
        return tensor

    monkeypatch.setattr(Arena, "take", stale)
    monkeypatch.delattr(gram, "_add_panel")
    monkeypatch.delattr(gram.SparseGrams, "add")


def _assert_at_the_optimum(model, best, X, y):
    reached = stated_objective(model, X, y)
    assert -1e-8 <= 1 - stated_objective(best, X, y) / reached <= model.gap_ <= model.tol
    assert model.report_.device == "cuda"
    assert model.report_.bytes_moved["memory_to_device"] > 0


BY_ROWS = "logistic squared-hinge hinge ridge-positive svr elasticnet squared-svr poisson"
BY_COLUMNS_OR_GRAMS = "logistic-net lasso-positive lasso multinomial multinomial-l1 poisson"


@pytest.mark.parametrize(
    ("name", "route", "sparse"),
    [
        (name, route, place % 2 == 1)
        for route, names in (("dual", BY_ROWS), ("chosen", BY_COLUMNS_OR_GRAMS))
        for place, name in enumerate(names.split())
    ],
)
def test_the_kernels_alone_reach_the_optimum_of_the_cpu(request, force, name, route, sparse):
    case = CASES[name]
    X, y = labelled(case.labels, rows=60, features=6, sparse=sparse)
    X = 0.3 * X if route == "dual" else X
    best = case.estimator(**case.parameters, tol=1e-9).fit(X, y)
    request.getfixturevalue("kernels_only")
    force(route)
    model = case.estimator(**case.parameters, **ON_CUDA, tol=1e-3).fit(X, y)
    assert np.any(best.coef_)
    _assert_at_the_optimum(model, best, X, y)


@pytest.mark.parametrize("kind", ["binary", thorough("float16")])
def test_disk_memory_and_device_work_at_once_and_a_stopped_fit_goes_on(
    cramp, force, tmp_path, kind
):
    X, y = labelled("signs", rows=240, features=16, sparse=kind == "binary")
    X = (X != 0).astype(float) if kind == "binary" else X.astype(np.float16).astype(float)
    cramp(30_000, spill=True)
    text = snugfit.Dataset(write_libsvm(tmp_path / "text", X, y), float16=kind == "float16")
    store = snugfit.convert(text, out=tmp_path / "store")
    make = partial(snugfit.LinearSVC, loss="hinge", C=0.01)
    best = make(tol=1e-9).fit(X, y)
    force("dual")
    model = make(**ON_CUDA, device_memory_limit=_above_the_context(24_000), checkpoint=tmp_path)
    with pytest.warns(ConvergenceWarning):
        first = model.set_params(max_iter=2, tol=1e-9).fit(store).report_
    report = model.set_params(max_iter=50, tol=1e-3).fit(store).report_
    _assert_at_the_optimum(model, best, X, y)
    assert report.gap_by_pass[:2] == first.gap_by_pass
    assert report.bytes_moved["disk_to_memory"] > 0
    assert 15_000 < report.peak_device_memory <= 24_000
    model.save(tmp_path / "model")
    assert snugfit.load(tmp_path / "model").report_ == report


def _above_the_context(size):
    return size if device.is_interpreted() else f"+{size + 4 * 2**20}"


@interpreted
def test_rows_that_are_nearly_one_converge_in_any_order_of_the_programs(
    monkeypatch, request, force
):
    rng = np.random.default_rng(0)
    y = rng.choice([-1, 1], 32)
    X = y[:, np.newaxis] * (1 + 0.1 * rng.normal(size=(32, 16))) / 4  # correlations of 0.99
    best = reference_optimum("squared_hinge", 1.0, X, y, fit_intercept=False)
    request.getfixturevalue("kernels_only")
    force("dual")
    monkeypatch.setattr(device, "INTERPRETED", device.INTERPRETED._replace(programs=2, tile=256))
    builder, fits = interpreter.interpreter_builder, []
    in_order = builder.set_grid_idx
    for flip in (False, True):

        def reordered(x, y, z, flip=flip):
            in_order(builder.grid_dim[0] - 1 - x if flip else x, y, z)

        monkeypatch.setattr(builder, "set_grid_idx", reordered)
        fits.append(model := snugfit.LinearSVC(fit_intercept=False, tol=1e-3, **ON_CUDA).fit(X, y))
        reached = objective("squared_hinge", 1.0, X, y, model.coef_, 0)
        assert 1 - best / reached <= model.gap_ <= 1e-3
    np.testing.assert_allclose(fits[0].coef_, fits[1].coef_, atol=1e-5)


@triton.jit
def _apply(numbers, given, FORMULA: tl.constexpr):
    at = numbers + tl.arange(0, 256)
    new, gap = FORMULA(tl.load(at), tl.load(at + 256), tl.load(at + 512), tl.load(at + 768), given)
    tl.store(at, new)
    tl.store(at + 256, gap)


@pytest.mark.parametrize("name", [name for name, loss in LOSSES.items() if loss.gpu_step])
def test_a_formula_has_its_losss_gap_and_ascends(name):
    rng, loss = np.random.default_rng(0), LOSSES[name](*[EPSILON] * len(LOSSES[name]._fields))
    targets = rng.choice([-1.0, 1.0], 256) if name in MARGIN_LOSSES else rng.poisson(2, 256) * 1.0
    scores, stiffness = rng.normal(0, 2, 256), rng.lognormal(0, 2, 256)
    duals = loss.slopes(targets, rng.normal(0, 2, 256), 0.1).duals
    place = device.Device().place
    numbers = torch.tensor(np.array([targets, scores, duals, stiffness]), device=place).float()
    given = torch.tensor([EPSILON], device=place)
    _apply[1,](numbers, given, FORMULAS[type(loss)], **device.LAUNCH)
    new, gaps = numbers[:2].double().cpu().numpy()
    np.testing.assert_allclose(gaps, row_gaps(loss, targets, scores, duals), 1e-4, 1e-4)
    wanted = [loss.step(*each) for each in zip(targets, scores, duals, stiffness, strict=True)]
    np.testing.assert_allclose(new, wanted, 1e-4, 1e-4)


def test_a_loss_without_a_formula_steps_on_the_cpu(force, monkeypatch):
    X, y = labelled("signs", sparse=True)
    force("dual")
    monkeypatch.delitem(FORMULAS, Hinge)
    model = snugfit.LinearSVC(loss="hinge", **ON_CUDA).fit(X, y)
    reached = objective("hinge", 1.0, X, y, model.coef_, model.intercept_)
    assert 1 - reference_optimum("hinge", 1.0, X, y, True) / reached <= model.gap_ <= model.tol
    assert model.report_.bytes_moved["memory_to_device"] == 0


def test_pages_hold_the_members_and_only_new_rows_cross_the_bus():
    rng = np.random.default_rng(0)
    X = scipy.sparse.csr_matrix(
        rng.normal(size=(900, 200)) * (rng.random((900, 200)) < rng.random((900, 1)) ** 2)
    )
    with (
        start_job() as job,
        open_source(X, np.ones(900), job) as source,
        closing(Gpu(_above_the_context(150_000), source, 1, 1)) as gpu,
    ):
        held, members = RowPages(gpu._equipment, source, 120_000), np.empty(0, int)
        for new in np.split(np.arange(900), 30):
            survivors = np.flatnonzero(rng.random(members.size) < 0.6)
            members, before = np.append(members[survivors], new), gpu.bus.bytes_sent
            part = X[members]
            rows = Rows(part.indptr.astype("u8"), part.indices.astype("u4"), part.data)
            if new[0] == 300:  # these never reach the device
                held.replace(rows, members.size, survivors)
                continue
            collections.deque(held.replace(rows, members.size, survivors))
            sent = part if new[0] == 330 else X[new]
            assert gpu.bus.bytes_sent - before < 8 * (sent.nnz + 32 * sent.shape[0]) + 5000
            gpu._equipment.device.finish()
            table, starts, indices, values = (each.cpu().numpy() for each in held.pages)
            for row, start, end in zip(part, starts, starts[1:], strict=False):
                there = indices[table[start:end]] >= 0
                np.testing.assert_array_equal(indices[table[start:end]][there], row.indices)
                np.testing.assert_allclose(values[table[start:end]][there], row.data, 1e-7)


def test_merging_keeps_only_what_raises_the_dual():
    X, y = labelled("signs")
    rng, y, live, duals = np.random.default_rng(0), y * 1.0, Live(np.zeros(12)), np.zeros(300)
    rows = Rows(np.arange(0, X.size + 1, 12, dtype=np.uint64), None, X.ravel())
    reached = [0.0]
    for _ in range(20):
        proposed = y * rng.random(300) * (rng.random(300) < 0.3)
        merge_duals(
            Problem(Hinge(), 0.1, False), Batch(rows, y, np.ones(300), duals), proposed, live, 0
        )
        np.testing.assert_allclose(live.table, 0.1 * duals @ X, atol=1e-12)
        reached.append(0.1 * y @ duals - live.table @ live.table / 2)
    assert min(np.diff(reached)) == 0 < reached[-1]


def test_what_float32_cannot_hold_is_finished_on_the_cpu(force):
    X, y = labelled("numbers", rows=40, features=3)
    for estimator, route in ((snugfit.Lasso(1e28), "chosen"), (snugfit.Ridge(30), "dual")):
        best = estimator.set_params(tol=1e-9).fit(X, 1e30 * y).coef_
        force(route)
        found = estimator.set_params(**ON_CUDA).fit(X, 1e30 * y).coef_
        np.testing.assert_allclose(found, best, 1e-3)


@interpreted
@pytest.mark.parametrize("loss", ["hinge", "lasso"])
def test_an_eighth_resident_sends_far_fewer_bytes_than_batches(loss):
    images = partial(fashion.generated_pixels_and_classes, 20_000)
    if loss == "hinge":
        X, y = fashion.relu_features(400, 20_000, images)
        model = snugfit.LinearSVC(loss="hinge", fit_intercept=False)
        rules = {partial(batches.hinge, C=1.0, regroup=each): 20 - 10 * each for each in (0, 1)}
    else:
        X, y = fashion.relu_features(4000, 500, images)
        l1 = 0.02 * float(np.abs(y @ X).max())
        model = snugfit.Lasso(l1 / len(X), fit_intercept=False)
        rules = {partial(batches.lasso, l1=l1): 20}
    limit = X.nbytes // 8
    with arithmetic_on_the_cpu():
        report = model.set_params(**ON_CUDA, device_memory_limit=limit).fit(X, y).report_
        assert report.peak_device_memory <= limit
        for rule, times in rules.items():
            sent = times * report.bytes_moved["memory_to_device"]
            other = batches.run(rule, X, y, limit, batches.Patience(1e-4, 0, sent), effort=0.03)
            assert other.sent > sent
            assert other.gap < 0.9, "a rule that gets nowhere is no rival"


@pytest.mark.parametrize("model", [snugfit.LinearSVC(loss="hinge", C=1e-4), snugfit.Ridge()])
def test_a_small_device_limit_is_refused_with_one_that_does(model):
    X, y = labelled("signs", rows=40)
    with pytest.raises(snugfit.MemoryLimitError, match="device memory limit of") as refusal:
        model.set_params(**ON_CUDA, tol=0.1, device_memory_limit=100).fit(X, y)
    report = model.set_params(device_memory_limit=refusal.value.needed).fit(X, y).report_
    assert report.bytes_moved["memory_to_device"] > 0
    assert 100 < report.peak_device_memory <= refusal.value.needed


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
    assert re.fullmatch("cuda: .* of the CPU's work", reason())
    assert reason(device="cpu") == "cpu: as asked"
    assert reason(memory_limit="+100MB") == "cpu: the limits have no room for a GPU"
    assert reason(device_memory_limit=10) == "cpu: the limits have no room for a GPU"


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
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "card")
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=RuntimeError("no image")))
    assert words in device.obstacle()


def test_every_kernel_compiles_from_volta_to_hopper():
    ran = process.run(sys.executable, "-m", "tests.linear.compiling", env={"TRITON_INTERPRET": 0})
    built = collections.Counter(map(str.strip, ran.checked().stdout.splitlines()))
    for architecture in (70, 75, 80, 90):
        assert (
            built.pop(f"_add_products {architecture}" + " tensor-cores" * (architecture >= 80)) == 2
        )
        for name in ("propose", "measure", "decide", "advance"):
            assert built.pop(f"{name} {architecture}") == len(FORMULAS)
    assert not built
