"""Loading PyTorch and Triton within a job's limit. Importing this file loads neither."""

import ctypes
import os
import sys
from importlib.util import find_spec
from typing import Any, NamedTuple

from snugfit.data.tensors import LIBRARY_BYTES
from snugfit.memory import meter
from snugfit.memory.limits import MB
from snugfit.runtime.job import Job

WORKING_BYTES = 300 * MB  # of the process's memory, that compiling and the first launches load


class Loaded(NamedTuple):
    obstacle: str | None  # what stands in the way of using a GPU
    host_bytes: int = 0  # that the libraries have just taken, if nothing does


def load(job: Job, place: Any = None) -> Loaded:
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
        from snugfit.execution.gpu.device import obstacle

        found = obstacle(place)  # which starts the driver
    return Loaded(found, 0 if found else meter.resident() - before)


def has_driver() -> bool:
    """Asked before PyTorch is loaded, which takes seconds and hundreds of MB."""
    for name in ("libcuda.so.1", "libamdhip64.so", "nvcuda.dll"):
        try:
            ctypes.CDLL(name)
        except OSError:
            continue
        return True
    return False
