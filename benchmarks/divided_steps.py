"""Three steps of a model that is mostly weights: `LIMIT`, or under torchrun `LIMIT WAY`.

Its optimizer is not one that a plan may slice, so its state cannot go to disk.
"""

import json
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

import snugfit.nn
from snugfit.memory import meter


class OwnAdam(torch.optim.Adam):
    pass


def loss_fn(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def main(limit: str, parallel: str | None = None) -> dict:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    if parallel:
        dist.init_process_group("gloo")
    layers = (
        nn.Sequential(nn.Linear(1024, 1024), nn.LayerNorm(1024), nn.Tanh()) for _ in range(40)
    )
    model, batch = nn.Sequential(*layers), torch.randn(2, 16, 1024)
    if parallel in ("ddp", "fsdp"):
        batch = batch.chunk(dist.get_world_size(), 1)[dist.get_rank()]
    optimizer, batch = OwnAdam(model.parameters(), 1e-5), tuple(batch)
    if parallel == "ddp":
        model, parallel = nn.parallel.DistributedDataParallel(model), None
    try:
        plan = snugfit.nn.plan(model, optimizer, loss_fn, batch, limit, parallel=parallel)
    except snugfit.MemoryLimitError as error:
        return {"needed": error.needed, "words": str(error)}
    start = time.perf_counter()
    losses = [float(plan.step(batch)) for _ in range(3)]
    seconds = (time.perf_counter() - start) / 3
    return {
        "losses": losses,
        "seconds": seconds,
        "predicted": plan.predicted_peak,
        "words": str(plan),
    }


if __name__ == "__main__":
    sys.stdout.write(json.dumps(main(*sys.argv[1:]) | {"peak": meter.peak()}) + "\n")
    if dist.is_initialized():
        dist.destroy_process_group()
