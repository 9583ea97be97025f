"""Each file's rows as a store of their own, and some of those as one source."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing

import numpy as np

from snugfit.data import cache
from snugfit.data.converting import check_libsvm_options, load_table_reader
from snugfit.data.dataset import Dataset, with_files
from snugfit.data.encoding import drift
from snugfit.data.encoding.new_levels import NewLevels
from snugfit.data.encoding.schema import Baseline, Encoding
from snugfit.data.inputs import InputFile
from snugfit.data.labels import LabelCounts
from snugfit.data.libsvm.convert import convert_libsvm
from snugfit.data.names import quoted
from snugfit.data.rows import Layout
from snugfit.data.scanning import count_drift
from snugfit.data.store.chain import ChainedSource
from snugfit.data.store.reader import Store
from snugfit.data.store.writer import StoreWriter
from snugfit.errors import InputError, NoRowsError
from snugfit.linear.refreshing.folder import REMEDY, FileStore, StateFolder, new_name
from snugfit.linear.refreshing.window import digest_of
from snugfit.runtime.files import write_atomically
from snugfit.runtime.job import Job

_Writer = Callable[[StoreWriter], None]


def open_part(name: str, folder: StateFolder, job: Job) -> Store:
    if not (folder / name).exists():
        raise folder.damaged(f"{name} is gone")
    store = Store(folder / name, job.budget)
    store.remedy = REMEDY
    return store


def parse_parts(
    data: Dataset, files: list[InputFile], levels: NewLevels | None, folder: StateFolder, job: Job
) -> Iterator[FileStore]:
    """Parse each file into a store, adding to `levels`. A frame or a stream makes one store."""
    stamps = cache.settled_stamp(files)
    writers = _of_table(data, files, levels, job) if levels else _of_libsvm(data, files, job)
    for place, (name, write) in enumerate(writers):
        part = FileStore(name, new_name("store"), 0, None, [], None, [])
        known = levels.arrivals if levels else []
        try:
            with write_atomically(folder / part.store) as out:
                write(StoreWriter(out))
        except NoRowsError:
            job.progress.warn(f"{name} has no rows. Check that it was written to its end.")
            continue
        for file in files[place : place + 1]:
            part.identity = file.identity
            part.stamp = [*stamps[place]]
            part.digest = digest_of(file)
            cache.require_unchanged([file], [stamps[place]])
        with closing(open_part(part.store, folder, job)) as store:
            part.rows = store.rows
            part.columns = _column_statistics(store, name, levels, known, job) if levels else []
        yield part


def _of_libsvm(data: Dataset, files: list[InputFile], job: Job) -> Iterator[tuple[str, _Writer]]:
    for file in files:
        check_libsvm_options(data)
        job.progress.stage(f"Reading {file}")
        yield file.name, functools.partial(convert_libsvm, [file], job=job, float16=data.float16)


def _of_table(
    data: Dataset, files: list[InputFile], levels: NewLevels, job: Job
) -> Iterator[tuple[str, _Writer]]:
    data = with_files(data, files) if files else data
    load_table_reader(data, job, learning=False)
    from snugfit.data.encoding.applying import conversion_for_model
    from snugfit.data.encoding.convert import write_converted

    whole, conversion = conversion_for_model(data, levels.first, labelled=True)
    for given, own in [
        (conversion.target and conversion.target.field, levels.first.target.field),
        (conversion.weight, levels.first.weight),
    ]:
        if not (given and own and own.name and whole.has(own.name)):
            continue  # the column may have been renamed
        if given.name not in whole.resolve(own.name, "the model"):
            raise InputError(
                f"The model was fitted with the column {quoted(own.name)}, and a refresh cannot "
                f"put {quoted(given.name)} in its place. Drop that option, or train anew."
            )
    for place in range(len(files) or 1):
        table, its = whole.of_files([place]), dataclasses.replace(conversion, new_levels=levels)
        table.name = files[place].name if files else whole.name
        yield table.name, functools.partial(write_converted, its, data.float16, table, job=job)
        for warning in its.warnings:
            job.progress.warn(warning)


def _column_statistics(
    store: Store, name: str, levels: NewLevels, known: list[int], job: Job
) -> list[list[float | None]]:
    """Each field's missing share and range. It warns of drift from the `known` arrivals."""
    encoding = levels.first
    counts = count_drift(store, drift.DriftCounts(encoding, arrivals=known), job)
    for warning in drift.warnings_of(counts.findings(encoding), encoding, is_refresh=True):
        job.progress.warn(f"{name}: {warning}")
    found = np.array([counts.missing / counts.rows, counts.lows, counts.highs]).T.tolist()
    return [[x if math.isfinite(x) else None for x in each] for each in found]


def baselines_of(parts: list[FileStore], encoding: Encoding) -> list[Baseline]:
    rows, found = sum(part.rows for part in parts), []
    for k, (encoder, usual) in enumerate(zip(encoding.encoders, encoding.baselines, strict=True)):
        missing = sum(part.rows * part.columns[k][0] for part in parts) / rows
        ends = [x for part in parts for x in part.columns[k][1:] if x is not None]
        ends = [x * encoder.scale + encoder.mean for x in ends]  # type: ignore[attr-defined]
        is_number = ends and encoding.fields[k].kind == "numeric"
        span = (min(ends), max(ends)) if is_number else None
        found.append(Baseline(rows, missing, usual.unseen, span))
    return found


class JoinedParts(ChainedSource):
    """The stores of a model's files as one source."""

    def __init__(self, stores: list[Store], like: "JoinedParts | None" = None) -> None:
        """The rows are read as those of `like` are."""
        super().__init__(stores, [range(store.block_rows.size) for store in stores])
        self.name, self.labels, skipped = "The data", LabelCounts(), Counter[str]()
        for store in stores:
            self.labels.merge(store.labels)
            skipped.update(store.skipped)
        self.skipped, self.label_names = skipped, stores[0].label_names
        self.weighted = any(x.weighted for x in stores)
        self.float16 = any(x.float16 for x in stores)
        self.columns = self.features = max(store.columns for store in stores)
        kinds = [x.layout.value_type for x in stores if x.layout.value_type]
        self.layout = Layout(False, np.result_type(*kinds) if kinds else None)
        if like:
            self.features, self.first_index = like.stored_features, like.first_index
            self.read_as(like.encoding)
            self.offset = like.offset
            self.expand(like.expansion)

    @property
    def stored_features(self) -> int:
        return self.expansion.stored if self.expansion else self.features

    def read_as(self, encoding: Encoding | None) -> None:
        self.encoding = encoding
        if encoding and encoding.offset_feature is not None:  # which windows write over
            self.layout = Layout(False, self.layout.value_type or np.dtype(np.uint8))
