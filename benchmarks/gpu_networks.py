"""python -m benchmarks.gpu_networks [MODEL...]: planned steps on a GPU, beside plain ones."""

import argparse
import gc
import statistics
import sys
import time
from functools import partial
from types import SimpleNamespace

import torch

import snugfit.nn
from benchmarks.architectures import build
from benchmarks.network_steps import loss_fn, own_step
from benchmarks.networks import MB, NAMES
from benchmarks.table import print_table
from snugfit.memory import meter

TIMES_THE_ROWS = 16  # of the CPU's batch
SHARES_OF_THE_WAY = (0, 0.15, 0.5)  # from the least limit to the plain peak
STEPS = 5
STAND_IN = SimpleNamespace(  # for `torch.cuda`, in a rehearsal
    synchronize=lambda: None,
    empty_cache=meter.return_freed_memory,
    reset_peak_memory_stats=lambda: None,
    max_memory_reserved=meter.peak,
    max_memory_allocated=meter.peak,
)


def median_seconds(step, batch, device) -> float:
    """Without the first step."""
    times = []
    for _ in range(STEPS):
        start = time.perf_counter()
        step(batch)
        device.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def compare(name: str, model, batch, place: str) -> list[str]:
    device = torch.cuda if place == "cuda" else STAND_IN
    limit_name = "device_memory_limit" if place == "cuda" else "memory_limit"
    model.to(place)
    batch = {key: torch.cat([each] * TIMES_THE_ROWS).to(place) for key, each in batch.items()}

    def fresh_optimizer():
        gc.collect()
        device.empty_cache()
        device.reset_peak_memory_stats()
        return torch.optim.AdamW(model.parameters(), 1e-5)

    def plan_within(limit):
        return snugfit.nn.plan(model, fresh_optimizer(), loss_fn, batch, **{limit_name: limit})

    def cell(limit: int) -> str:
        with plan_within(limit) as plan:
            ratio = median_seconds(plan.step, batch, device) / seconds
            reserved = device.max_memory_reserved()
            error = plan.predicted_peak / device.max_memory_allocated() - 1
            print(name, plan, sep="\n", file=sys.stderr)
        kept = f"{reserved // MB} of {limit // MB}" + " OVER" * (reserved > limit)
        return f"{kept}, {error:+.1%}, {ratio:.2f}×"

    seconds = median_seconds(partial(own_step, model, fresh_optimizer()), batch, device)
    peak = device.max_memory_reserved()
    try:
        plan_within(1)
    except snugfit.MemoryLimitError as refusal:
        least = refusal.needed
    limits = [least + int(share * max(0, peak - least)) for share in SHARES_OF_THE_WAY]
    return [name, f"{peak // MB}, {seconds:.3f} s", *map(cell, limits)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_networks")
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"of {NAMES}")
    parser.add_argument("--rehearse", action="store_true", help="a tiny model, without a GPU")
    options = parser.parse_args()
    names, place = options.names or NAMES.split(","), "cuda"
    if options.rehearse:
        names, place = ["tiny"], "cpu"
    title = "Reserved of limit in MB, error of the prediction, time"
    header = ["Model", "Plain", "Least limit", "Second", "Third"]
    for name in names:  # a table for each, so that a failure loses no earlier figure
        print_table(title, header, [compare(name, *build(name), place)])


if __name__ == "__main__":
    main()
