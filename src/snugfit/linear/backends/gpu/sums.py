"""Scores, duals and correlations of several tasks, summed over the rows that reach the device."""

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import triton

from snugfit.data.source import Source
from snugfit.execution.gpu.budget import copies_for
from snugfit.execution.gpu.chunks import Chunk
from snugfit.execution.gpu.device import Tuning, launch
from snugfit.execution.gpu.products import DeviceSums, Ranks, Tile, spans, times
from snugfit.execution.gpu.rows import Gpu
from snugfit.linear.backends.gpu import losses
from snugfit.linear.backends.gpu.formulas import formulas_of
from snugfit.linear.backends.gpu.losses import DeviceLabels, Scores
from snugfit.linear.objective.problem import Problem
from snugfit.memory.arrays import Array


class Curvatures(NamedTuple):
    """Of some rows, for one task. The matrices have a row for each, and a column for each score."""

    chunk: Chunk
    span: range
    scores: Scores
    column: int  # the task's first, among the scores
    spare: torch.Tensor  # one more such matrix
    picked: torch.Tensor  # room for a number for each row


class Accumulator(Protocol):
    def add_chunk(self, rows: Curvatures) -> None: ...


class TaskArrays(NamedTuple):
    """One task's part in a pass."""

    problem: Problem
    labels: DeviceLabels
    probe: float = 0.5
    width: float = 0.0
    moves: bool = False
    duals_from: Any = losses.SLOPE
    state: torch.Tensor | None = None  # the rows' duals, or a row for each vector of a smoothing
    hessian: Accumulator | None = None

    @property
    def given(self) -> list[float]:
        return [self.problem.C, self.width, self.probe, self.moves]


class Weights(NamedTuple):
    matrix: Array  # with a column for each score of each task
    offsets: Array  # taken from x·w
    intercepts: Array


class GpuSums:
    """It takes the device's free memory for scratch, so make it last."""

    def __init__(
        self,
        gpu: Gpu,
        source: Source,
        ranks: Ranks,
        terms: list[TaskArrays],
        weights: Weights,
        exact: bool,
    ) -> None:
        self._gpu, self._terms, arena, bus = gpu, terms, gpu.arena, gpu.bus
        dtype, count = torch.float64 if exact else torch.float32, weights.offsets.size
        self._weights = bus.upload(weights.matrix, dtype)
        shifts = bus.upload(np.column_stack(weights[1:]), torch.float64)
        self._given = bus.upload([each.given for each in terms], torch.float64)
        self._tile = Tile.of(source, gpu.device.tuning, count)
        self._correlations = DeviceSums(gpu, source, ranks, count)
        sizes = [sums_shape(each.problem.scores, source.rows) for each in terms]
        self._sums = arena.zeros(sum(map(np.prod, sizes)))
        parts = self._sums.split([int(np.prod(each)) for each in sizes])
        self._own_sums = [part.view(size) for part, size in zip(parts, sizes, strict=True)]
        widest = max(each.problem.scores * bool(each.hessian) for each in terms)
        self._step = gpu.rows_at_once(dtype.itemsize * (count + 3 * widest) + 4 * bool(widest), 5)
        self._scores = Scores(arena.take(self._step, count, dtype=dtype), shifts)
        self._of_hessians = [arena.take(self._step * widest, dtype=dtype) for _ in range(3)]
        self._picked = arena.take(self._step * bool(widest), dtype=torch.int32)

    def add(self, chunk: Chunk, count: int) -> None:
        (curvatures, coupling, spare), tuning = self._of_hessians, self._gpu.device.tuning
        for span in spans(count, self._step):
            times(self._tile, chunk, span, self._weights, self._scores.matrix)
            column = 0
            for term, given, sums in zip(self._terms, self._given, self._own_sums, strict=True):
                scores = self._scores
                if term.hessian:
                    scores = scores._replace(curvatures=curvatures, coupling=coupling)
                find_duals(tuning, chunk, span, term, given, scores, column, sums)
                if term.hessian:
                    term.hessian.add_chunk(
                        Curvatures(chunk, span, scores, column, spare, self._picked)
                    )
                column += term.problem.scores
            self._correlations.add(chunk, span, self._scores.matrix)

    def fetch(self) -> tuple[Array, list[Array], Array]:
        """The correlations, groups and totals of `gradient_pass.Answer`."""
        found, groups, totals = self._gpu.bus.fetch(self._sums), [], []
        for own in self._own_sums:
            sums, found = np.split(found, [own.numel()])
            if own.ndim == 1:
                groups.append(sums[:-2].reshape(2, 5))
                totals.append(sums[-2:])
            else:
                sums = sums.reshape(own.shape).sum(axis=0)
                groups.append(sums[:, :-1])
                totals.append(np.array([0, sums[:, -1].sum()]))
        return self._correlations.fetch(), groups, np.array(totals)


def sums_shape(scores: int, rows: int) -> tuple[int, ...]:
    return (losses.SUMS,) if scores == 1 else (copies_for(rows, scores), scores, 4 + 2 * scores)


def find_duals(
    tuning: Tuning,
    chunk: Chunk,
    span: range,
    term: TaskArrays,
    given: torch.Tensor,
    scores: Scores,
    column: int,
    sums: Any,
) -> None:
    """Turn one task's scores into C times its weighted duals, and add to any `sums`."""
    rows = chunk, span.start, span.stop, term.labels, given, scores, scores.matrix.shape[1], column
    if (classes := term.problem.scores) > 1:
        shape = class_tile(tuning, classes)
        grid = (triton.cdiv(len(span), shape[0]),)
        launch(losses.of_classes, grid, *rows, classes, len(sums), sums, *shape)
        return
    state, loss = term.state, formulas_of(term.problem.loss, scores.matrix.dtype)
    stride, block = 0 if state is None else state.shape[-1], tuning.block // 2
    grid = (min(tuning.programs, triton.cdiv(len(span), block)),)
    launch(losses.of_one_score, grid, *rows, state, stride, sums, loss, term.duals_from, block)


def class_tile(tuning: Tuning, classes: int) -> tuple[int, int]:
    lanes = triton.next_power_of_2(classes)
    return max(1, min(tuning.block, tuning.tile // lanes)), lanes
