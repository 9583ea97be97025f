"""Tasks' views of the rows, on a shard's GPU."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from snugfit.data.windows import in_order
from snugfit.execution.gpu.executor import gpu_of
from snugfit.execution.gpu.products import Ranks
from snugfit.execution.gpu.streaming import visit_all
from snugfit.execution.shard import Shard
from snugfit.linear.backends.gpu.losses import DeviceLabels
from snugfit.linear.backends.gpu.sizes import sums_bytes
from snugfit.linear.backends.gpu.sums import GpuSums, TaskArrays, Weights
from snugfit.linear.objective.loss import NO_WIDTH
from snugfit.linear.objective.problem import Problem
from snugfit.linear.solvers.task import View, device_bytes_of, null_model
from snugfit.memory.arrays import Array

_BLOCKS_AT_ONCE = 32


def upload_views(views: list[View], shard: Shard) -> list[DeviceLabels]:
    """What the views have in common is sent once. `task.device_bytes_of` says what they take."""
    gpu, source, sent = gpu_of(shard), shard.source, dict[int, torch.Tensor]()
    starts = source.block_rows.cumsum() - source.block_rows

    def by_class(values: Array | None) -> torch.Tensor | None:
        if values is not None and id(values) not in sent:
            sent[id(values)] = gpu.bus.upload(values, torch.float64)
        return sent.get(id(values))

    def split_keys() -> Iterator[tuple[int, Array]]:
        """Of some rows at a time, after the place of the first. Row numbers need no reading."""
        for window in shard.labels() if source.split_by else ():
            yield starts[window.blocks[0]], window.split_keys()
        for blocks in () if source.split_by else in_order(starts.size, _BLOCKS_AT_ONCE):
            shifts = (source.first_rows - starts)[blocks].repeat(source.block_rows[blocks])
            yield (first := starts[blocks[0]]), first + np.arange(shifts.size) + shifts

    def by_row(rule: Callable[[Array], Array] | None, dtype: torch.dtype) -> torch.Tensor | None:
        if rule and id(rule) not in sent:
            sent[id(rule)] = out = gpu.arena.take(source.rows, dtype=dtype)
            for first, keys in split_keys():
                gpu.bus.send(out[first:], rule(keys))
        return sent.get(id(rule))

    return [
        DeviceLabels(
            by_class(view.class_targets),
            by_class(view.class_weights),
            by_row(view.targets_of, torch.float64),
            by_row(view.counts_of, torch.int32),
        )
        for view in views
    ]


def null_correlations(tasks: list[tuple[Problem, View]], shard: Shard) -> Array | None:
    """Σ a x at each task's model without features. None if the GPU cannot tell."""
    gpu, source, views = gpu_of(shard), shard.source, [view for _, view in tasks]
    fixed, each_row = device_bytes_of(views)
    size = fixed + each_row * source.rows + sums_bytes(source, [each.scores for each, _ in tasks])
    if not gpu.clear_for(size):
        return None
    terms = [
        TaskArrays(problem._replace(C=1.0), labels, width=NO_WIDTH)
        for (problem, _), labels in zip(tasks, upload_views(views, shard), strict=True)
    ]
    intercepts = np.concatenate([null_model(*each).intercept for each in tasks])
    weights = Weights(np.zeros((source.features, intercepts.size)), 0 * intercepts, intercepts)
    sums = GpuSums(
        gpu, source, Ranks.by(np.zeros(source.features), gpu, source), terms, weights, True
    )
    visit_all(shard, sums.add, exact=True)
    return sums.fetch()[0]
