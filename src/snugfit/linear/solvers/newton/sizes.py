"""The memory that Newton's method takes, and so how many tasks it runs at once."""

from typing import NamedTuple

from snugfit.data.products import WIDENING_BYTES
from snugfit.data.source import Source
from snugfit.execution.footprint import Footprint, window_within
from snugfit.execution.gpu.budget import ALIGNMENT, sums_length
from snugfit.linear.backends.gpu.sizes import sums_bytes
from snugfit.linear.backends.gram import PANEL, STAGED_ROWS
from snugfit.linear.solvers.newton.column_set import CROWDED
from snugfit.linear.solvers.newton.costs import (
    FIRST_RANK,
    MOST_SIDE,
    block_side,
    gram_bytes,
    side_within,
    widest_whole,
)
from snugfit.linear.solvers.newton.sharing import group_of
from snugfit.linear.solvers.task import Task, device_bytes_of
from snugfit.runtime.blas import BUFFER_BYTES
from snugfit.runtime.overrides import overrides

_VECTORS = 10  # of a task's variables, beside those that L-BFGS remembers
_SURVEY_VECTORS = 4
_LEAST_HISTORY, _MOST_HISTORY = 3, 40
_ROW_BYTES, _SCORE_BYTES, _TASK_BYTES = 60, 120, 32  # in a window
_BYTES_PER_PAIR_OF_SCORES = 100  # a task's sums by class, in the windows of one thread
_SMALL_SKETCHES = 2**22  # numbers in all, which add a few milliseconds to a step
_TASKS_SHARE = 0.8  # of the room


class NewtonSizes(NamedTuple):
    tasks: int  # that share the passes. The others wait their turn
    side: int  # of the largest Gram matrix
    sketch: int  # how many numbers a score's sketch may have
    history: int  # steps that L-BFGS remembers
    footprint: Footprint
    device_hessians: int = 0  # of the footprint's bytes on a GPU


def plan_within(
    tasks: list[Task], source: Source, base: Footprint, on_gpu: bool, room: int
) -> NewtonSizes:
    count = len(tasks)
    while True:
        plan = _plan(tasks[:count], source, base, room)
        needs = plan.footprint
        if count == 1 or needs.solver + needs.shard + needs.thread <= _TASKS_SHARE * room:
            return _on_gpu(plan, tasks[:count], source) if on_gpu else plan
        count = count * 3 // 4


def _plan(tasks: list[Task], source: Source, base: Footprint, room: int) -> NewtonSizes:
    count, scores = len(tasks), max(task.problem.scores for task in tasks)
    variables = scores * (source.features + 1)
    history = min(max(room // 8 // count // (16 * variables), _LEAST_HISTORY), _MOST_HISTORY)
    with_l1 = [task for task in tasks if task.problem.penalty.sparsifies]
    most = MOST_SIDE if with_l1 else int(widest_whole(source, 2**62) * scores**0.5) + 1
    side = min(overrides.hessian_side or side_within(room), most, variables + 1)
    block = block_side(source.features, scores, side)
    widest = side if with_l1 else block
    # A column set that is crowded out goes on with blocks of its own, like a task without L1.
    may_crowd = side < variables and (
        scores * source.rows > CROWDED * side or any(task.problem.penalty.l2 for task in with_l1)
    )
    with_blocks = count if may_crowd else count - len(with_l1)
    blocks = 1 if block >= variables else scores
    column_sets = len(set(map(group_of, with_l1)))
    grams = column_sets * gram_bytes(side) + with_blocks * blocks * gram_bytes(block)
    # Sparse rows seldom have a strong feature beside a given weak one, so they repay less.
    worth = max(source.entries**2 // (source.rows * source.features), FIRST_RANK**2)
    worth = max(worth, _SMALL_SKETCHES // (count * scores))
    sketch = max(4, min(side**2 // max(1, with_blocks * scores), worth)) * (not block)
    sketches = 8 * with_blocks * scores * sketch
    vectors = 8 * variables * count
    # Gram matrices or sketches, gradients, and diagonals with their counts.
    sums = 8 * (column_sets * side**2 + with_blocks * blocks * block**2) + sketches + 3 * vectors
    staging = 8 * STAGED_ROWS * max(2 * widest + 4 * scores, 3 * PANEL) + 4 * scores**2 * widest
    thread = (
        BUFFER_BYTES + 8 * PANEL * widest + 2 * WIDENING_BYTES + sums + 16 * sketch * with_blocks
    )
    thread += (column_sets + with_blocks) * (staging + 4 * source.features)
    footprint = base._replace(
        window=window_within(room // 2),
        row=_ROW_BYTES + _SCORE_BYTES * scores + _TASK_BYTES * scores * count,
        solver=base.solver + grams + 3 * sketches + (_VECTORS + 2 * history) * vectors,
        shard=8 * _SURVEY_VECTORS * source.features + vectors,
        thread=thread + _BYTES_PER_PAIR_OF_SCORES * scores**2 * count,
        message=sums,
        row_vectors=base.row_vectors * count,
    )
    # On a GPU, a pass has one request of a task at most, with tables of its variables and squares.
    of_blocks = blocks * block**2 + scores * sketch
    numbers = min(
        column_sets * side**2 + with_blocks * of_blocks, count * max(widest**2, of_blocks)
    )
    listed = max(2 * widest, scores * min(source.features + 1, max(widest, sketch)))
    tables = 4 * (scores + 2) * (listed + scores + source.features)
    tables = 32 * listed if source.layout.dense else tables
    squares = 8 * source.features + 16 * scores * sums_length(source.features, source.rows, scores)
    hessians = 8 * numbers * (1 + (scores > 1))  # with a score's own matrix beside the coupled one
    hessians += min(count, column_sets + with_blocks) * (tables + squares + 8 * ALIGNMENT)
    return NewtonSizes(count, side, sketch, history, footprint, hessians)


def _on_gpu(plan: NewtonSizes, tasks: list[Task], source: Source) -> NewtonSizes:
    """The multipliers of a loss that is not smooth are on the device, and not on the host."""
    needs, scores = plan.footprint, [task.problem.scores for task in tasks]
    views, view_row = device_bytes_of([task.view for task in tasks])
    own = sums_bytes(source, scores) + needs.row_vectors * ALIGNMENT
    # A Gram matrix of tall data is smaller than its columns, and is summed only once.
    is_wide = source.layout.dense and source.rows < source.features and not source.worker_room
    footprint = needs._replace(
        shard=needs.shard + 2 * needs.message,
        row_vectors=0,
        device=views + own + plan.device_hessians,
        device_row=view_row + 8 * needs.row_vectors,
        selects=is_wide and scores == [1] and tasks[0].problem.penalty.sparsifies,
    )
    return plan._replace(footprint=footprint)
