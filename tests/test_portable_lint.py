"""`make lint` keeps the calls that systems do not share inside `memory/system.py`."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.platforms import posix_only

ROOT = Path(__file__).parents[1]
INSIDE, OUTSIDE = "src/snugfit/memory/system.py", "src/snugfit/data/other.py"


@pytest.mark.parametrize(
    "source",
    [
        "import fcntl",
        "from resource import getrusage",
        "import os; os.pread",
        "from os import fork",
    ],
)
def test_ruff_refuses_a_module_or_a_function(source):
    def is_refused(path):
        ruff = [sys.executable, "-m", "ruff", "check", "--output-format=concise"]
        given = {"input": source, "text": True, "capture_output": True, "cwd": ROOT}
        return "TID251" in subprocess.run([*ruff, "--stdin-filename", path], **given).stdout

    assert (is_refused(INSIDE), is_refused(OUTSIDE)) == (False, True)


@posix_only
@pytest.mark.parametrize(
    "source", ["mapping.madvise(4)", 'Path("/proc/self/maps")', "ctypes.CDLL(None).mallopt"]
)
def test_make_refuses_a_method_or_a_path(tmp_path, source):
    def fails_with(path):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(source)
        make = ["make", "--file", ROOT / "Makefile", "lint-portable"]
        return bool(subprocess.run(make, cwd=tmp_path, capture_output=True).returncode)

    assert (fails_with(INSIDE), fails_with(OUTSIDE)) == (False, True)
