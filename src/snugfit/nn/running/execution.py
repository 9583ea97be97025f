"""A strategy made ready to run. It starts as the plain step, and each technique adds to it."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from snugfit.nn.costs.workload import Workload
from snugfit.nn.devices.device import Device
from snugfit.nn.running.gradients import Gradient, Gradients
from snugfit.nn.running.saved_tensors import Claim, first_of, saving_by
from snugfit.nn.tracing.trace import Trace
from snugfit.nn.training.hugging_face import without_decoding_cache
from snugfit.nn.training.processes import Passes

Evidence = Mapping[Any, Any]  # what the trial of each kind of technique has found


class SharedError(Exception):
    """A technique has failed, and all the processes of a group raise this together."""


class Applied(Protocol):
    rewrites_pass: ClassVar[bool]

    def apply(self, execution: "Execution") -> None: ...


class Execution:
    def __init__(
        self, workload: Workload, trace: Trace, device: Device, evidence: Evidence
    ) -> None:
        """`trace` is of a pass under the strategy."""
        self.trace = trace
        self.workload, self.training, self.device = workload, workload.training, device
        self.evidence, self.gradients = evidence, Gradients(self.training, device.tier)
        self.lasting = ExitStack()  # until another strategy takes over
        self.lasting.callback(self.gradients.close)
        self.offloaded_weights: set[Tensor] = set()
        self.offloaded_state: set[Tensor] = set()  # the weights whose optimizer state is
        self.around_step: list[Callable[[], AbstractContextManager[object]]] = []
        self.around_forward: list[Callable[[Any], AbstractContextManager[object]]] = []
        self.claims: list[Claim] = []  # on the tensors that autograd saves
        self.most_rows, self.rule = sys.maxsize, None
        self.update_weight: Callable[[Tensor, dict[str, Any], Gradient], None] | None = None
        self.failure: SharedError | None = None

    def fail(self, error: SharedError) -> None:
        """Other processes wait for the rest of the pass, so among several it is raised after."""
        if self.training.group.size == 1:
            raise error
        self.failure = self.failure or error

    @contextmanager
    def passes(self, batch: Any, backward: Callable[[Tensor], None]) -> Iterator[Passes]:
        """The techniques are applied for this block, which makes the passes."""
        self.failure = None
        with _no_graph_left_behind(self.device.place), ExitStack() as stack:
            stack.enter_context(without_decoding_cache(self.training.model))
            for each in self.around_step:
                stack.enter_context(each())
            yield Passes(
                batch, self.most_rows, self.rule, self._loss, backward, self.gradients.scale
            )

    def _loss(self, batch: Any) -> Tensor:
        with ExitStack() as stack:
            for each in self.around_forward:
                stack.enter_context(each(batch))
            if self.claims:
                stack.enter_context(saving_by(first_of(self.claims)))
            return self.training.loss(batch)


@contextmanager
def _no_graph_left_behind(device: torch.device) -> Iterator[None]:
    """A failed backward pass leaves its nodes, with all they saved, in autograd's queues.

    A queue gives out the newest first, so a pass from older nodes empties them.
    """
    older = torch.zeros((), requires_grad=True).to(device).clone()
    try:
        yield
    except BaseException:
        if older.requires_grad:
            older.backward()
        raise
