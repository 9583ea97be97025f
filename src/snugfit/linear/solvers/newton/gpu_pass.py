"""`GradientPass` on a shard that has a GPU."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch

from snugfit.data.windows import Window
from snugfit.execution.gpu.executor import gpu_of
from snugfit.execution.gpu.products import DeviceSquareSums, Ranks
from snugfit.execution.gpu.streaming import visit_all
from snugfit.execution.shard import Shard
from snugfit.linear.backends.gpu import losses
from snugfit.linear.backends.gpu.columns import GpuColumns
from snugfit.linear.backends.gpu.grams import GpuGrams, Sampling
from snugfit.linear.backends.gpu.sums import Curvatures, GpuSums, TaskArrays, Weights
from snugfit.linear.solvers.gpu_views import upload_views
from snugfit.linear.solvers.newton.gradient_pass import (
    ROW_VECTORS,
    Answer,
    GradientPass,
    TaskRequest,
)
from snugfit.linear.solvers.newton.hessian import GramSum
from snugfit.memory.arrays import Array


def run(
    question: GradientPass,
    shard: Shard,
    weights: tuple[Array, Array, Array],
    on_host: Callable[[Iterator[Window]], Answer],
) -> Answer:
    """The host takes its share of rows that stream, unless they have state or go into a matrix."""
    gpu, entries, exact = gpu_of(shard), question.entries, question.is_exact
    terms = _terms(question, shard)
    requests = [each.request.hessian for each in entries if each.request.hessian]
    if requests and (held := requests[0].device):
        shard.state[GpuColumns] = held
        held.choose(requests[0].blocks[0], question.columns.shifts)
    elif requests and GpuColumns in shard.state:  # their stepper has given way
        shard.state.pop(GpuColumns).release()
    with gpu.arena.temporarily():
        grams = {
            entry.number: _DeviceGramSum(question, entry, shard)
            for entry in entries
            if entry.request.hessian and not entry.request.hessian.device
        }
        for place, entry in enumerate(entries):
            if request := entry.request.hessian:
                terms[place] = terms[place]._replace(hessian=request.device or grams[entry.number])
        sums = GpuSums(gpu, shard.source, shard.state[Ranks], terms, Weights(*weights), exact)
        is_shared = not grams and all(each.state is None for each in terms)
        others = visit_all(shard, sums.add, on_host if is_shared else None, exact=exact)
        hessians = {
            entry.number: grams[entry.number].finish() if entry.number in grams else [np.empty(0)]
            for entry in entries
            if entry.request.hessian
        }
        return functools.reduce(question.combine, others, Answer(*sums.fetch(), hessians))


def _terms(question: GradientPass, shard: Shard) -> list[TaskArrays]:
    """The first pass has all the tasks, and leaves on the device what lasts."""
    gpu, source, state = gpu_of(shard), shard.source, shard.state
    if Ranks not in state:
        state[Ranks] = Ranks.by(question.columns.stored, gpu, source)
    new = [each for each in question.entries if (TaskArrays, each.number) not in state]
    for entry, labels in zip(new, upload_views([each.view for each in new], shard), strict=True):
        term = TaskArrays(entry.problem, labels)
        if not entry.problem.loss.is_smooth:
            kind = losses.PROXIMAL if entry.request.is_proximal else losses.INTERIOR
            term = term._replace(duals_from=kind, state=gpu.arena.zeros(ROW_VECTORS, source.rows))
        state[TaskArrays, entry.number] = term
    return [
        state[TaskArrays, number]._replace(
            probe=request.probe, width=request.width, moves=state.get(number, 0) < request.updates
        )
        for number, _, _, request in question.entries
    ]


class _DeviceGramSum:
    """Sums on the device what a `GramSum` would, and has that finish it."""

    def __init__(self, question: GradientPass, entry: TaskRequest, shard: Shard) -> None:
        gpu, source, request = gpu_of(shard), shard.source, entry.request.hessian
        assert request is not None
        scores, self._squares = entry.problem.scores, None
        self._own = GramSum(request, source, not source.layout.dense, question.columns, scores)
        seed = question.seed + int(source.first_rows[0])
        sampling = Sampling(entry.problem.C, request.keep, len(request.blocks) > 1, seed)
        self._grams = GpuGrams(gpu, source, self._own.grams, scores, sampling, request.precise)
        if self._own.squares:
            dtype = torch.float64 if question.is_exact else torch.float32
            shifts = gpu.bus.upload(question.columns.shifts, dtype)
            self._squares = DeviceSquareSums(gpu, source, shard.state[Ranks], scores, shifts)

    def add_chunk(self, rows: Curvatures) -> None:
        self._grams.add(rows)
        if self._squares:
            self._squares.add(rows.chunk, rows.span, rows.scores.curvatures)

    def finish(self) -> list[Array]:
        weights, found = self._grams.fetch(), self._squares.fetch() if self._squares else []
        for k, squares in enumerate(self._own.squares):
            squares.take(weights[k], *(each if each is None else each[k] for each in found))
        return self._own.finish()
