"""What all the strategies for one batch have in common."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from snugfit.memory.arrays import Array
from snugfit.nn import internals
from snugfit.nn.devices.hardware import Hardware
from snugfit.nn.tracing.optimizer_use import OptimizerUse, optimizer_use
from snugfit.nn.tracing.trace import Trace
from snugfit.nn.tracing.tracer import Tracer
from snugfit.nn.training.training import Training


class Workload(NamedTuple):
    training: Training
    trace: Trace  # of the plain pass on the whole batch
    hardware: Hardware
    optimizer: OptimizerUse
    sizes: Array  # of the weights, as this process stores them

    @classmethod
    def of(cls, tracer: Tracer) -> "Workload":
        training, weights = tracer.training, tracer.training.weights()
        use = optimizer_use(training, on_cuda=tracer.device_type == "cuda")
        whole = np.array([float(each.nbytes) for each in weights])
        sizes = np.array([float(internals.local_shard(each).nbytes) for each in weights])
        use = use._replace(state=use.state * sizes / whole.clip(1))
        return cls(training, tracer.whole, Hardware.of(tracer.device_type), use, sizes)

    @property
    def rows(self) -> int:
        return self.trace.rows

    def changed_tensors(self) -> list[Tensor]:
        """The buffers and weights that a pass changes."""
        tensors = self.training.named_tensors()
        return [tensors[name] for name in self.trace.changed]
