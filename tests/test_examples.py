import math
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[1] / "examples"
WATCHING = EXAMPLES / "watch_a_loop.py"
TRAINING = sorted(set(EXAMPLES.glob("*.py")) - {WATCHING})


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("example", TRAINING, ids=lambda path: path.stem)
def test_an_example_trains(monkeypatch, tmp_path, capsys, example):
    torch.set_num_threads(1)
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
