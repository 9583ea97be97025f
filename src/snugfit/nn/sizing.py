"""What a step would take on a machine that is not this one."""

import bisect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from snugfit.memory.limits import MB
from snugfit.nn.costs.model import Prediction, predict
from snugfit.nn.costs.workload import Workload
from snugfit.nn.estimation import Estimate, estimate_of
from snugfit.nn.search.constraints import Findings, StepBudget, static_obstacles
from snugfit.nn.search.explanation import explain, refusal
from snugfit.nn.search.search import Search, decide
from snugfit.nn.techniques.registry import TECHNIQUES
from snugfit.nn.tracing.tracer import Tracer
from snugfit.nn.training.batches import batch_bytes
from snugfit.nn.training.training import Training

# Python and its imports, or the driver's context and cuBLAS's workspaces.
_HELD_BESIDE = {"cpu": 400 * MB, "cuda": 660 * MB}
_MOST_ROWS = 2**20


class Sizing(NamedTuple):
    estimate: Estimate
    fits: bool
    peak: int  # under the plan, or the least limit if there is none
    plan: str
    largest_plain_batch: int
    largest_unsplit_batch: int


def size_step(training: Training, batch: Any, device_type: str, ceiling: int) -> Sizing:
    """The model has no weights to run a trial with, so every technique is taken to pass it."""
    workload = Workload.of(tracer := Tracer(training, batch, device_type))
    held, hardware, row = (
        _HELD_BESIDE[device_type],
        workload.hardware,
        batch_bytes(batch) / workload.rows,
    )
    spare = hardware.margin + 2 * batch_bytes(batch)
    budget = StepBudget(ceiling, held, held + hardware.runtime_bytes, spare, math.inf)
    findings = Findings(dropped=static_obstacles(workload))
    decision = decide(tracer, workload, findings, lambda: budget)
    unsplit = findings.dropping({each: "" for each in TECHNIQUES if each.splits_batch})

    def largest(step: Callable[[Workload], Prediction]) -> int:
        def overflows(rows: int) -> bool:
            prediction = step(workload._replace(trace=tracer.whole.scaled(rows)))
            return budget.limit_for(prediction) + rows * row > ceiling

        return bisect.bisect(range(1, _MOST_ROWS), False, key=overflows)

    plain = largest(lambda each: predict(each, each.trace))
    smallest = largest(lambda each: Search(tracer, each, unsplit, budget).smallest()[1])
    words = (
        refusal(decision, ceiling, "memory limit")
        if decision.needed
        else explain(decision, ceiling)
    )
    estimate, peak = estimate_of(workload, batch), decision.needed or decision.peak
    return Sizing(estimate, not decision.needed, peak, str(words), plain, max(plain, smallest))
