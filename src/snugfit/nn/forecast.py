"""A step's memory and time under one mix, from a trace."""

from typing import NamedTuple

import numpy as np

from snugfit.nn.ledger import Holdings, Kind, Ledger, Setting
from snugfit.nn.mix import Mix
from snugfit.nn.techniques import (
    activation_offload,
    allocator,
    checkpointing,
    micro_batches,
    sharding,
    sliced_update,
    weight_streaming,
)
from snugfit.nn.tracing.trace import Trace

# A checkpointed block's inputs may be offloaded, so that order matters.
_TECHNIQUES = (
    checkpointing,
    activation_offload,
    weight_streaming,
    sliced_update,
    micro_batches,
    allocator,
)


class Forecast(NamedTuple):
    """Bytes are for tensors alone, without the rest of the process."""

    ledger: Ledger
    holdings: Holdings
    likely: float
    worst: float

    @property
    def mix(self) -> Mix:
        return self.ledger.mix

    @property
    def seconds(self) -> float:
        return self.ledger.seconds

    @property
    def moment(self) -> int:
        """Of the peak."""
        return int(self.ledger.timeline(self.holdings).argmax())

    def at_the_peak(self) -> dict[Kind, int]:
        moment = self.moment
        alive = (self.holdings.starts <= moment) & (moment <= self.holdings.ends)
        sizes = np.bincount(self.holdings.kinds, self.holdings.sizes * alive, len(Kind))
        return {kind: int(sizes[kind]) for kind in Kind}


def forecast(setting: Setting, trace: Trace, mix: Mix) -> Forecast:
    setting, trace = sharding.own_share(setting, trace)
    ledger, storages = Ledger(setting, trace, mix), trace.storages
    for technique in _TECHNIQUES:
        technique.account(ledger)
    kept = trace.saves[ledger.kept_saves]
    np.maximum.at(ledger.died, kept["storage"], kept["released"])
    kinds = np.where(storages["born"] < trace.backward_start, Kind.ACTIVATIONS, Kind.WORKSPACE)
    kinds[storages["is_gradient"]] = Kind.GRADIENTS
    ledger.hold(kinds, storages["born"], ledger.died, storages["size"])
    moments = np.flatnonzero(trace.operators["scratch"])
    ledger.hold(Kind.WORKSPACE, moments, moments, trace.operators["scratch"][moments])
    ledger.spend_each_pass(ledger.operator_seconds().sum())
    setting.team.account(ledger)
    holdings = ledger.holdings()
    return Forecast(ledger, holdings, *allocator.peaks(ledger, holdings))
