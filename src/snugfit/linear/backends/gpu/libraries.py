"""Loading PyTorch and Triton within a job's limit. Importing this file loads neither."""

import ctypes
import os
import sys
from importlib.util import find_spec
from typing import NamedTuple

from snugfit.memory import meter
from snugfit.memory.limits import MB
from snugfit.runtime.job import Job

# Of the process's memory. Both are well above what one machine took, since builds differ.
LIBRARY_BYTES = 1200 * MB  # PyTorch, Triton and the driver
WORKING_BYTES = 300 * MB  # what loads with the first launches, and the pinned buffers


class Loaded(NamedTuple):
    obstacle: str | None  # what stands in the way of using a GPU
    host_bytes: int = 0  # that the libraries have just taken, if nothing does


def load(job: Job) -> Loaded:
    if not (find_spec("torch") and find_spec("triton")):
        return Loaded("PyTorch or Triton is missing. Install them: pip install 'snugfit[gpu]'")
    if not (has_driver() or os.environ.get("TRITON_INTERPRET")):
        return Loaded("no GPU is present")
    before, loaded = meter.resident(), "torch" in sys.modules and "triton" in sys.modules
    job.budget.require(
        WORKING_BYTES + LIBRARY_BYTES * (not loaded),
        "a GPU's libraries, which the CPU does without",
        later=job.later_bytes,
    )
    with job.timeline.phase("kernels"):
        from snugfit.linear.backends.gpu.device import obstacle

        found = obstacle()  # which starts the driver
    return Loaded(found, 0 if found else meter.resident() - before)


def has_driver() -> bool:
    """Asked before PyTorch is loaded, which takes seconds and hundreds of MB."""
    for name in ("libcuda.so.1", "libamdhip64.so"):
        try:
            ctypes.CDLL(name)
        except OSError:
            continue
        return True
    return False
