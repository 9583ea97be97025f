"""The processes that take a step together. This class is one alone; `parallel/` has the others."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

Value = TypeVar("Value")


class Passes(NamedTuple):
    """A step's forward and backward passes, still to be made."""

    batch: Any
    most_rows: int  # in one of them
    rule: Any  # for weighting them, if one has been proven
    loss_of: Callable[[Any], Tensor]
    backward: Callable[[Tensor], None]
    scale_gradients: Callable[[float], None]


class ProcessGroup:
    size = 1
    words = ""  # for the printed plan
    is_sharded = False  # whether FSDP2 holds and moves the weights
    is_pipeline = False
    dtype: torch.dtype | None = None  # to which FSDP2 casts the weights for a pass

    def gather(self, value: Value) -> list[Value]:
        """Each process's value. All must call it at the same point."""
        return [value]

    def price(self, timeline: Any) -> None:
        """Enter what the exchanges hold and cost."""

    def disconnect(self, model: nn.Module) -> None:
        """Let the model run without the others, for a trace. The caller puts its hooks back."""

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around passes on real tensors."""
        yield

    def make(self, passes: Passes) -> Tensor:
        """Leave the gradients of all the processes' rows, and return their loss."""
        raise NotImplementedError

    def total_norm(self, gradients: dict[Tensor, Tensor]) -> Tensor:
        """Over all the processes, from this one's gradient of each weight."""
        return torch.nn.utils.get_total_norm(gradients.values())
