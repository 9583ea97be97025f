"""The portable branch of `memory/system.py` holds its limits, and gives the usual results.

Each case runs in a fresh process under `tests/without_linux.py`, and is measured from outside.
"""

import json
import re
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import snugfit
from benchmarks import clicks, process
from tests.helpers import command
from tests.nn.models import Tagger, tagging_loss, text

MB = 10**6


def _portable(*arguments):
    return process.run(sys.executable, "-m", "tests.without_linux", *arguments)


def _at_the_advised_limit(*arguments, limit):
    """The limit is the last argument. It is raised as refusals advise, and holds in each run."""
    for _ in range(4):
        ran = _portable(*arguments, limit)
        assert ran.peak <= limit
        if not (advice := re.search(r"Raise the limit to (\d+)MB", ran.stderr)):
            break
        limit = int(advice[1]) * MB
    return ran.checked(), limit


def _train(*options, limit=300 * MB):
    arguments = "-m", "snugfit", "train", *options, "--json", "--memory-limit"
    return _at_the_advised_limit(*arguments, limit=limit)


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("import resource", "ModuleNotFoundError"),
        ("import fcntl", "ModuleNotFoundError"),
        ("os.pread, os.preadv, os.pwrite", "AttributeError"),
        ("os.register_at_fork", "AttributeError"),
        ("mmap.MADV_DONTNEED", "AttributeError"),
        ("pathlib.Path('/proc/self/status').open()", "snugfit has used open"),
    ],
)
@pytest.mark.skipif(sys.platform != "linux", reason="others lack these anyway")
def test_what_only_linux_has_is_really_gone(code, error):
    ran = _portable("-c", f"import mmap, os, pathlib\n__name__ = 'snugfit.some'\n{code}")
    assert ran.status
    assert error in ran.stderr


@pytest.mark.slow
def test_a_table_fit_and_its_resumption_hold_the_limit_and_find_the_usual_optimum(tmp_path):
    table = clicks.csv_file(tmp_path, 150_000)
    options = [table, "--target", "click", "-C", 0.1, "--tol", 1e-7, "--out", tmp_path / "m"]
    saved = ["--checkpoint", tmp_path / "saved"]
    begun, limit = _train(*options, *saved, "--max-passes", 2)
    assert not json.loads(begun.stdout)["converged"]
    assert json.loads(begun.stdout)["peak_memory"] == pytest.approx(begun.peak, rel=0.15)

    resumed, _ = _train(*options, *saved, limit=limit)
    report, coef = json.loads(resumed.stdout), snugfit.load(tmp_path / "m").coef_
    assert "from pass 2" in resumed.stderr
    assert report["converged"]

    snugfit.clear_cache()
    usual = json.loads(command("train", *options, "--json").checked().stdout)
    assert report["objective"] == pytest.approx(usual["objective"], rel=1e-6)
    np.testing.assert_allclose(coef, snugfit.load(tmp_path / "m").coef_, atol=0.02)


_STEPS = """
import json, sys, torch, snugfit.nn
from tests.nn.models import *
torch.set_num_threads(1)
model, batch = Tagger(width=128, layers=3), text(0, 32, 128)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
try:
    with snugfit.nn.plan(model, optimizer, tagging_loss, batch, int(sys.argv[2])) as plan:
        for _ in range(2):
            plan.step(batch)
    torch.save(model.state_dict(), sys.argv[1])
    print(json.dumps({"words": str(plan)}))
except snugfit.MemoryLimitError as error:
    print(json.dumps({"needed": error.needed}))
"""


@pytest.mark.slow
def test_a_network_plan_holds_the_limit_and_makes_the_plain_update(tmp_path):
    def train(limit):
        ran = _portable("-c", _STEPS, tmp_path / "weights", limit).checked()
        return ran.peak, json.loads(ran.stdout)

    peak, result = train(limit := train(100 * MB)[1]["needed"] + 30 * MB)
    assert peak <= limit
    assert "The plain step would" in result["words"]
    assert "malloc" not in result["words"]

    model, batch = Tagger(width=128, layers=3), text(0, 32, 128)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(2):
        optimizer.zero_grad()
        tagging_loss(model, batch).backward()
        optimizer.step()
    torch.testing.assert_close(torch.load(tmp_path / "weights"), model.state_dict())


_MAPPED_WEIGHTS = """
import sys, torch
from snugfit.nn.devices.tier import resident_bytes
mapped, own = torch.from_file(sys.argv[1], size=10**7), torch.ones(10**7)
print(*(resident_bytes([each], 10**10) for each in (mapped, own)))
"""


@pytest.mark.slow
def test_weights_that_are_still_in_their_file_are_not_taken_for_resident(tmp_path):
    np.ones(10**7, np.float32).tofile(tmp_path / "weights")
    ran = _portable("-c", _MAPPED_WEIGHTS, tmp_path / "weights").checked()
    assert list(map(int, ran.stdout.split())) == pytest.approx([0, 40 * MB], abs=3 * MB)


_MEMORY_MAP = """
import sys, numpy as np, snugfit
X = np.load(sys.argv[1], mmap_mode="r")
model = snugfit.Ridge(memory_limit=int(sys.argv[2])).fit(X[:, 1:], X[:, 0])
print(model.coef_.tolist())
"""


@pytest.mark.thorough
def test_a_memory_map_larger_than_the_limit(tmp_path):
    X = np.random.default_rng(0).random((1_500_000, 50))
    X[:, 0] = X[:, 1:] @ np.arange(49)
    np.save(path := tmp_path / "X.npy", X)
    ran, limit = _at_the_advised_limit("-c", _MEMORY_MAP, path, limit=350 * MB)
    assert limit < X.nbytes
    np.testing.assert_allclose(json.loads(ran.stdout), np.arange(49), atol=0.01)
    path.unlink()


@pytest.mark.thorough
@pytest.mark.parametrize("batches", [[20_000] * 150, [1000, 2_999_000]], ids=["even", "uneven"])
def test_an_arrow_file_is_read_a_batch_at_a_time(tmp_path, batches):
    frame = pd.DataFrame(np.random.default_rng(0).random((sum(batches), 10))).add_prefix("x")
    table = pa.table(frame.assign(y=3 * frame.x0)).combine_chunks()
    with pa.ipc.new_file(str(path := tmp_path / "t.arrow"), table.schema) as file:
        for start, rows in zip(np.cumsum([0, *batches]), batches, strict=False):
            file.write(table.slice(start, rows))
    _, limit = _train(path, "--target", "y", "--model", "ridge", "--out", tmp_path / "m")
    assert len(batches) == 2 or limit < 300 * MB + table.nbytes
    predicted = snugfit.load(tmp_path / "m").predict(frame[:100])
    np.testing.assert_allclose(predicted, 3 * frame.x0[:100], atol=0.01)
    path.unlink()
