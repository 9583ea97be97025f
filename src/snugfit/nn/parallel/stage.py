"""One stage's part of a forward pass, made by running the user's whole loss function.

Links of earlier stages hand their input on unchanged, the stage's first link gets what was
received in place of that, and the pass is cut short where the next stage begins.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from snugfit.nn.parallel.chain import Link
from snugfit.nn.tracing.operators import size_of
from snugfit.nn.training.batches import count_rows
from snugfit.nn.training.blocks import wrapped_forward
from snugfit.nn.training.training import LossFunction


class _CutError(Exception):
    """The rest is for later stages."""


class Stage:
    def __init__(self, loss_fn: LossFunction, links: list[Link], stretch: range) -> None:
        self._loss_fn, self._earlier = loss_fn, links[: max(0, stretch.start - 1)]
        self._own = links[len(self._earlier) : stretch.stop - 1]
        self._first = self._own[0] if stretch.start else None
        self._later = links[stretch.stop - 1 :]
        self.skipped = [link.name for link in self._earlier + self._later]
        self.received: Tensor | None = None  # None, in a trace: any tensor of its shape will do
        self.row_bytes = 0.0  # that crossed a cut in the last pass
        self.ends: list[Tensor] = []  # of the last pass: what came in, if anything, and what left

    def __str__(self) -> str:
        names = [link.name for link in self._own]
        return " to ".join(dict.fromkeys(names[:1] + names[-1:])) or "what precedes the blocks"

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """But for the last stage's, it only stands for a loss."""
        self.ends = []
        with ExitStack() as stack:
            wrappers = [(link, partial(_handed_on, link)) for link in self._earlier]
            for link, wrapper in wrappers + [(link, self._cut) for link in self._later[:1]]:
                stack.enter_context(wrapped_forward(model.get_submodule(link.name), wrapper))
            if self._first:
                first = model.get_submodule(self._first.name)
                stack.enter_context(first.register_forward_pre_hook(self._receive, prepend=True))
            try:
                self.ends.append(loss := self._loss_fn(model, batch))
            except _CutError:
                loss = self.ends[-1].sum()
        self.row_bytes = max(map(size_of, self.ends)) / count_rows(batch)
        return loss

    def _receive(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        given = args[0].detach().requires_grad_() if self.received is None else self.received
        self.ends.append(given)
        return given.clone(), *args[1:]  # a block may change its input in place

    def _cut(self, _: Callable[..., Any], hidden: Tensor, /, *_args: Any, **_kwargs: Any) -> Any:
        self.ends.append(hidden)
        raise _CutError


def _handed_on(
    link: Link, _: Callable[..., Any], hidden: Tensor, /, *_args: Any, **_kw: Any
) -> Any:
    return hidden if link.beside is None else (hidden, *link.beside)
