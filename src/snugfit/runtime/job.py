"""One call's limit, threads and progress, handed down to every layer that does its work."""

import importlib
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from snugfit.errors import MemoryLimitError
from snugfit.memory import pages
from snugfit.memory.budget import Budget
from snugfit.memory.limits import MB, Limit, LimitSetting
from snugfit.memory.spill import cache_folder
from snugfit.runtime.files import PathLike
from snugfit.runtime.forks import loading_lock
from snugfit.runtime.interrupts import interruptible
from snugfit.runtime.progress import Progress, Quiet
from snugfit.runtime.threads import thread_count
from snugfit.runtime.timeline import Timeline

# Measured growth of resident memory, rounded up.
NUMBA_IMPORT_BYTES = 64 * MB
FIRST_KERNEL_BYTES = 68 * MB  # Numba loads its runtime with the first kernel, cached or not
_COMPILER_IMPORT_BYTES = 40 * MB  # the rest of Numba, which the first compilation imports
_LLVM_BYTES = 76 * MB  # of its code, once it has compiled
COMPILE_BYTES, _SMALL_COMPILE_BYTES = 48 * MB, 20 * MB  # for one large kernel, and for another
SECOND_COMPILE_BYTES = 48 * MB  # a first run compiles the reader, then the solver
# Before the data is read, a refusal allows for the least buffers and a million features.
TYPICAL_WORK_BYTES = 40 * MB
TYPICAL_FIT_BYTES = 78 * MB


@dataclass
class Job:
    budget: Budget
    threads: int
    progress: Progress
    spill_to: PathLike | None
    timeline: Timeline
    later_bytes: int  # a guess at what the work will take, for the advice in an early refusal
    bytes_to_working_set: int = 0  # so far
    input_bytes: float = 0  # of the largest input so far. 0 if none has been stated
    _kernels_compiled: int = 0
    _told_of_no_room: bool = False
    _numba_ready: ClassVar[bool] = False
    _absent_compiler_bytes: ClassVar[int] = _COMPILER_IMPORT_BYTES

    @property
    def spill_dir(self) -> Path:
        return Path(self.spill_to) if self.spill_to else cache_folder()

    def advance(self, share: float) -> None:
        """This share of the current stage is done."""
        self.timeline.sample()
        self.budget.tidy()
        self.progress.advance(share)

    @contextmanager
    def loading_kernels(self, input_bytes: float = 0) -> Iterator[None]:
        """Run kernels on empty input in this block, so that they load before buffers are sized.

        A kernel that is not in the disk cache compiles only if the limit has room for that. If
        every `input_bytes` of this job has been small, an exact kernel is interpreted instead.
        """
        from snugfit.runtime import interpreter
        from snugfit.runtime.kernels import before_compiling

        self.input_bytes = max(self.input_bytes, input_bytes)
        self.budget.last_resort = None
        if not Job._numba_ready:
            self.budget.require(FIRST_KERNEL_BYTES, "snugfit's kernels", later=self.later_bytes)
        with (
            self.timeline.phase("kernels"),
            loading_lock,
            before_compiling(self._allow_compiling),
            interpreter.loading(self.budget, self.input_bytes or math.inf, self._allow_a_switch),
        ):
            yield
            Job._numba_ready = True
        if self._kernels_compiled and self.budget.limit.above is None:
            self.budget.last_resort = self._drop_llvm

    @staticmethod
    def _drop_llvm() -> None:
        """Compiled kernels do without its code, which is most of what a first run has to spare."""
        if loading_lock.acquire(blocking=False):  # or else another thread is using it
            try:
                pages.drop_library("llvmlite")
                Job._absent_compiler_bytes = _LLVM_BYTES
            finally:
                loading_lock.release()

    def _allow_a_switch(self, is_large: bool) -> None:
        """From interpreting to compiling, which must leave the room that such a job needs."""
        try:
            self._allow_compiling(is_large, spare=TYPICAL_FIT_BYTES)
        except MemoryLimitError:
            if not self._told_of_no_room:
                self._told_of_no_room = True
                self.progress.note("This is slow, as the memory limit leaves no room to compile.")
            raise

    def _allow_compiling(self, is_large: bool, spare: int = 0) -> None:
        size = COMPILE_BYTES if is_large else _SMALL_COMPILE_BYTES
        later = COMPILE_BYTES - size + self.later_bytes
        later += 0 if self._kernels_compiled else SECOND_COMPILE_BYTES
        size += Job._absent_compiler_bytes + spare
        self.budget.require(size, "compiling kernels", later=later, wait=False)
        Job._absent_compiler_bytes = 0
        self._kernels_compiled += 1
        self.progress.compiling(self._kernels_compiled)


@contextmanager
def start_job(
    memory_limit: LimitSetting = "auto",
    n_jobs: int | None = None,
    progress: Progress | None = None,
    spill_dir: PathLike | None = None,
    reader_bytes: int = 0,
    work_bytes: int = TYPICAL_WORK_BYTES,
) -> Iterator[Job]:
    timeline = Timeline()
    threads, later_bytes = thread_count(n_jobs), work_bytes + reader_bytes
    with interruptible(), Budget(Limit.parse(memory_limit)) as budget:
        if not Job._numba_ready:
            startup = FIRST_KERNEL_BYTES + (0 if "numba" in sys.modules else NUMBA_IMPORT_BYTES)
            later = COMPILE_BYTES + SECOND_COMPILE_BYTES + later_bytes
            budget.require(startup, "snugfit's kernels", later=later)
            with loading_lock:  # now, before a model or the data has taken its room
                importlib.import_module("snugfit.runtime.kernels")
        progress = progress or Quiet()
        progress.begin(budget.limit.ceiling)
        from snugfit.runtime import interpreter

        try:
            yield Job(budget, threads, progress, spill_dir, timeline, later_bytes)
        finally:
            interpreter.forget(budget)
