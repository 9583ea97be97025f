"""Which solver gets a task. The user does not choose."""

import math

from snugfit.data.columns import Glance
from snugfit.linear.solvers.newton.costs import Costs, is_narrow
from snugfit.linear.solvers.task import Task, Workspace

# A stiffness is a row's pull on its own score. Dual ascent takes about that many passes or more.
_EASY, _WORTH_A_TRY, _HOPELESS = 0.5, 30.0, 1000.0
# Dual ascent hands over once it looks like needing more passes than this.
_PATIENCE_IF_NARROW, _PATIENCE_IF_WIDE, _PATIENCE_AT_A_KINK = 20, 80, 1000


def stiffness(task: Task, workspace: Workspace, glance: Glance) -> float:
    mean_weight = task.view.total_weight / workspace.source.used_rows
    pull = task.problem.C * mean_weight * task.null_model.curvature * glance.mean_square
    return pull / task.problem.penalty.l2 if task.problem.penalty.l2 else math.inf


def starts_on_duals(task: Task, workspace: Workspace, glance: Glance, room: int) -> bool:
    problem, source = task.problem, workspace.source
    narrow, stiff = is_narrow(source.features, room), stiffness(task, workspace, glance)
    if problem.scores > 1 or problem.penalty.is_absent:
        return False
    if problem.penalty.has_corner:  # the support has no more columns than the data has rows
        return not (narrow or source.layout.dense or is_narrow(source.rows, room))
    if task.has_kinks:
        return not narrow or stiff <= _HOPELESS
    if narrow:
        return stiff <= _EASY and not task.warm and not Costs(source, 1).is_cheap(source.features)
    return not source.layout.dense or stiff <= _WORTH_A_TRY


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
