"""Which solver gets a task, and why. It follows from the data and the stated limit alone."""

import math

from snugfit.execution.columns import RowNorms
from snugfit.linear.solvers.newton.costs import NARROW, Costs, block_side, widest_whole
from snugfit.linear.solvers.task import Task, Workspace
from snugfit.runtime.overrides import overrides

DUAL_ASCENT, NEWTON, LBFGS, COLUMNS = "dual ascent", "Newton", "L-BFGS", "working set of columns"
# Of the condition number. Dual ascent takes about that many passes or more.
_EASY, _HOPELESS = 0.5, 1000.0
# Dual ascent hands over once it looks like needing more passes than this.
_PATIENCE_IF_NARROW, _PATIENCE_IF_WIDE, _PATIENCE_IF_NOT_SMOOTH = 20, 80, 1000
_PASSES, _PASSES_OF_INNER_WORK, _GRAMS, _ROWS_PER_VARIABLE = 12, 30, 5, 20  # in a typical fit


def condition(task: Task, workspace: Workspace, norms: RowNorms) -> float:
    """The curvature that one row gives its own score, over the penalty's."""
    curvature = task.row_curvature(workspace.source.used_rows) * norms.mean_square
    return curvature / task.problem.penalty.l2 if task.problem.penalty.l2 else math.inf


def choose(task: Task, workspace: Workspace, norms: RowNorms, room: int) -> tuple[str, str]:
    problem, source = task.problem, workspace.source
    widest, number = widest_whole(source, room), condition(task, workspace, norms)
    narrow, has_gram = source.features < widest, block_side(source.features, problem.scores, widest)
    primal = COLUMNS if problem.penalty.sparsifies else NEWTON if has_gram else LBFGS
    shape = "few enough features for their Gram matrix" if narrow else "many dense features"
    if task.stalled:
        return primal, "dual ascent was too slow"
    if overrides.dual_ascent is not None:
        return DUAL_ASCENT if overrides.dual_ascent else primal, "overridden"
    if workspace.placement.gpus and not task.suits_float32:
        return primal, "the targets or the weights need float64"
    if problem.scores > 1:
        return primal, "there are three or more classes"
    if problem.penalty.is_absent:
        return primal, "there is no penalty"
    if not problem.loss.is_convex:
        return primal, "the loss is not convex"
    if not problem.loss.is_smooth:
        if problem.penalty.sparsifies:
            return primal, "neither the loss nor the penalty is smooth"
        if narrow and number > _HOPELESS:
            return primal, "the loss is not smooth, and the penalty is very weak"
        return DUAL_ASCENT, "the loss is not smooth"
    if problem.penalty.sparsifies and not narrow and source.rows < widest:
        return primal, "so few rows leave few weights off 0"
    if not (narrow or source.layout.dense):
        return DUAL_ASCENT, "many sparse features"
    is_easy = number <= _EASY and not (problem.penalty.sparsifies or task.warm)
    if is_easy and not (source.layout.dense or Costs(source, 1).is_cheap(source.features)):
        return DUAL_ASCENT, "the penalty is strong, and a Gram matrix is expensive"
    return primal, shape


def core_seconds(task: Task, workspace: Workspace, norms: RowNorms, room: int) -> float:
    """Roughly what one core would take."""
    source, scores = workspace.source, task.problem.scores
    costs = Costs(source, scores)
    if choose(task, workspace, norms, room)[0] == DUAL_ASCENT:
        is_slow = not task.problem.loss.is_smooth and condition(task, workspace, norms) > _EASY
        return (_PASSES + is_slow * _PASSES_OF_INNER_WORK) * costs.of_pass / 1e9
    side = block_side(source.features, scores, widest_whole(source, room))
    if task.problem.penalty.sparsifies:
        side = min(source.features, source.rows, NARROW)
    grams = scores * _GRAMS * costs.of_gram(side, min(source.rows, _ROWS_PER_VARIABLE * side))
    return (_PASSES * costs.of_pass + grams) / 1e9


def patience(task: Task, workspace: Workspace, room: int) -> float:
    source = workspace.source
    if overrides.patience is not None:
        return overrides.patience
    if source.features < widest_whole(source, room):
        # Newton's method takes a hundred Gram matrices or more for a loss that is not smooth.
        is_cheap = task.problem.loss.is_smooth or Costs(source, 1).is_cheap(source.features)
        return _PATIENCE_IF_NARROW if is_cheap else _PATIENCE_IF_NOT_SMOOTH
    is_smooth = task.problem.loss.is_smooth and not task.problem.penalty.sparsifies
    return _PATIENCE_IF_WIDE if is_smooth else _PATIENCE_IF_NOT_SMOOTH
