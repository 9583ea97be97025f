"""The host's share of a GPU's dual ascent, for a loss whose duals mostly rest at their bounds."""

from collections.abc import Iterator

import numpy as np
import torch

from snugfit.data.products import score_rows
from snugfit.data.rows import sum_rows
from snugfit.data.windows import Window
from snugfit.execution.gpu.rows import Gpu
from snugfit.linear.backends.ascent import MiniBatch
from snugfit.linear.objective.certificate import ScoredRows, group_sums
from snugfit.linear.solvers.dual.gpu.working_set import WorkingSet
from snugfit.linear.solvers.dual.passes import SweepRequest
from snugfit.linear.solvers.dual.working_set import priorities
from snugfit.memory.arrays import Array


class HostScoring:
    def __init__(
        self,
        gpu: Gpu,
        requests: list[SweepRequest],
        weights: list[tuple[Array, float]],
        duals: list[torch.Tensor],
        sets: list[WorkingSet],
    ) -> None:
        """It fetches each task's duals, and the members of its set, as they are now."""
        self._packing, self._requests, self._weights = gpu.packing, requests, weights
        self._duals = list(map(gpu.bus.fetch, duals))
        self._members = [gpu.bus.fetch(each.members) for each in sets]
        self._thresholds = [min(each.threshold, 0) for each in sets]

    @np.errstate(all="ignore")  # what overflows shows in the sums
    def picks(self, window: Window, groups: Array) -> Array:
        """The rows that would move or join a set. All are added to each task's `group_sums`."""
        numbers, wanted = self._packing.numbers(window), np.zeros(window.count, bool)
        for k, request in enumerate(self._requests):
            ranks = priorities(request.problem.loss, *self._score(k, window, numbers, groups))
            wanted |= (ranks >= self._thresholds[k]) & (self._members[k][numbers] == 0)
        return np.flatnonzero(wanted)

    @np.errstate(all="ignore")
    def sums(self, windows: Iterator[Window]) -> tuple[Array, Array]:
        """Each task's C Σ a x, and its `group_sums`."""
        count = len(self._requests)
        sums, groups = np.zeros((count, self._weights[0][0].size)), np.zeros((count, 2, 5))
        for window in windows:
            numbers = self._packing.numbers(window)
            for k, request in enumerate(self._requests):
                batch, _ = self._score(k, window, numbers, groups)
                sum_rows(window.rows, request.problem.C * batch.weights * batch.duals, sums[k])
        return sums, groups

    def _score(
        self, k: int, window: Window, numbers: Array, groups: Array
    ) -> tuple[MiniBatch, Array]:
        request, duals = self._requests[k], self._duals[k][numbers].astype(float)
        (loss, C, *_), batch = (
            request.problem,
            MiniBatch(window.rows, *request.view.of(window), duals),
        )
        scores = score_rows(window.rows, window.count, *self._weights[k])
        rows = ScoredRows(batch.targets, C * batch.weights, scores, duals)
        groups[k] += group_sums(loss, rows, request.probe, False, window.bounds[[0, -1]])[0]
        return batch, scores
