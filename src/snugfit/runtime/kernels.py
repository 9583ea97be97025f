"""How snugfit compiles with Numba: cached on disk, never stale, without the GIL."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from llvmlite.binding import ffi
from numba.core import cgutils, event, types
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic, overload

from snugfit.memory.system import at_fork
from snugfit.runtime import interpreter
from snugfit.runtime.forks import wait_for_compiler
from snugfit.runtime.formulas import Choice, Function, add_compiler
from snugfit.runtime.kernel_cache import KernelCache, sources_digest

# Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning.
_OPTIONS = {"error_model": "numpy", "fastmath": {"reassoc", "contract"}, "no_cfunc_wrapper": True}

wait_for_compiler(global_compiler_lock)
# Finalisers take LLVM's lock on any thread and under any other lock, so a fork cannot wait for it.
at_fork(after_in_child=lambda: setattr(ffi.lib._lock, "_lock", threading.RLock()))


def kernel(function: Function, **others: Any) -> Function:
    """Compile a function that Python calls. Constants that it uses belong in a kernel's file."""
    # Numba names its cache files after the function and watches only that function's file.
    # With this digest in the name, a change to a callee in another file misses the cache too.
    function.__qualname__ += f"_{sources_digest()}"
    compiled = numba.njit(nogil=True, **_OPTIONS | others)(function)
    compiled._cache = KernelCache(function)
    return cast(Function, compiled)


def exact_kernel(function: Function) -> Function:
    """A `kernel` whose arithmetic is done as written, so that a small job may interpret it.

    What it calls must be `exact` too, if that computes with floats. An integer narrower than 64
    bits must be widened before it can overflow, since NumPy does not do that by itself.
    """
    compiled: Any = kernel(function, fastmath=False)
    compile_for = compiled._compile_for_args  # Numba calls it for types that it has no code for

    @functools.cache
    def in_python(*signature: Any) -> Callable[..., Any] | None:
        with global_compiler_lock:
            is_cached = compiled._cache.has(signature, compiled.targetctx)
            return None if is_cached else interpreter.interpreted(compiled)

    def code_for(*arguments: Any) -> Callable[..., Any]:
        function = in_python(*map(compiled.typeof_pyval, arguments))
        if function and interpreter.interprets(hasattr(compiled, "is_large")):
            return function
        return compile_for(*arguments)

    compiled._compile_for_args = code_for
    return cast(Function, compiled)


def large(compiled: Function) -> Function:
    """Mark a kernel that calls so much that compiling it takes over 20MB."""
    cast(Any, compiled).is_large = True
    return compiled


def inlined(function: Function, **others: Any) -> Function:
    """Compile a function that kernels call. Python may call it too, unless its name is private."""
    # Code that unpacks Python's named tuples would take a third of the compiler's memory.
    options = _OPTIONS | others | {"no_cpython_wrapper": function.__name__.startswith("_")}
    # `_nrt=False` leaves out reference counts, which cost an atomic operation per array and call.
    return cast(Function, numba.njit(forceinline=True, _nrt=False, **options)(function))


def exact(function: Function) -> Function:
    """As `inlined`, for arithmetic that must be done just as it is written."""
    return inlined(function, fastmath=False)


@add_compiler
def _declare(function: Callable[..., Any], choose: Choice) -> None:
    overload(function, _OPTIONS | {"fastmath": False, "forceinline": True}, strict=False)(choose)


@intrinsic
def prefetch(_context: Any, array: Any, _index: Any) -> Any:
    """Ask the CPU to load `array[index]` into its cache. An index out of range is harmless."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        int32 = ir.IntType(32)
        declaration = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        call = cgutils.get_or_insert_function(builder.module, declaration, "llvm.prefetch.p0")
        for_reading, keep_in_all_levels, data_cache = int32(0), int32(3), int32(1)
        builder.call(call, [address, for_reading, keep_in_all_levels, data_cache])

    return types.void(array, types.uint64), generate


@intrinsic
def unvectorised(_context: Any, _value: Any) -> Any:
    """The same number, by way of an empty instruction that keeps its loop from being vectorised."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        identity = ir.FunctionType(ir.IntType(64), [ir.IntType(64)])
        call = builder.asm(identity, "", "=r,0", arguments, side_effect=False)
        call.attributes.add("readnone")
        call.attributes.add("nounwind")
        return call

    return types.uint64(types.uint64), generate


@intrinsic
def eight_bytes(_context: Any, array: Any, _index: Any) -> Any:
    """The bytes from `array[index]` on as one number, the first lowest. No bound is checked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), ir.IntType(64).as_pointer())
        return builder.load(address, align=1)

    return types.uint64(array, types.uint64), generate


@intrinsic
def matching_bytes(_context: Any, array: Any, _index: Any, _a: Any, _b: Any, _c: Any) -> Any:
    """A bit for each of 64 bytes from `array[index]` on: is it a, b or c? No bound is checked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        vector, lane = ir.VectorType(ir.IntType(8), 64), ir.IntType(32)
        address = builder.bitcast(builder.gep(data, [arguments[1]]), vector.as_pointer())
        block, matches = builder.load(address, align=1), []
        for byte in arguments[2:]:
            first = builder.insert_element(vector(None), byte, lane(0))
            repeated = builder.shuffle_vector(first, first, ir.VectorType(lane, 64)(None))
            matches.append(builder.icmp_unsigned("==", block, repeated))
        return builder.bitcast(functools.reduce(builder.or_, matches), ir.IntType(64))

    return types.uint64(array, types.uint64, *[types.uint8] * 3), generate


def _matching_bytes(array: Any, index: Any, a: int, b: int, c: int) -> Any:
    block = array[int(index) : int(index) + 64]
    return np.packbits((block == a) | (block == b) | (block == c), bitorder="little").view("<u8")[0]


interpreter.in_python(prefetch, lambda array, index: None)
interpreter.in_python(unvectorised, lambda value: value)
interpreter.in_python(eight_bytes, lambda array, at: array[int(at) : int(at) + 8].view("<u8")[0])
interpreter.in_python(matching_bytes, _matching_bytes)


class _EachCompile(event.Listener):
    def __init__(self, callback: Callable[[bool], None]) -> None:
        self._callback = callback
        self._thread = threading.get_ident()
        self._depth = 0  # what a kernel calls is compiled inside its own event

    def on_start(self, started: Any) -> None:
        if self._thread == threading.get_ident():
            self._depth += 1
            if self._depth == 1:
                self._callback(hasattr(started.data["dispatcher"], "is_large"))

    def on_end(self, _event: Any) -> None:
        self._depth -= self._thread == threading.get_ident()


@contextmanager
def before_compiling(callback: Callable[[bool], None]) -> Iterator[None]:
    """Before this thread compiles a kernel that the cache lacks, tell `callback` if it is large."""
    with event.install_listener("numba:compile", _EachCompile(callback)):
        yield
