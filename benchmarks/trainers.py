"""Hugging Face's Trainer and Lightning at half their plain peak, each run in a fresh process."""

import json
import shutil
import sys
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks import process
from benchmarks.table import print_table

STEPS, STOP = 20, 10


def hugging_face(folder: Path, limit: int, resume: bool):
    """distilgpt2 on paragraphs of Python's reference manual, 8 × up to 256 tokens."""
    import transformers

    import snugfit.nn

    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    pieces = (piece for text in topics.values() for piece in text.split("\n\n\n"))
    rows = [tokenizer(" ".join(each.split()), truncation=True, max_length=256) for each in pieces]
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0
    )
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=STEPS,
        warmup_steps=3,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=STOP,
        per_device_eval_batch_size=2,
        save_steps=STOP,
        save_strategy="steps" if limit else "no",
        use_cpu=True,
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = transformers.Trainer(model, arguments, collator, rows[4:], rows[:4])
    if limit:
        snugfit.nn.limit(trainer, limit)
    trainer.train(str(folder / f"checkpoint-{STOP}") if resume else None)
    return model, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def lightning(folder: Path, limit: int, resume: bool):
    """ResNet-50 at a quarter of its width, on 64 generated images of 224 × 224."""
    import lightning
    import torch
    import transformers

    import snugfit.nn

    losses = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            config = transformers.ResNetConfig(
                num_labels=10, embedding_size=16, hidden_sizes=[64, 128, 256, 512]
            )
            self.net = transformers.ResNetForImageClassification(config).train()

        def training_step(self, batch):
            self.log("loss", loss := self.net(batch[0], batch[1]).loss)
            return loss

        def on_train_batch_end(self, *_):
            losses.append(float(self.trainer.callback_metrics["loss"]))

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 1e-3, momentum=0.9)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    class Images(torch.utils.data.Dataset):
        def __len__(self):
            return 64 * STOP

        def __getitem__(self, k):
            return torch.randn(3, 224, 224, generator=torch.Generator().manual_seed(k)), k % 10

    torch.manual_seed(0)
    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1)
    # Given max_steps, Lightning itself repeats a batch when it resumes at the end of an epoch.
    trainer = lightning.Trainer(
        max_epochs=STEPS // STOP,
        gradient_clip_val=1.0,
        callbacks=saving,
        logger=False,
        accelerator="cpu",
    )
    module = snugfit.nn.limit(Module(), limit) if limit else Module()
    start = folder / f"step={STOP}.ckpt" if resume else None
    trainer.fit(module, torch.utils.data.DataLoader(Images(), 64), ckpt_path=start)
    return module, losses


def _compare(name: str, folder: Path) -> None:
    import torch

    def run(label: str, limit: int, resume: bool = False):
        place = folder / name / ("limited" if limit else "plain")
        arguments = name, place, limit, int(resume), folder / name / label
        ran = process.run(sys.executable, "-m", "benchmarks.trainers", *arguments).checked()
        weights = torch.load(folder / name / label, weights_only=True)
        return ran, json.loads(ran.stdout.splitlines()[-1]), weights

    runs = {"Plain": run("plain.pt", 0)}
    limit = runs["Plain"][0].peak // 2
    runs["Limited"] = run("limited.pt", limit)
    runs[f"Resumed from step {STOP}"] = run("resumed.pt", limit, resume=True)
    rows, before = [], runs["Plain"]
    for label, (ran, losses, weights) in runs.items():
        pairs = zip(losses[::-1], runs["Plain"][1][::-1], strict=False)
        apart = max(float((weights[key] - before[2][key]).abs().max()) for key in weights)
        figures = f"{max(abs(a - b) for a, b in pairs):.1e}", f"{apart:.1e}"
        rows.append([label, f"{ran.peak / 1e6:.0f}", f"{ran.seconds:.0f}", *figures])
        before = ran, losses, weights
    header = ["Run", "Peak RSS, MB", "Seconds", "Loss, from plain", "Weights, from the row above"]
    print_table(f"{name}, under {limit / 1e6:.0f}MB", header, rows)
    shutil.rmtree(folder / name)


def with_hugging_face(folder: Path, _rows: int, _repeats: int) -> None:
    _compare("hugging_face", folder)


def with_lightning(folder: Path, _rows: int, _repeats: int) -> None:
    _compare("lightning", folder)


if __name__ == "__main__":
    import torch

    which, place, size, again, out = sys.argv[1:]
    trained, found = globals()[which](Path(place), int(size), again == "1")
    Path(out).parent.mkdir(parents=True, exist_ok=True)
    torch.save(trained.state_dict(), out)
    print(f"\n{json.dumps(found)}")
