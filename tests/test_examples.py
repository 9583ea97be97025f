import math
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
WATCHING = EXAMPLES / "watch_a_loop.py"
JAX = sorted(EXAMPLES.glob("jax_*.py"))
PRETRAINED = sorted(set(EXAMPLES.glob("*.py")) - {WATCHING, *JAX})


@pytest.mark.thorough
@pytest.mark.parametrize("example", PRETRAINED, ids=lambda path: path.stem)
def test_an_example_fine_tunes_under_its_limit(monkeypatch, tmp_path, example):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command = [sys.executable, example, "1"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    if ran.returncode and "huggingface.co" in ran.stderr.rpartition("OSError")[2]:
        pytest.skip("its model cannot be downloaded")
    assert ran.returncode == 0, ran.stderr
    assert "The plan:" in ran.stderr
    assert "over the limit" not in ran.stderr
    assert math.isfinite(float(ran.stdout.splitlines()[-1]))
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("example", JAX, ids=lambda path: path.stem)
def test_an_example_trains(monkeypatch, tmp_path, capsys, example):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(example), "1"])
    runpy.run_path(str(example), run_name="__main__")
    assert 0 < float(capsys.readouterr().out.splitlines()[-1]) < math.log(2000)


def test_the_watched_example_has_its_leak_found(monkeypatch, tmp_path):
    """In a process of its own, where nothing that other tests left is freed meanwhile."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command = [sys.executable, WATCHING, "8"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "'leak'" in ran.stdout, ran.stderr
    assert "outputs.append(output)" in (tmp_path / "watch.html").read_text()
