"""A pass over a source: windows are filled and prepared on any thread, and arrive in order."""

from collections.abc import Callable, Generator
from contextlib import closing

from snugfit.data.source import Source
from snugfit.data.windows import LabelEncoder, Window, WindowShape
from snugfit.memory.arrays import Array
from snugfit.memory.pool import Pool
from snugfit.runtime.job import Job
from snugfit.runtime.threads import Result, in_flight, ordered_map


class Scanner:
    def __init__(
        self,
        source: Source,
        shape: WindowShape,
        encode: LabelEncoder | None,
        threads: int,
        job: Job,
    ) -> None:
        self._source = source
        self._threads = threads
        self._job = job
        self._windows = Pool(lambda: Window(source, shape, encode), in_flight(threads))

    def scan(
        self, hands: list[Array], prepare: Callable[[int, Window], Result]
    ) -> Generator[tuple[Window, Result]]:
        """Yield a window for each hand of blocks, with what `prepare` made of it."""

        def load(number: int) -> tuple[Window, Result]:
            for upcoming in hands[number + self._threads :][:1]:
                self._source.prefetch(upcoming.tolist())
            window = self._windows.take()
            window.fill(hands[number])
            return window, prepare(number, window)

        timeline = self._job.timeline
        loading = closing(ordered_map(load, range(len(hands)), min(self._threads, len(hands))))
        with timeline.phase("waiting"), loading as loaded:
            for done, (window, prepared) in enumerate(loaded, 1):
                with timeline.phase("solving"):
                    yield window, prepared
                self._windows.give_back(window)
                self._job.advance(done / len(hands))
