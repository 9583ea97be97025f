"""What watching costs: time on distilgpt2, and memory over 100,000 tiny steps."""

import itertools
import statistics
import time
from contextlib import nullcontext
from pathlib import Path

from benchmarks.table import print_table
from snugfit.memory import meter

ROUNDS, STEPS, TINY_STEPS = 2, 4, 100_000


def cost(_folder: Path, _rows: int, _repeats: int) -> None:
    import torch
    import transformers

    import snugfit.nn

    def steps(model, optimizer, loss_of, count: int) -> list[float]:
        ends = [time.perf_counter()]
        for _ in range(count):
            loss_of(model).backward()
            optimizer.step()
            optimizer.zero_grad()
            ends.append(time.perf_counter())
        return [b - a for a, b in itertools.pairwise(ends)]

    tiny = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    work = tiny, torch.optim.SGD(tiny.parameters(), 0.01), lambda m: m(torch.ones(8)).square().sum()
    plain, rows = statistics.mean(steps(*work, 5000)), []
    with snugfit.nn.watch(*work[:2]):
        for done in range(1000, TINY_STEPS + 1, 1000):
            each = statistics.mean(steps(*work, 1000))
            if done in (1000, 10_000, TINY_STEPS):
                rows.append(
                    [f"{done:,}", f"{meter.resident() / 1e6:.1f}", f"{1e6 * (each - plain):.0f}"]
                )
    print_table("A tiny model, watched", ["Steps", "RSS, MB", "Added to a step, µs"], rows)

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    ids = torch.randint(50_257, (2, 128))
    work = model, torch.optim.AdamW(model.parameters()), lambda m: m(ids, labels=ids).loss
    steps(*work, 2)
    seconds: dict[bool, list[list[float]]] = {False: [], True: []}
    for watched in [False, True, True, False] * ROUNDS:
        with snugfit.nn.watch(*work[:2]) if watched else nullcontext():
            seconds[watched].append(steps(*work, STEPS))
    rows = []
    for name, part in {
        "The first two, followed in detail": slice(2),
        "Later": slice(2, None),
    }.items():
        plain, own = (statistics.median(t for run in seconds[k] for t in run[part]) for k in (0, 1))
        rows.append([name, f"{plain:.2f}", f"{own:.2f}", f"{own / plain:.3f}×"])
    print_table("distilgpt2, 2 × 128 tokens", ["Steps", "Plain, s", "Watched, s", "Ratio"], rows)
