import math
import runpy
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_runs(monkeypatch, tmp_path, capsys, example):
    torch.set_num_threads(1)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(example), "8" if "watch" in example.name else "1"])
    runpy.run_path(str(example), run_name="__main__")
    last = capsys.readouterr().out.splitlines()[-1]
    assert "leak" in last if "watch" in example.name else 0 < float(last) < math.log(2000)
