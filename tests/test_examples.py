import math
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import process

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"
WATCHING = EXAMPLES / "watch_a_loop.py"
JAX = sorted(EXAMPLES.glob("jax_*.py"))
PRETRAINED = sorted(set(EXAMPLES.glob("*.py")) - {WATCHING, *JAX})
LEAST_FALL = 1e-3  # of a loss in one step. Rounding moves it by about 1e-6
# Runs an example in a folder, and prints the share of its biases and norms that have changed.
ONE_STEP = """
import os, runpy, sys
import snugfit.nn

def noting_weights(target, *arguments, limit=snugfit.nn.limit, **options):
    weights = getattr(target, "model", target).parameters()
    before.update((each, each.detach().clone()) for each in weights if each.ndim == 1)
    return limit(target, *arguments, **options)

before, snugfit.nn.limit = {}, noting_weights
os.chdir(sys.argv[2])
sys.argv = [sys.argv[1], "1"]
runpy.run_path(sys.argv[0], run_name="__main__")
print(sum(not each.equal(old) for each, old in before.items()) / len(before))
"""


@pytest.mark.thorough
@pytest.mark.parametrize("example", PRETRAINED, ids=lambda path: path.stem)
def test_an_example_fine_tunes_under_its_limit(tmp_path, example):
    ran = process.run(sys.executable, "-c", ONE_STEP, example, tmp_path, env={"OMP_NUM_THREADS": 1})
    if ran.status and "huggingface.co" in ran.stderr.rpartition("OSError")[2]:
        pytest.skip("its model cannot be downloaded")
    loss, share_moved = map(float, ran.checked().stdout.splitlines()[-2:])
    assert "The plan:" in ran.stderr
    assert ran.peak <= 1e6 * int(re.search(r"under a limit of (\d+)MB", ran.stderr)[1])
    assert math.isfinite(loss)
    assert share_moved > 0.5
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(
    ("name", "planned", "arguments", "limit"),
    [
        ("jax_function", "value_and_grad", ["params", "batch"], 80e6),
        ("jax_step", "step", ["params", "opt_state", "batch"], 70e6),
    ],
    ids=["jax_function", "jax_step"],
)
def test_an_example_trains(monkeypatch, capsys, name, planned, arguments, limit):
    """The `limit` is the example's, and its plain gradient would pass that."""
    import jax

    def temporaries(function, *arguments):
        return function.lower(*arguments).compile().memory_analysis().temp_size_in_bytes

    monkeypatch.setattr(sys, "argv", [name, "2"])
    made = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    first, second = map(float, capsys.readouterr().out.splitlines()[-2:])
    plain = jax.jit(jax.value_and_grad(made["loss_fn"], has_aux=planned == "step"))
    trained = jax.tree.leaves(made["loss_fn"](made["params"], made["batch"]))[0]
    assert first - second > LEAST_FALL
    assert second - trained > LEAST_FALL
    needed = temporaries(made[planned], *map(made.get, arguments))
    room = limit - 32e6 * (jax.default_backend() == "cpu")  # the rest is for the CPU's runtime
    assert needed < room < temporaries(plain, made["params"], made["batch"])


def test_the_watched_example_has_its_leak_found(monkeypatch, tmp_path):
    """In a process of its own, where nothing that other tests left is freed meanwhile."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command = [sys.executable, WATCHING, "8"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "'leak'" in ran.stdout, ran.stderr
    assert "outputs.append(output)" in (tmp_path / "watch.html").read_text()
