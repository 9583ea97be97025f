"""What a step would take on a machine that is not this one."""

import bisect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from snugfit.memory.limits import MB
from snugfit.nn.batches import batch_bytes
from snugfit.nn.estimation import Estimate, estimate_from
from snugfit.nn.explanation import explain, refusal
from snugfit.nn.forecast import Forecast, forecast
from snugfit.nn.freedom import Freedom
from snugfit.nn.integrations.hugging_face import without_decoding_cache
from snugfit.nn.mix import Mix
from snugfit.nn.planner import Planner
from snugfit.nn.search import Search
from snugfit.nn.techniques.micro_batches import Rule
from snugfit.nn.traces import Traces
from snugfit.nn.training import Training

_HELD_BESIDE = {"cpu": 400 * MB, "cuda": 600 * MB}  # Python and its imports; the driver's context
_MOST_ROWS = 2**20


class Outlook(NamedTuple):
    estimate: Estimate
    fits: bool
    peak: int  # under the plan, or the least limit if there is none
    plan: str
    largest_plain_batch: int
    largest_unsplit_batch: int


@dataclass(frozen=True)
class _Elsewhere:
    device_type: str
    ceiling: int

    def held(self) -> int:
        return _HELD_BESIDE[self.device_type]

    peak = held

    def share_of(self, tensors: Iterable[Tensor]) -> int:
        return 0

    def slow_bytes(self) -> float:
        return math.inf


def outlook(training: Training, batch: Any, device_type: str, ceiling: int) -> Outlook:
    """The model has no weights to run a proof with, so a split is taken to be safe."""
    rule = Rule(is_mean=True, form=None)
    planner = Planner(training, _Elsewhere(device_type, ceiling), lambda *_: rule, rule)
    with without_decoding_cache(training.model):
        traces = Traces(training, batch, device_type, lambda: None)
        decision = planner.decide(batch, traces)
        room, unsplit = (
            planner.room_beside(decision.base, traces),
            Freedom.of(training, traces, math.inf),
        )
        unsplit.forbid_splits("the question is how far the rest go")

        row = batch_bytes(batch) / traces.setting.rows

        def plain(rows: int) -> Forecast:
            return forecast(traces.for_rows(rows).setting, traces.whole.scaled(rows), Mix(rows))

        def smallest(rows: int) -> Forecast:
            return Search(traces.for_rows(rows), unsplit).smallest()

        def largest(step: Callable[[int], Forecast]) -> int:
            return bisect.bisect(
                range(1, _MOST_ROWS), False, key=lambda n: step(n).worst + n * row > room
            )

        batches = largest(plain), largest(smallest)
    words = (refusal if decision.needed else explain)(decision, training, ceiling)
    estimate, peak = estimate_from(traces, training, batch), decision.needed or decision.peak
    return Outlook(estimate, not decision.needed, peak, str(words), batches[0], max(batches))
