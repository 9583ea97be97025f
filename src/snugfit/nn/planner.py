"""From a batch and a limit to a mix that fits, or to the limit that one would."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from snugfit.errors import MemoryLimitError
from snugfit.memory import meter
from snugfit.memory.limits import MB, format_size
from snugfit.nn.batches import batch_bytes
from snugfit.nn.decision import Decision
from snugfit.nn.forecast import forecast
from snugfit.nn.freedom import Freedom
from snugfit.nn.mix import PLAIN, Mix, Update
from snugfit.nn.room import Room
from snugfit.nn.search import Search
from snugfit.nn.techniques import fusion, split_proof
from snugfit.nn.techniques.micro_batches import Rule
from snugfit.nn.traces import Traces
from snugfit.nn.tracing.trace import Trace
from snugfit.nn.training import Training
from snugfit.nn.trees import tensors_in

_MARGIN, _MARGIN_SHARE, _MARGIN_SHARE_IF_MEASURED = 20 * MB, 0.02, 0.12
_RUN_TO_RUN = 12 * MB
_MOST_GUESSES = 2  # that are confirmed by a trace each
_PROOF_ROWS, _PROOF_SECONDS = (8, 5, 3), 0.75  # more than two rows, if they take no longer
_SHORTFALL_SHARE = 0.1  # of a plan that ran out of memory

Prove = Callable[[Any, Trace, str | None, int], Rule | str]  # a batch, its trace, a head, rows


@dataclass
class Planner:
    training: Training
    room: Room
    prove: Prove
    # What the plans and steps so far have settled or shown.
    split: Rule | str | None = None  # how a batch may be split, or why not
    last: Decision | None = None
    has_stepped: bool = False
    withheld: int = 0  # of the limit
    _shortfalls: int = 0

    def decide(self, batch: Any, traces: Traces | None = None) -> Decision:
        traces = traces or Traces(self.training, batch, self.room.device_type, self._check)
        whole, freedom, team = traces.setting.rows, self._freedom(traces), self.training.team
        plain, search = forecast(traces.setting, traces.whole, Mix(whole)), Search(traces, freedom)
        may_stay_plain = team.may_be_plain and (not self.last or self.last.is_plain)
        next_batch = 2 * batch_bytes(batch)  # `prefetch` may hold it, and the rows it is made of
        runtime = (
            traces.setting.machine.runtime_bytes + fusion.COMPILER_BYTES * self.training.compile
        )
        runtime //= 8 if self.has_stepped else 1
        to_come, base, guesses, for_proof = runtime, 0, 0, 0
        while True:
            now, apart = self._measure()
            base = max(base, apart + to_come)
            room = self.room_beside(base + next_batch, traces) * (now <= self.room.ceiling)
            stays_plain = may_stay_plain and plain.worst <= room and freedom.floor == PLAIN
            found = plain if stays_plain else search.fastest(room, base)
            chosen = found or search.smallest()
            if traces.confirm(chosen.mix.rows, chunked=chosen.mix.chunked_loss):
                guesses += 1
                freedom.guesses = guesses < _MOST_GUESSES
            elif self._agrees(chosen.mix, whole, freedom):
                needs_rule = self._needs_rule(chosen.mix, whole, freedom)
                if self.split is not None or not needs_rule:
                    break
                freedom.floor = PLAIN
                for_proof = self._prove(batch, traces, freedom, now, to_come + next_batch)
                to_come //= 2 if self.split else 1  # the proof has loaded the rest
        for_step = apart + runtime + next_batch + _MARGIN + int(chosen.worst * _headroom(traces))
        # Without the proof, a sum over processes would turn into their mean.
        is_unproven = team.splits_rows and for_proof > 0 and self.split is None
        for_proof *= needs_rule or is_unproven
        needed = 0 if found and not is_unproven else self._advice(now, max(for_step, for_proof))
        return Decision(
            chosen,
            plain,
            base,
            now,
            head=traces.whole.head if chosen.mix.chunked_loss else None,
            rule=self.split if needs_rule and isinstance(self.split, Rule) else None,
            obstacles=freedom.obstacles,
            is_measured=traces.is_real,
            needed=max(team.gather(needed)) or None,
        )

    def proven_split(self, batch: Any, traces: Traces) -> Rule | str:
        """How the batch may be split, or why not, whether or not a plan would split it."""
        if (freedom := self._freedom(traces)).splits:
            spare = traces.setting.machine.runtime_bytes
            self._prove(batch, traces, freedom, self.room.held(), spare)
        return freedom.split_obstacle or self.split or ""

    def room_beside(self, base: int, traces: Traces) -> float:
        return (self.room.ceiling - base - _MARGIN - self.withheld) / _headroom(traces)

    def ran_out_of_memory(self, decision: Decision) -> None:
        """The next plan is smaller than this one, and later ones leave that much more room."""
        self._shortfalls += (shortfall := int(_SHORTFALL_SHARE * decision.chosen.likely))
        self.withheld = self.room.ceiling - decision.base - int(decision.chosen.likely) + shortfall

    def stepped(self) -> None:
        self.has_stepped, self.withheld = True, self._shortfalls

    def _freedom(self, traces: Traces) -> Freedom:
        taken = self.last.chosen.ledger.spilled if self.last and self.has_stepped else 0
        freedom = Freedom.of(self.training, traces, self.room.slow_bytes() + taken)
        if isinstance(self.split, str):
            freedom.forbid_splits(self.split)
        for obstacle in filter(None, self.training.team.gather(freedom.split_obstacle)):
            freedom.forbid_splits(obstacle)
        if self.last and self.last.mix.state_offloaded:  # moving it back would cost more
            freedom.state_is_away, freedom.updates = True, freedom.updates[1:] or [Update.SLICED]
        return freedom

    def _needs_rule(self, mix: Mix, whole: int, freedom: Freedom) -> bool:
        team = self.training.team
        return any(team.gather(mix.rows < whole)) or (team.splits_rows and freedom.splits)

    def _agrees(self, mix: Mix, whole: int, freedom: Freedom) -> bool:
        """Whether all processes have this mix. If not, each is to take up the others' too."""
        team = self.training.team
        mixes = team.gather(
            team.common_part(mix if mix.rows < whole else mix._replace(rows=PLAIN.rows))
        )
        joined = functools.reduce(Mix.joined, mixes)
        if len(set(mixes)) == 1 or joined.joined(freedom.floor) == freedom.floor:
            return True
        freedom.floor = joined.joined(freedom.floor)
        return False

    def _measure(self) -> tuple[int, int]:
        """What is held now, and what of that is not in a forecast."""
        weights, now = self.training.weights(), self.room.held()
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        state = tensors_in(list(self.training.optimizer.state.values()))
        local = (getattr(each, "_local_tensor", each) for each in (*weights, *gradients, *state))
        return now, now - self.room.share_of(local)

    def _prove(self, batch: Any, traces: Traces, freedom: Freedom, now: int, spare: int) -> int:
        """Set `split`, if there is room to. Returns the least limit that has that room."""
        whole, machine, ceiling = traces.setting.rows, traces.setting.machine, self.room.ceiling
        chunked, sizes = traces.at(whole, chunked=True) is not None, traces.whole.weights["size"]
        weights = self.training.weights()
        is_resident = (
            self.training.team.share < 1 or self.room.share_of(weights) >= 0.99 * sizes.sum()
        )
        floor = now + spare + _MARGIN + (0 if is_resident else int(sizes.max()))
        floor += (team := self.training.team).gathered_bytes

        def trace_of(rows: int) -> Trace:
            return traces.at(rows, chunked=chunked) or traces.whole.scaled(rows)

        def limit_for(rows: int) -> int:
            return floor + split_proof.peak_bytes(trace_of(rows), bool(self.training.precision))

        def is_cheap(rows: int) -> bool:
            is_quick = split_proof.seconds(trace_of(rows), machine) <= _PROOF_SECONDS
            return rows <= whole and is_quick and limit_for(rows) <= ceiling

        rows, least = next(filter(is_cheap, _PROOF_ROWS), 2), limit_for(2)
        # Where the limit is passed already, the proof can only improve the advice.
        may = least <= ceiling or (now > ceiling and least - now < meter.available() / 2)
        if all(team.gather(may)):
            head = traces.whole.head if chunked else None
            found = team.gather(self.prove(batch, trace_of(rows), head, rows))
            unlike = "the processes' losses differ in form" if len(set(found)) > 1 else found[0]
            self.split = next((each for each in found if isinstance(each, str)), unlike)
        if not isinstance(self.split, Rule):
            no_room = f"proving them safe takes a limit of {format_size(least + _RUN_TO_RUN)}"
            freedom.forbid_splits(self.split or no_room)
        return least

    def _advice(self, now: int, to_train: int) -> int:
        """A next run makes the model again, which may take as much again as its weights."""
        weights, so_far = sum(each.nbytes for each in self.training.weights()), self.room.peak()
        return max(to_train, so_far if so_far <= now + weights else now) + _RUN_TO_RUN

    def _check(self) -> None:
        ceiling = self.room.ceiling - _MARGIN
        on_cpu = self.room.device_type == "cpu"
        if on_cpu and meter.resident() > ceiling and (now := self.room.held()) > ceiling:
            needed = now + 2 * sum(each.nbytes for each in self.training.weights()) + 10 * _MARGIN
            raise MemoryLimitError(
                f"The memory limit of {format_size(self.room.ceiling)} is too small even to "
                "measure this step, which cannot be traced without running a few rows. "
                f"Try {format_size(needed)}.",
                needed,
            )


def _headroom(traces: Traces) -> float:
    return 1 + (_MARGIN_SHARE_IF_MEASURED if traces.is_real else _MARGIN_SHARE)
