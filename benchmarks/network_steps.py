"""A training step for each line of input: `NAME plain`, or `NAME plan|loop|lightning LIMIT`."""

import json
import re
import sys
import time
from functools import partial

import torch

from benchmarks.architectures import build
from snugfit import MemoryLimitError
from snugfit.memory import meter
from snugfit.memory.limits import parse_size

_told = {}  # with each answer


def loss_fn(model, batch):
    return model(**batch).loss


def own_step(model, optimizer, batch) -> None:
    loss_fn(model, batch).backward()
    optimizer.step()
    optimizer.zero_grad()


def in_lightning(model, optimizer, batch, limit: str) -> None:
    import lightning

    from snugfit import nn

    class Module(lightning.LightningModule):
        def training_step(self, _):
            return loss_fn(self.net, batch)

        def configure_optimizers(self):
            return optimizer

    def batches():
        answer()
        for _ in sys.stdin:
            start = time.perf_counter()
            yield 0
            answer(seconds=time.perf_counter() - start)

    class Steps:
        __iter__, __len__ = lambda _: batches(), lambda _: 10**6  # so it does not read ahead

    answer_with_predictions()
    (module := Module()).net = model
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True)
    trainer.fit(nn.limit(module, limit), Steps())


def answer(**facts) -> None:
    print(json.dumps(facts | _told | {"peak": meter.peak()}), flush=True)


def answer_with_predictions() -> None:
    """With the highest of the peaks that a limit prints."""
    from snugfit.nn.trainers import hosted

    def note(words, say=hosted.say):
        size = parse_size(re.search(r"Predicted peak: (\S+)", words)[1], "peak")
        _told["predicted"] = max(_told.get("predicted", 0), size)
        say(words)

    hosted.say = note


def main(name: str, mode: str, *settings: str) -> None:
    model, batch = build(name)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-5)
    if mode == "plan":
        start = time.perf_counter()
        from snugfit import nn

        try:
            plan = nn.plan(model, optimizer, loss_fn, batch, settings[0])
        except MemoryLimitError as error:
            answer(needed=error.needed)
            return
        answer(planning=time.perf_counter() - start, predicted=plan.predicted_peak, words=str(plan))
        step = plan.step
    elif mode == "lightning":
        in_lightning(model, optimizer, batch, settings[0])
        return
    else:
        if mode == "loop":
            from snugfit import nn

            answer_with_predictions()
            nn.limit(model, settings[0], optimizer=optimizer)
        step = partial(own_step, model, optimizer)
        answer()
    for _ in sys.stdin:
        start = time.perf_counter()
        step(batch)
        answer(seconds=time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
