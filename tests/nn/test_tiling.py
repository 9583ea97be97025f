"""Tiles of rows and of tokens, and selective checkpointing, against the plain step."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import snugfit.nn
from tests.helpers import thorough
from tests.nn import comparing as c
from tests.nn import hostile
from tests.nn.models import images, own_loss, text, transformer

TEXTS = [text(0), text(1)]


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Dropout(dropout), nn.Linear(64, 8))

    def forward(self, x, positions):
        return x + self.mlp(x + positions).cumsum(1)


class Tower(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))

    def forward(self, x):
        positions = torch.arange(x.shape[1])[:, None].expand(-1, 8) / 10  # with no axis of rows
        for block in self.blocks:
            x = block(x, positions)
        return F.normalize(x.mean(1))


def in_batch_negatives(tower, batch):
    scores = 20 * tower(batch[0]) @ tower(batch[1]).T
    return F.cross_entropy(scores, torch.arange(len(scores)))


def _pairs(rows, length=9):
    return tuple(torch.randn(2, rows, length, 8, generator=torch.Generator().manual_seed(rows)))


@pytest.mark.parametrize("name", ["CACHED", "ROW_TILES", "TOKEN_TILES"])
def test_a_loss_that_couples_rows_even_when_they_are_as_many_as_the_tokens(name):
    torch.manual_seed(0)
    batches = [_pairs(12), _pairs(9), _pairs(7)]
    plan = c.assert_same_steps(Tower(), in_batch_negatives, batches, getattr(c, name))
    assert c.kinds_of(plan) == getattr(c, name).keys(), plan


@pytest.mark.parametrize("name", ["CACHED", "TOKEN_TILES"])
def test_a_tile_is_recomputed_with_its_own_dropout_masks(name):
    """The gradient is that of the loss that was returned, as a finite difference shows."""
    torch.manual_seed(0)
    tower, batch = Tower(0.5).double(), [each.double() for each in _pairs(6)]
    optimizer = torch.optim.SGD(tower.parameters(), 1e-7)
    before = nn.utils.parameters_to_vector(tower.parameters()).detach()
    with (
        c.forcing(getattr(c, name)),
        snugfit.nn.plan(tower, optimizer, in_batch_negatives, batch) as plan,
    ):
        torch.manual_seed(1)
        first = plan.step(batch)
        change = nn.utils.parameters_to_vector(tower.parameters()).detach() - before
        torch.manual_seed(1)
        second = plan.step(batch)
    assert "dropout masks differ" in str(plan)
    assert float(first - second) == pytest.approx(float(change.square().sum()) / 1e-7, rel=1e-3)


@pytest.mark.slow
def test_selective_checkpointing_passes_the_trial_of_a_split_with_dropout():
    model, techniques = transformer("gpt2", dropout=0.1), c.SPLIT | c.SELECTIVE | c.TRIMMED
    with (
        c.forcing(techniques),
        snugfit.nn.plan(model, c.SGD(model.parameters()), own_loss, TEXTS[0]) as plan,
    ):
        plan.step(TEXTS[0])
    assert c.kinds_of(plan) == techniques.keys(), plan


def test_same_masks_rules_out_tiles():
    with c.forcing(c.CACHED):
        plan = c.assert_same_steps(
            Tower(0.5), in_batch_negatives, [_pairs(6)], c.CACHED, same_masks=True
        )
    assert "tiles would draw other dropout masks" in str(plan)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "techniques"),
    [
        ("llama", c.TILED),
        ("llama", c.CACHED | c.CHUNKED | c.STREAMED),
        ("gpt2", c.ROW_TILES | c.OFFLOADED),
        thorough("gpt2", c.TOKEN_TILES | c.SELECTIVE),
        thorough("distilbert", c.CACHED),
        thorough("t5", c.TOKEN_TILES),
    ],
)
def test_tiles_of_transformers(name, techniques):
    plan = c.assert_same_steps(transformer(name), own_loss, TEXTS, techniques)
    assert c.kinds_of(plan) == techniques.keys(), plan


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "resnet"])
def test_selective_checkpointing_repeats_no_large_product_and_no_draw(name):
    model, counts = transformer(name, dropout=0.1), []
    batch = images() if name == "resnet" else TEXTS[0]
    c.assert_same_steps(model, own_loss, [batch], c.SELECTIVE | c.OFFLOADED)
    for techniques in (c.SLICED, c.SELECTIVE, c.CHECKPOINTED):
        with (
            c.forcing(techniques),
            snugfit.nn.plan(model, c.SGD(model.parameters()), own_loss, batch) as plan,
            torch.utils.flop_counter.FlopCounterMode(display=False) as counter,
        ):
            plan.step(batch)
        counts.append(counter.get_total_flops())
    plain, selective, whole = counts
    assert selective - plain < (whole - plain) / 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "part",
    [
        *("auxiliary_loss", "tensor_hook", "counter", "batch_mean", "later_mixup"),
        *map(thorough, ("batch_norm", "later_auxiliary_loss", "later_noise", "weight_hook")),
    ],
)
@pytest.mark.parametrize("name", ["ROW_TILES", thorough("CACHED"), thorough("TOKEN_TILES")])
def test_what_tiles_would_change_rules_them_out_even_if_it_begins_later(name, part):
    def planned(model, optimizer, batch):
        return snugfit.nn.plan(model, optimizer, hostile.loss_fn, batch)

    with c.forcing(getattr(c, name)):
        plan = hostile.compare([part], planned, strengths=(0.0, 1.0, 1.0))
    tiled = [each.modules for each in plan._stepper.decision.strategy.techniques]
    assert not set().union(*tiled) & {"", "blocks.0"}, plan
