"""Stages that `torch.distributed.pipelining` runs: each has one backward pass per forward pass."""

import inspect
import math
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from snugfit.errors import InputError
from snugfit.nn.costs.timeline import Category, StepTimeline
from snugfit.nn.parallel.group import Group
from snugfit.nn.parallel.rows import silenced
from snugfit.nn.parallel.stage import Stage
from snugfit.nn.running.accumulation import UnevenError, Weigher
from snugfit.nn.tracing.substitutes import faked
from snugfit.nn.training.batches import count_rows, shapes_of, split
from snugfit.nn.training.processes import Passes
from snugfit.nn.training.training import Training
from snugfit.nn.training.trees import tensors_in

# Of a whole batch's activations at a cut: buffers for them and for their gradients, and those sent.
_COPIES_AT_THE_CUTS = 4


class _StageModule(nn.Module):
    """A stage as the schedule sees it. The micro-batches come in order."""

    def __init__(self, stage: Stage, *, is_first: bool, is_last: bool) -> None:
        super().__init__()
        self._stage, self._is_first, self._is_last = stage, is_first, is_last

    def begin(self, passes: Passes, parts: list[Any]) -> None:
        self._loss_of, self._parts, self._count = passes.loss_of, iter(parts), len(parts)
        self._weigher = Weigher(passes.rule) if parts[1:] else None
        self._is_mean = bool(parts[1:]) and passes.rule.is_mean
        self._weighted, self._total, self._expected, self._is_even = 0.0, 0.0, 0.0, True

    def forward(self, received: Tensor) -> Tensor:
        stage = self._stage
        stage.received = None if self._is_first else received
        try:
            loss = self._loss_of(next(self._parts))
            self._dtype = loss.dtype
            return self._weighed(loss) if self._is_last else stage.ends[-1].contiguous()
        finally:
            stage.received, stage.ends = None, []

    def end(self) -> tuple[float, float, Any] | None:
        """The batch's loss, the factor that its gradients lack, and its type. None if uneven."""
        del self._loss_of, self._parts
        total, expected = (self._total, self._expected) if self._is_mean else (1.0, 1.0)
        found = (self._weighted / total, expected / total) if total else (math.nan, 1.0)
        return (*found, self._dtype) if self._is_even else None

    def _weighed(self, loss: Tensor) -> Tensor:
        try:
            count = self._weigher.weight(loss) if self._weigher else 1.0
        except UnevenError:  # the other stages wait for the rest of the passes
            count, self._is_even = 0.0, False
        if not count:
            return silenced(loss)
        self._expected = (self._expected or count * self._count) if self._is_mean else 1.0
        self._total += count
        self._weighted += count * float(loss.detach())
        return loss * (count / self._expected)


class Pipeline(Group):
    is_pipeline = True
    training: Training

    def __init__(
        self,
        stage: Stage,
        shared: list[tuple[Any, tuple[int, ...]]],
        *,
        is_random: bool,
    ) -> None:
        """`shared` has the weights that several stages use, if this one does, and their ranks."""
        super().__init__()
        self._stage, self._rank = stage, dist.get_rank()
        self._module = _StageModule(
            stage, is_first=not self._rank, is_last=self._rank == self.size - 1
        )
        groups = {ranks: dist.new_group(ranks) for ranks in sorted({ranks for _, ranks in shared})}
        self._shared = {w: (ranks[0], groups[ranks]) for w, ranks in shared if w is not None}
        for weight, (first, group) in self._shared.items():
            dist.broadcast(weight.detach(), first, group)
        self._schedule: tuple[object, Any] = None, None
        self.words = f"This is stage {self._rank + 1} of {self.size}, with {stage}."
        self.words += " Its dropout masks are its own." * is_random

    def price(self, timeline: StepTimeline) -> None:
        trace, passes = timeline.trace, timeline.passes
        born, sizes = trace.storages["born"], trace.storages["size"]
        saved = sizes[
            (born < trace.backward_start) & (timeline.last_uses() >= trace.backward_start)
        ].sum()
        waiting = (passes if passes < self.size else self.size - self._rank) - 1
        timeline.hold(Category.ACTIVATIONS, 0, trace.end - 1, waiting * saved)
        timeline.hold_always(
            Category.WORKSPACE, _COPIES_AT_THE_CUTS * self._stage.row_bytes * timeline.workload.rows
        )
        timeline.seconds *= (
            1 + (self.size - 1) / passes
        )  # it waits as the pipeline fills and drains

    def make(self, passes: Passes) -> Tensor:
        require_same_batch(self, passes.batch)
        rows = count_rows(passes.batch)
        # With fewer parts than stages, each would hold all their activations at once.
        most = min(passes.most_rows, max(1, rows // self.size)) if passes.rule else rows
        each = max(k for k in range(1, most + 1) if rows % k == 0)
        parts = split(passes.batch, each)  # all alike, as the schedule needs
        schedule, nothing = self._schedule_for(parts), torch.empty(len(parts), 0)
        self._module.begin(passes, parts)
        schedule.step(*[nothing] * (not self._rank), target=nothing, return_outputs=False)
        if (found := self.gather(self._module.end())[-1]) is None:
            raise UnevenError("the terms of the loss have changed, or are out of proportion")
        for weight, (_, group) in self._shared.items():
            if weight.requires_grad:
                own = torch.zeros_like(weight) if weight.grad is None else weight.grad
                weight.grad = own.to_dense().contiguous()
                dist.all_reduce(weight.grad, group=group)
        passes.scale_gradients(found[1])
        return torch.tensor(found[0], dtype=found[2], device=self.training.device)

    def total_norm(self, gradients: dict[Tensor, Tensor]) -> Tensor:
        own = {
            w: g for w, g in gradients.items() if self._shared.get(w, [self._rank])[0] == self._rank
        }
        total = math.hypot(*self.gather(float(super().total_norm(own))))
        return torch.tensor(total, dtype=torch.float64)

    def _schedule_for(self, parts: list[Any]) -> Any:
        """Only the latest is kept, since it holds buffers for a whole batch."""
        if (key := (len(parts), shapes_of(parts[0]))) != self._schedule[0]:
            self._schedule, training = (None, None), self.training
            with faked(training, parts[0]) as (_, part):
                training.loss(part)
                outlines = [(tuple(each.shape), each.dtype) for each in self._stage.ends]
            ends = [torch.empty(s, dtype=d, device="meta", requires_grad=True) for s, d in outlines]
            taken, given = ends if self._rank else [torch.empty(1, 0), *ends]
            stage = PipelineStage(
                self._module, self._rank, self.size, training.device, taken, given
            )
            kind = Schedule1F1B if len(parts) >= self.size else ScheduleGPipe
            self._schedule = key, kind(stage, len(parts), lambda loss, _: loss, scale_grads=False)
        return self._schedule[1]


def require_recent_pytorch() -> None:
    """The schedules of 2.6 lack this argument, and hang on gloo."""
    if "return_outputs" not in inspect.signature(Schedule1F1B.step).parameters:
        raise InputError(
            f'parallel="pipeline" does not work with PyTorch {torch.__version__}. '
            'Upgrade it to 2.13, or use parallel="fsdp".'
        )


def require_same_batch(group: Group, batch: Any) -> None:
    digest = xxhash.xxh3_64()
    for tensor in tensors_in(batch):
        digest.update(tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    if len(set(group.gather((shapes_of(batch), digest.digest())))) > 1:
        raise InputError(
            "The stages of a pipeline were given different batches. Give each process the same: "
            "seed their loaders alike, and use no DistributedSampler."
        )
