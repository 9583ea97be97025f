"""The output layer and the cross entropy, a chunk of rows at a time.

The layer returns lazy logits, which are computed only if something but the cross entropy needs
them. That saves the logits and their three companions of the same size, and costs nothing.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from snugfit.nn.costs.workload import Workload
from snugfit.nn.running.execution import Execution
from snugfit.nn.running.lazy_logits import Logits
from snugfit.nn.techniques.strategy import Technique
from snugfit.nn.training.blocks import wrapped_forward
from snugfit.nn.training.training import Training


@dataclass(frozen=True)
class ChunkedLoss(Technique):
    name, rewrites_pass = "The loss in chunks", True
    head: str = ""  # the name of the layer

    @classmethod
    def options(cls, workload: Workload) -> list[Self]:
        head = workload.trace.head
        return [] if head is None or workload.training.group.is_sharded else [cls(head)]

    @contextmanager
    def rewriting(self, training: Training) -> Iterator[None]:
        with self._lazy(training, logits := Logits()):
            yield
        if not logits.chunked:
            raise NotImplementedError("the logits are needed whole")

    def apply(self, execution: Execution) -> None:
        execution.around_forward.append(partial(self._lazy, execution.training, execution.logits))

    def describe(self, workload: Workload, evidence: Any) -> Iterator[str]:
        yield f"{self.head} and the cross entropy in chunks"

    def _lazy(self, training: Training, logits: Logits) -> AbstractContextManager[None]:
        module = training.model.get_submodule(self.head)
        return wrapped_forward(module, partial(logits.lazily, module))
