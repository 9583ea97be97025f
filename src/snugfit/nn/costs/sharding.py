"""The price of sharding: each process holds a share of every weight, gradient and state.

It costs gathering a group of weights whenever it is used, and summing its gradients, in each pass.
"""

import numpy as np

from snugfit.nn.costs.timeline import Category, StepTimeline
from snugfit.nn.tracing.trace import Trace
from snugfit.nn.training.processes import ProcessGroup

# Of a group, as it is gathered or summed: the flat buffer, the library's own copy, the result.
_COPIES_IN_AN_EXCHANGE = 3
_NETWORK = {True: 5e10, False: 1e9}  # bytes a second, between GPUs and otherwise


class Sharded(ProcessGroup):
    """What the cost model needs to know of FSDP2."""

    is_sharded = True

    def __init__(
        self, staying: float, passing: list[float], *, widening: float = 1, on_host: bool = False
    ) -> None:
        """The bytes of the groups that stay gathered through a pass, and of each that does not.

        Gradients are summed in a type that is `widening` times as large. The shares may be
        `on_host`.
        """
        self._staying, self._total = staying, staying + sum(passing)
        self._largest, self._widening, self._on_host = max(passing, default=0.0), widening, on_host

    def price(self, timeline: StepTimeline) -> None:
        trace, is_accelerator = timeline.trace, timeline.hardware.is_accelerator
        exchanged = _COPIES_IN_AN_EXCHANGE * self._widening * max(self._staying, self._largest)
        timeline.hold(
            Category.WORKSPACE, 0, trace.end - 1, self._staying + self._largest + exchanged
        )
        # A group's whole gradients wait for its last, while the next group is being gathered.
        waiting = self._staying + 2 * self._largest
        timeline.hold(Category.GRADIENTS, trace.backward_start, trace.end - 1, waiting)
        timeline.spend_each_pass(3 * self._total / _NETWORK[is_accelerator])
        if self._on_host and is_accelerator:
            sizes, state = timeline.workload.sizes, timeline.workload.optimizer.state
            timeline.offload(np.append(sizes, sizes[timeline.has_gradient]), 2 * timeline.passes)
            timeline.offloaded_bytes += state.sum()
            timeline.kept_weights[:] = timeline.kept_gradients[:] = False
            timeline.kept_state[:] = timeline.updated_here[:] = False


def separable_blocks(trace: Trace, blocks: list[str], names: list[list[str]]) -> dict[str, float]:
    """The bytes of each block whose weights nothing else uses. A weight has one or more `names`."""
    found = {}
    for block in blocks:
        own = [any(name.startswith(f"{block}.") for name in each) for each in names]
        users = {
            user for place in np.flatnonzero(own) for user in (*trace.users[place], *names[place])
        }
        if all(f"{user}.".startswith(f"{block}.") for user in users):
            found[block] = float(trace.weights["size"][: len(own)] @ own)
    return found
