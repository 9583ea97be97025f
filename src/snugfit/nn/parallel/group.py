"""The processes of `torch.distributed`, and the device of each."""

import os
import sys
from typing import Any

import torch
import torch.distributed as dist

from snugfit.nn.training.processes import ProcessGroup, Value


class Group(ProcessGroup):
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


def select_device(current: torch.device) -> torch.device:
    """Where this process computes. It becomes the current GPU, on which NCCL gathers objects.

    If the group has no backend for the CPU, a model that is there is on its way to a GPU.
    """
    # `get_backend` says "undefined" after a bare `init_process_group()`.
    served = [each.partition(":")[0] for each in dist.get_backend_config().split(",")]
    if current.type == "cpu" and "cpu" not in served:
        module = torch.get_device_module(served[0])
        # Unless the user has chosen one, every process would take the first.
        local = int(os.environ.get("LOCAL_RANK", dist.get_rank())) % module.device_count()
        current = torch.device(served[0], module.current_device() or local)
    if current.type != "cpu":
        torch.get_device_module(current).set_device(current)
    return current
