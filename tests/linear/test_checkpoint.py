import json
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from sklearn.exceptions import ConvergenceWarning

import snugfit
from benchmarks import clicks, process
from snugfit import InputError, LinearSVC, LogisticRegression
from snugfit.data.source import BLOCK_ROWS
from snugfit.linear.solvers.dual import solver
from snugfit.runtime import checkpoint
from snugfit.runtime.overrides import overridden
from snugfit.runtime.progress import Progress
from tests.helpers import labelled, objective, problem, reference_optimum
from tests.linear import stopped
from tests.linear.references import stated_objective
from tests.platforms import posix_only

VERSION_1 = Path(__file__).parents[1] / "fixtures/version-1/routes"


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize("route", ["dual", "sampled"])
def test_a_fit_goes_on_from_its_last_pass(tmp_path, force, loss, route):
    force(route)
    X, y = problem(rows=1000)
    with pytest.warns(ConvergenceWarning):
        first = LinearSVC(loss=loss, checkpoint=tmp_path, max_iter=4, tol=1e-8).fit(X, y)
    second = LinearSVC(loss=loss, checkpoint=tmp_path, tol=1e-8).fit(X, y)
    assert second.report_.gap_by_pass[:4] == first.report_.gap_by_pass
    reached = objective(loss, 1, X, y, second.coef_, second.intercept_)
    assert reached <= reference_optimum(loss, 1, X, y, True) * (1 + 2e-8)
    finished = LinearSVC(loss=loss, checkpoint=tmp_path, tol=1e-8).fit(X, y)
    assert finished.report_.passes == second.report_.passes
    np.testing.assert_array_equal(finished.coef_, second.coef_)


def test_l1_weights_and_several_classes_go_on_to_the_same_bits(tmp_path, force):
    force("dual")
    X, y = labelled("classes", sparse=True)
    model = LinearSVC("l1", C=0.1, tol=1e-7, random_state=0)
    unbroken = model.fit(X, y).coef_

    def stop(_, number, gap):
        if number == 5:
            raise KeyboardInterrupt

    with mock.patch.object(Progress, "passed", stop), pytest.raises(KeyboardInterrupt):
        model.set_params(checkpoint=tmp_path).fit(X, y)
    np.testing.assert_array_equal(model.fit(X, y).coef_, unbroken)


@pytest.mark.slow
def test_a_fit_loses_little_by_going_on_in_another_number_of_batches(tmp_path):
    """Another limit can change their number, and with it the features' tiers."""
    wide, y = clicks.matrix(60_000)
    X = scipy.sparse.csr_matrix((wide.data, wide.indices % 2**15, wide.indptr))
    X.sum_duplicates()

    def fit(batches, weights=None, **settings):
        model = LogisticRegression(C=0.1, tol=1e-6, random_state=0, **settings)
        with (
            mock.patch.object(solver, "batches_for", lambda *_: batches),
            overridden(small_data_has_working_set=False),
        ):
            return model.fit(X, y, weights)

    unbroken = [fit(batches).report_ for batches in (128, 512)]
    most = max(report.passes for report in unbroken)
    for first, second in ((128, 512), (512, 128)):
        with pytest.warns(ConvergenceWarning):
            fit(first, checkpoint=tmp_path / str(first), max_iter=7)
        model = fit(second, checkpoint=tmp_path / str(first))
        reached = objective("logistic", 0.1, X, 2 * y - 1, model.coef_, model.intercept_)
        assert reached == pytest.approx(unbroken[0].objective, rel=2e-6)
        assert model.report_.route == "dual ascent"
        assert model.report_.passes <= most + 2
    assert fit(128, np.arange(y.size) // BLOCK_ROWS % 11 > 0).report_.passes <= most


@pytest.mark.parametrize("name", stopped.FITS)
def test_a_checkpoint_of_version_1_saves_passes_on_every_route(tmp_path, name):
    data, make = stopped.FITS[name]
    X, y = data()
    saved = shutil.copy(VERSION_1 / f"{name}.checkpoint", tmp_path / "fit.checkpoint").read_bytes()
    description = json.loads(saved[24 : 24 + int.from_bytes(saved[16:24], "little")])
    before = description["state"]["gap_by_pass"]
    fresh = make(tol=1e-6, random_state=0).fit(X, y)
    resumed = make(tol=1e-6, random_state=0, checkpoint=tmp_path).fit(X, y)
    assert resumed.report_.gap_by_pass[: len(before)] == before
    assert 0 < resumed.report_.passes - len(before) < fresh.report_.passes
    reached = stated_objective(resumed, X, y)
    assert reached == pytest.approx(stated_objective(fresh, X, y), rel=1e-6)


def test_other_data_other_settings_and_damage_are_refused(tmp_path, monkeypatch):
    X, y = problem()
    model = LogisticRegression(checkpoint=tmp_path).fit(X, y)
    whole = (path := tmp_path / "fit.checkpoint").read_bytes()
    for data in [(X + np.eye(*X.shape), y), (X, -y), (X, y, 2 + y)]:
        with pytest.raises(InputError, match="other data"):
            model.fit(*data)
    with pytest.raises(InputError, match=re.escape("C=1.0, not 2.0")):
        LogisticRegression(C=2, checkpoint=tmp_path).fit(X, y)
    with pytest.raises(InputError, match="model=logistic"):
        LinearSVC(checkpoint=tmp_path).fit(X, y)
    assert path.read_bytes() == whole
    with monkeypatch.context() as patch, pytest.raises(InputError, match="Upgrade snugfit"):
        patch.setattr(checkpoint, "VERSION", 0)
        model.fit(X, y)
    for damaged in (b"", whole[:-1], whole[:-50] + bytes([whole[-50] ^ 1]) + whole[-49:]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            model.fit(X, y)


@pytest.mark.thorough
@posix_only
def test_killed_at_20_random_moments_a_fit_ends_at_the_same_optimum(tmp_path, cache_folder):
    data, folder = clicks.csv_file(tmp_path, 20_000), tmp_path / "saved"
    options = ["train", data, "--target", "click", "--tol", "1e-10", "-C", "10", "--json"]
    unbroken = json.loads(process.snugfit(*options, "--out", tmp_path / "a").checked().stdout)
    a_pass = unbroken["seconds_by_phase"]["solving"] / unbroken["passes"]
    assert unbroken["passes"] > 20
    snugfit.clear_cache()
    options += ["--out", tmp_path / "b", "--checkpoint", folder]
    rng, resumed_from = np.random.default_rng(0), [0]
    for kill in range(20):
        with subprocess.Popen(
            [sys.executable, "-m", "snugfit", *options], stderr=subprocess.PIPE, text=True
        ) as child:
            if kill < 3:  # before the first pass
                time.sleep(rng.uniform(0.5, 1.2))
            else:
                line = next(line for line in child.stderr if line.startswith(("Going on", "pass")))
                resumed_from += map(int, re.findall(r"from pass (\d+)", line))
                if kill % 3 == 0:  # so that it gets somewhere, and never near the end
                    next(line for line in child.stderr if line.startswith("pass"))
                time.sleep(rng.uniform(0, 0.8) * a_pass)
            child.send_signal(
                [signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT][kill % 4]
            )
            child.stderr.read()
        assert child.returncode != 0, "it finished before the kill"
    assert resumed_from == sorted(resumed_from)
    assert resumed_from[-1] > 1
    ended = json.loads(process.snugfit(*options).checked().stdout)
    assert ended["converged"]
    assert ended["objective"] == pytest.approx(unbroken["objective"], rel=1e-9)
    np.testing.assert_allclose(
        snugfit.load(tmp_path / "b").coef_, snugfit.load(tmp_path / "a").coef_, atol=5e-3
    )
    assert [path.name for path in folder.iterdir()] == ["fit.checkpoint"]
    assert not any(path.stat().st_size for path in cache_folder.rglob("*.partial"))
