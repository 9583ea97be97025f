"""Marks for tests of what some systems lack, and what a test can see on all of them."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from snugfit.memory import system

linux_only = pytest.mark.skipif(not system.IS_LINUX, reason="it is about what only Linux has")
posix_only = pytest.mark.skipif(
    sys.platform == "win32", reason="it is about forks, signals or files as Unix has them"
)
glibc_only = pytest.mark.skipif(
    not system.HAS_GLIBC or os.uname().machine == "aarch64",
    reason="it needs PyTorch to allocate with glibc's malloc",
)
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is only built for Linux")


def open_paths():
    """The files that this process has open. Only on Linux does that include deleted ones.

    Those in /proc are left out, since threads that read the memory open them at any moment.
    """
    if sys.platform == "linux":
        paths = [Path(os.path.realpath(each)) for each in Path("/proc/self/fd").iterdir()]
        return [each for each in paths if not each.is_relative_to("/proc")]
    return [Path(each.path) for each in psutil.Process().open_files()]
