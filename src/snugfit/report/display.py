"""Progress on stderr: a live bar on a terminal, plain lines elsewhere."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from snugfit.memory import meter
from snugfit.memory.limits import format_size
from snugfit.runtime.progress import WARNING, PlainLines, Progress


class _Memory(bars.ProgressColumn):
    """The progress bar's column that shows resident memory and the limit."""

    def render(self, task: bars.Task) -> str:
        return f"memory {format_size(meter.resident())} of {format_size(task.fields['limit'])}"


class _LiveBar(Progress):
    """A `Progress` that draws a live bar on a terminal."""

    def __init__(self, bar: bars.Progress) -> None:
        self._bar, self._stage = bar, "Starting"
        self._task = bar.add_task(self._stage, total=1, gap="", limit=0, visible=False)

    def begin(self, limit: int) -> None:
        self._bar.update(self._task, limit=limit, visible=True)

    def note(self, text: str) -> None:
        self._bar.console.print(text, markup=False, highlight=False, emoji=False)

    def warn(self, text: str) -> None:
        self.note(WARNING + text)

    def compiling(self, number: int) -> None:
        super().compiling(number)
        self._bar.update(self._task, description=f"Compiling kernel {number}")

    def stage(self, name: str) -> None:
        self._stage = name
        self._bar.update(self._task, description=name, completed=0)

    def advance(self, share: float) -> None:
        done = min(share, 0.999)  # at 1 the clock would stop
        self._bar.update(self._task, description=self._stage, completed=done)

    def passed(self, number: int, gap: float) -> None:
        self._bar.update(self._task, gap=f"gap {gap:.1e}")


@contextmanager
def progress_display(*, live: bool) -> Iterator[Progress]:
    if not (live and sys.stderr.isatty()):
        yield PlainLines()
        return
    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=20),
        bars.TextColumn("{task.fields[gap]}"),
        _Memory(),
        bars.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        yield _LiveBar(bar)
