"""From a model and the files that it is now to be fitted to, to the next model and its state."""

import copy
import dataclasses
import itertools
import json
import os
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.dataset import Dataset, files_of, forget_urls
from snugfit.data.encoding.new_levels import NewLevels
from snugfit.data.encoding.schema import Field
from snugfit.data.formats import is_table
from snugfit.data.inputs import InputFile
from snugfit.data.labels import show_label
from snugfit.data.names import quoted
from snugfit.data.opening import first_index_of
from snugfit.data.store.reader import Store
from snugfit.errors import InputError
from snugfit.linear.fitting import FitRequest, Fitter, TrainingData
from snugfit.linear.model import LinearModel
from snugfit.linear.model_file import is_model, save_model, state_of
from snugfit.linear.offsets import offset_for
from snugfit.linear.refreshing.duals import SavedDuals
from snugfit.linear.refreshing.folder import FileStore, RefreshState, StateFolder, new_name
from snugfit.linear.refreshing.parts import JoinedParts, baselines_of, open_part, parse_parts
from snugfit.linear.refreshing.resuming import DualWarmStart, PreviousFit
from snugfit.linear.refreshing.window import FileChanges, change_of, check_refreshable
from snugfit.linear.solvers.placement import DeviceChoice, DeviceRequest
from snugfit.linear.solvers.task import Workspace
from snugfit.linear.targets import Targets
from snugfit.memory.system import allow_open_files
from snugfit.runtime.files import check_writable
from snugfit.runtime.job import Job


class RefreshRequest(NamedTuple):
    """The arguments of a refresh, other than the model."""

    data: Dataset
    path: Path | None  # of the model, if it was read from a file
    out: Path
    keep_old: bool | None = None


def refresh(model: LinearModel, request: RefreshRequest, job: Job) -> LinearModel:
    """Fit the model again and save it. Meanwhile its weights have the stored rows' numbering."""
    _check(model, request)
    folder = StateFolder(request.out)
    with folder.locked(), ExitStack() as stack:
        spared = folder.names()  # a failure deletes only what it has written itself
        stack.callback(lambda: folder.keep_only(state_of(request.out), spared))
        stack.callback(forget_urls, request.data)
        fitted = _Refresh(model, request, folder, job, stack).run()
        spared.clear()
        return fitted


def refuse_model_as_data(data: object) -> None:
    """Catch swapped arguments, before either of them is opened as what it is not."""
    name = f"a {type(data).__name__}" if hasattr(data, "_current_model") else None
    if isinstance(data, str | Path) and os.path.isfile(data):  # noqa: PTH113  # a long URL
        name = f"the model {data}" if is_model(InputFile(Path(data), "").head(9)) else None
    if name:
        raise InputError(f"The data to refresh on is {name}. Give the model first, then the data.")


def _check(model: LinearModel, request: RefreshRequest) -> None:
    data = request.data
    check_writable(request.out, [file.path for file in files_of(data)])
    check_refreshable(data)
    faults = {
        "The model has several targets, which a file cannot give. Fit it again with warm_start.": (
            not model.classes and len(model.coef) > 1
        ),
        "The model was fitted with an array of offsets. Train on a table that has their column.": (
            model.report.had_offsets
        ),
        "The model was trained on LIBSVM or arrays, so it has no encoding for a table. "
        "Give it LIBSVM files, or train on a Dataset.": not model.encoding and is_table(data),
        f"{request.out} is not a regular file. Choose another.": (
            request.out.exists() and not request.out.is_file()
        ),
    }
    if message := next(filter(faults.get, faults), None):
        raise InputError(message)


class _Refresh:
    """One refresh: it reads the new files, fits the model, and saves that with its state."""

    def __init__(
        self,
        model: LinearModel,
        request: RefreshRequest,
        folder: StateFolder,
        job: Job,
        stack: ExitStack,
    ) -> None:
        self._model, self._request, self._folder = model, request, folder
        self._job, self._stack = job, stack
        name = (model.report.refresh or {}).get("state")
        # A model that was renamed, as for a backup, has left its state beside `out`.
        is_here = name in folder.names()
        self._old_folder = folder if is_here else StateFolder(request.path or request.out)
        self._old = self._old_folder.read(name) or RefreshState()
        self._levels = None
        if model.encoding:
            job.budget.require(model.encoding.working_bytes, "the model's levels")
            self._levels = NewLevels(model.encoding, self._old.arrivals)
        if request.keep_old and not self._old.parts:
            raise InputError(
                f"The model has no state in {self._old_folder.path}, so there are no old rows to "
                "keep. Name all of its files this once, without --keep-old (in Python, keep_old)."
            )

    def run(self) -> LinearModel:
        model, levels, job = self._model, self._levels, self._job
        coef = model.coef
        if levels and self._old.arrivals:
            coef = levels.to_stored(coef, job.budget)
        expansion = levels and model.expansion and levels.expansion_to_stored(model.expansion)
        with job.timeline.phase("reading"):
            change, new = self._read()
            source = self._source([*change.kept, *new])
        was = expansion.stored if expansion else coef.shape[1]
        source.features = max(source.features, was)
        if expansion:
            source.expand(dataclasses.replace(expansion, stored=source.features), job)
        added = range(was, source.stored_features)
        size = coef.itemsize * len(coef) * source.features
        with job.budget.reserve(size, f"{source.features:,} features"):
            coef = np.hstack([coef[:, :was], np.zeros((len(coef), len(added))), coef[:, was:]])
        start = dataclasses.replace(model, coef=coef)
        del coef
        fitted, duals = self._fit(source, start, change, added)
        del start
        return self._save(fitted, RefreshState([*change.kept, *new], [], duals), change)

    def _read(self) -> tuple[FileChanges, list[FileStore]]:
        model, request, data = self._model, self._request, copy.copy(self._request.data)
        weight = model.encoding.weight if model.encoding else None
        if data.weight is None and weight:
            data.weight = weight.name
        elif data.weight is not None and not weight and self._levels:
            if self._old.parts:
                raise InputError(
                    "The model's old rows have no weights. Drop --weight, or delete "
                    f"{self._old_folder.path} and name all the files."
                )
            self._levels.first.weight = Field(str(data.weight), "numeric")
        data.float16 = model.report.float16
        files = files_of(data)
        change = change_of(self._old.parts, files, request.keep_old)
        new = []
        if change.new or not files:
            new = list(parse_parts(data, change.new, self._levels, self._folder, self._job))
        rows = sum(part.rows for part in (*change.kept, *new))
        if not rows:
            raise InputError(
                "The data has no rows. Check that its files were written to their end."
            )
        if not self._old.parts and request.keep_old is None and 2 * rows < model.report.rows:
            raise InputError(
                f"The model was fitted to {model.report.rows:,} rows, and has no state that holds "
                f"them. The data has only {rows:,}. Name the old files too, or pass --drop-old to "
                "do without them (in Python, keep_old=False)."
            )
        return change, new

    def _open(self, part: FileStore, folder: StateFolder) -> Store:
        store = self._stack.enter_context(closing(open_part(part.store, folder, self._job)))
        if store.rows != part.rows:
            raise folder.damaged(f"{part.store} is not that of {part.name}")
        return store

    def _source(self, parts: list[FileStore]) -> JoinedParts:
        allow_open_files(len(parts) + len(self._old.parts))
        stores, is_old = [], {part.store for part in self._old.parts}.__contains__
        for part in parts:
            folder = self._old_folder if is_old(part.store) else self._folder
            stores.append(self._open(part, folder))
        source, levels = JoinedParts(stores), self._levels
        if levels:
            source.read_as(levels.first)
            source.features, source.description_bytes = levels.stored, levels.first.working_bytes
        else:
            has_index_0 = any(store.libsvm_has_index_0 for store in stores)
            facts = source.name, has_index_0, source.columns, self._request.data.zero_based
            source.first_index = first_index_of(*facts, self._model.trained, self._job)
            if has_index_0 and source.first_index:
                raise InputError("The data has the index 0, and the model's had not. Train anew.")
            source.features = source.columns - source.first_index
        source.offset = offset_for(source, self._model.settings, None)
        return source

    def _fit(
        self, source: JoinedParts, start: LinearModel, change: FileChanges, added: range
    ) -> tuple[LinearModel, dict[str, Any] | None]:
        settings, job = self._model.settings, self._job
        targets = Targets(source, settings, job, None)
        if new := [x for x in targets.classes if x not in start.classes]:
            raise InputError(
                f"The data has the class {quoted(show_label(new[0]))}, which the model has not. "
                "Write the labels as in training, or train anew."
            )
        if gone := [x for x in start.classes if x not in targets.classes]:
            job.progress.warn(
                f"No row has the class {quoted(show_label(gone[0]))} any more, so the model loses "
                "it, and its predictions have fewer columns."
            )
        # What a row's dual means, and what it counts for in a sum, depends on these.
        identity = [targets.classes, settings.loss, settings.power, settings.quantile]
        identity += [json.dumps(settings.class_weight), source.first_index]
        earlier = None
        if settings.class_weight != "balanced":  # whose weights change with the rows
            earlier = self._earlier(source, change, added, identity)
        handover = DualWarmStart(earlier, self._folder / new_name("duals"), self._stack)
        on_cpu = DeviceChoice(DeviceRequest("cpu"), job)
        on_cpu.reason = "a refresh uses no GPU"
        workspace = Workspace(source, targets.encode, job, 0, on_cpu)
        (outputs,) = targets.outputs([None])
        is_alike = targets.classes == start.classes
        order = FitRequest(
            settings, outputs, start if is_alike else None, None if outputs[1:] else handover
        )
        (fitted,) = Fitter(workspace, targets, TrainingData(None)).fit([order])
        return fitted, handover.facts and handover.facts | {"identity": identity}

    def _earlier(
        self, source: JoinedParts, change: FileChanges, added: range, identity: list[Any]
    ) -> PreviousFit | None:
        facts, parts = self._old.duals, self._old.parts
        if not facts or facts["identity"] != identity or not change.kept:
            return None
        saved = SavedDuals(self._old_folder / facts["file"], facts)
        ends = list(itertools.accumulate((part.rows for part in parts), initial=0))
        if not saved.is_whole(ends[-1]):
            self._job.progress.note(
                "The saved duals are damaged, so the fit starts from the weights."
            )
            return None
        spans = {x.store: range(*ends[k : k + 2]) for k, x in enumerate(parts)}
        kept, dropped = ([spans[x.store] for x in each] for each in (change.kept, change.dropped))
        stores = [self._open(part, self._old_folder) for part in change.dropped]
        stores += source.stores[len(kept) :]
        changed = JoinedParts(stores, source) if stores else None
        return PreviousFit(saved, kept, dropped, changed, added)

    def _save(self, fitted: LinearModel, state: RefreshState, change: FileChanges) -> LinearModel:
        model, levels, name, counts = self._model, self._levels, new_name("json"), Counter[str]()
        if levels:
            state.arrivals, encoding = levels.arrivals, levels.grown()
            encoding.baselines = baselines_of(state.parts, encoding)
            added = state.arrivals[len(self._old.arrivals) :]
            counts.update(encoding.fields[k].name for k in added)
            coef = levels.to_grown(fitted.coef, self._job.budget) if state.arrivals else fitted.coef
            expansion = fitted.expansion and levels.expansion_to_grown(fitted.expansion)
            fitted = dataclasses.replace(fitted, coef=coef, encoding=encoding, expansion=expansion)
        account = {
            "state": name,
            "kept": len(change.kept),
            "new": len(state.parts) - len(change.kept),
            "dropped": [part.name for part in change.dropped],
            "new_levels": dict(counts),
        }
        report = dataclasses.replace(
            fitted.report,
            refresh=account,
            cross_validation=model.report.cross_validation,
            feature_search=model.report.feature_search,
            seconds=self._job.timeline.elapsed,
        )
        has_same_columns = fitted.coef.shape[1] == model.coef.shape[1] or levels
        names = model.column_names if has_same_columns else None
        fitted = dataclasses.replace(fitted, report=report, column_names=names)
        for part in change.kept:
            self._folder.take(part.store, self._old_folder)
        self._folder.write(name, state)
        save_model(fitted, self._request.out)
        return fitted
