"""The GPU that a fit runs on: its two streams, and how kernels are launched there."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from snugfit.memory.limits import LimitSetting, ceiling_of

_AUTO_SHARE = 0.9  # of its free memory
_MOST_NODES = 30_000  # in all the graphs, which take the driver's memory
_capturing = threading.Lock()
_launching = threading.Lock()  # Triton's interpreter keeps its state in globals


class Tuning(NamedTuple):
    programs: int  # that fill the device
    tile: int  # entries that a program loads at once
    tiles_per_row: int  # for a typical row. More leave less of a tile empty
    block: int  # rows or features that a program takes at once, where it reads no entries
    side: int  # of a tile of a matrix product
    burst: int  # steps on a set of columns that are launched as one
    least_batches: int  # in a pass of dual ascent

    @classmethod
    def for_gpu(cls, processors: int) -> "Tuning":
        return cls(8 * processors, 1024, 8, block=256, side=64, burst=32, least_batches=128)


# The interpreter pays for each operation, however many entries that has.
INTERPRETED = Tuning(1, 2**16, 1, block=2**12, side=128, burst=4, least_batches=8)


def is_interpreted() -> bool:
    """Whether TRITON_INTERPRET asks for the kernels to run on the CPU's tensors."""
    return bool(triton.knobs.runtime.interpret)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Queue a kernel on the current stream."""
    if all(grid):
        with _launching, np.errstate(all="ignore"):  # the interpreter computes masked lanes too
            kernel[grid](*arguments, **options, enable_fp_fusion=True)  # or Triton would warn


def obstacle(place: torch.device | None = None) -> str | None:
    """Why kernels cannot run on that GPU or the current one, if they cannot."""
    if is_interpreted():
        return None
    if not torch.cuda.is_available():
        return "PyTorch finds no GPU. Check the driver and PyTorch's build"
    if torch.cuda.get_device_capability(place) < (7, 0):
        return f"Triton needs a newer GPU than the {torch.cuda.get_device_name(place)}"
    try:
        # A build of PyTorch or of Triton may each have dropped an older GPU.
        with torch.cuda.device((touched := torch.ones(1, device=place or "cuda")).device):
            launch(_touch, (1,), touched)
            touched.item()
    except Exception as error:  # such as a full GPU, or no C compiler for Triton's launcher
        return f"a first kernel fails ({type(error).__name__}: {error})"
    return None


@triton.jit
def _touch(place):  # type: ignore[no-untyped-def]
    tl.store(place, 0.0)


class CudaDevice:
    def __init__(self, place: torch.device | None = None) -> None:
        """PyTorch's current GPU, unless `place` names one."""
        self.is_real = not is_interpreted()
        self.place, self.name = torch.device("cpu"), "Triton's interpreter"
        self.tuning, on = INTERPRETED, []
        if self.is_real:
            self.place = place or torch.device("cuda", torch.cuda.current_device())
            facts, on = torch.cuda.get_device_properties(self.place), [self.place]
            self.name, self.tuning = facts.name, Tuning.for_gpu(facts.multi_processor_count)
        self._module: Any = torch.get_device_module(self.place)  # the CPU's streams do nothing
        self.kernels, self.copies = self._module.Stream(*on), self._module.Stream(*on)
        self._graphs: dict[object, torch.cuda.CUDAGraph] = {}
        self._nodes = 0

    def ceiling_and_held(self, limit: LimitSetting) -> tuple[int, int]:
        """The limit is on all that PyTorch reserves on the device, the caller's tensors too."""
        held, free = 0, 2**32
        if self.is_real:
            self.return_freed_memory()
            held = torch.cuda.memory_reserved(self.place)
            free = torch.cuda.mem_get_info(self.place)[0]
        spare = int(_AUTO_SHARE * free)
        return min(held + spare, ceiling_of(limit, held, spare)), held

    def event(self) -> Any:
        return self._module.Event()

    def pinned(self, size: int) -> torch.Tensor:
        return torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=self.is_real)

    @contextmanager
    def on(self, stream: Any) -> Iterator[None]:
        """A block whose launches and copies are queued on `stream`, in this thread."""
        # Other threads could not write to a tensor that was made in the caller's inference mode.
        with self._module.stream(stream), torch.inference_mode(False):
            yield

    def select(self) -> None:
        """For a new thread, which would otherwise start the driver on the first GPU."""
        if self.is_real:
            torch.cuda.set_device(self.place)

    def repeat(self, key: object, launches: Callable[[], None], count: int) -> None:
        """Make about `count` launches on the stream of kernels, as a graph from the second time on.

        For one `key` they must be the same, and read all that changes from the device's memory.
        """
        if key in self._graphs:
            self._graphs[key].replay()
            return
        launches()  # which compiles and loads the kernels, as a capture may not
        if self.is_real and self._nodes + count <= _MOST_NODES:
            with _capturing, _without_collection():
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    launches()
                finally:
                    graph.capture_end()
            self._graphs[key], self._nodes = graph, self._nodes + count

    def finish(self) -> None:
        """Wait for all that is queued, and drop the graphs.

        Waiting for the whole device would break a capture in another thread.
        """
        if self.is_real:
            self.kernels.synchronize()
            self.copies.synchronize()
            with _capturing:
                self._graphs, self._nodes = {}, 0

    def return_freed_memory(self) -> None:
        if self.is_real:
            with _capturing:
                torch.cuda.empty_cache()


@contextmanager
def _without_collection() -> Iterator[None]:
    """A graph or a kernel that is collected during a capture would break that."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
