"""Which kind of process group a model is trained by."""

import gc
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from snugfit.errors import InputError
from snugfit.nn.devices.device import Device
from snugfit.nn.search.constraints import Findings
from snugfit.nn.training.hugging_face import as_planned
from snugfit.nn.training.training import Training


def in_a_group(
    training: Training, batch: Any, parallel: str | None, device_for: Callable[[Training], Device]
) -> tuple[Training, Findings | None]:
    """Also returns what trials have found, if only the undivided model could make them."""
    from snugfit.nn.parallel import replicas, shards

    model = training.model
    is_replica, is_sharded = (
        isinstance(model, DistributedDataParallel),
        isinstance(model, FSDPModule),
    )
    if not is_sharded and any(isinstance(each, DTensor) for each in model.parameters()):
        raise InputError(
            "Only a part of the model is sharded. Call fully_shard on the whole, last."
        )
    if parallel is None:
        if is_replica:
            return replicas.as_replica(training), None
        return shards.as_shard(training) if is_sharded else training, None
    if parallel not in ("fsdp", "pipeline"):
        raise InputError(f'parallel is {parallel!r}. Use "fsdp", "pipeline" or None.')
    if not dist.is_initialized() or dist.get_world_size() < 2:
        raise InputError(
            f'parallel="{parallel}" needs several processes. Start them with torchrun, and call '
            "torch.distributed.init_process_group() first."
        )
    if is_replica or (is_sharded and parallel != "fsdp"):
        raise InputError("The model is parallel already. Drop `parallel`, or pass the plain model.")
    with as_planned(training):
        if parallel == "fsdp":
            return shards.as_shard(
                training if is_sharded else shards.sharded(training, batch)
            ), None
        from snugfit.nn.parallel.cutting import as_stage

        stage = as_stage(training, batch, device_for)
    gc.collect()  # the trial's objects form cycles, which hold the other stages' weights
    return stage
