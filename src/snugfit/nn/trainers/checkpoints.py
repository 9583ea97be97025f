"""Loading a checkpoint without holding it whole."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.memory.spill import cache_folder
from snugfit.nn import internals
from snugfit.nn.devices.disk import Disk
from snugfit.nn.devices.tier import LEAST_BYTES


@contextmanager
def loading(model: nn.Module) -> Iterator[None]:
    """`torch.load` maps its file, and a saved weight's pages are dropped once it is copied."""
    disk, copied = Disk(cache_folder()), list[Tensor]()
    own = torch.load

    def mapping(f: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs.setdefault("mmap", isinstance(f, str | os.PathLike))
        return own(f, *args, **kwargs)

    def release() -> None:
        while copied:
            if disk.adopt(each := copied.pop()):
                disk.release(each)

    def before(module: nn.Module, saved: dict[str, Any], prefix: str, *_: object) -> None:
        release()
        found = (saved.get(prefix + name) for name in internals.own_parameters(module))
        copied.extend(x for x in found if type(x) is Tensor and x.nbytes >= LEAST_BYTES)

    with ExitStack() as stack:
        stack.callback(release)
        stack.callback(setattr, torch, "load", own)
        vars(torch)["load"] = mapping  # PyTorch 2.6 has no setting for it
        for module in model.modules():
            stack.enter_context(module.register_load_state_dict_pre_hook(before))
        yield
