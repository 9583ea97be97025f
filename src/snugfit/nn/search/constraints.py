"""What the search is given beside the traces: a budget, and what trials and steps have shown."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from snugfit.nn.costs.model import Prediction
from snugfit.nn.costs.workload import Workload
from snugfit.nn.techniques.registry import TECHNIQUES
from snugfit.nn.techniques.strategy import Kind, Strategy

_HEADROOM, _HEADROOM_IF_REAL = 1.02, 1.12  # a trace of real rows is scaled from a few


class StepBudget(NamedTuple):
    """In bytes."""

    ceiling: int
    held: int  # now
    base: int  # that a step will hold beside the tensors of a prediction
    spare: int  # that must stay free, though the process is not expected to take it
    offloadable: float  # what the slower tier has room for
    saved: int = 0  # of the base: what earlier calls keep for the backward pass
    repeats: int = 1  # calls like this one, whose activations are to stay on the device together

    def limit_for(self, prediction: Prediction) -> int:
        headroom = _HEADROOM_IF_REAL if prediction.trace.is_real else _HEADROOM
        return self.base + self.spare + int(headroom * prediction.worst)

    def lacks(self, prediction: Prediction) -> float:
        """By how much the step would pass the ceiling."""
        others = self.repeats > 1 and (self.repeats - 1) * prediction.saved_bytes - self.saved
        needed = self.limit_for(prediction) + max(0, others) * prediction.growth
        return max(self.held, needed) - self.ceiling

    def fits(self, prediction: Prediction) -> bool:
        return self.lacks(prediction) <= 0

    def can_offload(self, prediction: Prediction) -> bool:
        return prediction.offloaded_bytes <= max(0, self.offloadable)


class Verdict(NamedTuple):
    """Of one trial."""

    evidence: dict[Kind, Any]  # of each technique that has passed
    dropped: dict[Kind, str]


@dataclass(frozen=True)
class Findings:
    # A proof holds for one graph, so the evidence is kept by the techniques that rewrite that.
    proven: Mapping[frozenset[Any], Mapping[Kind, Any]] = field(default_factory=dict)
    dropped: Mapping[Kind, str] = field(default_factory=dict)  # and why
    required: Strategy = field(default_factory=Strategy)  # by earlier steps, or by other processes
    calls: Counter[str] = field(default_factory=Counter)  # of steps that a new trial was made for
    unseen_bytes: int = 0  # that a step took beyond its prediction

    def evidence(self, strategy: Strategy) -> Mapping[Kind, Any]:
        return self.proven.get(strategy.rewrites, {})

    def unproven(self, strategy: Strategy) -> set[Kind]:
        return {each for each in strategy.kinds if each.acts_on_passes} - {*self.evidence(strategy)}

    def adding(self, verdict: Verdict, strategy: Strategy) -> "Findings":
        evidence = {strategy.rewrites: {**self.evidence(strategy), **verdict.evidence}}
        return replace(self, proven={**self.proven, **evidence}).dropping(verdict.dropped)

    def dropping(self, reasons: Mapping[Kind, str]) -> "Findings":
        kept = self.required.only(self.required.kinds - reasons.keys())
        return replace(self, dropped={**reasons, **self.dropped}, required=kept)

    def requiring(self, strategy: Strategy) -> "Findings":
        allowed = strategy.only(strategy.kinds - self.dropped.keys())
        return replace(self, required=self.required.joined(*allowed.techniques))

    def allow(self, strategy: Strategy) -> bool:
        has_all = strategy.joined(*self.required.techniques) == strategy
        return has_all and strategy.kinds.isdisjoint(self.dropped)


def static_obstacles(workload: Workload) -> dict[Kind, str]:
    return {kind: reason for kind in TECHNIQUES if (reason := kind.obstacle(workload))}
