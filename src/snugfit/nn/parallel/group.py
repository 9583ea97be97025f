"""A team whose processes are a group of `torch.distributed`."""

from typing import Any

import torch
import torch.distributed as dist

from snugfit.nn.team import Team, Value


class Group(Team):
    def __init__(self, group: Any = None) -> None:
        self.group, self.size = group, dist.get_world_size(group)

    def gather(self, value: Value) -> list[Value]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        return values


def device_for(current: torch.device) -> torch.device:
    """Under NCCL alone, a model on the CPU is on its way to this process's GPU."""
    if current.type == "cpu" and dist.get_backend() == "nccl":
        return torch.device("cuda", torch.cuda.current_device())
    return current
