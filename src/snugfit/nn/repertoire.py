"""The decisions made so far. One serves any batch that is no larger along any axis."""

import itertools
from typing import Any, NamedTuple

from snugfit.errors import InputError
from snugfit.nn.batches import Shapes, batch_bytes, count_rows, shapes_of
from snugfit.nn.decision import Decision
from snugfit.nn.explanation import refusal
from snugfit.nn.integrations.hugging_face import without_decoding_cache
from snugfit.nn.planner import Planner

_LEAST_SHARE_TO_REUSE = 0.5  # a smaller batch than this is worth a decision of its own


class _Entry(NamedTuple):
    shapes: Shapes
    size: int
    decision: Decision

    def covers(self, shapes: Shapes) -> bool:
        if list(map(len, shapes)) != list(map(len, self.shapes)):
            return False
        return all(map(int.__le__, sum(shapes, ()), sum(self.shapes, ())))


class Repertoire:
    def __init__(self, planner: Planner) -> None:
        self._planner, self._training = planner, planner.training
        self._entries: dict[int, _Entry] = {}  # by numbers that are the same in all processes
        self._numbers = itertools.count()
        self._modes: object = None

    def decision_for(self, batch: Any) -> Decision:
        shapes, size = shapes_of(batch), batch_bytes(batch)
        if not shapes:
            raise InputError("The batch holds no tensor. Convert it before it goes to loss_fn.")
        if not all(rows := self._training.team.gather(count_rows(batch))):
            where = f" in process {rows.index(0)}. Drop the last batch" * (len(rows) > 1)
            raise InputError(f"The batch has no rows{where}.")
        self._notice_changes()
        nearest, is_near = self._nearest(shapes, size)
        if nearest and (is_near or all(self._training.team.gather(nearest.decision.is_plain))):
            return nearest.decision
        with without_decoding_cache(self._training.model):
            decision = self._planner.decide(batch)
        if decision.needed and nearest:
            decision = nearest.decision
        elif decision.needed:
            error = refusal(decision, self._training, self._planner.room.ceiling)
            if self._entries:
                error.add_note("This batch is larger than those before. Plan with the largest.")
            raise error
        if decision.mix.state_offloaded:  # it does not come back
            self._entries = {
                k: each for k, each in self._entries.items() if each.decision.mix.state_offloaded
            }
        self._entries[next(self._numbers)] = _Entry(shapes, size, decision)
        self._planner.last = decision
        return decision

    def forget(self) -> None:
        self._entries.clear()

    def _nearest(self, shapes: Shapes, size: int) -> tuple[_Entry | None, bool]:
        """The smallest entry that covers the batch of every process, and whether it is near."""
        own = {k: each.size for k, each in self._entries.items() if each.covers(shapes)}
        found, sizes = zip(*self._training.team.gather((own, size)), strict=True)
        totals = {
            k: sum(each[k] for each in found) for k in own if all(k in each for each in found)
        }
        if not totals:
            return None, False
        place = min(totals, key=totals.__getitem__)
        return self._entries[place], sum(sizes) >= _LEAST_SHARE_TO_REUSE * totals[place]

    def _notice_changes(self) -> None:
        modes = (
            [weight.requires_grad for weight in self._training.weights()],
            [module.training for module in self._training.model.modules()],
            len(self._training.groups()),
        )
        if any(self._training.team.gather(modes != self._modes)):
            self.forget()
            self._modes, self._planner.split = modes, self._training.team.proven
