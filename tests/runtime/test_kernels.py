import shutil
import sys
from pathlib import Path

import pytest

import snugfit
from benchmarks import process

SCRIPT = """
import numpy as np
from snugfit.data.rows import Rows
from snugfit.linear.backends import ascent
from snugfit.linear.objective.hinge import Hinge
from snugfit.linear.objective.problem import Problem

rows = Rows(np.array([0, 1], np.uint64), None, np.ones(1))
batch = ascent.MiniBatch(rows, *np.array([[1.0], [1], [0]]))
ascent.ascend(Problem(Hinge(), 0.01, False), batch, np.zeros(1, int), ascent.Live(np.zeros(1)), 0.0)
print(batch.duals[0], len(ascent._ascend.stats.cache_hits))
"""


@pytest.mark.slow
def test_kernels_come_from_the_cache_until_a_callee_in_another_file_changes(tmp_path):
    package = tmp_path / "snugfit"
    shutil.copytree(Path(snugfit.__file__).parent, package, ignore=shutil.ignore_patterns("*.nb?"))

    def run():
        return process.run(sys.executable, "-c", SCRIPT, env={"PYTHONPATH": tmp_path}).checked()

    assert run().stdout == "1.0 0\n"
    assert run().stdout == "1.0 1\n"
    hinge = package / "linear/objective/hinge.py"
    hinge.write_text(hinge.read_text().replace("0.0), 1.0)", "0.0), 0.25)"))
    assert run().stdout == "0.25 0\n"
