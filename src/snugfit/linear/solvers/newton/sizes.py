"""The memory that Newton's method takes, and so how many tasks it runs at once."""

from snugfit.data.products import WIDENING_BYTES
from snugfit.data.source import MESSAGE_COPIES, Source
from snugfit.data.windows import WindowShape
from snugfit.linear.backends.gram import PANEL, STAGED_ROWS
from snugfit.linear.solvers.newton.column_set import CROWDED, MOST_COLUMNS
from snugfit.linear.solvers.newton.costs import NARROW, gram_bytes, side_within
from snugfit.linear.solvers.newton.quasi_newton import block_side
from snugfit.linear.solvers.newton.sharing import group_of
from snugfit.linear.solvers.plan import Shape, window_within
from snugfit.linear.solvers.task import Task
from snugfit.runtime.blas import BUFFER_BYTES

_VECTORS = 12  # of a task's variables, beside those that L-BFGS remembers
_SURVEY_VECTORS = 5
_WORKER_VECTORS = 6
_NO_WINDOW = WindowShape(0, 0, 0, 0)
_LEAST_HISTORY, _MOST_HISTORY = 3, 40
_ROW_BYTES, _SCORE_BYTES, _TASK_BYTES = 60, 120, 32  # in a window
_BYTES_PER_PAIR_OF_SCORES = 100  # a task's sums by class, in the windows of one thread
_TASKS_SHARE = 0.8  # of the room


def shape_within(tasks: list[Task], source: Source, room: int) -> Shape:
    count = len(tasks)
    while (
        not _fits(shape := _shape(tasks[:count], source, room), tasks, source, room) and count > 1
    ):
        count = count * 3 // 4
    return shape


def worker_shape(
    count: int, scores: int, sides: tuple[int, ...], source: Source, room: int
) -> Shape:
    """For one pass of `count` tasks, which sums Gram matrices of these `sides`."""
    widest = max(sides, default=0)
    size = 8 * source.features * (_SURVEY_VECTORS + _WORKER_VECTORS * scores * count)
    size += sum(map(gram_bytes, sides)) + min(count, len(sides)) * _staging(scores, widest)
    return _with_windows(Shape(count, _NO_WINDOW, widest, size), scores, widest, source, room)


def _fits(shape: Shape, tasks: list[Task], source: Source, room: int) -> bool:
    if source.worker_room:
        scores = tasks[0].problem.scores
        sides = (min(shape.fast, scores * (source.features + 1)),) * shape.tasks
        if worker_shape(shape.tasks, scores, sides, source, 0).size > source.worker_room:
            return False
    return shape.size <= _TASKS_SHARE * room


def _shape(tasks: list[Task], source: Source, room: int) -> Shape:
    count, scores = len(tasks), max(task.problem.scores for task in tasks)
    variables = scores * (source.features + 1)
    history = min(max(room // 8 // count // (16 * variables), _LEAST_HISTORY), _MOST_HISTORY)
    cornered = [task for task in tasks if task.problem.penalty.has_corner]
    messages = MESSAGE_COPIES * bool(source.worker_room)
    for_grams = min(room // 3, source.worker_room) if source.worker_room else room
    side = min(side_within(for_grams), MOST_COLUMNS if cornered else NARROW * scores, variables + 1)
    block = block_side(source.features, scores, side)
    widest = side if cornered else block
    # A column set that is crowded out goes on with blocks of its own, like a task without L1.
    may_crowd = side < variables and (
        scores * source.rows > CROWDED * side or any(task.problem.penalty.l2 for task in cornered)
    )
    with_blocks = count if may_crowd else count - len(cornered)
    blocks = 1 if block >= variables else scores
    staging, column_sets = _staging(scores, widest), len(set(map(group_of, cornered)))
    size = (
        8 * (_SURVEY_VECTORS * source.features + (_VECTORS + 2 * history) * variables * count)
        + column_sets * (gram_bytes(side) + staging)
        + with_blocks * (blocks * gram_bytes(block) + staging)
    )
    grams = column_sets * side**2 + with_blocks * blocks * block**2
    size += 8 * messages * (2 * (variables * count + source.features) + grams)
    shape = Shape(count, _NO_WINDOW, side, size, BUFFER_BYTES, history)
    return shape if source.worker_room else _with_windows(shape, scores, widest, source, room)


def _staging(scores: int, widest: int) -> int:
    return 8 * STAGED_ROWS * max(2 * widest + 4 * scores, 3 * PANEL) + 4 * scores**2 * widest


def _with_windows(shape: Shape, scores: int, widest: int, source: Source, room: int) -> Shape:
    pairs = _BYTES_PER_PAIR_OF_SCORES * scores**2 * shape.tasks
    per_thread = BUFFER_BYTES + 8 * PANEL * widest + pairs + 2 * WIDENING_BYTES
    row_bytes = _ROW_BYTES + _SCORE_BYTES * scores + _TASK_BYTES * scores * shape.tasks
    window = window_within(source, room // 2, row_bytes)
    return shape._replace(window=window, thread_size=per_thread)
