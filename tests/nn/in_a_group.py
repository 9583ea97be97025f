"""Run by torchrun. Each case takes steps as a group, beside one process that has all the rows."""

import copy
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import snugfit.nn
from snugfit.nn.training.batches import take_rows
from tests.nn import comparing as c
from tests.nn import hostile
from tests.nn.models import Tagger, own_loss, pairs, perceptron, tagging_loss, text, transformer

dist.init_process_group(timeout=timedelta(seconds=60))
RANK = dist.get_rank()
SMALL = c.SPLIT | c.CHUNKED | c.CHECKPOINTED | c.STATE_AWAY | c.rows(2)


def batches():
    """With uneven padding and another length; then the second rank's rows have no labels."""
    found = [text(0, 8, 16), text(1, 6, 12), text(2, 8, 16)]
    found[2]["labels"][5:] = -100
    return found


def own_rows(batch):
    return take_rows(batch, slice(5, None) if RANK else slice(5))


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def compare(kind, model, loss_fn, techniques, batches, **options):
    """SGD's momentum is the sum of the gradients, so that is what is compared."""
    plain, exchanges, wrapped = copy.deepcopy(model), [], model
    if kind == "ddp":
        wrapped = DistributedDataParallel(model)

        def counted(group, bucket):
            exchanges.append(bucket.is_last())
            return allreduce_hook(group, bucket)

        wrapped.register_comm_hook(None, counted)
    if kind == "sharded":
        for module in (*model.layers, model):
            fully_shard(module)
    options["parallel"] = kind if kind in ("fsdp", "pipeline") else None
    theirs, ours = c.SGD(plain.parameters()), c.SGD(model.parameters())
    own = (lambda batch: batch) if kind == "pipeline" else own_rows
    with (
        c.forcing(techniques),
        snugfit.nn.plan(wrapped, ours, loss_fn, own(batches[0]), **options) as plan,
    ):
        for batch in batches:
            expected = c.plain_step(plain, theirs, loss_fn, batch, options.get("max_grad_norm"))
            torch.testing.assert_close(plan.step(own(batch)), expected, rtol=1e-5, atol=0)
            named = dict(model.named_parameters(remove_duplicate=False))
            found = [whole(ours.state[each]["momentum_buffer"]) for each in named.values()]
            wanted = [theirs.state[plain.get_parameter(name)]["momentum_buffer"] for name in named]
            error = c.distance(found, wanted)
            assert error < 1e-5, error
    assert sum(exchanges) == len(batches) * (kind == "ddp")
    dist.all_gather_object(
        both := [None, None], (plan._stepper.decision.strategy, set(model.state_dict()))
    )
    assert both[0][1] | both[1][1] == set(plain.state_dict())
    assert kind == "pipeline" or both[0][0] == both[1][0]
    if not RANK:
        print(f"{kind} {type(model).__name__} {error:.1e}", flush=True)
    return plan


def masked_mean(model, batch):
    """0/0 where there are no labels."""
    losses = tagging_loss(model, batch, reduction="none")
    return losses.sum() / (batch["labels"] >= 0).sum()


def summed(model, batch):
    return (model(batch[0]) - batch[1]).square().sum()


for kind in ("ddp", "fsdp", "pipeline"):
    plan = compare(kind, Tagger(), tagging_loss, SMALL, batches())
    assert c.rows_of(plan) == 2
    assert c.checkpointed_blocks(plan)
    # In float32, the plain step's own norm of a large gradient is only good to 1e-5.
    compare(
        kind,
        Tagger(layers=1 + (kind == "pipeline")).double(),
        masked_mean,
        {},
        batches()[2:],
        max_grad_norm=0.05,
    )
    rows = [pairs(0, 8, 32)]
    compare(kind, perceptron(width=32), summed, c.rows(2), rows)
compare("pipeline", llama := transformer("llama"), own_loss, SMALL, batches()[:1])
assert len(llama.state_dict()) < 12
compare(
    "pipeline", Tagger(), tagging_loss, c.SPLIT | (c.CHECKPOINTED if RANK else {}), batches()[:1]
)
for use in (lambda: llama.save_pretrained("nowhere"), lambda: llama(**text())):
    with pytest.raises(snugfit.InputError, match="only one stage"):
        use()
compare("sharded", model := Tagger(), tagging_loss, SMALL, batches()[:1])
with torch.no_grad():
    model(text()["input_ids"])
assert hasattr(model.state_dict()["head.weight"], "full_tensor"), "FSDP2 has lost its hooks"

# FSDP2's mixed precision halves the activations, and its rounding fails no trial.
activations = []
for dtype in (None, torch.bfloat16):
    model, batch = perceptron(), pairs(RANK, 512)
    for module in (*model, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(dtype))
    parts = model, c.SGD(model.parameters()), lambda m, b: m(b[0]).square().mean(), batch
    with c.forcing(c.rows(256) | c.CHECKPOINTED), snugfit.nn.plan(*parts) as plan:
        plan.step(batch)
    assert c.kinds_of(plan) == {c.MicroBatches, c.Checkpointing}, plan
    activations.append(plan._stepper.decision.workload.trace.storages["size"].sum())
assert activations[1] == pytest.approx(activations[0] / 2, rel=0.1)

# A block that differs in one process, in a later step, starts the step again in both.
plain, model = (hostile.Model(["hidden_context"], depth=2) for _ in range(2))
theirs, ours, wrapped = (
    c.SGD(plain.parameters()),
    c.SGD(model.parameters()),
    DistributedDataParallel(model),
)
batch, loss_fn = hostile.batch_of(0), lambda m, b: m(b[0]).square().mean()
for block in model.blocks:
    block.strength = 0.0
with c.forcing(c.CHECKPOINTED), snugfit.nn.plan(wrapped, ours, loss_fn, batch) as plan:
    assert c.checkpointed_blocks(plan)
    model.blocks[0].strength = float(RANK)
    plan.step(batch)
plain.blocks[1].strength = 0.0
for plain.blocks[0].strength in (0.0, 1.0):
    (loss_fn(plain, batch) / 2).backward()
theirs.step()
assert c.distance(c.state_of(ours), c.state_of(theirs)) < 1e-5
assert "computed something else" in str(plan)

# A rank with room to spare takes the plan of one without.
model, batch = DistributedDataParallel(Tagger()), text(RANK, 16, 96)
limit = "+2GB" if RANK else "+260MB"
with snugfit.nn.plan(model, c.SGD(model.parameters()), tagging_loss, batch, limit) as plan:
    with pytest.raises(snugfit.InputError, match="no rows in process 1"):
        plan.step(take_rows(batch, slice(1 - RANK)))
    plan.step(batch)
dist.all_gather_object(strategies := [None, None], plan._stepper.decision.strategy)
assert strategies[0] == strategies[1]
assert "The plain step would" in str(plan)

with pytest.raises(snugfit.MemoryLimitError):
    snugfit.nn.plan(model, c.SGD(model.parameters()), tagging_loss, batch, "auto" if RANK else 1)
with pytest.raises(snugfit.InputError, match="different batches"):
    snugfit.nn.plan(m := Tagger(), c.SGD(m.parameters()), tagging_loss, batch, parallel="pipeline")


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = perceptron(width=32)

    def forward(self, x):
        total = 0
        for block in self.blocks:
            total = total + (x := block(x))
        return total


with pytest.raises(snugfit.InputError, match="only that tensor may cross"):
    snugfit.nn.plan(m := Skipping(), c.SGD(m.parameters()), summed, rows[0], parallel="pipeline")


def denoising(model, batch):
    noise = torch.randn_like(batch[0])
    return (model(batch[0] + noise) - noise).square().mean()


with pytest.raises(snugfit.InputError, match="A random draw"):
    snugfit.nn.plan(m := m.blocks, c.SGD(m.parameters()), denoising, rows[0], parallel="pipeline")
# A mean that looks like a sum is not added up.
compare("ddp", m, lambda m, b: (m(b[0]) / len(b[0])).sum(), {}, [pairs(0, 10, 32)])
dist.destroy_process_group()
