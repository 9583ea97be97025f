import sys

import pytest

from benchmarks import process
from tests.helpers import thorough


@pytest.mark.slow
@pytest.mark.parametrize("cases", ["each_technique", thorough("not each_technique")])
def test_the_planner_on_an_accelerator(cases):
    arguments = "-q", "-p", "no:cacheprovider", "--tb=short", "tests/nn/accelerator_cases.py"
    ran = process.run(sys.executable, "-m", "pytest", *arguments, "-k", cases)
    assert ran.status == 0, ran.stdout
