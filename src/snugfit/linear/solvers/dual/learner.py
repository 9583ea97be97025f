"""One task's side of dual ascent: what it asks of each pass, and what it does between them."""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from snugfit.errors import InputError
from snugfit.execution.executor import Runner
from snugfit.linear.backends.batch_weights import Constants
from snugfit.linear.objective.certificate import next_probe
from snugfit.linear.solvers.dual.passes import (
    Correlations,
    OnReplica,
    SomeDuals,
    SweepRequest,
    SweepResult,
)
from snugfit.linear.solvers.dual.replica import VECTORS, Iterate, Replica
from snugfit.linear.solvers.dual.subproblem import Subproblem
from snugfit.linear.solvers.dual.working_set import ROW_BYTES, Candidates
from snugfit.linear.solvers.task import OVERFLOW, Task, Workspace, log
from snugfit.memory.arrays import Array
from snugfit.runtime.checkpoint import Fill, State
from snugfit.runtime.threads import Result

# θ is this many times the share of the rows that a tier's update waits for, and at most 1. A sixth
# less overshoots on the click log, and twice as much adds passes to weak penalties.
_THETA, _UNDAMPED_THETA = 2.0, 2.5  # the second without L2, or if the loss is not smooth
_NON_SMOOTH_THETA = 3.0  # times that, since such a loss has no curvature to damp a step
# Over h, for such a loss. Rows on its margin step together, and with a strong penalty they would
# swing the mean score for ever. From 0.04 to 0.3 all stop that.
_LEAST_RESPONSE = 0.3
# Weights are extrapolated in every second pass from the fourth. One pass's change is mostly noise.
_FIRST_EXTRAPOLATION, _EXTRAPOLATION_PERIOD, _MOST_MOMENTUM = 3, 2, 0.7
# Of the tolerance, spent on keeping an L1 fit's duals feasible. Recentring does that for less.
_MARGIN_SHARE, _MARGIN_SHARE_IF_RECENTRING = 0.4, 0.1
_PASSES_BEFORE_RECENTRING = 35  # it takes about ten, which a shorter fit would not earn back
# It begins once the slack is this share of the tolerance. The slack then grows by half, and swings
# for a few passes in which it is not judged. More momentum makes it swing on.
_RECENTRING_SHARE, _SETTLING_PASSES, _RECENTRED_MOMENTUM = 0.55, 5, 0.4
_SUBPROBLEM_GAP = 0.05  # of the rows' gaps, where a working set's solve stops
# Of the moving rows. On sparse data a smaller working set is slower than none.
_LEAST_SHARE = 0.2
_STEP_HEADROOM = 8  # times the first pass's steps, up to which sums keep their bits
_PASSES_TO_JUDGE = 6  # the pace is that of up to this many passes, after as many again
_ROUNDING_GAP = 1e-12  # a gap below this that has stopped falling is rounding
_ROWS_AT_ONCE = 2**18
_NEAR_PROBE = 1e-3  # for the first certificate of duals that are near their optimum


@dataclass(eq=False)
class Learner:
    _number: int
    task: Task
    _workspace: Workspace
    _run: Runner
    _columns: Array  # of the features that occur, in their order
    _batches: int
    _patience: float  # the task is given up if it looks like needing more passes than this
    _subproblem: Subproblem | None

    def __post_init__(self) -> None:
        self._problem = self.task.problem
        self._probe, self._margin, self._rounded = 0.5, 0.0, 0.0
        self._threshold = -math.inf  # of the working set's candidates
        self._may_recentre = not (self._problem.penalty.l2 or self._subproblem)
        self._is_resuming = False
        self._recentred = 0  # passes since the L1 penalty's centre left 0

    def constants(self, rows: float) -> Constants:
        problem, task = self._problem, self.task
        step = problem.C * task.view.total_weight / math.sqrt(rows) * (task.null_model.slope or 1)
        return Constants(
            float(problem.C),
            float(problem.penalty.l2),
            float(problem.penalty.dead_zone[0]),
            float(problem.penalty.dead_zone[1]),
            problem.fit_intercept,
            float(rows),
            curvature := task.row_curvature(rows),
            _STEP_HEADROOM * step,
            self._batches,
            least_response=_LEAST_RESPONSE * (not problem.loss.is_smooth) / curvature,
        )

    def start(self) -> None:
        task = self.task
        if task.handover and (found := task.handover.start(self._number, self._run)) is not None:
            self._rounded, self._probe, self._is_resuming = found, _NEAR_PROBE, True
        elif task.warm:
            self._start_at(task.coef[0], float(task.intercept[0]), has_duals=False)
        else:
            self._on_replicas(
                Replica.move_to, Iterate(task.coef[0, :0], task.null_model.intercept[0])
            )

    def hand_over(self) -> None:
        if self.task.handover and (self.task.finished or self.task.passes_left <= 1):
            end = self._columns, self._read(Replica.iterate), self._rounded
            self.task.handover.finish(self._number, self._run, *end)

    def request(self) -> SweepRequest:
        task, batches, passes = self.task, self._batches, len(self.task.gap_by_pass)
        scale = 1 if (smooth := self._problem.loss.is_smooth) else _NON_SMOOTH_THETA
        theta = _THETA if smooth and self._problem.penalty.l2 else _UNDAMPED_THETA
        thetas = scale * np.minimum(theta * 2.0 ** np.arange(batches.bit_length()) / batches, 1)
        if self._is_resuming and not passes:  # the weights are so near that steps are mostly noise
            thetas[1:] = scale
        count, phase = divmod(passes - _FIRST_EXTRAPOLATION, _EXTRAPOLATION_PERIOD)
        solves = self._subproblem and self._threshold < math.inf
        extrapolates = count >= 0 and smooth and not (phase or solves)
        most = _RECENTRED_MOMENTUM if self._recentred else _MOST_MOMENTUM
        momentum = min(count / (count + 1), most) if extrapolates else -1.0
        candidates = None  # weights of 0 would rank no row above another
        if self._subproblem and task.passes_left > 1 and (passes or task.warm):
            layout = self._workspace.source.layout
            candidates = Candidates(layout, self._subproblem.room, self._threshold)
        details = thetas, momentum, self._margin, self._probe, self._rounded, candidates
        return SweepRequest(self._number, self._problem, task.view, *details)

    def learn(self, reply: SweepResult) -> None:
        task, bounds = self.task, reply.certified.bounds
        if not math.isfinite(bounds.primal + bounds.dual):
            if self._patience == math.inf:
                raise InputError(OVERFLOW)
            task.stalled = True
            return
        assert reply.coef is not None
        task.offer(reply.coef, reply.intercept, bounds)
        is_stuck = task.gap_by_pass[-2:] == [task.gap] * 2 and task.gap < _ROUNDING_GAP
        task.finished = task.is_close or is_stuck
        self._steer(reply)

    def _steer(self, reply: SweepResult) -> None:
        task = self.task
        self._probe, self._rounded = next_probe(reply.certified), reply.rounded
        if reply.margin_cost:
            allowed = task.stopping.tol * task.latest.primal
            self._margin = _MARGIN_SHARE * allowed / reply.margin_cost
            if self._may_recentre and len(task.gap_by_pass) >= _PASSES_BEFORE_RECENTRING:
                self._margin *= _MARGIN_SHARE_IF_RECENTRING / _MARGIN_SHARE
                self._recentre(reply.slack, allowed)
        if task.finished:
            return
        task.stalled |= self._passes_to_go(reply.slack) > self._patience
        if reply.candidates:
            self._solve(reply, reply.candidates)

    def _recentre(self, slack: float, allowed: float) -> None:
        """Weights of a weak L1 fit drift long after they are good enough, and keep v beyond l1.

        With the penalty centred on them they stop, and the duals settle within their bounds.
        """
        is_near = slack < allowed * (1 if self._recentred else _RECENTRING_SHARE)
        # The gap can settle just above the tolerance, so this gets at most half of the passes.
        has_time = 2 * self._recentred < len(self.task.gap_by_pass)
        stays = (is_near and has_time) or 0 < self._recentred < _SETTLING_PASSES
        if stays != bool(self._recentred):
            log.debug("Task %d centres its penalty on %s.", self._number, "w" if stays else "0")
            self._on_replicas(Replica.recentre, stays)
        self._recentred = self._recentred + 1 if stays else 0

    def snapshot(self) -> tuple[State, Iterator[Array]]:
        """All but the working set's rows, which each pass gathers anew."""
        state = {
            "controls": self._read(Replica.controls),
            "scalars": [self._probe, self._margin, self._rounded, self._threshold],
            "recentred": self._recentred,
        }

        def vectors() -> Iterator[Array]:
            yield from (self._read(Replica.vector, name).copy() for name in self._vectors)
            yield from (self._run(SomeDuals(self._number, rows)) for rows in self._stretches())

        return state, vectors()

    def restore(self, state: State, fill: Fill) -> None:
        if not state.keys() & {"controls", "anchored"}:  # the earliest do not state their layout
            self.start()
            return
        if "controls" in state:
            self._recentred = state.get("recentred", 0)
            for name in self._vectors:
                fill(values := self._read(Replica.vector, name).copy())
                self._on_replicas(Replica.set_vector, name, values)
            self._on_replicas(Replica.set_controls, *state["controls"])
            self._probe, self._margin, self._rounded, self._threshold = state["scalars"]
        else:
            coef = self._weights_of_version_1(state, fill)
        for rows in self._stretches():
            fill(duals := np.empty(rows.size))
            self._run(SomeDuals(self._number, rows, duals))
        if "controls" not in state:
            self._start_at(coef, state["intercept"], has_duals=True)

    @property
    def _vectors(self) -> tuple[str, ...]:
        return (*VECTORS, "centres") if self._recentred else VECTORS

    def _weights_of_version_1(self, state: State, fill: Fill) -> Array:
        """A fit with a proximal term saved each weight as a number to shrink, and a factor.

        Ten more bytes for each feature follow those, and are of no use now.
        """
        features, anchored = self._workspace.source.features, state["anchored"]
        fill(table := np.empty((features, 1 + anchored)))
        if not anchored:
            return table[:, 0]
        fill(np.empty(10 * features, np.uint8))
        return (table[:, 0] - table[:, 0].clip(*self._problem.penalty.dead_zone)) * table[:, 1]

    def _start_at(self, coef: Array, intercept: float, *, has_duals: bool) -> None:
        task, weights = self.task, None if has_duals else (coef, intercept)
        smoothing = (task.null_model.loss or 1.0) * min(task.gap, 0.01)
        sums = self._run(Correlations(self._number, self._problem, task.view, weights, smoothing))
        iterate = Iterate(coef[self._columns], intercept, sums[self._columns], sums[-1])
        self._on_replicas(Replica.move_to, iterate)

    def _solve(self, reply: SweepResult, candidates: Candidates) -> None:
        assert self._subproblem is not None
        task, source, room = self.task, self._workspace.source, self._subproblem.room
        row_bytes = ROW_BYTES + source.layout.entry_bytes * source.entries / source.rows
        is_small = room < _LEAST_SHARE * candidates.moving * row_bytes
        if is_small and not source.layout.dense:
            self._threshold = math.inf  # the moving rows are only counted
            return
        if self._threshold == math.inf:
            self._threshold = -math.inf
            return
        log.debug("Task %d has %d moving rows, and a working set.", self._number, candidates.moving)
        gap = min(task.bounds.primal - task.bounds.dual, reply.certified.smoothing_gap)
        start, target = self._read(Replica.iterate), _SUBPROBLEM_GAP * gap
        iterate, members = self._subproblem.solve(candidates, start, reply.mass, target)
        self._threshold, order = candidates.threshold, members.numbers.argsort()
        self._run(SomeDuals(self._number, members.numbers[order], members.batch.duals[order]))
        self._on_replicas(Replica.move_to, iterate)

    def _passes_to_go(self, slack: float) -> float:
        """At the pace of the last few passes. 0 until there have been twice as many."""
        gaps = [*self.task.gap_by_pass, self.task.gap]
        span = int(min(_PASSES_TO_JUDGE, self._patience / _PASSES_TO_JUDGE))
        if len(gaps) < 2 * span:
            return 0.0
        reached = gaps[-1]
        if self._problem.penalty.sparsifies:  # one feature can hold its gap up for many passes
            span = len(gaps) // 2
        if slack and self._may_recentre:  # which will close the rest of the gap
            reached = min(reached, slack / self.task.latest.primal)
        pace = math.log(gaps[-1 - span] / reached) / span
        goal = max(self.task.stopping.tol, 2 * self.task.latest.rounding)
        return math.log(gaps[-1] / goal) / pace if pace > 0 else sys.float_info.max

    def _stretches(self) -> Iterator[Array]:
        rows = self._workspace.source.rows
        return (
            np.arange(at, min(at + _ROWS_AT_ONCE, rows)) for at in range(0, rows, _ROWS_AT_ONCE)
        )

    def _on_replicas(self, method: Callable[..., None], *arguments: object) -> None:
        self._run(OnReplica(self._number, method, arguments))

    def _read(self, method: Callable[..., Result], *arguments: object) -> Result:
        return self._run(OnReplica(self._number, method, arguments, reads=True))
