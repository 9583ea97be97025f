"""A thread that reads the memory, and looks at what the loop does between its phases."""

import inspect
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from types import FrameType

import torch
from torch import nn

from snugfit.memory import meter
from snugfit.nn.watching.gauge import Gauge, MemoryReading
from snugfit.nn.watching.loop import Loop, Phase
from snugfit.nn.watching.places import Place, frames_from, users_place
from snugfit.nn.watching.series import Series, highest

_SECONDS, _MOST_SHARE = 0.01, 0.01  # of the time, however slow a reading is
_MOST_PLACES = 1000


class SamplingThread:
    def __init__(
        self, loop: Loop, gauge: Gauge, on_passing: Callable[[MemoryReading], None]
    ) -> None:
        """`on_passing` is called once, with the first reading that is above the limit."""
        self._loop, self._gauge, self._on_passing = loop, gauge, on_passing
        self._watched, self._start = threading.get_ident(), time.perf_counter()
        self._lock, self._next = threading.Lock(), 0.0
        self.memory = Series(highest)  # seconds, live bytes, and those that are only held
        self.most_live = self.most_held = 0  # in the readings
        self.peak = 0  # the most that was seen to be held, between them too
        self.is_counting = False
        self.looks = 0  # between phases
        self.loading = Counter[Place | None]()  # those that found the loop waiting for a batch
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="snugfit-watch", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def forget(self) -> None:
        """The gauge has turned to another memory."""
        with self._lock:
            self.memory, self.most_live, self.most_held, self.peak = Series(highest), 0, 0, 0

    def read(self, *, now: bool = False) -> None:
        """Any thread may. Unless it is wanted `now`, a reading waits until it can be afforded."""
        if (start := time.perf_counter()) < self._next and not now:
            return
        with self._lock:
            spent = time.thread_time()
            live, held = reading = self._gauge.read()
            self.memory.add((start - self._start, live, held - live))
            is_first = self._first_passes(held)
            self.most_live, self.most_held = max(self.most_live, live), max(self.most_held, held)
            self.peak = max(self.peak, held)
            self._next = start + (time.thread_time() - spent) / _MOST_SHARE
            if is_first:  # under the lock, so that an account taken meanwhile has it
                self._on_passing(reading)

    def _first_passes(self, held: int) -> bool:
        return self.most_held <= self._gauge.ceiling < held

    def _run(self) -> None:
        while not self._stopped.wait(_SECONDS):
            if self.is_counting and self._loop.phase == Phase.OTHER:
                self._look()
            self.read(now=time.perf_counter() < self._next and self._check_resident())

    def _check_resident(self) -> bool:
        """Note the resident size, and return whether it has just passed the limit.

        That is quick, whereas a reading visits each of malloc's free blocks, and so can be rare.
        """
        with self._lock:
            if self._gauge.gpu:
                return False
            self.peak = max(self.peak, held := meter.resident())
            return self._first_passes(held)

    def _look(self) -> None:
        self.looks += 1
        frames = frames_from(sys._current_frames().get(self._watched))
        loading = [each for each in frames if self._is_loader(each)]
        gpu = self._gauge.gpu
        if loading and (not gpu or torch.cuda.default_stream(gpu).query()):
            place = users_place(loading[-1].f_back)
            self.loading[place if len(self.loading) < _MOST_PLACES else None] += 1

    def _is_loader(self, frame: FrameType) -> bool:
        """Whether it runs to give the next item of something, and is not the loop itself."""
        code = frame.f_code
        yields = code.co_flags & inspect.CO_GENERATOR and code.co_name != "<genexpr>"
        if code in self._loop.own_code or code.co_filename == nn.modules.module.__file__:
            return False
        is_context = frame.f_back and frame.f_back.f_code.co_name in ("__enter__", "__exit__")
        return bool(yields and not is_context) or code.co_name in ("__next__", "__iter__")
