"""From data and settings to fitted models."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import numpy as np
import xxhash

from snugfit.data.dataset import client_of
from snugfit.data.expansion.building import ExpansionBuilder, asks_for_terms
from snugfit.data.expansion.terms import Expansion
from snugfit.data.opening import open_source
from snugfit.data.source import Source
from snugfit.errors import InputError
from snugfit.execution.gpu.executor import Use
from snugfit.execution.sampling import drawn_sample
from snugfit.linear.model import FitReport, LinearModel
from snugfit.linear.offsets import offset_for
from snugfit.linear.settings import Settings, checked
from snugfit.linear.solvers.driver import Driver
from snugfit.linear.solvers.placement import DeviceChoice, DeviceRequest
from snugfit.linear.solvers.task import Handover, Stopping, Task, Workspace
from snugfit.linear.targets import Output, Targets
from snugfit.linear.years import fill_in_years
from snugfit.memory import meter
from snugfit.memory.arrays import Array
from snugfit.memory.limits import MB
from snugfit.runtime.checkpoint import Checkpoint, checkpoint_file
from snugfit.runtime.files import PathLike
from snugfit.runtime.job import Job

_ABSENT_CLASS_SCORE = -1e30  # for one that has no weight. Files hold finite numbers only
_COPIES_TO_SOLVE = 2  # of a model, at the least
_LATER_BYTES = 24  # for each feature, that a survey of them takes beyond those copies
_LEFT_BY_A_FIT = 16 * MB  # its kernels and its threads' memory


class TrainingData(NamedTuple):
    """What to learn from: a `Dataset`, or arrays."""

    X: Any
    y: Any = None  # a regression's may have a column for each of several targets
    weights: Any = None
    seed: int = 0
    checkpoint: PathLike | None = None
    start: LinearModel | None = None
    device: DeviceRequest = DeviceRequest()
    offsets: Array | None = None


class FitRequest(NamedTuple):
    """One model to fit."""

    settings: Settings
    outputs: list[Output]
    start: LinearModel | None = None
    handover: Handover | None = None


def fit(training: TrainingData, settings: Settings, job: Job) -> LinearModel:
    """A fit that stops short says so in its report only."""
    settings = checked(settings)
    with open_fitter(training, settings, job) as fitter:
        return fitter.fit_all_rows(settings, training.start)


@contextmanager
def open_fitter(
    training: TrainingData,
    settings: Settings,
    job: Job,
    search: Callable[[Source, Targets], Expansion | None] | None = None,
) -> Iterator["Fitter"]:
    """For models that differ from `settings` in their penalty alone.

    A `search` chooses the expansion. Otherwise it has what the `Dataset` names.
    """
    if training.checkpoint is not None:
        checkpoint_file(training.checkpoint)
    y, columns = training.y, None
    if not settings.family.classifies and np.ndim(y) == 2 and np.shape(y)[1] > 1:
        columns = np.asarray(y)
        y = columns[:, 0]
    on_workers = bool(client_of(training.X))
    with (
        closing(DeviceChoice(training.device, job, on_workers=on_workers)) as placement,
        open_source(training.X, y, job, weights=training.weights, searched=bool(search)) as source,
    ):
        source.offset = offset_for(source, settings, training.offsets)
        targets = Targets(source, settings, job, columns)
        if source.features == 0:
            raise InputError(f"{source.name} has labels but no features. Check its format.")
        source.expand(
            search(source, targets) if search else _named_terms(source, targets, job), job
        )
        placement.start(source, targets.encode)
        saves = training.checkpoint is not None
        workspace = Workspace(source, targets.encode, job, training.seed, placement, saves)
        yield Fitter(workspace, targets, training)


def _named_terms(source: Source, targets: Targets, job: Job) -> Expansion | None:
    if not (source.encoding and asks_for_terms(source.encoding)):
        return None
    with closing(drawn_sample(source, targets.encode, targets.classes, job)) as sample:
        builder = ExpansionBuilder(sample, job, only_asked=True)
    return builder.expansion(builder.asked)


class Fitter(NamedTuple):
    workspace: Workspace
    targets: Targets
    training: TrainingData

    @property
    def model_bytes(self) -> int:
        return 8 * self.targets.scores * (self.workspace.source.features + 1)

    @property
    def _offset_features(self) -> list[int]:
        source = self.workspace.source
        feature = source.encoding.offset_feature if source.encoding else None
        return [] if feature is None else [feature]

    def fit_all_rows(self, settings: Settings, start: LinearModel | None = None) -> LinearModel:
        checkpoint = None
        if self.training.checkpoint is not None:
            path = checkpoint_file(self.training.checkpoint)
            encoding = self.workspace.source.encoding
            old_features = (
                encoding.among_all_bins()
                if encoding and not self.workspace.source.expansion
                else None
            )
            checkpoint = Checkpoint(path, self._identity(settings), old_features)
        return self.fit([FitRequest(settings, self.targets.outputs([None])[0], start)], checkpoint)[
            0
        ]

    def fit(
        self, orders: list[FitRequest], checkpoint: Checkpoint | None = None
    ) -> list[LinearModel]:
        """The models share passes, as far as the limit allows."""
        source, job, scores = self.workspace.source, self.workspace.job, self.targets.scores
        purpose = f"{len(orders) * scores:,} × {source.features:,} weights"
        # A fit that could not be saved is refused before it starts.
        saving = source.description_bytes + _LEFT_BY_A_FIT * bool(source.encoding)
        saving += source.expansion.working_bytes if source.expansion else 0
        size = len(orders) * self.model_bytes + max(_COPIES_TO_SOLVE * self.model_bytes, saving)
        with job.budget.reserve(size, purpose, later=_LATER_BYTES * source.features):
            # `full` touches the pages, so that the next stage finds them counted.
            coefs = [np.full((scores, source.features), 0.0) for _ in orders]
        groups = [self._tasks(order, coef) for order, coef in zip(orders, coefs, strict=True)]
        driver = Driver([task for tasks in groups for task in tasks], self.workspace, checkpoint)
        driver.solve()
        alone = driver.gap_by_pass if len(orders) == 1 else None
        for order, coef in zip(orders, coefs, strict=True):
            fill_in_years(coef, order.outputs[0].view, self.workspace)
        use = self.workspace.placement.use
        return [
            self._model(order, coef, tasks, alone or _worst_gaps(tasks), use)
            for order, coef, tasks in zip(orders, coefs, groups, strict=True)
        ]

    def _tasks(self, order: FitRequest, coef: Array) -> list[Task]:
        settings, tasks = order.settings, []
        stopping = Stopping(settings.tol, settings.max_iter)
        start = order.start if order.start and order.start.coef.shape == coef.shape else None
        for output in order.outputs:
            view, scores, _ = output
            problem, _ = settings.problem(output.total_weight, len(scores))
            # With a class absent, the rows are spread out afterwards.
            own = coef[scores[0] : scores[0] + 1] if len(scores) == 1 else coef[: len(scores)]
            task = Task(problem, view, stopping, own, np.zeros(len(scores)))
            task.handover = order.handover
            if start and (start.intercept[scores] > _ABSENT_CLASS_SCORE).all():
                own[:] = start.coef[scores].clip(0 if settings.positive else -np.inf)
                task.intercept[:] = start.intercept[scores] * settings.fit_intercept
                own[:, self._offset_features] = 0
                task.warm = True
            tasks.append(task)
        return tasks

    def _model(
        self,
        order: FitRequest,
        coef: Array,
        tasks: list[Task],
        gap_by_pass: list[float],
        use: Use | None,
    ) -> LinearModel:
        settings, source, job = order.settings, self.workspace.source, self.workspace.job
        intercept, objective = np.full(len(coef), _ABSENT_CLASS_SCORE), 0.0
        for task, output in zip(tasks, order.outputs, strict=True):
            for place, score in reversed(list(enumerate(scores := output.scores))):
                coef[score], intercept[score] = task.coef[place], task.intercept[place]
            objective += task.bounds.primal * settings.problem(output.total_weight, len(scores))[1]
        coef[intercept == _ABSENT_CLASS_SCORE] = 0
        coef[:, self._offset_features] = 1
        gap, placement = max(task.gap for task in tasks), self.workspace.placement
        routes = dict.fromkeys((task.route, task.route_reason) for task in tasks)
        report = FitReport(
            rows=source.used_rows,
            features=source.features,
            objective=objective,
            gap=gap,
            converged=bool(gap <= settings.tol),
            passes=len(gap_by_pass),
            bytes_moved={
                **source.bytes_moved,
                "memory_to_working_set": job.bytes_to_working_set,
                **(use.bytes_moved if use else {}),
            },
            gap_by_pass=gap_by_pass,
            seconds=job.timeline.elapsed,
            peak_memory=meter.peak(),
            memory_limit=job.budget.limit.ceiling,
            seconds_by_phase=job.timeline.seconds_by_phase(),
            memory_by_second=list(map(list, job.timeline.memory)),
            float16=source.float16,
            gap_is_estimate=not tasks[0].problem.has_certificate,
            device=placement.device,
            device_reason=placement.reason,
            peak_device_memory=use.peak_memory if use else 0,
            skipped_rows=dict(source.skipped),
            route="; ".join(name for name, _ in routes),
            had_offsets=self.training.offsets is not None,
            route_reason="; ".join(reason for _, reason in routes),
        )
        classes, first_index = self.targets.classes, source.first_index
        return LinearModel(
            coef,
            intercept,
            classes,
            first_index,
            settings,
            report,
            None,
            source.encoding,
            source.expansion,
        )

    def _identity(self, settings: Settings) -> dict[str, Any]:
        """What fixes the optimum. The tolerance, the passes, the seed and the limit may change."""
        source, fixed = self.workspace.source, dataclasses.asdict(settings)
        del fixed["tol"], fixed["max_iter"]
        for name in ("power", "link", "quantile"):  # which earlier versions did not save
            if fixed[name] == getattr(Settings, name):
                fixed[name] = None
        fixed[settings.family.strength] = fixed.pop("strength")
        digest = source.content_digest() + (source.expansion.digest if source.expansion else "")
        if self.training.offsets is not None:
            digest += xxhash.xxh3_128(np.ascontiguousarray(self.training.offsets).data).hexdigest()
        data = [digest, source.rows, source.features, self.targets.digest()]
        return fixed | {"data": data}


def _worst_gaps(tasks: list[Task]) -> list[float]:
    passes = max(len(task.gap_by_pass) for task in tasks)
    return [max(task.gap_by_pass[: k + 1][-1] for task in tasks) for k in range(passes)]
