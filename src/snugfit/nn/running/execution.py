"""A strategy made ready to run. It starts as the plain step, and each technique adds to it."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from snugfit.nn.costs.workload import Workload
from snugfit.nn.running.gradients import Gradient, Gradients
from snugfit.nn.running.lazy_logits import Logits
from snugfit.nn.running.saved_tensors import Claim, first_of, saving_by
from snugfit.nn.running.stashes import Stashes
from snugfit.nn.tracing.trace import Trace
from snugfit.nn.training.hugging_face import as_planned
from snugfit.nn.training.processes import Passes

Evidence = Mapping[Any, Any]  # what the trial of each kind of technique has found
Context = Callable[[], AbstractContextManager[object]]


class SharedError(Exception):
    """A technique has failed, and all the processes of a group raise this together."""


class Applied(Protocol):
    rewrites_pass: ClassVar[bool]

    def apply(self, execution: "Execution") -> None: ...


class Execution:
    def __init__(
        self, workload: Workload, trace: Trace, stashes: Stashes, logits: Logits, evidence: Evidence
    ) -> None:
        """`trace` is of a pass under the strategy."""
        self.trace, self.stashes, self.logits, device = trace, stashes, logits, stashes.device
        self.workload, self.training, self.device = workload, workload.training, device
        self.evidence, self.gradients = evidence, Gradients(self.training, device.tier)
        self.lasting = ExitStack()  # until another strategy takes over
        self.lasting.callback(self.gradients.close)
        self.offloaded_weights: set[Tensor] = set()
        self.offloaded_state: set[Tensor] = set()  # the weights whose optimizer state is
        self.around_step: list[Context] = []
        self.around_forward: list[Context] = []
        self.between_passes: list[Context] = []  # an update, or a call without gradients
        self.around_replay: list[Context] = []  # of a module, in the backward pass
        self.before_backward: list[Callable[[list[Tensor]], None]] = []  # that a loop will make
        self.peak = device.limit  # as predicted
        self.known_calls: Counter[str] | None = None  # beyond a trial's. None: any may be made
        self.checkpointed = frozenset[int]()  # blocks
        self.claims: list[Claim] = []  # on the tensors that autograd saves
        self.most_rows = sys.maxsize
        self.rule: Any = None  # for weighting the micro-batches
        self.update_weight: Callable[[Tensor, dict[str, Any], Gradient], None] | None = None
        self.failure: SharedError | None = None

    def fail(self, error: SharedError) -> None:
        """Other processes wait for the rest of the pass, so among several it is raised after."""
        self.failure = self.failure or type(error)(*error.args)  # without frames, which hold graphs
        if self.training.hosting:
            error.add_note(
                "snugfit's plan has failed in the backward pass, and no weight has changed. If you "
                "zero the gradients and repeat the step, it does without that technique."
            )
        if self.training.group.size == 1:
            raise error

    @contextmanager
    def passes(self, batch: Any, backward: Callable[[Tensor], None]) -> Iterator[Passes]:
        """The techniques are applied for this block, which makes the passes."""
        with _no_graph_left_behind(self.device.place), self.step():
            yield Passes(
                batch, self.most_rows, self.rule, self._loss, backward, self.gradients.scale
            )

    @contextmanager
    def step(self) -> Iterator[None]:
        self.failure = None
        with as_planned(self.training), entered(self.around_step):
            yield

    @contextmanager
    def forward(self, batch: Any) -> Iterator[None]:
        """Within a `step`. The backward pass may come after both have ended."""
        self.stashes.leave_alone(self.training, batch)
        hooks = saving_by(first_of(self.claims)) if self.claims else nullcontext()
        with entered(self.around_forward), hooks:
            yield

    def _loss(self, batch: Any) -> Tensor:
        with self.forward(batch):
            return self.training.loss(batch)


@contextmanager
def entered(contexts: Iterable[Context]) -> Iterator[None]:
    with ExitStack() as stack:
        for each in contexts:
            stack.enter_context(each())
        yield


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
