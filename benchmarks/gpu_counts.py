"""What a fit does on the host's side of a GPU, counted for each pass."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import numpy as np

from benchmarks import emulation
from snugfit.data.windows import Window
from snugfit.execution.gpu import device
from snugfit.execution.gpu.bus import Bus
from snugfit.execution.gpu.streaming import Balancer
from snugfit.runtime.progress import Progress


@contextmanager
def counting():
    """Yields a list with a counter for what comes before the first pass, and one for each pass.

    They count the "rows" that the host reads, the "launches", and the "waits": the times that the
    host stops for the device with a launch still queued.
    """
    counts, is_queued = [Counter()], False
    launch, stage, read = device.launch, Progress.stage, Window._read

    def launched(*given, **options):
        nonlocal is_queued
        counts[-1]["launches"], is_queued = counts[-1]["launches"] + 1, True
        launch(*given, **options)

    def blocking(method):
        def call(*given):
            nonlocal is_queued
            counts[-1]["waits"], is_queued = counts[-1]["waits"] + is_queued, False
            return method(*given)

        return call

    def staged(progress, name):
        counts.extend([Counter()] * name.startswith("Pass"))
        stage(progress, name)

    def reading(window):
        counts[-1]["rows"] += window.count
        read(window)

    with (
        emulation.launching(launched),
        mock.patch.multiple(Bus, send=blocking(Bus.send), fetch=blocking(Bus.fetch)),
        mock.patch.object(Progress, "stage", staged),
        mock.patch.object(Window, "_read", reading),
    ):
        yield counts


def scored_by(side: str):
    """In the block, the "host" or the "device" scores all the rows that are not held."""
    return mock.patch.object(Balancer, "is_for_the_host", lambda *_: side == "host")


@contextmanager
def atomics():
    """Under emulation, yields each kernel's atomics on every 128 bytes of its largest target."""
    lines, launch, add, name = {}, device.launch, emulation.language.atomic_add, ""

    def launched(kernel, *given, **options):
        nonlocal name
        name = kernel.fn.__name__
        launch(kernel, *given, **options)

    def counted(pointer, values, mask=None, **options):
        places = pointer.chosen(values, mask)[0] * pointer.memory.itemsize // 128
        size = pointer.memory.nbytes // 128 + 1
        if name not in lines or lines[name].size < size:
            lines[name] = np.zeros(size, np.int64)
        np.add.at(lines[name], places, int(lines[name].size == size))
        return add(pointer, values, mask, **options)

    with (
        emulation.launching(launched),
        mock.patch.object(emulation.language, "atomic_add", counted),
    ):
        yield lines
