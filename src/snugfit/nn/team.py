"""The processes that take a step together. This class is one alone; `parallel/` has the others."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from snugfit.nn.mix import Mix

Value = TypeVar("Value")


class Passes(NamedTuple):
    """A step's forward and backward passes, still to be made."""

    batch: Any
    most_rows: int  # in one of them
    rule: Any  # for weighing them, if one has been proven
    loss_of: Callable[[Any], Tensor]
    backward: Callable[[Tensor], None]
    weights: list[Tensor]


class Team:
    size = 1
    share = 1.0  # of each weight, that this process holds
    gathered_bytes = 0  # of other processes' shares, during a forward pass
    words = ""  # for the printed plan
    proven: Any = None  # how a batch may be split, or why not, if no plan can find that out
    splits_rows = False  # whether the processes' batches are parts of one
    may_be_plain = offloads = chunks = slices = True

    def gather(self, value: Value) -> list[Value]:
        """Each process's value. All must call it at the same point."""
        return [value]

    def common_part(self, mix: Mix) -> Mix:
        """What of a mix has to be the same in all processes."""
        return mix

    def account(self, ledger: Any) -> None:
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

    def clip(self, weights: list[Tensor], most: float) -> None:
        torch.nn.utils.clip_grad_norm_(weights, most)
