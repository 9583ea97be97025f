"""Operator fusion by `torch.compile`, a block at a time, so that other techniques work around it.

The plan is made for the unfused step, with room set aside for the compiler.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from snugfit.memory.limits import MB
from snugfit.nn.training.blocks import wrapped_forward
from snugfit.nn.training.training import Training

COMPILER_BYTES = 400 * MB


class Fusion:
    def __init__(self, training: Training) -> None:
        blocks = training.blocks.values() if training.compile else ()
        self._compiled = {block: torch.compile(block.forward) for block in blocks}

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for block, compiled in self._compiled.items():
                stack.enter_context(wrapped_forward(block, partial(_instead, compiled)))
            yield


def _instead(other: Callable[..., Any], _: object, /, *args: Any, **kwargs: Any) -> Any:
    return other(*args, **kwargs)
