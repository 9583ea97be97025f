"""The GPU that a fit runs on: its two streams, and how kernels are launched there."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from snugfit.memory.limits import LimitSetting, ceiling_of

_AUTO_SHARE = 0.9  # of its free memory
LAUNCH = {"enable_fp_fusion": True}  # Triton warns if this is left to its default


class Tuning(NamedTuple):
    programs: int  # that share the work of a kernel
    tile: int  # entries that a program loads at once
    burst: int  # steps that are launched as one
    queued: int  # bursts that it takes to keep the device busy
    depth: int  # rows that a Gram matrix's tile takes at once. Tensor cores need multiples of 16

    @classmethod
    def for_gpu(cls, processors: int) -> "Tuning":
        return cls(programs=8 * processors, tile=1024, burst=32, queued=3, depth=32)


# The interpreter pays for each operation, however many entries that has.
INTERPRETED = Tuning(programs=1, tile=2**16, burst=4, queued=1, depth=512)


def is_interpreted() -> bool:
    """Whether TRITON_INTERPRET asks for the kernels to run on the CPU's tensors."""
    return bool(triton.knobs.runtime.interpret)


def obstacle() -> str | None:
    """Why kernels cannot run, if they cannot."""
    if is_interpreted():
        return None
    if not torch.cuda.is_available():
        return "PyTorch finds no GPU. Check the driver and PyTorch's build"
    if torch.cuda.get_device_capability() < (7, 0):
        return f"Triton needs a newer GPU than the {torch.cuda.get_device_name()}"
    try:
        # A build of PyTorch or of Triton may each have dropped an older GPU.
        _touch[1,](torch.ones(1, device="cuda"), **LAUNCH)
        torch.cuda.synchronize()
    except Exception as error:  # such as a full GPU, or no C compiler for Triton's launcher
        return f"a first kernel fails ({type(error).__name__}: {error})"
    return None


@triton.jit
def _touch(place):  # type: ignore[no-untyped-def]
    tl.store(place, 0.0)


class Device:
    def __init__(self) -> None:
        self.is_real = not is_interpreted()
        self.place = torch.device("cuda" if self.is_real else "cpu")
        self._module: Any = torch.get_device_module(self.place)  # the CPU's streams do nothing
        self.kernels, self.copies = self._module.Stream(), self._module.Stream()
        self.name, self.tuning = "Triton's interpreter", INTERPRETED
        if self.is_real:
            facts = torch.cuda.get_device_properties(self.place)
            self.name, self.tuning = facts.name, Tuning.for_gpu(facts.multi_processor_count)

    def ceiling_and_held(self, limit: LimitSetting) -> tuple[int, int]:
        """The limit is on all that PyTorch reserves on the device, the caller's tensors too."""
        held, free = 0, 2**30
        if self.is_real:
            torch.cuda.empty_cache()
            held, free = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[0]
        spare = int(_AUTO_SHARE * free)
        return min(held + spare, ceiling_of(limit, held, spare)), held

    def event(self) -> Any:
        return self._module.Event()

    def on(self, stream: Any) -> Any:
        """A block whose launches and copies are queued on `stream`."""
        return self._module.stream(stream)

    def recorded(self, launch: Callable[[], None]) -> Callable[[], None]:
        """What repeats `launch` in one call. It must have run once already."""
        if not self.is_real:
            return launch
        graph = torch.cuda.CUDAGraph()
        with self.on(self.kernels):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                launch()
            finally:
                graph.capture_end()
        return graph.replay

    def finish(self) -> None:
        """Wait for all that is queued, on any stream."""
        self._module.synchronize()
