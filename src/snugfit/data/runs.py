"""Copying many runs of an array in one call.

NumPy gives up the GIL for each run, and threads then spend their time waiting to get it back.
"""

import ctypes

import numpy as np
from numba.core import types

from snugfit.data.rows import ENTRIES_AHEAD, ONE
from snugfit.memory.arrays import Array
from snugfit.runtime.interpreter import in_python
from snugfit.runtime.kernels import exact_kernel, prefetch, unvectorised

_memcpy = types.ExternalFunction("memcpy", types.intp(types.intp, types.intp, types.intp))
in_python(_memcpy, lambda *arguments: ctypes.memmove(*map(int, arguments)))


def load_run_kernels() -> None:
    none, columns = np.empty(0, np.int64), np.empty(0, np.uint32)
    join_runs(columns, none, none)
    join_renumbered(columns, none, none, columns, 0, columns)


def join_runs(array: Array, starts: Array, sizes: Array, out: Array | None = None) -> Array:
    """Runs of `array`, side by side. They are cast to the type of `out`."""
    out = np.empty(sizes.sum(), array.dtype) if out is None else out
    if out.dtype == array.dtype and array.flags.c_contiguous and not array.dtype.hasobject:
        copy_runs(array, starts, out, sizes.cumsum() - sizes, sizes)
        return out
    runs = [array[a:b] for a, b in zip(starts.tolist(), (starts + sizes).tolist(), strict=True)]
    return np.concatenate(runs, out=out, casting="unsafe")


def copy_runs(source: Array, starts: Array, target: Array, places: Array, sizes: Array) -> None:
    """Copy runs from one contiguous array to these `places` in another of the same type."""
    width = source.itemsize
    _copy(source.ctypes.data + width * starts, target.ctypes.data + width * places, width * sizes)


def join_renumbered(
    indices: Array, starts: Array, sizes: Array, numbers: Array, first: int, out: Array
) -> None:
    """As `join_runs`, with each index replaced by numbers[index - first]."""
    if not (indices.dtype in (np.int32, np.uint32) and indices.flags.c_contiguous):
        indices, starts = join_runs(indices, starts, sizes, out), sizes.cumsum() - sizes
    indices = indices.view(np.uint32)
    indices.flags.writeable = False  # or the kernel would be compiled for both kinds
    _renumber(indices, starts, sizes, numbers, np.uint64(first), out)


@exact_kernel
def _copy(sources: Array, targets: Array, sizes: Array) -> None:
    for run in range(sizes.size):
        _memcpy(targets[run], sources[run], sizes[run])


@exact_kernel
def _renumber(
    indices: Array, starts: Array, sizes: Array, numbers: Array, first: np.uint64, out: Array
) -> None:
    place = np.uint64(0)
    for run in range(sizes.size):
        start, end = np.uint64(starts[run]), np.uint64(starts[run] + sizes[run])
        for entry in range(start, end):
            prefetch(numbers, np.uint64(indices[min(entry + ENTRIES_AHEAD, end - ONE)]))
            out[place] = numbers[unvectorised(np.uint64(indices[entry])) - first]
            place += ONE
