"""A trainer with a limit against the same trainer without one."""

from contextlib import nullcontext

import lightning
import pytest
import torch
import torchmetrics
import transformers
from torch import nn

import snugfit.nn
from tests.nn import hostile
from tests.nn.comparing import ALL, CHECKPOINTED, SPLIT, forcing

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::lightning_fabric")


def _hugging_face(folder, techniques, resume=False, **options):
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 500,
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 2,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    config = transformers.GPT2Config(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, **sizes)
    ids = torch.randint(1, 500, (40, 24)) * (torch.arange(24) < torch.randint(3, 25, (40, 1)))
    rows = [{"input_ids": r, "attention_mask": r > 0, "labels": r.where(r > 0, -100)} for r in ids]
    every = {"logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=4,
        learning_rate=1e-3,
        warmup_steps=1,
        use_cpu=True,
        adam_epsilon=1e-4,
        **every,
        **options,
    )
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(config), arguments, None, rows, rows[:4]
    )
    with forcing(techniques) if techniques else nullcontext():
        limited = snugfit.nn.limit(trainer) if techniques else trainer
        limited.train(str(folder / "checkpoint-2") if resume else None)
    keys = "loss", "grad_norm", "learning_rate", "eval_loss"
    return [
        e[k] for e in trainer.state.log_history for k in keys if k in e
    ], trainer.model.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_accumulation_steps": 2, "label_smoothing_factor": 0.1}],
    ids=["usual", "accumulating"],
)
def test_hugging_faces_trainer_logs_and_resumes_as_without_a_limit(tmp_path, capsys, options):
    logs, weights = _hugging_face(tmp_path / "plain", None, **options)
    for resume in (False, True):
        found = _hugging_face(tmp_path, ALL, resume, **options)
        assert found[0] == pytest.approx(logs, rel=1e-5)
        torch.testing.assert_close(found[1], weights, atol=1e-6, rtol=1e-5)
    told = capsys.readouterr().err
    assert "lm_head and the cross entropy in chunks" in told
    assert "the update in slices" in told


@pytest.mark.slow
@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_trainer_gets_an_attached_loss_at_its_weight_and_logs_only_real_numbers(
    tmp_path, accumulation
):
    class Logging(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            loss = hostile.loss_fn(model, (inputs["ids"], inputs["labels"]))
            self.log({"seen": loss.item()})
            return loss

    def trained(limited):
        rows = [{"ids": x, "labels": y} for x, y in zip(*hostile.batch_of(0, 16), strict=True)]
        settings = {"max_steps": 2, "save_steps": 1, "optim": "sgd", "learning_rate": 0.1}
        settings |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": accumulation}
        settings |= {"remove_unused_columns": False}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, **settings)
        trainer = Logging(hostile.Model(["auxiliary_loss"], depth=2), arguments, None, rows)
        with forcing(ALL):
            (snugfit.nn.limit(trainer) if limited else trainer).train()
        seen = [each["seen"] for each in trainer.state.log_history if "seen" in each]
        return torch.tensor(seen), trainer.model.state_dict()

    torch.testing.assert_close(trained(True), trained(False))


class Module(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        norm = nn.BatchNorm1d if kind == "batch norm" else nn.LayerNorm
        blocks = (
            nn.Sequential(nn.Linear(16, 16, bias=False), norm(16), nn.Tanh()) for _ in range(3)
        )
        self.layers, self.kind = nn.Sequential(*blocks), kind
        self.accuracy, self.seen = torchmetrics.Accuracy("multiclass", num_classes=16), []
        self.more = torchmetrics.MetricCollection(
            [torchmetrics.Recall("multiclass", num_classes=16)]
        )

    def training_step(self, batch, batch_idx):
        logits = self.layers(batch[0])
        self.log("loss", loss := nn.functional.cross_entropy(logits, batch[1]), on_epoch=True)
        if self.kind == "metrics":
            self.accuracy(logits, batch[1])
            self.log("accuracy", self.accuracy, on_epoch=True)
            return {"loss": loss, "rows": logits.new_tensor(len(logits))}
        if self.kind == "later" and batch_idx == 1:
            self.log("largest", logits.max())
            self.more.update(logits, batch[1])
        if self.kind == "later" and batch_idx == 2:
            return None
        return loss

    def validation_step(self, batch):
        self.log("held out", nn.functional.cross_entropy(self.layers(batch[0]), batch[1]))

    def on_train_batch_end(self, outputs, *_):
        self.seen.append(
            {k: float(v) for k, v in (self.trainer.callback_metrics | (outputs or {})).items()}
        )

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def _lightning(folder, kind, techniques, resume=False, **options):
    torch.manual_seed(0)
    module, rows = (
        Module(kind),
        list(zip(torch.randn(32, 16), torch.randint(16, (32,)), strict=True)),
    )
    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        max_epochs=2, gradient_clip_val=0.1, callbacks=saving, accelerator="cpu", **quiet, **options
    )
    loader = torch.utils.data.DataLoader(rows, 8)
    with forcing(techniques) if techniques else nullcontext():
        limited = snugfit.nn.limit(module) if techniques else module
        trainer.fit(limited, loader, loader, ckpt_path=folder / "epoch=0.ckpt" if resume else None)
    return module


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("batch norm", {}, "checkpointing of layers.0"),
        ("plain", {"accumulate_grad_batches": 2}, "the update in slices"),
        ("metrics", {}, "checkpointing of"),
        ("later", {}, "checkpointing of"),
    ],
)
def test_lightning_logs_and_resumes_as_without_a_limit(tmp_path, capsys, kind, options, words):
    plain = _lightning(tmp_path / "plain", kind, None, **options)
    limited = _lightning(tmp_path, kind, ALL, **options)
    assert words in capsys.readouterr().err
    assert limited.seen == [pytest.approx(each, rel=1e-5) for each in plain.seen]
    assert limited.more["MulticlassRecall"].tp.equal(plain.more["MulticlassRecall"].tp)
    assert limited.more["MulticlassRecall"].fn.equal(plain.more["MulticlassRecall"].fn)
    for module in (limited, _lightning(tmp_path, kind, ALL, True, **options)):
        torch.testing.assert_close(module.state_dict(), plain.state_dict(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_lightnings_own_mixed_precision_is_kept(tmp_path, precision):
    def fitted(techniques):
        scaler = torch.amp.GradScaler("cpu", 1024) if precision == "16-mixed" else None
        plugin = lightning.pytorch.plugins.MixedPrecision(precision, "cpu", scaler)
        return _lightning(
            tmp_path / str(bool(techniques)), "batch norm", techniques, plugins=plugin
        )

    torch.testing.assert_close(fitted(CHECKPOINTED | SPLIT).state_dict(), fitted(None).state_dict())


def test_anything_else_is_refused_with_the_way_out():
    with pytest.raises(snugfit.InputError, match=r"LightningModule, not a .*Linear.*nn\.plan"):
        snugfit.nn.limit(nn.Linear(1, 1), "1GB")
