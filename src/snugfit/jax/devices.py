"""What each device holds, and what a compiled function would add to that."""

import math
from typing import Any

import jax

from snugfit.jax.sharding import shardings_of
from snugfit.memory import meter
from snugfit.memory.limits import AUTO_SHARE, MB, LimitSetting, ceiling_of

UNSEEN_ON_A_CPU = 32 * MB  # its runtime's scratch space, which the analysis leaves out


class JaxBudget:
    """A limit on each of the devices that run a function of `arguments`.

    Every device runs the same program on shards of the same size, so the one with the least `room`
    decides. That is `tightest`, whose limit is `ceiling`.
    """

    def __init__(self, arguments: Any, limit: LimitSetting) -> None:
        devices = _devices_of(arguments)
        self.held, ceilings = {}, {}
        for device in devices:
            self.held[device], spare = _held_and_spare(device, len(devices))
            ceilings[device] = ceiling_of(limit, self.held[device], spare)
        self.tightest = min(devices, key=lambda device: ceilings[device] - self.held[device])
        self.ceiling = ceilings[self.tightest]
        self.room = self.ceiling - self.held[self.tightest]

    def added_by(self, jitted: Any, *arguments: Any) -> float:
        """The bytes that a call adds to a device. Nothing is run, so nothing is donated."""
        try:
            found = jitted.lower(*arguments).compile().memory_analysis()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return math.inf  # a compiler may itself refuse what the device cannot hold
        results = found.output_size_in_bytes - found.alias_size_in_bytes
        copies = jax.tree.leaves(jax.tree.map(_to_copy, arguments, shardings_of(arguments)))
        unseen = UNSEEN_ON_A_CPU * (self.tightest.platform == "cpu")
        program = found.generated_code_size_in_bytes + found.temp_size_in_bytes
        return sum(copies) + results + program + unseen

    def peak(self, added: float) -> int:
        """On the device that holds the most."""
        return max(self.held.values()) + int(added)


def _devices_of(arguments: Any) -> list[Any]:
    if shardings := jax.tree.leaves(shardings_of(arguments)):
        return list(shardings[0].mesh.devices.flat)
    arrays = [each for each in jax.tree.leaves(arguments) if isinstance(each, jax.Array)]
    committed = [each for each in arrays if each.committed]
    return list((committed[0] if committed else jax.numpy.zeros(())).devices())


def _to_copy(leaf: Any, sharding: Any) -> int:
    """The bytes of an argument's shard, unless it is in place already."""
    if isinstance(leaf, jax.Array) and sharding in (None, leaf.sharding):
        return 0
    like = jax.typeof(leaf)
    shape = sharding.shard_shape(like.shape) if sharding else like.shape
    return math.prod(shape) * like.dtype.itemsize


def _held_and_spare(device: Any, devices: int) -> tuple[int, int]:
    if stats := device.memory_stats():
        return stats["bytes_in_use"], stats["bytes_limit"] - stats["bytes_in_use"]
    buffers = {  # by address, since arrays may share one
        shard.data.unsafe_buffer_pointer(): shard.data.nbytes
        for array in jax.live_arrays(device.platform)
        for shard in array.addressable_shards
        if shard.device == device
    }
    return sum(buffers.values()), int(AUTO_SHARE * meter.available()) // devices
