"""A planned step beside the plain one."""

import copy
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch

import snugfit.nn
from snugfit.nn.running import cross_entropy
from snugfit.nn.search import search
from snugfit.nn.techniques.activation_offload import ActivationOffload
from snugfit.nn.techniques.allocator import AllocatorControl
from snugfit.nn.techniques.checkpointing import Checkpointing, SelectiveCheckpointing
from snugfit.nn.techniques.chunked_loss import ChunkedLoss
from snugfit.nn.techniques.gradient_offload import GradientOffload
from snugfit.nn.techniques.micro_batches import MicroBatches
from snugfit.nn.techniques.sliced_update import SlicedUpdate
from snugfit.nn.techniques.state_offload import StateOffload
from snugfit.nn.techniques.tiling import CachedGradients, RowTiling, TokenTiling
from snugfit.nn.techniques.weight_streaming import WeightStreaming
from snugfit.nn.training.trees import tensors_in


def rows(count):
    return {MicroBatches: MicroBatches(count)}


# Each kind of technique with its setting. None stands for the one that saves the most.
SPLIT = rows(3)
CHUNKED = {ChunkedLoss: None}
CHECKPOINTED = {Checkpointing: None}
SELECTIVE = {SelectiveCheckpointing: None}
CACHED, ROW_TILES, TOKEN_TILES = (
    {each: None} for each in (CachedGradients, RowTiling, TokenTiling)
)
TRIMMED = {AllocatorControl: AllocatorControl(trims=True)}
OFFLOADED = {ActivationOffload: None}
SLICED = {SlicedUpdate: None}
GRADIENTS_AWAY = SLICED | {GradientOffload: None}
STATE_AWAY = SLICED | {StateOffload: None}
STREAMED = SLICED | {WeightStreaming: None}
FROZEN = {WeightStreaming: WeightStreaming(trainable=False)}
UNSPLIT = CHUNKED | CHECKPOINTED | OFFLOADED | GRADIENTS_AWAY | STATE_AWAY | STREAMED
ALL = UNSPLIT | SPLIT
STREAMED_TILES = STREAMED | ROW_TILES
TILED = UNSPLIT | TOKEN_TILES | TRIMMED

# After one step its momentum is the gradient itself.
SGD = partial(torch.optim.SGD, lr=0.01, momentum=0.9)


@contextmanager
def forcing(techniques):
    """The search takes these techniques, as far as they are allowed and pass their trial."""
    predict = search.predict

    def fastest(self, **_):
        workload, strategy = self._workload, self._required
        for kind in set(techniques) & {*self._by_block, *self._others}:
            other = strategy.joined(techniques[kind] or kind.options(workload)[-1])
            if self._tracer.at(workload.rows, other.rewrites):
                strategy = other
        strategy = strategy.only(
            type(x) for x in strategy.techniques if x.suits(strategy, workload)
        )
        return strategy, self.predict(strategy)

    def never_plain(workload, trace, *others):
        found = predict(workload, trace, *others)
        return found if others else found._replace(worst=1e15)

    with (
        mock.patch.object(search.Search, "fastest", fastest),
        mock.patch.object(search, "predict", never_plain),
        mock.patch.multiple(cross_entropy, _CHUNK_BYTES=0, _LEAST_ROWS=100),
    ):
        yield


def distance(found, expected):
    """The relative norm over all of them together."""
    assert [each.shape for each in found] == [each.shape for each in expected]
    error = sum(
        (a.detach().cpu().double() - b.detach().cpu()).square().sum()
        for a, b in zip(found, expected, strict=True)
    )
    return (
        float(error / sum(each.detach().cpu().double().square().sum() for each in expected)) ** 0.5
        if error
        else 0.0
    )


def state_of(optimizer):
    state = optimizer.state_dict()["state"]
    return tensors_in([sorted(state[key].items()) for key in sorted(state)])


def plain_step(model, optimizer, loss_fn, batch, max_grad_norm=None):
    optimizer.zero_grad()
    (loss := loss_fn(model, batch)).backward()
    if max_grad_norm:
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm) > max_grad_norm
    optimizer.step()
    return loss.detach()


def assert_same_steps(model, loss_fn, batches, techniques, make_optimizer=SGD, **options):
    """Returns the closed plan."""
    plain = copy.deepcopy(model)
    theirs, ours = make_optimizer(plain.parameters()), make_optimizer(model.parameters())
    with (
        forcing(techniques),
        snugfit.nn.plan(model, ours, loss_fn, batches[0], **options) as plan,
    ):
        for number, batch in enumerate(batches):
            torch.manual_seed(number)
            expected = plain_step(plain, theirs, loss_fn, batch, options.get("max_grad_norm"))
            next_draw = torch.rand(1)
            torch.manual_seed(number)
            torch.testing.assert_close(
                plan.step(batch), expected, rtol=1e-5, atol=0, equal_nan=True
            )
            assert torch.rand(1) == next_draw
            assert distance(state_of(ours), state_of(theirs)) < 1e-5
            assert distance(list(model.buffers()), list(plain.buffers())) < 1e-5
    assert distance(list(model.parameters()), list(plain.parameters())) < 1e-5
    return plan


def kinds_of(plan):
    return plan._stepper.decision.strategy.kinds


def rows_of(plan):
    """In a micro-batch."""
    return plan._stepper.decision.prediction.trace.rows


def checkpointed_blocks(plan):
    used = plan._stepper.decision.strategy.only([Checkpointing]).techniques
    return next(iter(used), Checkpointing()).blocks
