"""python -m benchmarks.gpu_networks [MODEL...]: planned steps on a GPU, beside plain ones."""

import gc
import statistics
import sys
import time
from functools import partial

import torch

import snugfit.nn
from benchmarks.architectures import build
from benchmarks.network_steps import by_hand, loss_fn
from benchmarks.networks import MB, NAMES
from benchmarks.table import print_table

TIMES_THE_ROWS = 16  # of the CPU's batch
SHARES_OF_THE_WAY = (0, 0.15, 0.5)  # from the least limit to the plain peak
STEPS = 5


def median_seconds(step, batch) -> float:
    """Without the first step."""
    times = []
    for _ in range(STEPS):
        start = time.perf_counter()
        step(batch)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def compare(name: str) -> list[str]:
    model, batch = build(name)
    model.cuda()
    batch = {key: torch.cat([each] * TIMES_THE_ROWS).cuda() for key, each in batch.items()}

    def fresh_optimizer():
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        return torch.optim.AdamW(model.parameters(), 1e-5)

    def plan_within(limit):
        return snugfit.nn.plan(model, fresh_optimizer(), loss_fn, batch, device_memory_limit=limit)

    def cell(limit: int) -> str:
        with plan_within(limit) as plan:
            ratio = median_seconds(plan.step, batch) / seconds
            reserved = torch.cuda.max_memory_reserved()
            error = plan.predicted_peak / torch.cuda.max_memory_allocated() - 1
            print(name, plan, sep="\n", file=sys.stderr)
        kept = f"{reserved // MB} of {limit // MB}" + " OVER" * (reserved > limit)
        return f"{kept}, {error:+.1%}, {ratio:.2f}×"

    seconds = median_seconds(partial(by_hand, model, fresh_optimizer(), 0), batch)
    peak = torch.cuda.max_memory_reserved()
    try:
        plan_within(1)
    except snugfit.MemoryLimitError as refusal:
        least = refusal.needed
    limits = [least + int(share * (peak - least)) for share in SHARES_OF_THE_WAY]
    return [name, f"{peak // MB}, {seconds:.3f} s", *map(cell, limits)]


if __name__ == "__main__":
    print_table(
        "Reserved of limit in MB, error of the prediction, time",
        ["Model", "Plain", "Least limit", "Second", "Third"],
        [compare(name) for name in sys.argv[1:] or NAMES.split(",")],
    )
