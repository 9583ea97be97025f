"""The device's kernels against the host's, and what a real GPU asks of them."""

import sys

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

import snugfit
from benchmarks import clicks, emulation, process
from benchmarks.gpu_counts import atomics
from snugfit.execution.footprint import Footprint
from snugfit.execution.gpu import budget, device
from snugfit.linear.backends.gpu.formulas import formulas_of
from snugfit.linear.fitting import TrainingData, open_fitter
from snugfit.linear.objective.problem import LOSSES
from snugfit.linear.solvers.newton.gradient_pass import GradientPass, TaskRequest
from snugfit.linear.solvers.newton.hessian import Centring, HessianRequest
from snugfit.linear.solvers.newton.points import PointRequest
from snugfit.linear.solvers.placement import DeviceRequest
from snugfit.runtime.job import start_job
from tests.helpers import MARGIN_LOSSES, labelled, loss_named
from tests.linear.references import CASES

interpreted = pytest.mark.skipif(not device.is_interpreted(), reason="it stands in for a GPU")


@triton.jit
def _apply(numbers, LOSS: tl.constexpr):
    at = numbers + tl.arange(0, 256)
    target = tl.load(at)
    score = tl.load(at + 256)
    dual = tl.load(at + 512)
    curvature = tl.load(at + 768)
    slopes = LOSS.slopes(LOSS, target, score, curvature)
    tl.store(at + 1024, LOSS.primal_value(LOSS, target, score))
    tl.store(at + 1280, LOSS.dual_value(LOSS, target, dual))
    tl.store(at + 1536, LOSS.step(LOSS, target, score, dual, curvature))
    tl.store(at + 1792, slopes[0])
    tl.store(at + 2048, slopes[1])


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 2e-5), (torch.float64, 1e-13)])
@pytest.mark.parametrize("name", LOSSES)
def test_a_losss_formulas_are_the_hosts(name, dtype, error):
    rng, loss = np.random.default_rng(0), loss_named(name)
    targets = rng.choice([-1.0, 1.0], 256) if name in MARGIN_LOSSES else rng.poisson(2, 256) * 1.0
    targets += loss.least_target > 0
    scores, curvatures = rng.normal(0, 2, 256), rng.lognormal(0, 1, 256)
    duals = loss.slopes(targets, rng.normal(0, 2, 256), 0.1).duals
    numbers = torch.zeros(9, 256, dtype=dtype, device=device.CudaDevice().place)
    numbers[:4] = torch.tensor(np.array([targets, scores, duals, curvatures]))
    device.launch(_apply, (1,), numbers, formulas_of(loss, dtype))
    steps = [loss.step(*each) for each in zip(targets, scores, duals, curvatures, strict=True)]
    wanted = loss.value(targets, scores), loss.dual_value(targets, duals), steps
    wanted += loss.slopes(targets, scores, curvatures)[:2]
    np.testing.assert_allclose(numbers[4:].cpu().numpy(), wanted, error, error)


def _answer(name, X, y, on, hessian, exact=True):
    """Of one pass at a random point."""
    case, rng = CASES[name], np.random.default_rng(1)
    settings = case.estimator(**case.parameters)._settings()
    training = TrainingData(X, y, np.arange(y.size) % 3, device=DeviceRequest(on))
    with start_job() as job, open_fitter(training, settings, job) as fitter:
        ((view, scores, _),), features = fitter.targets.outputs([None])[0], X.shape[1]
        problem, _ = settings.problem(view.total_weight, len(scores))
        columns = Centring(rng.normal(size=features), *rng.uniform(1, 9, (2, features)))
        variables = rng.normal(0, 0.2, (len(scores), features + 1))
        request = PointRequest(variables, 0.1, 0.01, hessian(variables), 0, False, exact)
        question = GradientPass(
            [TaskRequest(0, problem, view, request)], [], columns, y.size, 0, exact
        )
        needs = Footprint(row=999, row_vectors=3, repeats=True, device=10**7)
        return fitter.workspace.executor.run_once(question, needs, "")


HESSIANS = {
    "whole": lambda z: HessianRequest([np.arange(z.size)], precise=True),
    "some": lambda z: HessianRequest(
        [np.union1d(np.arange(0, z.size, 3), np.arange(12, z.size, 13))], precise=True
    ),
    "blocks": lambda z: HessianRequest(list(np.arange(z.size).reshape(z.shape)), precise=True),
    "full sketch": lambda z: HESSIANS["blocks"](z)._replace(pivots=np.arange(13)),
    "sketch": lambda z: HESSIANS["blocks"](z)._replace(pivots=np.array([1, 4, 12])),
}


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("name", "kind"),
    [("multinomial", kind) for kind in HESSIANS] + [("svr", "whole"), ("poisson", "sketch")],
)
def test_a_pass_sums_what_the_hosts_does(name, kind, sparse):
    X, y = labelled(CASES[name].labels, rows=150, sparse=sparse)
    theirs, ours = (_answer(name, X, y, on, HESSIANS[kind]) for on in ("cpu", "cuda"))
    for found, wanted in zip(ours.arrays(), theirs.arrays(), strict=True):
        np.testing.assert_allclose(found, wanted, 1e-7, 1e-7)
    np.testing.assert_allclose(ours.correlations, theirs.correlations, 1e-12, 1e-12)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_sampled_gram_matrix_is_near_the_whole_one(quickly, sparse):
    X, y = labelled("signs", rows=20_000, sparse=sparse)
    whole = _answer("logistic", X, y, "cpu", HESSIANS["whole"]).hessians[0][1]
    sampled = _answer(
        "logistic", X, y, "cuda", lambda z: HessianRequest([np.arange(z.size)], 1.0), False
    )
    assert 1e-4 < np.linalg.norm(sampled.hessians[0][1] - whole) / np.linalg.norm(whole) < 0.05


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (snugfit.LinearSVC(loss="hinge", fit_intercept=False), (64, 8)),
        (snugfit.Lasso(0.5), (16, 40)),
    ],
)
def test_interpreted_and_emulated_programs_agree_in_any_order(monkeypatch, force, model, shape):
    X, y = labelled("signs", rows=shape[0], features=shape[1])
    force("dual" if shape[0] > shape[1] else "chosen")
    tuning = device.INTERPRETED._replace(programs=2, tile=128, side=16, least_batches=2)
    model.set_params(device="cuda", max_iter=4, tol=0, random_state=0)

    def coef():
        with pytest.warns(match="stopped after 4 passes"):
            return model.fit(X.astype(np.float32), y).coef_

    with emulation.emulated(tuning):
        emulated = coef()
    builder = interpreter.interpreter_builder
    in_order = interpreter.interpreter_builder.set_grid_idx
    monkeypatch.setattr(device, "INTERPRETED", tuning)
    if shape[0] < shape[1]:  # a set of rows is filled in the programs' order, which shapes batches
        monkeypatch.setattr(
            builder, "set_grid_idx", lambda x, y, z: in_order(builder.grid_dim[0] - 1 - x, y, z)
        )
    assert np.abs(emulated).max() > 0.01
    np.testing.assert_allclose(coef(), emulated, atol=1e-4)


@pytest.mark.slow
@interpreted
@pytest.mark.filterwarnings("ignore:The fit stopped")
def test_frequent_features_spread_their_atomics(monkeypatch):
    X, y = clicks.matrix(rows := 2**15)

    def busiest():
        with emulation.emulated(emulation.TUNING._replace(least_batches=4)), atomics() as lines:
            snugfit.LogisticRegression(device="cuda", max_iter=2).fit(X, y)
        assert lines["step"].sum() == pytest.approx(X.nnz, rel=0.01)
        return lines["step"].max() / rows

    assert busiest() < 0.4
    monkeypatch.setattr(budget, "MOST_COPIES", 1)
    assert busiest() > 5


KERNELS = """_times _add_dense _add_sparse of_one_score of_classes _draw _add_products _add_pairs
step begin update along_mean adapt penalty_terms append _gather propose measure decide advance"""


@pytest.mark.thorough
@pytest.mark.parametrize("architecture", [70, 75, 80, 90])
def test_every_kernel_compiles(architecture):
    command = sys.executable, "-m", "tests.linear.compiling", architecture
    built = [
        each.split()
        for each in process.run(*command, env={"TRITON_INTERPRET": 0}).checked().stdout.splitlines()
    ]
    assert {each[0] for each in built} == set(KERNELS.split())
    on_tensor_cores = {each[0] for each in built if "tensor-cores" in each}
    assert on_tensor_cores == (
        {"_times", "_add_dense", "_add_products"} if architecture >= 80 else set()
    )
