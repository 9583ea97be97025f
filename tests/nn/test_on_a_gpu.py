"""What only a GPU can show. One model also runs without one, to rehearse the test itself."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp

import snugfit.nn
from snugfit.memory import meter
from snugfit.nn.training.trees import map_tensors
from tests.nn import comparing as c
from tests.nn.models import WORDS, Tagger, images, own_loss, tagging_loss, text, transformer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_a_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
TRANSFORMERS = "gpt2", "llama", "distilbert", "resnet"


def _on_gpu(batch):
    return map_tensors(lambda each: each.to(DEVICE), batch)


@pytest.mark.parametrize("techniques", [c.UNSPLIT, c.ALL], ids=["whole", "split"])
@pytest.mark.parametrize(
    "name", ["tagger", *(pytest.param(name, marks=needs_a_gpu) for name in TRANSFORMERS)]
)
def test_the_same_update(monkeypatch, name, techniques):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    dropout = 0.0 if c.MicroBatches in techniques else 0.1
    model = (Tagger(dropout) if name == "tagger" else transformer(name, dropout)).to(DEVICE)
    if name == "tagger":
        model.layers[0].requires_grad_(False)
    batches = [_on_gpu((images if name == "resnet" else text)(seed)) for seed in (0, 1)]
    loss_fn = tagging_loss if name == "tagger" else own_loss
    c.assert_same_steps(model, loss_fn, batches, techniques)


@needs_a_gpu
@pytest.mark.parametrize("precision", [None, "bfloat16", "float16"])
def test_the_limit_holds(precision):
    model, batch = Tagger(width=512, layers=8).cuda(), _on_gpu(text(0, 64, 256))
    parts = model, torch.optim.AdamW(model.parameters()), tagging_loss, batch
    limit = snugfit.nn.estimate(*parts).peak // 4
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with snugfit.nn.plan(*parts, device_memory_limit=limit, precision=precision) as plan:
        losses = [plan.step(batch) for _ in range(3)]
        assert torch.cuda.max_memory_reserved() <= limit
        assert plan.predicted_peak == pytest.approx(torch.cuda.max_memory_allocated(), rel=0.05)
    assert losses[2] < losses[0]


@needs_a_gpu
def test_the_limit_holds_for_a_resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig()).cuda()
    batch = {"pixel_values": torch.randn(64, 3, 224, 224), "labels": torch.randint(2, (64,))}
    parts = model, torch.optim.AdamW(model.parameters()), own_loss, (batch := _on_gpu(batch))
    limit = snugfit.nn.estimate(*parts).peak // 2
    with snugfit.nn.plan(*parts, device_memory_limit=limit) as plan:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        for _ in range(3):
            plan.step(batch)
        assert torch.cuda.max_memory_reserved() <= limit
        assert plan.predicted_peak == pytest.approx(torch.cuda.max_memory_allocated(), rel=0.05)


@needs_a_gpu
def test_a_trainer_keeps_its_limit_and_its_losses(tmp_path):
    from transformers import Trainer, TrainingArguments

    ids = torch.randint(WORDS, (128, 512), generator=torch.Generator().manual_seed(0))
    model, data = transformer("llama"), [{"input_ids": row, "labels": row} for row in ids]

    def loss_and_peak(limit):
        settings = {"max_steps": 3, "per_device_train_batch_size": 32, "save_strategy": "no"}
        arguments = TrainingArguments(tmp_path, **settings)
        trainer = Trainer(copy.deepcopy(model), arguments, train_dataset=data)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        if limit:
            snugfit.nn.limit(trainer, device_memory_limit=limit)
        return trainer.train().training_loss, torch.cuda.max_memory_reserved()

    loss, peak = loss_and_peak(None)
    limited_loss, limited_peak = loss_and_peak(peak // 3)
    assert limited_loss == pytest.approx(loss, rel=1e-5)
    assert limited_peak <= peak // 3


@needs_a_gpu
@pytest.mark.parametrize("offloads", [False, True])
def test_fsdp_under_a_bare_process_group_keeps_its_limit(tmp_path, offloads):
    dist.init_process_group(init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    model, batch = Tagger(width=1024, layers=12), _on_gpu(text(0, 8, 128))
    weights = sum(each.nbytes for each in model.parameters())
    options = {"mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16)}
    options |= {"offload_policy": fsdp.CPUOffloadPolicy()} if offloads else {}
    for module in (*model.layers, model):
        fsdp.fully_shard(module, **options)
    parts = model, torch.optim.SGD(model.parameters(), 0.01), tagging_loss, batch
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    limit = torch.cuda.memory_reserved() + (1 if offloads else 3) * weights
    try:
        with snugfit.nn.plan(*parts, device_memory_limit=limit) as plan:
            assert plan.step(batch) > plan.step(batch)
        assert torch.cuda.max_memory_reserved() <= limit
    finally:
        dist.destroy_process_group()


@needs_a_gpu
@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_an_estimate_from_the_cpu_is_the_gpus_own(precision):
    def peak(model, batch):
        parts = model, torch.optim.AdamW(model.parameters()), own_loss, batch
        return snugfit.nn.estimate(*parts, device="cuda", precision=precision).peak

    model, batch = transformer("gpt2", 0.1), text(0, 16, 256)
    assert peak(model, batch) == pytest.approx(peak(model.cuda(), _on_gpu(batch)), rel=0.05)


@needs_a_gpu
def test_close_returns_the_pinned_memory():
    model, batch = Tagger(width=1024, layers=8).cuda(), _on_gpu(text(0, 16, 128))
    with (
        c.forcing(c.UNSPLIT),
        snugfit.nn.plan(model, c.SGD(model.parameters()), tagging_loss, batch) as plan,
    ):
        plan.step(batch)
        during = meter.resident()
    assert during - meter.resident() > 2 * sum(each.nbytes for each in model.parameters())


@needs_a_gpu
@pytest.mark.parametrize("prefetches", [False, True])
def test_watching_finds_slow_copies_and_not_prefetched_ones(prefetches):
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(3))).cuda()
    optimizer, loader = torch.optim.SGD(model.parameters()), [torch.ones(2**15, 1024)] * 12
    with snugfit.nn.watch(model, optimizer) as watch:
        for batch in snugfit.nn.prefetch(loader, "cuda") if prefetches else loader:
            model(batch.cuda()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert ("slow copies" in [each.kind for each in watch.findings]) != prefetches
