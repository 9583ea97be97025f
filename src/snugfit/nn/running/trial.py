"""Passes on a small batch that leave no mark, and a comparison of their gradients."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit.nn import internals
from snugfit.nn.costs.workload import Workload
from snugfit.nn.devices.tier import Tier, slices_of
from snugfit.nn.running.accumulation import accumulate
from snugfit.nn.running.execution import Applied, Evidence
from snugfit.nn.running.fixed_draws import fixed_draws
from snugfit.nn.running.gradients import Gradient
from snugfit.nn.running.runner import Runner
from snugfit.nn.running.saved_tensors import Unpack
from snugfit.nn.tracing.trace import Trace
from snugfit.nn.tracing.writes import WriteLog
from snugfit.nn.training.graph import gradients_set_aside, leaves_of
from snugfit.nn.training.processes import Passes
from snugfit.nn.training.snapshot import Snapshot, preserved

_PROJECTIONS = 8  # on each side of a gradient
# Each part but the first has its loss scaled up, and its gradients down again. That is exact for a
# true derivative, and shows a backward pass that clips.
_PART_FACTOR = 2.0**10
_FLOAT16_FACTOR = 2.0**6


class Outcome(NamedTuple):
    loss: float
    gradients: dict[str, tuple[Tensor, float]]  # by weight: random projections, and the norm

    @property
    def norm(self) -> float:
        return math.hypot(*(norm for _, norm in self.gradients.values()))

    @property
    def says_little(self) -> bool:
        return not (math.isfinite(self.loss) and 0 < self.norm < math.inf)

    def difference(self, other: "Outcome", eps: float) -> str | None:
        """In words, if `other` is further off than rounding to `eps` explains."""
        if not math.isclose(self.loss, other.loss, rel_tol=max(1e-5, 4 * eps), abs_tol=1e-7):
            return f"the loss became {other.loss:.7g} in place of {self.loss:.7g}"
        for name in self.gradients.keys() ^ other.gradients.keys():
            return f"{name} got a gradient in only one of the steps"
        # Rounding flips a share of about `eps` of the ReLUs, and that moves a gradient by its root.
        share, floor = min(20 * eps**0.5, 0.1), max(eps, 1e-5) * self.norm
        for name, (ours, norm) in self.gradients.items():
            error = float((ours - other.gradients[name][0]).norm()) / _PROJECTIONS
            if not error <= share * norm + floor:
                return f"the gradient of {name} was off by {error / (norm or floor):.0%}"
        return None


class Trial:
    """Its passes are held to `limit`. Those that a technique rewrites have the trace `rewritten`.

    With `fixes_draws`, dropout and the like draw nothing, so that parts of the batch can be
    compared with the whole.
    """

    def __init__(
        self,
        runner: Runner,
        workload: Workload,
        rewritten: Trace,
        batch: Any,
        limit: int,
        *,
        fixes_draws: bool,
    ) -> None:
        self._runner, self.workload, self.training = runner, workload, runner.training
        self.batch, self._rewritten = batch, rewritten
        self._limit, self._fixes_draws, self.draws = limit, fixes_draws, Counter[str]()

    def outcome(self, techniques: Sequence[Applied], evidence: Evidence) -> Outcome:
        names = {weight: f"weight {k}" for k, weight in enumerate(self.training.weights())}
        names |= {weight: name for name, weight in self.training.model.named_parameters()}
        is_narrow = self.workload.trace.eps == torch.finfo(torch.float16).eps
        factors = [_FLOAT16_FACTOR if self.training.precision == "float16" else 1.0]
        made = 0

        def backward(loss: Tensor) -> None:
            nonlocal made
            if (made := made + 1) == 2 and not is_narrow:
                passes.scale_gradients(_PART_FACTOR)
                factors.append(_PART_FACTOR)
            self.backward(loss * factors[-1])

        with self.passes(techniques, evidence, backward) as (passes, _):
            loss = float(accumulate(passes))
            if failure := self._runner.execution.failure:
                raise failure
            passes.scale_gradients(1 / factors[-1])
            gradients, tier = self._runner.execution.gradients, self._runner.device.tier
            self._runner.device.synchronize()
            with internals.as_plain_tensors():
                found = {names[w]: _projected(g, tier) for w, g in gradients}
        return Outcome(loss, found)

    def backward(self, loss: Tensor) -> None:
        weights, leaves = set(self.training.weights()), leaves_of(loss)
        if not self.training.hosting:
            with gradients_set_aside(leaves - weights):
                loss.backward()
            return
        # The loop's DistributedDataParallel would take a backward pass for one of its own.
        with internals.as_plain_tensors():
            found = torch.autograd.grad(loss, ordered := list(leaves), allow_unused=True)
            for leaf, gradient in zip(ordered, found, strict=True):
                leaf.grad = gradient if leaf in weights else leaf.grad

    @contextmanager
    def passes(
        self,
        techniques: Sequence[Applied],
        evidence: Evidence,
        backward: Callable[[Tensor], None],
        *,
        keeps_activations: bool = True,
    ) -> Iterator[tuple[Passes, Snapshot]]:
        """Whatever the block does to the user's state is undone after it.

        Unless it `keeps_activations`, no backward pass can follow.
        """
        training, device = self.training, self._runner.device
        with device.enforced(self._limit), training.group.running(), ExitStack() as stack:
            is_rewritten = any(each.rewrites_pass for each in techniques)
            trace = self._rewritten if is_rewritten else self.workload.trace
            execution = self._runner.settle(self.workload, trace, techniques, evidence)
            changed = self.workload.changed_tensors()
            before = stack.enter_context(preserved(device.place, training.roots, changed))
            stack.enter_context(gradients_set_aside(training.weights()))
            stack.callback(execution.gradients.clear)
            log = stack.enter_context(WriteLog().undone())
            execution.known_calls, execution.peak = None, self._limit - device.hardware.margin
            execution.around_replay.append(self._without_chance)
            stack.callback(execution.around_replay.clear)
            if not keeps_activations:
                execution.claims.insert(0, _only_numbers)
                stack.callback(execution.claims.remove, _only_numbers)
            passes = stack.enter_context(execution.passes(self.batch, backward))

            def loss_of(part: Any) -> Tensor:
                # FSDP2 writes to memory that it then frees.
                with nullcontext() if training.group.is_sharded else log, self._without_chance():
                    return passes.loss_of(part)

            yield passes._replace(loss_of=loss_of), before

    def _without_chance(self) -> AbstractContextManager[None]:
        return fixed_draws(self.draws) if self._fixes_draws else nullcontext()


def _only_numbers(tensor: Tensor) -> Unpack:
    """A loss's counts can then still be read from its graph."""
    return (tensor.detach() if tensor.numel() == 1 else torch.empty(0)).detach


def _projected(gradient: Gradient, tier: Tier) -> tuple[Tensor, float]:
    """Uᵀ G V for fixed Gaussian U and V, and the norm of G. Keeping G itself might not fit."""
    values = internals.local_shard(gradient.values)
    if values.is_sparse:
        values = values.coalesce().values()
    values = torch.atleast_1d(torch.view_as_real(values) if values.is_complex() else values)
    dtype, generator = torch.promote_types(values.dtype, torch.float32), torch.Generator()
    left, right = (
        torch.randn(size, _PROJECTIONS, generator=generator, dtype=dtype).to(values.device)
        for size in (len(values), math.prod(values.shape[1:]))
    )
    total, square = left.new_zeros(_PROJECTIONS, _PROJECTIONS), 0.0
    for part in slices_of(values):
        rows = values[part].reshape(-1, len(right)).to(dtype)
        total += left[part].T @ (rows @ right)
        square += float(rows.norm()) ** 2
        tier.release(values[part])
    return gradient.factor * total.cpu(), abs(gradient.factor) * square**0.5
