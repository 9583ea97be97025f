"""Regularisation paths: which strengths to fit, and fitting them in shared passes."""

import dataclasses
import numbers
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from snugfit.data.products import add_transposed, load_products
from snugfit.data.windows import Window
from snugfit.errors import InputError
from snugfit.execution.executor import Pass
from snugfit.execution.footprint import Footprint
from snugfit.execution.shard import Shard
from snugfit.linear.fitting import FitRequest, Fitter
from snugfit.linear.model import LinearModel
from snugfit.linear.objective.loss import NO_WIDTH
from snugfit.linear.objective.problem import Problem
from snugfit.linear.settings import Settings, checked
from snugfit.linear.solvers.task import View, null_model
from snugfit.linear.targets import Output
from snugfit.memory.arrays import Array

L2_RANGE = (1e-3, 1e2)  # of C, or of what stands in its place
_TYPICAL_CURVATURE = 0.025  # that a row gives a feature of size 1, over the penalty's
_NOISE_LEVELS = 3
_RESULTS_SHARE = 0.125  # of the room, for the models that are fitted together


def grid(
    fitter: Fitter, settings: Settings, strengths: Any, l1_ratios: list[float], eps: float = 1e-3
) -> list[list[Settings]]:
    """For each ratio, the settings of its path. `strengths` are given, or their number.

    With L1, a number of them starts where the first weight leaves 0, and ends at `eps` times that.
    """
    count = strengths if isinstance(strengths, numbers.Integral) else np.size(strengths)
    if count < 1 or not l1_ratios:
        raise InputError("There are no strengths or L1 ratios to try. Give at least one of each.")
    if not (isinstance(eps, numbers.Real) and 0 < eps < np.inf):
        raise InputError(f"eps is {eps!r}, and must be a finite number above 0.")
    paths = [checked(dataclasses.replace(settings, l1_ratio=ratio)) for ratio in l1_ratios]
    if not isinstance(strengths, numbers.Integral):
        lists = [np.ravel(strengths).tolist()] * len(paths)
    else:
        outputs = fitter.targets.outputs([None])[0]
        peak = _largest_correlation(fitter, settings, outputs) if any(l1_ratios) else 0.0
        ends = [
            np.array([1, 1 / eps]) * each.l1_ratio / peak if each.l1_ratio and peak else L2_RANGE
            for each in paths
        ]
        total = outputs[0].total_weight
        lists = [
            [settings.strength_at(C, total) for C in np.geomspace(*each, int(strengths)).tolist()]
            for each in ends
        ]
    return [
        [checked(dataclasses.replace(path, strength=strength)) for strength in its_own]
        for path, its_own in zip(paths, lists, strict=True)
    ]


def typical_C(settings: Settings, output: Output, rows: int) -> float:
    """One of about the right size, whatever the units of the targets and the weights."""
    null = null_model(settings.problem(1.0, len(output.scores))[0], output.view)
    weight = output.view.total_weight / rows
    if settings.l1_ratio and null.slope:  # it then keeps what stands out from noise
        return _NOISE_LEVELS / (weight * null.slope * rows**0.5)
    return _TYPICAL_CURVATURE / (weight * null.curvature)


def fit_in_groups(
    fitter: Fitter, orders: list[FitRequest]
) -> Iterator[tuple[list[int], list[LinearModel]]]:
    """Yield places in `orders` and their models, from the strongest penalty to the weakest."""
    source, budget = fitter.workspace.source, fitter.workspace.job.budget
    room = int(_RESULTS_SHARE * budget.nominal_room(source.held_bytes))
    size = max(1, room // fitter.model_bytes)
    places = sorted(
        range(len(orders)),
        key=lambda k: (-orders[k].settings.l1_ratio, orders[k].settings.weakness),
    )
    latest: dict[int, LinearModel] = {}  # on each fold
    for start in range(0, len(places), size):
        group = [orders[k] for k in places[start : start + size]]
        models = fitter.fit([each._replace(start=latest.get(id(each.outputs))) for each in group])
        latest |= {id(order.outputs): model for order, model in zip(group, models, strict=True)}
        yield places[start : start + size], models


def _largest_correlation(fitter: Fitter, settings: Settings, outputs: list[Output]) -> float:
    """The largest |Σ a x| at the model without features."""
    tasks = [(settings.problem(x.total_weight, len(x.scores))[0], x.view) for x in outputs]
    width, size = sum(len(each.scores) for each in outputs), fitter.model_bytes
    needs = Footprint(row=100 * width, shard=2 * size, thread=size, message=size)
    needs = needs._replace(load_kernels=lambda rows: load_products(rows.layout, {min(2, width)}))
    found = fitter.workspace.executor.run_once(_NullCorrelations(tasks, width), needs, "a path")
    return max(0.0, float(tasks[0][0].penalty.reach(found).max()))


@dataclasses.dataclass
class _NullCorrelations(Pass[Array]):
    tasks: list[tuple[Problem, View]]
    width: int

    def run(self, shard: Shard) -> Array:
        return shard.reduce(partial(self._sum, shard), self.combine, shard.rows_per_sum)

    def run_on_gpu(self, shard: Shard) -> Array:
        from snugfit.linear.solvers.gpu_views import null_correlations

        found = null_correlations(self.tasks, shard)
        return self.run(shard) if found is None else found

    def combine(self, first: Array, second: Array) -> Array:
        return np.add(first, second, first)

    def _sum(self, shard: Shard, windows: Iterator[Window]) -> Array:
        total = np.zeros((shard.source.features, self.width))
        for window in windows:
            columns = []
            for problem, view in self.tasks:
                (targets, weights), start = view.of(window), null_model(problem, view).intercept
                scores = np.tile(start, (window.count, 1) if problem.scores > 1 else window.count)
                duals = problem.loss.slopes(targets, scores, NO_WIDTH).duals
                columns.append((duals.T * weights).T)
            add_transposed(window.rows, np.column_stack(columns), total)
        return total
