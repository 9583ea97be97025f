"""A training step for each line of input: `NAME plan LIMIT`, or `NAME hand ROWS CHECKPOINTS`."""

import json
import sys
import time
from functools import partial

import torch

from benchmarks.architectures import build
from snugfit import MemoryLimitError
from snugfit.memory import meter


def loss_fn(model, batch):
    return model(**batch).loss


def by_hand(model, optimizer, rows: int, batch) -> None:
    """Gradient accumulation as people write it. With 0 rows it is the plain step."""
    whole = len(batch["labels"])
    for start in range(0, whole, rows := rows or whole):
        part = {name: each[start : start + rows] for name, each in batch.items()}
        (loss_fn(model, part) * len(part["labels"]) / whole).backward()
    optimizer.step()
    optimizer.zero_grad()


def answer(**facts) -> None:
    print(json.dumps(facts | {"peak": meter.peak()}), flush=True)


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
    else:
        if int(settings[1]):
            model.gradient_checkpointing_enable()
        step = partial(by_hand, model, optimizer, int(settings[0]))
        answer()
    for _ in sys.stdin:
        start = time.perf_counter()
        step(batch)
        answer(seconds=time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
