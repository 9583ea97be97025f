"""What only a GPU can show. One model also runs without one, to rehearse the test itself."""

import copy

import pytest
import torch

import snugfit.nn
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
        assert plan.predicted_peak == pytest.approx(torch.cuda.max_memory_allocated(), rel=0.1)
    assert losses[2] < losses[0]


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
