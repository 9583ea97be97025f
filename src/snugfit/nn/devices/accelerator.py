"""A GPU, or any device whose PyTorch module has the memory functions of `torch.cuda`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from snugfit.errors import InputError
from snugfit.memory.limits import LimitSetting, ceiling_of
from snugfit.nn.devices.device import Device
from snugfit.nn.devices.host import Host
from snugfit.nn.training.snapshot import preserved

_AUTO_SHARE = 0.9  # of its free memory


class Accelerator(Device):
    """Its limit is on what PyTorch reserves. The driver's context comes on top."""

    limit_name = "device memory limit"

    def __init__(self, place: torch.device, setting: LimitSetting, host_limit: int) -> None:
        self._module = module = torch.get_device_module(place)
        if not hasattr(module, "get_per_process_memory_fraction"):
            raise InputError(
                f"PyTorch cannot hold {place.type} to a memory limit. Use the CPU or a CUDA GPU."
            )
        spare = int(_AUTO_SHARE * module.mem_get_info(place)[0])
        host = Host(place, host_limit)
        super().__init__(place, ceiling_of(setting, module.memory_reserved(place), spare), host)
        self._load_workspaces()

    def held(self) -> int:
        self._module.empty_cache()
        return self._module.memory_allocated(self.place)

    def peak(self) -> int:
        return self._module.max_memory_reserved(self.place)

    def free(self) -> int:
        return self._module.mem_get_info(self.place)[0]

    def share_of(self, tensors: Iterable[Tensor]) -> int:
        return sum(
            each.nbytes for each in tensors if each.device == self.place and not each.is_sparse
        )

    def held_by_others(self) -> int:
        """The free parts of segments that are in use."""
        return self._module.memory_reserved(self.place) - self._module.memory_allocated(self.place)

    def ceiling(self) -> int:
        return min(self.limit, self._module.memory_reserved(self.place) + self.free())

    @contextmanager
    def enforced(self, limit: int | None = None) -> Iterator[None]:
        """The allocator empties its cache, and then fails, before it passes the limit."""
        before = self._module.get_per_process_memory_fraction(self.place)
        share = (limit or self.limit) / self._module.mem_get_info(self.place)[1]
        self._module.set_per_process_memory_fraction(min(share, before), self.place)
        try:
            yield
        finally:
            self._module.set_per_process_memory_fraction(before, self.place)

    def reserve(self, sizes: Iterable[float]) -> None:
        """The allocator keeps them in its cache, for the next blocks of these sizes."""
        [torch.empty(int(size), dtype=torch.uint8, device=self.place) for size in sizes]

    def synchronize(self) -> None:
        self._module.synchronize(self.place)

    def _load_workspaces(self) -> None:
        """cuBLAS takes one in each thread, at its first product. From then on it is `held`."""
        with torch.enable_grad(), preserved(self.place):
            weight = torch.ones(2, 2, device=self.place, requires_grad=True)
            F.linear(weight, weight, weight[0]).sum().backward()


def placed(device: str | torch.device) -> torch.device:
    """With its index, as tensors report it."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f'PyTorch cannot use the device "{device}" ({cause}). Use "cpu", or "cuda" for a GPU.'
        ) from None
