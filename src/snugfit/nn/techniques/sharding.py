"""Sharding: each process holds a share of every weight, of its gradient and of its state.

It costs gathering a group of weights whenever it is used, and summing its gradients, in each pass.
"""

import dataclasses

import numpy as np

from snugfit.nn.ledger import Kind, Ledger, Setting
from snugfit.nn.team import Team
from snugfit.nn.tracing.trace import Trace

# Of a group, as it is gathered or summed: the flat buffer, the library's own copy, the result.
_COPIES_IN_AN_EXCHANGE = 3
_NETWORK = {True: 5e10, False: 1e9}  # bytes a second, between GPUs and otherwise


class Sharded(Team):
    """What a forecast needs to know of it."""

    offloads = chunks = slices = False

    def __init__(self, shards: int, staying: float, passing: list[float]) -> None:
        """The bytes of the groups that stay gathered through a pass, and of each that does not."""
        self.share, self._staying, self._total = 1 / shards, staying, staying + sum(passing)
        self._largest = max(passing, default=0.0)
        exchanged = _COPIES_IN_AN_EXCHANGE * max(staying, self._largest)
        self.gathered_bytes = int(staying + self._largest + exchanged)

    def account(self, ledger: Ledger) -> None:
        trace = ledger.trace
        ledger.hold(Kind.WORKSPACE, 0, trace.end - 1, self.gathered_bytes)
        # A group's whole gradients wait for its last, while the next group is being gathered.
        waiting = self._staying + 2 * self._largest
        ledger.hold(Kind.GRADIENTS, trace.backward_start, trace.end - 1, waiting)
        ledger.spend_each_pass(3 * self._total / _NETWORK[ledger.machine.is_cuda])


def own_share(setting: Setting, trace: Trace) -> tuple[Setting, Trace]:
    if (share := setting.team.share) == 1:
        return setting, trace
    weights, use = trace.weights.copy(), setting.optimizer
    weights["size"] = np.ceil(share * weights["size"])
    setting = setting._replace(optimizer=use._replace(state=share * use.state))
    return setting, dataclasses.replace(trace, weights=weights)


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
