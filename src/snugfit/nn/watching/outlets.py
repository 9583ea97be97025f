"""What a watch tells other tools: ranges for the profilers, and scalars for TensorBoard."""

import time
from contextlib import ExitStack
from typing import Any

import torch

from snugfit.errors import InputError
from snugfit.memory.limits import MB
from snugfit.nn.watching.gauge import Gauge
from snugfit.nn.watching.loop import Phase
from snugfit.runtime.files import PathLike

_SECONDS_BETWEEN_SCALARS = 0.1


class Ranges:
    def __init__(self) -> None:
        self._open: list[ExitStack] = []

    def push(self, name: str) -> None:
        self._open.append(stack := ExitStack())
        stack.enter_context(torch.profiler.record_function(f"snugfit: {name}"))
        if torch.cuda.is_initialized():
            torch.cuda.nvtx.range_push(name)
            stack.callback(torch.cuda.nvtx.range_pop)

    def pop(self) -> None:
        self._open.pop().close()

    def close(self) -> None:
        while self._open:
            self.pop()


class Scalars:
    def __init__(self, folder: PathLike, gauge: Gauge) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise InputError(
                "This needs TensorBoard. Install it: pip install tensorboard"
            ) from None
        self._writer: Any = SummaryWriter(str(folder))
        self._gauge, self._next = gauge, 0.0

    def add(self, step: int, seconds: list[float]) -> None:
        if (now := time.perf_counter()) < self._next:
            return
        self._next = now + _SECONDS_BETWEEN_SCALARS
        for phase in Phase:
            self._writer.add_scalar(f"seconds/{phase.name.lower()}", seconds[phase], step)
        for name, size in self._gauge.read()._asdict().items():
            self._writer.add_scalar(f"memory_mb/{name}", size / MB, step)

    def close(self) -> None:
        self._writer.close()
