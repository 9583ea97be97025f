"""A choice of techniques for one step."""

from enum import IntEnum
from typing import NamedTuple

OUTSIDE = -1  # stands for all that is in no block


class Update(IntEnum):
    WHOLE = 0
    SLICED = 1
    IN_BACKWARD = 2


class Streamed(IntEnum):
    NONE = 0
    FROZEN = 1
    ALL = 2


class Mix(NamedTuple):
    rows: int  # at most, in a micro-batch
    chunked_loss: bool = False
    checkpointed: frozenset[int] = frozenset()  # blocks, by their place
    offloaded: frozenset[int] = frozenset()  # of a block that is checkpointed too, the inputs
    update: Update = Update.WHOLE
    state_offloaded: bool = False
    streamed: Streamed = Streamed.NONE
    heap_below: int | None = None  # None leaves malloc alone

    def joined(self, other: "Mix") -> "Mix":
        """With all the techniques of both."""
        return Mix(
            min(self.rows, other.rows),
            self.chunked_loss or other.chunked_loss,
            self.checkpointed | other.checkpointed,
            self.offloaded | other.offloaded,
            max(self.update, other.update),
            self.state_offloaded or other.state_offloaded,
            max(self.streamed, other.streamed),
            min(filter(None, (self.heap_below, other.heap_below)), default=None),
        )


PLAIN = Mix(rows=2**62)  # of any batch
