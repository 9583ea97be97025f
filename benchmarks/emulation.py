"""Run the source of snugfit's Triton kernels on NumPy arrays, with the tuning of a real GPU.

Triton's interpreter takes too long for data of any size. This has none of its checks of types, but
it checks every access against the bounds of its tensor. Programs run one after another.
"""

import dis
import functools
import itertools
import sys
from contextlib import ExitStack, contextmanager
from types import FunctionType, ModuleType, SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton.language as tl

from snugfit.execution.gpu import device
from snugfit.linear.backends.gpu.formulas import Formulas

# A GPU's batches, but tiles that are large enough for NumPy.
TUNING = device.Tuning.for_gpu(1)._replace(programs=1, tile=2**16, block=2**13, side=256)


_START = np.int64(0)


class Tile(np.ndarray):
    """An array that is never changed in place."""

    __iadd__, __isub__, __imul__ = np.ndarray.__add__, np.ndarray.__sub__, np.ndarray.__mul__
    __iand__ = np.ndarray.__and__

    def to(self, dtype):
        return self.astype(dtype, copy=False)

    def __array_wrap__(self, array, context=None, return_scalar=False):
        return array.view(Tile)


def tile(values, dtype=None):
    return np.asarray(values, dtype).view(Tile)


class Pointer:
    __array_ufunc__ = None

    def __init__(self, memory, offsets=_START):
        self.memory, self.offsets = memory, offsets

    @property
    def dtype(self):
        return SimpleNamespace(element_ty=self.memory.dtype.type)

    def __add__(self, more):
        more = more if type(more) is int else np.asarray(more, np.int64)
        return Pointer(self.memory, more if self.offsets is _START else self.offsets + more)

    def __sub__(self, less):
        return self + -less

    def __getitem__(self, index):
        return Pointer(self.memory, self.offsets[index])

    def chosen(self, values, mask):
        """The offsets and the values at which the mask is set."""
        offsets, values = np.asarray(self.offsets), np.asarray(values)
        mask = np.asarray(True if mask is None else mask)
        if not offsets.shape == values.shape == mask.shape:
            offsets, values, mask = np.broadcast_arrays(offsets, values, mask)
        offsets = offsets[mask]
        assert offsets.min(initial=0) >= 0
        return offsets, values[mask]


class Language:
    """What kernels use of `triton.language`."""

    program, grid = (0, 0, 0), (1, 1, 1)
    float32, float64, int32, int64, uint32 = np.float32, np.float64, np.int32, np.int64, np.uint32
    static_range = range

    def __getattr__(self, name):
        function = {"sum": np.add.reduce, "max": np.maximum.reduce}.get(name) or getattr(np, name)
        if name in ("sum", "max"):
            return lambda values, axis=None: tile(function(np.asarray(values), axis))
        return lambda *given: tile(function(*given))

    def program_id(self, axis):
        return tile(self.program[axis], np.int32)

    def num_programs(self, axis):
        return tile(self.grid[axis], np.int32)

    def arange(self, start, end):
        return tile(np.arange(start, end, dtype=np.int32))

    def trans(self, matrix):
        return matrix.T

    def dot(self, left, right, total, precision, out_dtype):
        return total + left @ right

    def debug_barrier(self):
        pass

    def load(self, pointer, mask=None, other=0):
        offsets, memory = pointer.offsets, pointer.memory
        if mask is None:
            assert np.minimum.reduce(offsets, None) >= 0
            return tile(memory[offsets])
        mask = np.asarray(mask)
        if (count := np.count_nonzero(mask)) == 0:
            return tile(np.full(np.broadcast(offsets, mask).shape, other, memory.dtype))
        offsets = offsets if count == mask.size else offsets * mask
        assert np.minimum.reduce(offsets, None) >= 0
        values = memory.take(offsets)
        return tile(values if count == mask.size else np.where(mask, values, other), memory.dtype)

    def store(self, pointer, values, mask=None):
        offsets, values = pointer.chosen(values, mask)
        pointer.memory[offsets] = values

    def atomic_add(self, pointer, values, mask=None, sem=None, ufunc=np.add):
        before = self.load(pointer) if np.ndim(pointer.offsets) == 0 else None
        offsets, values = pointer.chosen(values, mask)
        ufunc.at(pointer.memory, offsets, values.astype(pointer.memory.dtype, copy=False))
        return before

    def atomic_max(self, pointer, values, sem):
        return self.atomic_add(pointer, values, ufunc=np.maximum)


language = Language()


@functools.cache
def _function(kernel):
    source = kernel.fn
    used = {each.argval for each in dis.get_instructions(source) if each.opname == "LOAD_GLOBAL"}
    names = {
        name: _translated(source.__globals__[name]) for name in used & source.__globals__.keys()
    }
    return FunctionType(source.__code__, names, argdefs=source.__defaults__)


def _translated(value):
    if value is tl:
        return language
    if isinstance(value, torch.Tensor):
        value = value.float() if value.dtype == torch.bfloat16 else value  # which is only read
        if value.is_contiguous():
            return Pointer(value.numpy().reshape(-1))
        extent = 1 + sum(
            (n - 1) * step for n, step in zip(value.shape, value.stride(), strict=True)
        )
        return Pointer(value.as_strided([extent], [1]).numpy())
    if isinstance(value, tl.constexpr):
        return value.value
    if isinstance(value, tl.dtype):
        return getattr(language, {"fp32": "float32", "fp64": "float64"}[value.name])
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(_translated, value))
    if isinstance(value, Formulas | ModuleType):
        return _Namespace(value)
    return _function(value) if hasattr(value, "fn") else value


class _Namespace:
    def __init__(self, original):
        self._original = original

    def __getattr__(self, name):
        own = vars(self._original)
        return _translated(own[name]) if name in own else getattr(language, name)


def run(kernel, grid, *arguments, **_options):
    function, arguments = _function(kernel), list(map(_translated, arguments))
    for place, name in enumerate(kernel.arg_names[: len(arguments)]):
        if type(arguments[place]) is int and not name.isupper():
            arguments[place] = tile(
                arguments[place], np.int32 if arguments[place] < 2**31 else None
            )
    with device._launching, np.errstate(all="ignore"):
        language.grid = grid = (*grid, 1, 1)[:3]
        for language.program in itertools.product(*map(range, grid)):
            function(*arguments)


@contextmanager
def launching(launch):
    """Kernels go to `launch` in the block."""
    import snugfit.execution.gpu.survey
    import snugfit.linear.solvers.dual.gpu.sweep
    import snugfit.linear.solvers.newton.gpu_pass  # noqa: F401

    with ExitStack() as stack:
        usual = device.launch
        for name, module in sys.modules.copy().items():
            if name.startswith("snugfit.") and vars(module).get("launch") is usual:
                stack.enter_context(mock.patch.object(module, "launch", launch))
        yield


@contextmanager
def emulated(tuning=TUNING, launch=run):
    """`device="cuda"` means this emulation in the block."""
    with (
        mock.patch.object(device, "is_interpreted", lambda: True),
        mock.patch.object(device, "INTERPRETED", tuning),
        mock.patch("snugfit.execution.gpu.libraries.has_driver", lambda: True),
        launching(launch),
    ):
        yield
