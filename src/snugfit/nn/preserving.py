"""Running a model without leaving a mark on it or on the random generators."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn


class Generators:
    """The state of the global random generators, as it is now."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._cpu = torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        if self._cuda is not None:
            torch.cuda.set_rng_state(self._cuda, self._device)


def autocast_as_now(kind: str) -> Callable[[], torch.autocast]:
    """For work that is put off."""
    now = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    return partial(torch.autocast, kind, *now, torch.is_autocast_cache_enabled())


@contextmanager
def generators_preserved(device: torch.device) -> Iterator[None]:
    before = Generators(device)
    try:
        yield
    finally:
        before.restore()


@contextmanager
def attributes_preserved(model: nn.Module) -> Iterator[None]:
    """Undo what the block assigns to any module, and what it adds to their lists and dicts."""
    held: list[Any] = [vars(module) for module in model.modules()]
    held += [each for own in held for each in own.values() if isinstance(each, list | dict)]
    before = list(map(copy.copy, held))
    try:
        yield
    finally:
        for container, contents in zip(held, before, strict=True):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
