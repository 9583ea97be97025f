"""Tiling: a module runs on a few rows or tokens at a time, inside one forward and backward pass.

It saves the module's activations and its temporaries, and costs its forward pass. The loss is taken
once, on the whole batch, so it may couple rows. To tile an encoder is to cache its gradients.
"""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

from snugfit.nn.costs.tiles import tiled
from snugfit.nn.costs.timeline import StepTimeline
from snugfit.nn.costs.workload import Workload
from snugfit.nn.running.execution import Execution
from snugfit.nn.running.tiles import TileLayout, TilingError, by_rows, by_tokens
from snugfit.nn.running.trial import Trial
from snugfit.nn.techniques.strategy import Strategy, Technique, in_a_phrase
from snugfit.nn.tracing.trace import Region, Trace
from snugfit.nn.training.batches import split
from snugfit.nn.training.blocks import wrapped_forward

_LEAST_TOKENS = 128  # fewer would spend the time on reading weights


@dataclass(frozen=True)
class _Tiling(Technique):
    errors, splits_batch = (TilingError,), True
    unit: ClassVar[str] = "rows"
    parts: int = 2
    modules: frozenset[str] = frozenset()

    @classmethod
    def obstacle(cls, workload: Workload) -> str | None:
        training, trace = workload.training, workload.trace
        reasons = [
            training.has_gradient_hooks() and "a hook on a gradient would see each tile's",
            trace.is_random and training.same_masks and "tiles would draw other dropout masks",
        ]
        found = next((each for each in reasons if isinstance(each, str)), None)
        return found if cls.options(workload) else None

    @classmethod
    def options(cls, workload: Workload) -> list[Self]:
        training, trace = workload.training, workload.trace
        is_divided = training.group.is_sharded or training.group.is_pipeline
        if is_divided or training.compile or trace.sparse_bytes_per_row:
            return []
        if not (modules := cls._modules(trace, tuple(training.blocks))):
            return []
        longest = max(length for _, length in cls(modules=modules).regions(trace))
        return [cls(parts, modules) for parts in cls._counts(round(longest))]

    @classmethod
    def check(cls, trial: Trial, techniques: Sequence[Technique]) -> TileLayout:
        """Which of the modules' arguments have rows, and what a tile calls."""
        layout = TileLayout(set(), set(), Counter(), is_proven=False)
        own = [each.for_trial(trial.workload) for each in cls.options(trial.workload)[:1]]
        if not own:
            raise TilingError("the trial's rows have nothing to tile")
        draws = []
        for used in [own, []][: 1 + trial.workload.trace.is_random]:
            trial.draws.clear()
            given = [*techniques, *used], {cls: layout}, trial.backward
            with trial.passes(*given, keeps_activations=False) as (passes, _):
                passes.loss_of(split(trial.batch, trial.workload.rows)[0])
            draws.append(trial.draws["values"])
        if len(set(draws)) > 1:
            raise TilingError("a random draw is for the whole batch, and not for each row")
        if layout.whole & layout.sliced:
            raise TilingError("an argument that has rows looks like one that has none")
        return layout._replace(is_proven=True)

    def regions(self, trace: Trace) -> list[tuple[Region, float]]:
        """With the rows or the tokens of each."""
        own = (each for each in trace.regions if each.module in self.modules)
        return [(each, getattr(each, self.unit) * trace.rows) for each in own]

    def for_trial(self, workload: Workload) -> Self:
        return replace(self, parts=2)

    def suits(self, strategy: Strategy, workload: Workload) -> bool:
        return strategy.rows(workload.rows) == workload.rows

    def joined(self, other: Self) -> Self:
        return replace(self, parts=max(self.parts, other.parts))

    def price(self, timeline: StepTimeline) -> None:
        timeline.rewrite(trace := _tiled(timeline.trace, self))
        spans = (x for each, _ in self.regions(trace) for x in (each.forward, each.backward) if x)
        operators = 2 * self.parts * sum(last - first for first, last in spans)
        timeline.operator_count += operators
        timeline.spend_each_pass(operators * timeline.hardware.operator_seconds)

    def apply(self, execution: Execution) -> None:
        execution.around_step.append(partial(self._wrapped, execution))

    def describe(self, workload: Workload, evidence: Any) -> Iterator[str]:
        names = [name or "the model" for name in workload.trace.modules if name in self.modules]
        yield f"{in_a_phrase(names, f'{len(names)} modules')} in {self.parts} tiles of {self.unit}"
        if workload.trace.is_random:
            yield "dropout masks differ, and are equal only in distribution"

    @classmethod
    def _counts(cls, length: int) -> list[int]:
        return [2**power for power in range(1, (length - 1).bit_length() + 1)]

    @classmethod
    def _admits(cls, name: str, blocks: tuple[str, ...]) -> bool:
        return True

    @classmethod
    @functools.lru_cache(8)
    def _modules(cls, trace: Trace, blocks: tuple[str, ...]) -> frozenset[str]:
        """The outermost of those whose every call can be tiled, and holds more than its result."""
        born, died, sizes = (trace.storages[name] for name in ("born", "died", "size"))
        verdicts: dict[str, bool] = {}
        for each in trace.regions:
            is_made = (each.forward[0] <= born) & (born <= each.forward[1])
            is_inner = is_made & (died <= each.forward[1]) & ~trace.storages["fixed"]
            gains = sizes[is_inner].sum() > 2 * sizes[is_made & (died > each.forward[1])].sum()
            is_fit = gains and getattr(each, cls.unit) > 0 and cls._admits(each.module, blocks)
            verdicts[each.module] = verdicts.get(each.module, True) and is_fit
        found = [each for each in trace.regions if verdicts[each.module]]
        return frozenset(each.module for each in found) - {
            inner.module
            for inner in found
            for outer in found
            if _is_within(inner, outer) and inner.module != outer.module
        }

    @contextmanager
    def _wrapped(self, execution: Execution) -> Iterator[None]:
        run, layout = by_rows if self.unit == "rows" else by_tokens, execution.evidence[type(self)]
        with ExitStack() as stack:
            for name in self.modules:
                module = execution.training.model.get_submodule(name)
                wrapper = partial(run, execution, layout, self.parts, name)
                stack.enter_context(wrapped_forward(module, wrapper))
            yield


class CachedGradients(_Tiling):
    name = "Cached gradients"

    @classmethod
    def _admits(cls, name: str, blocks: tuple[str, ...]) -> bool:
        return not name or any(each.startswith(f"{name}.") for each in blocks)

    def describe(self, workload: Workload, evidence: Any) -> Iterator[str]:
        first, *rest = super().describe(workload, evidence)
        yield from (f"cached gradients: {first}", *rest)


class RowTiling(_Tiling):
    name = "Blocks in tiles of rows"

    @classmethod
    def _admits(cls, name: str, blocks: tuple[str, ...]) -> bool:
        return name in blocks


class TokenTiling(_Tiling):
    name, unit = "Tiles of tokens", "tokens"

    def for_trial(self, workload: Workload) -> Self:
        return replace(self, parts=7)  # so that a tile ends within a row

    @classmethod
    def _counts(cls, length: int) -> list[int]:
        return [4, *(parts for parts in (16, 64, 256) if length >= parts * _LEAST_TOKENS)]


@functools.lru_cache(32)
def _tiled(trace: Trace, technique: _Tiling) -> Trace:
    return tiled(trace, technique.regions(trace), technique.parts)


def _is_within(inner: Region, outer: Region) -> bool:
    if inner.forward == outer.forward:
        return len(inner.module) > len(outer.module)
    return outer.forward[0] <= inner.forward[0] and inner.forward[1] <= outer.forward[1]
