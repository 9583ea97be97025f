"""What the planner has chosen for one shape of batch."""

from typing import NamedTuple

from snugfit.nn.forecast import Forecast
from snugfit.nn.mix import Mix
from snugfit.nn.techniques.micro_batches import Rule
from snugfit.nn.tracing.trace import Trace


class Decision(NamedTuple):
    chosen: Forecast
    plain: Forecast
    base: int  # held beside the step's tensors
    held: int  # when it was made
    head: str | None  # the layer that runs in chunks
    rule: Rule | None  # if the batch is split
    obstacles: dict[str, str]  # to techniques
    is_measured: bool  # on real rows
    needed: int | None  # a limit that would do, if `chosen` does not fit

    @property
    def mix(self) -> Mix:
        return self.chosen.mix

    @property
    def is_plain(self) -> bool:
        return self.chosen is self.plain

    @property
    def trace(self) -> Trace:
        return self.chosen.ledger.trace

    @property
    def peak(self) -> int:
        return max(self.held, self.base + int(self.chosen.likely))
