"""A planned step beside the plain one."""

import copy
import math
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch

import snugfit.nn
from snugfit.nn import planner, plans
from snugfit.nn.forecast import forecast
from snugfit.nn.mix import OUTSIDE, Mix, Streamed, Update
from snugfit.nn.search import Search
from snugfit.nn.techniques import chunked_loss
from snugfit.nn.tiers.host import Host
from snugfit.nn.trees import tensors_in

BLOCKS = frozenset(range(20))
SPLIT = {"rows": 3}
CHUNKED = {"chunked_loss": True}
CHECKPOINTED = {"checkpointed": BLOCKS}
OFFLOADED = {"offloaded": BLOCKS | {OUTSIDE}}
SLICED = {"update": Update.SLICED}
EARLY = {"update": Update.IN_BACKWARD}
STATE_AWAY = SLICED | {"state_offloaded": True}
STREAMED = SLICED | {"streamed": Streamed.ALL}
ALL_BUT_SPLIT = CHUNKED | CHECKPOINTED | OFFLOADED | STATE_AWAY | STREAMED | EARLY
ALL_BUT_EARLY = ALL_BUT_SPLIT | SLICED | SPLIT

# After one step its momentum is the gradient itself.
SGD = partial(torch.optim.SGD, lr=0.01, momentum=0.9)


@contextmanager
def forcing(techniques, *, on_host=False):
    """The planner takes these techniques, as far as it finds them safe."""

    def fastest(search, *_):
        whole, mix = search._traces.setting.rows, Mix(**{"rows": math.inf} | techniques)
        rows = min(mix.rows, whole) if search._freedom.splits else whole
        return search._forecast(
            mix._replace(
                rows=rows,
                chunked_loss=mix.chunked_loss and bool(search._traces.at(rows, chunked=True)),
                state_offloaded=mix.state_offloaded and max(search._freedom.updates) > Update.WHOLE,
                checkpointed=mix.checkpointed - search._traces.whole.unrepeatable,
                update=min(mix.update, max(search._freedom.updates)),
            )
        )

    with (
        mock.patch.object(Search, "fastest", fastest),
        mock.patch.object(planner, "forecast", lambda *a: forecast(*a)._replace(worst=1e15)),
        mock.patch.multiple(chunked_loss, _CHUNK_BYTES=0, _LEAST_ROWS=100),
        mock.patch.object(
            plans, "Disk", (lambda _: Host(torch.device("cpu"))) if on_host else plans.Disk
        ),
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


def assert_same_steps(
    model, loss_fn, batches, techniques, make_optimizer=SGD, *, on_host=False, **options
):
    """Returns the closed plan."""
    plain = copy.deepcopy(model)
    theirs, ours = make_optimizer(plain.parameters()), make_optimizer(model.parameters())
    with (
        forcing(techniques, on_host=on_host),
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


def mix_of(plan):
    return plan._decision.mix
