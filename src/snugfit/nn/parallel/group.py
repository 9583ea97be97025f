"""A team whose processes are a group of `torch.distributed`."""

import sys
from typing import Any

import torch
import torch.distributed as dist

from snugfit.nn.team import Team, Value


class Group(Team):
    def __init__(self, group: Any = None) -> None:
        self.group, self.size = group, dist.get_world_size(group)

    def gather(self, value: Value) -> list[Value]:
        caller, found = sys._getframe(1), list[Any]([None] * self.size)
        dist.all_gather_object(found, ((caller.f_code.co_name, caller.f_lineno), value), self.group)
        if len({place for place, _ in found}) > 1:
            raise RuntimeError(
                "The processes are out of step: one has met an error, or has skipped a step. "
                "All must make the same calls, and an error in one has to end them all."
            )
        return [each for _, each in found]


def device_for(current: torch.device) -> torch.device:
    """Under NCCL alone, a model on the CPU is on its way to this process's GPU."""
    if current.type == "cpu" and dist.get_backend() == "nccl":
        return torch.device("cuda", torch.cuda.current_device())
    return current
