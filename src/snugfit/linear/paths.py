"""Regularisation paths: which strengths to fit, and fitting them in shared passes."""

import dataclasses
import numbers
from collections.abc import Iterator
from contextlib import closing
from functools import partial, reduce
from typing import Any

import numpy as np

from snugfit.data.products import add_transposed, load_products
from snugfit.data.scanning import Scanner
from snugfit.data.source import MESSAGE_COPIES, Source
from snugfit.data.windows import LabelEncoder, Window, WindowShape, in_order
from snugfit.errors import InputError
from snugfit.linear.fitting import Fitter, Order
from snugfit.linear.model import LinearModel
from snugfit.linear.objective.problem import Problem
from snugfit.linear.settings import Settings, checked
from snugfit.linear.solvers.plan import LEAST_WINDOW_BYTES
from snugfit.linear.solvers.task import View, null_model
from snugfit.linear.targets import Output
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job

L2_RANGE = (1e-3, 1e2)  # of C, or of what stands in its place
_RESULTS_SHARE = 0.125  # of the room, for the models that are fitted together


def grid(
    fitter: Fitter, settings: Settings, strengths: Any, l1_ratios: list[float], eps: float = 1e-3
) -> list[list[Settings]]:
    """For each ratio, the settings of its path. `strengths` are given, or their number.

    With L1, a number of them starts where the first weight leaves 0, and ends at `eps` times that.
    """
    if (
        not np.size(strengths)
        or not l1_ratios
        or (isinstance(strengths, numbers.Integral) and strengths < 1)
    ):
        raise InputError("There are no strengths or L1 ratios to try. Give at least one of each.")
    if not (isinstance(eps, numbers.Real) and 0 < eps < np.inf):
        raise InputError(f"eps is {eps!r}, and must be a finite number above 0.")
    paths = [checked(dataclasses.replace(settings, l1_ratio=ratio)) for ratio in l1_ratios]
    if not isinstance(strengths, numbers.Integral):
        lists = [np.ravel(strengths).tolist()] * len(paths)
    else:
        outputs = fitter.targets.outputs([None])[0]
        pull = _strongest_pull(fitter, settings, outputs) if any(l1_ratios) else 0.0
        ends = [
            np.array([1, 1 / eps]) * each.l1_ratio / pull if each.l1_ratio and pull else L2_RANGE
            for each in paths
        ]
        total = outputs[0].view.total_weight
        lists = [
            [settings.strength_at(C, total) for C in np.geomspace(*each, int(strengths)).tolist()]
            for each in ends
        ]
    return [
        [checked(dataclasses.replace(path, strength=strength)) for strength in its_own]
        for path, its_own in zip(paths, lists, strict=True)
    ]


def fit_in_groups(
    fitter: Fitter, orders: list[Order]
) -> Iterator[tuple[list[int], list[LinearModel]]]:
    """Yield places in `orders` and their models, from the strongest penalty to the weakest."""
    source, budget = fitter.workspace.source, fitter.workspace.job.budget
    size = max(
        1, int(_RESULTS_SHARE * budget.nominal_room(source.held_bytes)) // fitter.model_bytes
    )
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


def _strongest_pull(fitter: Fitter, settings: Settings, outputs: list[Output]) -> float:
    """The largest |Σ a x| at the model without features."""
    source, encode, job, *_ = fitter.workspace
    tasks = [(settings.problem(view.total_weight, len(own))[0], view) for view, own in outputs]
    copies = 2 + MESSAGE_COPIES if source.worker_room else 0
    with job.budget.reserve(copies * fitter.model_bytes, "a path"):
        pulls = reduce(np.add, source.gather(partial(_null_pulls, tasks, encode), job))
        return max(0.0, float(tasks[0][0].penalty.reach(pulls).max()))


def _null_pulls(
    tasks: list[tuple[Problem, View]], encode: LabelEncoder, source: Source, job: Job
) -> Array:
    width = sum(problem.scores for problem, _ in tasks)
    shape = WindowShape.within(source, LEAST_WINDOW_BYTES, 100 * width)

    def duals(_: int, window: Window) -> Any:
        columns = []
        for problem, view in tasks:
            (targets, weights), intercept = view.of(window), null_model(problem, view).intercept
            scores = np.tile(intercept, (window.count, 1) if problem.scores > 1 else window.count)
            columns.append((problem.loss.slopes(targets, scores, 0).duals.T * weights).T)
        return np.column_stack(columns)

    with job.loading_kernels():
        load_products(source.layout, {min(2, width)})
    size = 3 * 8 * width * source.features + shape.size + source.read_bytes
    with job.budget.reserve(size, "a path"):
        pulls = np.zeros((source.features, width))
        scanner = Scanner(source, shape, encode, 1, job)
        with closing(scanner.scan(in_order(source.block_rows.size, shape.blocks), duals)) as scan:
            for window, its_duals in scan:
                add_transposed(window.rows, its_duals, pulls)
        return pulls
