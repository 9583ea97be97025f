"""The facts about this installation and this machine that a bug report needs."""

import importlib.metadata
import os
import platform
import re
import shutil
from pathlib import Path
from typing import Any

import psutil

import snugfit
from snugfit.memory import meter, system
from snugfit.memory.cgroups import cgroup_limits
from snugfit.memory.limits import Limit
from snugfit.memory.spill import cache_folder

Facts = dict[str, Any]

_OPTIONAL = (
    "torch triton jax dask distributed fsspec onnx pandas polars duckdb datasets transformers "
    "lightning"
)
# Only variables that change how snugfit runs, and that hold no secret.
_VARIABLES = (
    "SNUGFIT_CACHE_DIR SNUGFIT_CACHE_SIZE SNUGFIT_PORTABLE NUMBA_CACHE_DIR NUMBA_DISABLE_JIT "
    "OMP_NUM_THREADS OPENBLAS_NUM_THREADS MKL_NUM_THREADS CUDA_VISIBLE_DEVICES TRITON_INTERPRET "
    "LOCAL_WORLD_SIZE MALLOC_TRIM_THRESHOLD_ MALLOC_MMAP_THRESHOLD_ LD_PRELOAD"
)


def versions() -> Facts:
    """From the packages' records, so a library that cannot be imported is listed too."""
    return {
        "snugfit": snugfit.__version__,
        "python": f"{platform.python_version()} ({platform.python_implementation()})",
        "system": platform.platform(),
        "linux_calls": system.IS_LINUX,
        "required": {name: _version(name) for name in _required()},
        "optional": {name: _version(name) for name in _OPTIONAL.split()},
    }


def _required() -> list[str]:
    lines = importlib.metadata.requires("snugfit") if _version("snugfit") else None
    names = (re.split(r"[^\w-]", line)[0] for line in lines or [] if "extra ==" not in line)
    return sorted({*names, "llvmlite"})


def _version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def memory() -> Facts:
    machine, auto = psutil.virtual_memory(), Limit.parse("auto")
    groups = cgroup_limits(meter.resident())
    return {
        "physical": machine.total,
        "available": machine.available,
        "cgroups": [each._asdict() | {"file": str(each.file)} for each in groups],
        "address_space_limit": system.address_space_limit(),
        "held": auto.above,
        "auto": auto.ceiling,
    }


def threads() -> Facts:
    return {"default": system.usable_cores(), "cores": os.cpu_count()}


def cache() -> Facts:
    from snugfit.data.cache import cache_limit, cache_size

    folder = cache_folder().absolute()
    existing = next(filter(Path.exists, (folder, *folder.parents)))
    return {
        "folder": str(folder),
        "writable": existing.is_dir() and os.access(existing, os.W_OK),
        "size": cache_size(),
        "size_limit": cache_limit(),
        "free_disk": shutil.disk_usage(existing).free,
    }


def kernels() -> Facts:
    from snugfit.runtime.kernel_cache import cached_kernels

    folder, count = cached_kernels()
    return {"folder": str(folder), "compiled": count}


def variables() -> Facts:
    return {name: os.environ[name] for name in _VARIABLES.split() if name in os.environ}
