"""Which solver gets a task. The user does not choose."""

import math

from snugfit.data.columns import Glance
from snugfit.linear.solvers.dual.anchors import Anchoring
from snugfit.linear.solvers.newton.costs import NARROW, Costs, is_narrow, side_within
from snugfit.linear.solvers.newton.quasi_newton import block_side
from snugfit.linear.solvers.task import Task, Workspace

# A stiffness is a row's pull on its own score. Dual ascent takes about that many passes or more.
_EASY, _WORTH_A_TRY, _HOPELESS = 0.5, 30.0, 1000.0
# Anchors save a stiff fit most of its passes, and a large, mild one about two.
_NEEDS_ANCHORS, _GAINS_FROM_ANCHORS = 2.0, 0.3
LARGE_ENTRIES, _LARGE_ENTRIES_PER_FEATURE = 10**7, 20
# Dual ascent hands over once it looks like needing more passes than this.
_PATIENCE_IF_NARROW, _PATIENCE_IF_WIDE, _PATIENCE_AT_A_KINK = 20, 80, 1000
_PASSES_OF_INNER_WORK, _GRAMS, _ROWS_PER_VARIABLE = 30, 5, 20  # in a typical fit


def stiffness(task: Task, workspace: Workspace, glance: Glance) -> float:
    mean_weight = task.view.total_weight / workspace.source.used_rows
    pull = task.problem.C * mean_weight * task.null_model.curvature * glance.mean_square
    return pull / task.problem.penalty.l2 if task.problem.penalty.l2 else math.inf


def starts_on_duals(task: Task, workspace: Workspace, glance: Glance, room: int) -> bool:
    problem, source = task.problem, workspace.source
    narrow, stiff = is_narrow(source.features, room), stiffness(task, workspace, glance)
    # Workers that merged their duals would take many more passes, and none if sorted by label.
    if problem.scores > 1 or problem.penalty.is_absent or source.worker_room:
        return False
    if problem.penalty.has_corner:  # the support has no more columns than the data has rows
        return not (narrow or source.layout.dense or is_narrow(source.rows, room))
    if task.has_kinks:
        return not narrow or stiff <= _HOPELESS
    if narrow:
        return stiff <= _EASY and not task.warm and not Costs(source, 1).is_cheap(source.features)
    return not source.layout.dense or stiff <= _WORTH_A_TRY


def anchoring(task: Task, workspace: Workspace, glance: Glance) -> Anchoring:
    source = workspace.source
    stiff = 0.0 if source.layout.dense else stiffness(task, workspace, glance)
    if stiff > _NEEDS_ANCHORS or task.problem.penalty.has_corner:
        return Anchoring.ALWAYS
    if stiff <= _GAINS_FROM_ANCHORS or task.has_kinks or workspace.backend.is_remote:
        return Anchoring.NEVER
    large = source.entries >= max(LARGE_ENTRIES, _LARGE_ENTRIES_PER_FEATURE * source.features)
    return Anchoring.WITH_ROOM if large else Anchoring.NEVER


def gpu_work(task: Task, workspace: Workspace, glance: Glance, room: int) -> float:
    """Roughly the seconds of one core that a GPU would save. The CPU still makes the passes."""
    source, scores = workspace.source, task.problem.scores
    costs = Costs(source, scores)
    if starts_on_duals(task, workspace, glance, room):
        is_slow = task.has_kinks and stiffness(task, workspace, glance) > _EASY
        return is_slow * _PASSES_OF_INNER_WORK * costs.of_pass / 1e9
    side = block_side(source.features, scores, side_within(room))
    if task.problem.penalty.has_corner:
        side = min(source.features, source.rows, NARROW)
    if costs.by_pairs(side):
        return 0.0
    return scores * _GRAMS * costs.of_gram(side, min(source.rows, _ROWS_PER_VARIABLE * side)) / 1e9


def patience(task: Task, workspace: Workspace, room: int) -> int:
    source = workspace.source
    if is_narrow(source.features, room):
        # Newton's method takes a hundred Gram matrices or more to round kinks away.
        dear = task.has_kinks and not Costs(source, 1).is_cheap(source.features)
        return _PATIENCE_AT_A_KINK if dear else _PATIENCE_IF_NARROW
    return (
        _PATIENCE_AT_A_KINK
        if task.has_kinks or task.problem.penalty.has_corner
        else _PATIENCE_IF_WIDE
    )
