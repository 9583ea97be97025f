"""What a technique states of itself, and a strategy: a set of techniques for one step."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from snugfit.nn.costs.model import Prediction
from snugfit.nn.costs.timeline import StepTimeline
from snugfit.nn.costs.workload import Workload
from snugfit.nn.running.execution import Execution
from snugfit.nn.running.trial import Trial
from snugfit.nn.tracing.trace import OUTSIDE

_NAMED_BLOCKS = 3


@dataclass(frozen=True)
class Technique:
    """A class is a way to save memory, and an instance is one setting of it."""

    name: ClassVar[str]  # to begin a sentence
    errors: ClassVar[tuple[type[Exception], ...]] = ()  # by which it says that it has failed
    only_moves_data: ClassVar[bool] = False  # so a trial's plain step may use it
    acts_on_passes: ClassVar[bool] = True  # or else only on the update, which no trial makes
    is_lasting: ClassVar[bool] = False  # later strategies keep it, as undoing it would cost more
    splits_batch: ClassVar[bool] = False
    rewrites_pass: ClassVar[bool] = False  # it then has the method of a `Rewrite`

    @classmethod
    def obstacle(cls, workload: Workload) -> str | None:
        """Why it would change this step's update, or cannot be applied."""
        return None

    @classmethod
    def options(cls, workload: Workload) -> Sequence[Self]:
        """The settings that could help. The last saves the most."""
        return [cls()]

    @classmethod
    def check(cls, trial: Trial, techniques: Sequence["Technique"]) -> object:
        """Passes of its own under these, before gradients are compared. Returns its evidence."""
        return None

    @property
    def most_rows(self) -> int:
        """In one pass."""
        return sys.maxsize

    def for_trial(self, workload: Workload) -> Self:
        """The setting that a trial uses, to stand for all the others."""
        return self.options(workload)[-1]

    def suits(self, strategy: "Strategy", workload: Workload) -> bool:
        """Whether the strategy has the other techniques that this one needs."""
        return True

    def joined(self, other: Self) -> Self:
        """The setting that saves what either does."""
        return self

    def price(self, timeline: StepTimeline) -> None:
        """Enter what it saves, holds and costs."""

    def apply(self, execution: Execution) -> None:
        raise NotImplementedError

    def describe(self, workload: Workload, evidence: Any) -> Iterable[str]:
        raise NotImplementedError


@dataclass(frozen=True)
class BlockTechnique(Technique):
    """One that is chosen block by block."""

    blocks: frozenset[int] = frozenset()  # by their place

    @classmethod
    def prices(cls, workload: Workload, prediction: Prediction) -> dict[int, float]:
        """Seconds for each byte that a block would save. Of equal ones, the first is the best."""
        raise NotImplementedError

    @classmethod
    def beside(cls, chosen: Mapping[Any, set[int]]) -> Self:
        """On its own blocks among those `chosen` for each technique."""
        return cls(frozenset(chosen[cls]))

    def joined(self, other: Self) -> Self:
        return replace(self, blocks=self.blocks | other.blocks)

    def names(self, workload: Workload) -> str:
        blocks = workload.training.blocks
        names = [
            f"model[{name}]" if name.isdigit() else name
            for place, name in enumerate(blocks)
            if place in self.blocks
        ]
        inside = in_a_phrase(names, f"{len(names)} of {len(blocks)} blocks")
        outside = ["all outside the blocks"] * (OUTSIDE in self.blocks)
        return ", and ".join([inside] * bool(names) + outside)


def in_a_phrase(names: list[str], count: str) -> str:
    is_short = len(names) <= _NAMED_BLOCKS
    return ", ".join(names) if is_short else f"{count}, from {names[0]} to {names[-1]}"


Kind = type[Technique]


@dataclass(frozen=True)
class Strategy:
    """With at most one setting of each technique. With none it is the plain step."""

    techniques: frozenset[Technique] = frozenset()

    @property
    def kinds(self) -> set[Kind]:
        return set(map(type, self.techniques))

    @property
    def rewrites(self) -> frozenset[Any]:
        return frozenset(each for each in self.techniques if each.rewrites_pass)

    @property
    def lasting(self) -> "Strategy":
        """What later strategies have to keep of it."""
        return self.only(each for each in self.kinds if each.is_lasting)

    def rows(self, whole: int) -> int:
        """In a micro-batch, at most."""
        return min([whole, *(each.most_rows for each in self.techniques)])

    def joined(self, *others: Technique) -> "Strategy":
        found = {type(each): each for each in self.techniques}
        for each in others:
            found[type(each)] = each.joined(found.get(type(each), each))
        return Strategy(frozenset(found.values()))

    def only(self, kinds: Iterable[Kind]) -> "Strategy":
        kinds = set(kinds)
        return Strategy(frozenset(each for each in self.techniques if type(each) in kinds))
