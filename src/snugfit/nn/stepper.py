"""Running a step under a decision. The backward phase and the update are separate calls."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from snugfit.memory.heap import Heap
from snugfit.nn.batches import count_rows, split
from snugfit.nn.blocks import wrapped_forward
from snugfit.nn.decision import Decision
from snugfit.nn.integrations.hugging_face import without_decoding_cache
from snugfit.nn.mix import OUTSIDE, Mix, Streamed, Update
from snugfit.nn.preserving import attributes_preserved, generators_preserved
from snugfit.nn.team import Passes
from snugfit.nn.techniques import allocator
from snugfit.nn.techniques.activation_offload import Offload
from snugfit.nn.techniques.checkpointing import Checkpoint
from snugfit.nn.techniques.fusion import Fusion
from snugfit.nn.techniques.lazy_logits import lazy_output
from snugfit.nn.techniques.loss_scaling import LossScaling
from snugfit.nn.techniques.micro_batches import Rule, accumulate
from snugfit.nn.techniques.saving import Pack, first_of, saving_by
from snugfit.nn.techniques.sliced_update import SlicedUpdate, bring_state_back, send_state_away
from snugfit.nn.techniques.split_proof import prove_split
from snugfit.nn.techniques.weight_streaming import Streaming, streamed_weights
from snugfit.nn.tiers.tier import Tier
from snugfit.nn.tracing.trace import Trace
from snugfit.nn.training import PRECISIONS, Training
from snugfit.nn.trees import tensors_in


class Stepper:
    def __init__(self, training: Training, tier: Tier) -> None:
        self._training, self._tier = training, tier
        self._heap = Heap()
        self._streaming = Streaming(training.model, tier, training.device)
        self._scaling, self._fusion = LossScaling(training), Fusion(training)
        self._settled: Decision | None = None
        self._sliced: SlicedUpdate | None = None
        self._is_updating = self.is_splitting = False

    @property
    def has_changed_weights(self) -> bool:
        """Since the last `reset`."""
        return self._is_updating or bool(self._sliced and self._sliced.has_begun)

    def settle(self, decision: Decision) -> None:
        """Apply what lasts from step to step."""
        mix, is_new = decision.mix, decision is not self._settled
        if mix.state_offloaded:
            send_state_away(self._training.optimizer, self._tier)
        if is_new:
            self._streaming.stream(self._users(decision.trace, mix.streamed))
            self._heap.keep_below(mix.heap_below)
        self._streaming.release_all()
        self._settled = decision

    def backward(self, batch: Any, decision: Decision) -> Tensor:
        """From clean gradients to the batch's. Under `Update.IN_BACKWARD` it updates as it goes."""
        training, mix = self._training, decision.mix
        self.reset()
        self.settle(decision)
        if mix.update:
            self._sliced = SlicedUpdate(training, self._tier, offloads=mix.state_offloaded)
        early = self._sliced if mix.update == Update.IN_BACKWARD else None
        most_rows = mix.rows if decision.rule else count_rows(batch)
        backward, weights = self._scaling.backward, training.weights()
        with (
            _no_graph_left_behind(),
            without_decoding_cache(training.model),
            lazy_output(training.model, decision.head),
            self._fusion.applied(),
            self._saving(mix, batch) as loss_of,
            early.inside_backward() if early else nullcontext(),
        ):
            if training.team.size > 1:
                passes = Passes(batch, most_rows, decision.rule, loss_of, backward, weights)
                return training.team.make(passes)
            parts = split(batch, most_rows)
            if decision.rule and parts[1:]:
                self.is_splitting = True
                try:
                    return accumulate(parts, loss_of, backward, weights, decision.rule)
                finally:
                    self.is_splitting = False
            backward(loss := loss_of(parts[0]))
            return loss.detach()

    def update(self) -> None:
        self._scaling.unscale_and(self._clip_and_step)

    def update_slices(self) -> None:
        """Use up the gradients, if the last backward phase was planned with a sliced update."""
        if self._sliced:
            self._sliced.finish()

    def reset(self) -> None:
        """Drop the gradients, and what else is left of a step."""
        self._is_updating, self._sliced = False, None
        for weight in self._training.weights():
            weight.grad = None

    def prove(self, batch: Any, trace: Trace, head: str | None, rows: int) -> Rule | str:
        """Weights from a mapped file stream meanwhile, since they may not fit."""
        training = self._training
        coarsest = PRECISIONS.get(training.precision or "", next(training.model.parameters()).dtype)
        with ExitStack() as stack:
            if not self._streaming.homes and training.team.offloads:
                streaming = Streaming(training.model, self._tier, training.device)
                stack.callback(streaming.close, 0)
                streaming.stream(self._users(trace, Streamed.ALL), may_copy=False)
            if training.device.type == "cpu":
                self._heap.keep_below(allocator.TIGHTEST)
                self._settled = None
            stack.enter_context(generators_preserved(training.device))
            stack.enter_context(attributes_preserved(training.model))
            stack.enter_context(training.team.running())
            stack.enter_context(lazy_output(training.model, head, with_gradients=False))
            return prove_split(training.loss, batch, rows, torch.finfo(coarsest).eps)

    def close(self, room: Callable[[], float]) -> None:
        """What is in the slower tier comes back, as far as `room` says that it fits."""
        self._sliced = self._settled = None
        self._streaming.close(room())
        bring_state_back(self._training, self._tier, room())
        self._tier.close()
        self._heap.keep_below(None)

    def _users(self, trace: Trace, streamed: Streamed) -> dict[Tensor, set[str | None]]:
        each = zip(
            self._training.weights(), trace.users, streamed_weights(trace, streamed), strict=True
        )
        return {weight: users for weight, users, is_streamed in each if is_streamed}

    def _clip_and_step(self) -> None:
        training = self._training
        if training.max_grad_norm:
            training.team.clip(list(training.groups()), training.max_grad_norm)
        self._is_updating = True
        self.update_slices()
        training.optimizer.step()  # schedulers and hooks wait for this call in any case

    @contextmanager
    def _saving(self, mix: Mix, batch: Any) -> Iterator[Callable[[Any], Tensor]]:
        """Yields the loss function, with each saved tensor going where the mix says."""
        training = self._training
        if not (mix.checkpointed or mix.offloaded or mix.streamed):
            yield training.loss
            return
        moved = kept = first_of(self._streaming.claim)
        if mix.offloaded:
            staying = [*training.weights(), *training.model.buffers(), *tensors_in(batch)]
            offload = Offload(self._tier, training.device, staying)
            moved = first_of(self._streaming.claim, offload.claim)

        def loss_of(part: Any) -> Tensor:
            self._tier.forget_stashes()
            with saving_by(moved if OUTSIDE in mix.offloaded else kept):
                return training.loss(part)

        with ExitStack() as stack:
            stack.callback(self._streaming.release_all)
            stack.callback(self._tier.forget_stashes)
            for place, block in enumerate(training.blocks.values()):
                pack = moved if place in mix.offloaded else kept
                again = Checkpoint(block, training.device, pack, kept)
                wrapper = again if place in mix.checkpointed else partial(_saving_by, pack)
                stack.enter_context(wrapped_forward(block, wrapper))
            yield loss_of


@contextmanager
def _no_graph_left_behind() -> Iterator[None]:
    """A failed backward pass leaves its nodes, with all they saved, in autograd's queue.

    The queue gives out the newest first, so a pass from an older node empties it.
    """
    older = torch.zeros((), requires_grad=True).clone()
    try:
        yield
    except BaseException:
        if older.requires_grad:
            older.backward()
        raise


def _saving_by(pack: Pack, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with saving_by(pack):
        return forward(*args, **kwargs)
