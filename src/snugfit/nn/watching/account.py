"""All that a watch has seen."""

import functools
import itertools
from dataclasses import dataclass, field

from snugfit.nn.watching.loop import Phase
from snugfit.nn.watching.places import Place
from snugfit.nn.watching.probe import Moment, Probe
from snugfit.nn.watching.series import Row, Series, lowest, sums

WARM_UP = 2  # steps in which the optimizer's state and the libraries' buffers are made
_PARTS, _LEAST_GROWTH = 4, 2000  # bytes a step


@dataclass
class Account:
    steps: int = 0
    times: Series = field(default_factory=lambda: Series(sums))  # steps, and seconds by phase
    floors: Series = field(default_factory=lambda: Series(lowest))  # a step, and bytes after it
    memory: list[Row] = field(default_factory=list)  # seconds, live bytes, and those only held
    most_live: int = 0
    most_held: int = 0  # in the same readings
    peak: int = 0  # the most that was seen to be held, between those too
    base: int = 0  # live at the start, beside the tensors that a probe counts
    ceiling: int = 0
    limit_is_stated: bool = False
    on_gpu: bool = False
    probe: Probe | None = None  # the latest
    loading_share: float = 0.0  # of the time between phases
    loading_place: Place | None = None
    keeper: Place | None = None  # the line that keeps tensors in a container
    joins_graphs: Place | None = None
    sizes: list[tuple[str, tuple[int, ...], int]] = field(default_factory=list)  # of the layers
    failure: tuple[str, Moment] | None = None  # how memory ran out, and what held it

    def seconds_by_phase(self, rows: list[Row] | None = None) -> dict[str, float]:
        rows = self.times.rows if rows is None else rows
        found = {phase.name.lower(): sum(row[1 + phase] for row in rows) for phase in Phase}
        loading = self.loading_share * found["other"]
        return found | {"other": found["other"] - loading, "loading": loading}

    def growth(self) -> float:
        """Bytes a step, if the least that a step leaves has risen in each quarter of the run."""
        quarters: list[list[Row]] = [[] for _ in range(_PARTS)]
        for row in (rows := self.floors.rows):
            quarters[int(_PARTS * (row[0] - rows[0][0]) / (rows[-1][0] - rows[0][0] + 1))].append(
                row
            )
        if not all(quarters):
            return 0.0
        lows = [functools.reduce(lowest, each) for each in quarters]
        if any(b[1] - a[1] < _LEAST_GROWTH * (b[0] - a[0]) for a, b in itertools.pairwise(lows)):
            return 0.0
        return (lows[-1][1] - lows[0][1]) / (lows[-1][0] - lows[0][0])
