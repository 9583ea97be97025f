"""FSDP2: a model that is sharded, and sharding one that is not."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, fully_shard
from torch.distributed.tensor import distribute_tensor

from snugfit.errors import InputError
from snugfit.nn import internals
from snugfit.nn.costs.sharding import Sharded, separable_blocks
from snugfit.nn.devices.accelerator import placed
from snugfit.nn.parallel.group import select_device
from snugfit.nn.parallel.rows import OwnRows
from snugfit.nn.tracing.substitutes import trace_fake
from snugfit.nn.tracing.tracer import untraceable
from snugfit.nn.training.training import Training


class _ShardExchange(Sharded, OwnRows):
    def __init__(self, model: Any) -> None:
        OwnRows.__init__(self)
        internals.start_fsdp(model)  # or a trial would, and take its hooks away again
        mesh = next(model.parameters()).device_mesh
        if mesh.size() != self.size or "tp" in (mesh.mesh_dim_names or ()):
            raise InputError("A plan needs a model that FSDP2 alone divides among all processes.")
        self._groups = {
            n: each for n, each in model.named_modules() if isinstance(each, FSDPModule)
        }
        policies = [each for m in self._groups.values() for each in internals.fsdp_groups(m)]
        precision, self.device = internals.fsdp_policy(model), policies[0].device
        self.dtype = next(filter(None, (each.mp_policy.param_dtype for each in policies)), None)
        sizes = Counter[str]()
        for name, weight in model.named_parameters():
            owners = (each for each in self._groups if not each or name.startswith(f"{each}."))
            sizes[max(owners, key=len)] += weight.numel() * (self.dtype or weight.dtype).itemsize
        passing = [v for k, v in sizes.items() if k and internals.fsdp_reshards(self._groups[k])]
        gathered = self.dtype or weight.dtype
        Sharded.__init__(
            self,
            sizes.total() - sum(passing),
            [*passing],
            widening=max(1, (precision.reduce_dtype or gathered).itemsize / gathered.itemsize),
            on_host=all(isinstance(each.offload_policy, CPUOffloadPolicy) for each in policies),
        )
        self.words = f"Each of {self.size} processes has this plan, and a share of the weights."

    def disconnect(self, model: nn.Module) -> None:
        for module in model.modules():
            for hooks in internals.forward_hooks(module):
                for key, hook in list(hooks.items()):
                    if getattr(hook, "__module__", "").startswith("torch.distributed.fsdp"):
                        del hooks[key]

    @contextmanager
    def running(self) -> Iterator[None]:
        """A forward pass with no backward pass, as in an evaluation, leaves weights gathered."""
        self._reshard()
        try:
            yield
        finally:
            self._reshard()

    def _reshard(self) -> None:
        for module in self._groups.values():
            module.reshard()


def as_shard(training: Training) -> Training:
    for module in training.model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    group = _ShardExchange(training.model)  # its shares may lie on the host
    target = group.device if group.device.type == "cpu" else placed(select_device(group.device))
    return dataclasses.replace(training, group=group, target=target)


def sharded(training: Training, batch: Any) -> Training:
    """Each block is a group, if it can be. The optimizer gets shards in place of weights."""
    model, blocks = training.model, list(training.blocks)
    try:
        trace = trace_fake(training, batch, training.device.type)
    except InputError:
        raise
    except Exception as error:
        raise untraceable(error) from error
    mesh = init_device_mesh(select_device(training.device).type, (dist.get_world_size(),))
    for name in [*separable_blocks(trace, blocks, training.names()), ""]:
        before = dict((module := model.get_submodule(name)).named_parameters())
        fully_shard(module, mesh=mesh)
        _replace(training, {before[key]: new for key, new in module.named_parameters()})
    return dataclasses.replace(training)


def _replace(training: Training, shards: dict[Any, Any]) -> None:
    optimizer = training.optimizer
    for group in optimizer.param_groups:
        group["params"][:] = [shards.get(weight, weight) for weight in group["params"]]
    for old, new in shards.items():
        if old is not new and old in optimizer.state:
            optimizer.state[new] = {
                name: distribute_tensor(each, new.device_mesh, new.placements)
                if getattr(each, "shape", None) == old.shape
                else each
                for name, each in optimizer.state.pop(old).items()
            }
