"""Running a step under one strategy after another. The passes and the update are separate calls."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit.nn import internals
from snugfit.nn.costs.workload import Workload
from snugfit.nn.devices.device import Device
from snugfit.nn.devices.tier import SLICE_BYTES
from snugfit.nn.running.accumulation import accumulate
from snugfit.nn.running.execution import Applied, Evidence, Execution, entered
from snugfit.nn.running.fusion import Fusion
from snugfit.nn.running.lazy_logits import Logits
from snugfit.nn.running.loss_scaling import LossScale
from snugfit.nn.running.placement import Placement
from snugfit.nn.running.stashes import Stashes
from snugfit.nn.tracing.trace import Trace
from snugfit.nn.training.training import Training
from snugfit.nn.training.trees import tensors_in

_SLICES_AT_ONCE = 6


class Runner:
    """It owns what outlasts a strategy: the placement, the compiled blocks and the loss scale."""

    execution: Execution

    def __init__(self, training: Training, device: Device, stashes: Stashes | None = None) -> None:
        self.training, self.device = training, device
        self._fusion, self._placement = Fusion(training), Placement(training, device)
        self._scale = LossScale() if training.precision == "float16" else None
        self.stashes, self.logits = stashes or Stashes(device), Logits()
        self._settled: tuple[object, ...] = ()
        self.has_changed_weights = False  # since `begin_step`

    def settle(
        self, workload: Workload, trace: Trace, techniques: Sequence[Applied], evidence: Evidence
    ) -> Execution:
        """Make ready for steps with these techniques, which come in the order of applying."""
        if (key := (trace, *techniques)) != self._settled:
            self._unsettle()
            execution = Execution(workload, trace, self.stashes, self.logits, evidence)
            self.execution = execution
            for each in techniques:
                each.apply(execution)
            execution.claims += [self.stashes.keep] * bool(self.training.hosting)
            self._placement.arrange(execution.offloaded_weights, execution.offloaded_state)
            self._settled = key
        return self.execution

    def begin_step(self) -> None:
        self.has_changed_weights = False

    def backward(self, batch: Any) -> Tensor:
        """From clean gradients to the batch's."""
        training, factor = self.training, self._scale.factor if self._scale else 1

        def backward(loss: Tensor) -> None:
            (loss if factor == 1 else loss * factor).backward()

        self.execution.gradients.clear()
        with (
            self._noting_hooks_that_update(),
            self._fusion.applied(),
            self.execution.passes(batch, backward) as passes,
        ):
            if training.group.size == 1:
                return accumulate(passes, self.execution.known_calls)
            loss = training.group.make(passes)
        for failure in filter(None, training.group.gather(self.execution.failure)):
            raise failure
        return loss

    def update(self) -> None:
        gradients, most = self.execution.gradients, self.training.max_grad_norm
        if self._scale:
            gradients.scale(1 / self._scale.factor)
        norm = gradients.norm() if most or self._scale else None
        overflowed = bool(self._scale and norm is not None and not norm.isfinite())
        if most and norm is not None:
            gradients.clip(most, norm)
        if not overflowed:
            self.reserve()
            with self._noting_changes():
                self.update_slices()
                self.training.optimizer.step()  # schedulers and hooks wait for this in any case
        self._scale = self._scale and self._scale.after(overflowed=overflowed)

    def update_slices(self) -> None:
        """If the update is sliced, use up the gradients, which leaves the optimizer nothing."""
        execution = self.execution
        self.logits.keep_weights(self.stashes.copy)
        if execution.offloaded_weights:
            self.device.synchronize()  # the host is about to change what the device reads
        with self.between_passes() if execution.update_weight else nullcontext():
            for weight, group in self.training.param_groups().items():
                if execution.update_weight and (gradient := execution.gradients.take(weight)):
                    execution.update_weight(weight, group, gradient)
        if execution.offloaded_state:
            self.device.synchronize()

    def between_passes(self) -> AbstractContextManager[None]:
        """For the update, and for a call without gradients that the loss makes."""
        return entered(self.execution.between_passes if self._settled else ())

    def clear_gradients(self) -> None:
        """Those of another's loop are its own."""
        if not self.training.hosting:
            with self.training.group.running():
                self.execution.gradients.clear()

    def stored_gradients(self) -> list[Tensor]:
        return self.execution.gradients.buffers if self._settled else []

    def close(self, room: float, *, keeps_state: bool = False) -> None:
        """What is offloaded comes back, as far as the device has `room`."""
        self._unsettle()
        self._placement.close(room, keeps_state=keeps_state)
        self.device.tier.close()

    def _unsettle(self) -> None:
        self._settled = ()
        if hasattr(self, "execution"):
            self.execution.lasting.close()

    def reserve(self) -> None:
        """Run out of memory before the update, if it would: no weight has changed yet."""
        execution, state = self.execution, self.training.optimizer.state
        use, sizes = execution.workload.optimizer, execution.workload.sizes
        weights = self.training.weights()
        graded = {weight for weight, _ in execution.gradients}
        is_here = use.updated & [w in graded and w.device == self.device.place for w in weights]
        is_new = is_here & [not state.get(weight) for weight in weights]
        is_away = np.array([weight in execution.offloaded_state for weight in weights])
        if new_bytes := int(use.state[is_new & is_away].sum()):
            self.device.tier.reserve(new_bytes)
        temporaries = use.temporaries(sizes[is_here])
        if execution.update_weight:
            temporaries = np.sort(sizes[is_here])[-1:].clip(max=SLICE_BYTES).repeat(_SLICES_AT_ONCE)
        self.device.reserve(filter(None, [*use.state[is_new & ~is_away], *temporaries]))

    @contextmanager
    def _noting_changes(self) -> Iterator[None]:
        """An update that fails while it makes its first state leaves none of that."""
        optimizer = self.training.optimizer
        stateless = [each for each in self.training.param_groups() if not optimizer.state.get(each)]
        # Other optimizers, and fused ones, change a tensor without raising its version.
        can_tell = type(optimizer).__module__.startswith("torch.optim") and not (
            self.execution.update_weight or any(g.get("fused") for g in optimizer.param_groups)
        )
        watched = (
            tensors_in([self.training.weights(), *optimizer.state.values()]) if can_tell else []
        )
        versions, self.has_changed_weights = list(map(internals.version, watched)), True
        try:
            yield
        except BaseException:
            if can_tell and versions == list(map(internals.version, watched)):
                self.has_changed_weights = False
                for weight in stateless:
                    optimizer.state.pop(weight, None)
            raise

    @contextmanager
    def _noting_hooks_that_update(self) -> Iterator[None]:
        hooked = filter(internals.post_accumulate_hooks, self.training.weights())
        sums = {weight: weight.detach().sum() for weight in hooked}
        try:
            yield
        except BaseException:
            unchanged = (torch.equal(each.detach().sum(), sums[each]) for each in sums)
            self.has_changed_weights = not all(unchanged)
            raise
