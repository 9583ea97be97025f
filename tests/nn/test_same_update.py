"""Every technique, and every trap, against the plain step."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import snugfit.nn
from snugfit.memory.system import IS_LINUX
from snugfit.nn.devices.hardware import TENSORS_USE_GLIBC
from tests.helpers import thorough
from tests.nn import comparing as c
from tests.nn.comparing import assert_same_steps
from tests.nn.models import (
    WORDS,
    Tagger,
    images,
    own_loss,
    pairs,
    perceptron,
    squared_loss,
    tagging_loss,
    text,
    transformer,
)
from tests.platforms import linux_only

TEXTS, PAIRS = [text(0), text(1)], [pairs(0), pairs(1)]
NAMES = "SPLIT CHUNKED CHECKPOINTED OFFLOADED SLICED GRADIENTS_AWAY STATE_AWAY STREAMED"
NAMES += " SELECTIVE TRIMMED ROW_TILES"


def assert_all_were_used(plan, techniques):
    absent = set() if IS_LINUX else {c.GradientOffload, c.StateOffload, c.WeightStreaming}
    absent |= set() if TENSORS_USE_GLIBC else {c.AllocatorControl}
    assert c.kinds_of(plan) == techniques.keys() - absent, plan


@pytest.mark.parametrize("name", [*NAMES.split(), "UNSPLIT", "ALL"])
def test_each_technique(name):
    techniques = getattr(c, name)
    model = Tagger(dropout=0.0 if any(each.splits_batch for each in techniques) else 0.2)
    assert_all_were_used(assert_same_steps(model, tagging_loss, TEXTS, techniques), techniques)


@pytest.mark.slow
@pytest.mark.parametrize("techniques", [c.UNSPLIT, c.ALL], ids=["whole", "split"])
@pytest.mark.parametrize("name", ["gpt2", thorough("llama"), "t5", thorough("distilbert")])
def test_the_mixes_on_transformers(name, techniques):
    model = transformer(name, dropout=0.0 if c.MicroBatches in techniques else 0.1)
    if name == "t5":  # in float32, rounding flips a ReLU in the second step
        model.double()
    assert_all_were_used(assert_same_steps(model, own_loss, TEXTS, techniques), techniques)


@pytest.mark.slow
def test_a_decoding_cache_is_not_filled_twice():
    assert_same_steps(
        transformer("llama"), lambda m, b: m(**b, use_cache=True).loss, TEXTS, c.CHECKPOINTED
    )


@pytest.mark.slow
def test_a_model_that_cannot_be_traced_is_measured():
    def loss_fn(model, batch):  # some releases of PyTorch can trace the model itself
        loss = own_loss(model, batch)
        assert not loss.isnan()
        return loss

    plan = assert_same_steps(transformer("mixtral"), loss_fn, TEXTS, c.ALL)
    assert "could not be traced" in str(plan)
    assert c.rows_of(plan) == 6  # its balancing loss couples the rows


@pytest.mark.slow
def test_batch_norm_is_not_split_and_counts_each_batch_once():
    plan = assert_same_steps(transformer("resnet"), own_loss, [images(0), images(1)], c.ALL)
    assert c.rows_of(plan) == 6
    assert c.checkpointed_blocks(plan) >= {1, 2, 3, 4}
    assert "running_mean" in str(plan)


def test_a_buffer_that_shapes_the_output_is_replayed_as_it_was():
    model = perceptron(
        lambda width: nn.utils.parametrizations.spectral_norm(nn.Linear(width, width))
    )
    assert c.checkpointed_blocks(assert_same_steps(model, squared_loss, PAIRS, c.CHECKPOINTED))


def test_a_block_that_changes_its_input_is_not_checkpointed():
    model = perceptron()
    model[1].insert(0, nn.Dropout(inplace=True))
    model[0][2] = nn.Identity()
    plan = assert_same_steps(model, squared_loss, PAIRS, c.CHECKPOINTED)
    assert c.checkpointed_blocks(plan) == {0, 2}


@pytest.mark.slow
def test_parts_without_labels_and_then_a_batch_without_any():
    batches = [text(seed) for seed in range(4)]
    for batch, rows in zip(batches[1:], (slice(3), slice(3, 6), slice(6)), strict=True):
        batch["labels"][rows] = -100
    for techniques in (c.SPLIT, c.SPLIT | c.CHUNKED):
        assert c.rows_of(assert_same_steps(Tagger(), tagging_loss, batches, techniques)) == 3


def _each_token(model, batch):
    logits = model(batch["input_ids"])
    return F.cross_entropy(logits.transpose(1, 2), batch["input_ids"], reduction="none")


def _masked_mean(model, batch):
    return (_each_token(model, batch) * batch["attention_mask"]).sum() / batch[
        "attention_mask"
    ].sum()


def _ratio_of_means(model, batch):
    mask = batch["attention_mask"].float()
    return (_each_token(model, batch) * mask).mean() / mask.mean()


def _shifted(model, batch):
    logits = model(batch["input_ids"])[..., :-1, :].contiguous()
    return 0.5 * nn.CrossEntropyLoss()(logits.view(-1, WORDS), batch["labels"][:, 1:].reshape(-1))


def _with_decay(model, batch):
    return tagging_loss(model, batch) + 1e-3 * model.head.bias.square().sum()


def _two_means(model, batch):
    return tagging_loss(model, batch) + model.embedding(batch["input_ids"]).square().mean()


def _changed_in_place(model, batch):
    logits = model(batch["input_ids"])
    flat = logits.view(-1, WORDS)
    logits[..., 0] = -30
    return F.cross_entropy(flat, batch["labels"].flatten())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss_fn", "splits", "chunks"),
    [
        (partial(tagging_loss, reduction="sum"), True, True),
        (
            partial(tagging_loss, weight=torch.linspace(0.1, 2, WORDS), label_smoothing=0.1),
            True,
            True,
        ),
        (_shifted, True, True),
        (_with_decay, True, True),
        (_masked_mean, True, False),
        (lambda m, b: _each_token(m, b)[b["attention_mask"].bool()].mean(), True, False),
        (_changed_in_place, True, False),
        (_two_means, False, True),
        (_ratio_of_means, False, False),
    ],
)
def test_losses_as_people_write_them_when_padding_comes_later(loss_fn, splits, chunks):
    even = text(2) | {
        "attention_mask": torch.ones(6, 48, dtype=torch.long),
        "labels": text(2)["input_ids"],
    }
    make = partial(c.SGD, lr=1e-4)
    plan = assert_same_steps(Tagger(), loss_fn, [even, text(0)], c.SPLIT | c.CHUNKED, make)
    assert (c.rows_of(plan) == 3, c.ChunkedLoss in c.kinds_of(plan)) == (splits, chunks)


def _contrastive(model, batch):
    return F.cross_entropy(model(batch[0]) @ model(batch[1]).T, torch.arange(len(batch[0])))


def _mixup(model, batch):
    return F.mse_loss(model(batch[0] + batch[0].roll(1, 0)), batch[1])


def _hardest_rows(model, batch):
    return (model(batch[0]) - batch[1]).square().sum(1).topk(min(20, len(batch[0]))).values.mean()


@pytest.mark.parametrize(
    "loss_fn", [_contrastive, _mixup, _hardest_rows, lambda m, b: squared_loss(m, b).sqrt()]
)
def test_a_loss_whose_rows_interact_is_not_split(loss_fn):
    plan = assert_same_steps(perceptron(), loss_fn, PAIRS, c.SPLIT)
    assert c.rows_of(plan) == 128
    assert "Micro-batches: not used" in str(plan)


@pytest.mark.parametrize("skips", [False, True])
def test_a_term_that_starts_at_nothing_is_not_overlooked(skips):
    def loss_fn(model, batch):
        *rows, share = batch
        loss = squared_loss(model, rows)
        is_skipped = skips and type(share) is torch.Tensor and share == 0
        return loss if is_skipped else loss + share * _contrastive(model, rows)

    batches = [(*pairs(), torch.tensor(share)) for share in (0.0, 0.5)]
    assert c.rows_of(assert_same_steps(perceptron(), loss_fn, batches, c.SPLIT)) == 128


class _Switch(nn.Module):
    def __init__(self, _):
        super().__init__()
        self.factor, self.generator = 1.0, torch.Generator()

    def forward(self, inputs):
        return self.factor * inputs * torch.rand(inputs.shape[-1], generator=self.generator)


def test_a_block_is_replayed_with_the_settings_and_the_generator_that_it_had():
    def loss_fn(model, batch):
        model[0][1].factor = 1.0
        first = squared_loss(model, batch)
        model[0][1].factor = 3.0
        return first + squared_loss(model, batch)

    plan = assert_same_steps(perceptron(_Switch), loss_fn, PAIRS, c.CHECKPOINTED)
    assert c.checkpointed_blocks(plan)


def test_state_that_is_finer_than_its_weight_stays_so():
    batches = [tuple(each.bfloat16() for each in pairs(seed, rows=4)) for seed in (0, 1)]
    model = perceptron().bfloat16()
    assert_same_steps(model, squared_loss, batches, c.STATE_AWAY, _adafactor_of_transformers)


@pytest.mark.slow
def test_other_dropout_masks_are_owned_up_to_or_forbidden():
    model = Tagger(dropout=0.2)
    with (
        c.forcing(c.SPLIT),
        snugfit.nn.plan(model, c.SGD(model.parameters()), tagging_loss, text()) as plan,
    ):
        assert "equal only in distribution" in str(plan)
    assert c.rows_of(assert_same_steps(model, tagging_loss, TEXTS, c.SPLIT, same_masks=True)) == 6


@pytest.mark.slow
@pytest.mark.parametrize("techniques", [c.UNSPLIT, c.ALL], ids=["whole", "split"])
def test_clipping_is_by_the_global_norm(techniques):
    plan = assert_same_steps(Tagger(), tagging_loss, TEXTS, techniques, max_grad_norm=0.05)
    assert_all_were_used(plan, techniques)


def _adafactor_of_transformers(weights):
    from transformers.optimization import Adafactor

    return Adafactor(weights, beta1=0.9)


@pytest.mark.parametrize(
    "make",
    [
        torch.optim.SGD,
        partial(c.SGD, nesterov=True, weight_decay=0.1),
        partial(torch.optim.Adam, amsgrad=True),
        partial(torch.optim.AdamW, fused=True),
        partial(torch.optim.AdamW, foreach=True),
        torch.optim.Adafactor,
        _adafactor_of_transformers,
        *(
            getattr(torch.optim, name)
            for name in ["Adadelta", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop"]
        ),
    ],
)
@linux_only
def test_optimizers_in_slices_with_their_gradients_and_state_on_disk(make):
    model = nn.Sequential(nn.Linear(256, 4200), nn.Tanh(), nn.Linear(4200, 256))
    plan = assert_same_steps(model, squared_loss, PAIRS, c.STATE_AWAY | c.GRADIENTS_AWAY, make)
    assert c.GradientOffload in c.kinds_of(plan)


class _Normalised(torch.optim.SGD):
    def step(self):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1e-3)
        super().step()


def test_an_unknown_optimizer_steps_whole():
    make = partial(_Normalised, lr=1, momentum=0.9)
    plan = assert_same_steps(
        perceptron(), squared_loss, PAIRS, c.GRADIENTS_AWAY | c.CHECKPOINTED, make
    )
    assert "_Normalised is not known" in str(plan)


@pytest.mark.slow
def test_groups_a_scheduler_and_a_resumed_state(tmp_path):
    def parts(model):
        groups = [{"params": model[0].parameters(), "lr": 0.03}, {"params": model[1:].parameters()}]
        optimizer = torch.optim.AdamW(groups, lr=0.01)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    plain, planned, resumed = (parts(perceptron()) for _ in range(3))
    for seed in range(4):
        c.plain_step(*plain[:2], squared_loss, pairs(seed))
        plain[2].step()
    for each, seeds in ((planned, (0, 1)), (resumed, (2, 3))):
        with c.forcing(c.UNSPLIT), snugfit.nn.plan(*each[:2], squared_loss, pairs()) as plan:
            if each is resumed:
                for part, state in zip(each, torch.load(tmp_path / "saved"), strict=True):
                    part.load_state_dict(state)
            for seed in seeds:
                plan.step(pairs(seed))
                each[2].step()
            torch.save([part.state_dict() for part in each], tmp_path / "saved")
    assert c.distance(list(resumed[0].parameters()), list(plain[0].parameters())) < 1e-6
    assert c.distance(c.state_of(resumed[1]), c.state_of(plain[1])) < 1e-6


@pytest.mark.slow
def test_lora_on_frozen_weights_from_a_file(tmp_path):
    import peft

    (base := transformer("llama")).save_pretrained(tmp_path)
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(type(base).from_pretrained(tmp_path), config).train()
    model.base_model.model.lm_head.weight.data[::2] *= 2  # these pages are no longer the file's
    techniques = c.SPLIT | c.CHUNKED | c.CHECKPOINTED | c.OFFLOADED | c.SLICED | c.FROZEN
    assert_all_were_used(assert_same_steps(model, own_loss, TEXTS, techniques), techniques)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_matches_autocast(precision):
    model, batch = Tagger(width=32, layers=1, words=WORDS), text(rows=4, tokens=8)
    plain, scaler = (
        copy.deepcopy(model),
        torch.amp.GradScaler("cpu", enabled=precision == "float16"),
    )
    theirs, ours = c.SGD(plain.parameters()), c.SGD(model.parameters())
    with (
        c.forcing(c.ALL | c.rows(2)),
        snugfit.nn.plan(model, ours, tagging_loss, batch, precision=precision) as plan,
    ):
        plan.step(batch)
    with torch.autocast("cpu", getattr(torch, precision)):
        loss = tagging_loss(plain, batch)
    scaler.scale(loss).backward()
    scaler.step(theirs)
    assert c.state_of(theirs)
    assert (
        0
        < c.distance(c.state_of(ours), c.state_of(theirs))
        < 2 * torch.finfo(getattr(torch, precision)).eps
    )


def test_a_float16_step_that_overflows_is_skipped():
    model, (inputs, targets) = perceptron(), pairs(rows=4)
    before = copy.deepcopy(model.state_dict())
    with (
        c.forcing(c.SLICED),
        snugfit.nn.plan(
            model, c.SGD(model.parameters()), squared_loss, (inputs, targets), precision="float16"
        ) as plan,
    ):
        plan.step((inputs, 1e4 * targets))
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        plan.step((inputs, targets))
    assert not torch.equal(model[0][0].weight, before["0.0.weight"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
def test_compiled_blocks_under_checkpointing_and_offload():
    with torch.compiler.set_stance(force_backend="aot_eager"):  # which needs no C++ compiler
        techniques = c.OFFLOADED | {c.Checkpointing: c.Checkpointing(frozenset({1}))}
        model = perceptron(nn.LayerNorm)
        plan = assert_same_steps(model, squared_loss, PAIRS, techniques, compile=True)
    assert_all_were_used(plan, techniques)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
