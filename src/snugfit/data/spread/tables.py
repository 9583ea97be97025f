"""A table's files or partitions. Their surveys are merged, so that all get one encoding."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, BinaryIO

from snugfit.data import cache
from snugfit.data.converting import load_table_reader
from snugfit.data.dataset import Dataset, files_of, is_dask
from snugfit.data.encoding.applying import Conversion, conversion_for_model
from snugfit.data.encoding.convert import table_to_fit, write_converted
from snugfit.data.encoding.learning import Survey, open_table, survey_by_parts
from snugfit.data.encoding.schema import Encoding
from snugfit.data.inputs import InputFile
from snugfit.data.spread.cluster import Cluster, Submission
from snugfit.data.spread.files import grouped, require_visible, whole
from snugfit.data.spread.joined import Partition
from snugfit.data.spread.source import Recipe
from snugfit.data.store.writer import StoreWriter
from snugfit.data.tables.frames import partition_name
from snugfit.data.tables.table import Table
from snugfit.runtime.job import Job


def of_table(
    data: Dataset, encoding: Encoding | None, labelled: bool, cluster: Cluster, job: Job
) -> tuple[Recipe, Encoding]:
    files, addresses = files_of(data), cluster.addresses()
    stamp = cache.settled_stamp(files)

    def orders(table: Table) -> list[Submission]:
        if is_dask(data.source):
            partitions = enumerate(data.source.to_delayed())
            return [
                Submission(None, ((partition_name(k), table.spelling),), (each,))
                for k, each in partitions
            ]
        groups = zip(itertools.cycle(addresses), grouped(files, len(addresses)), strict=False)
        return [
            Submission(at, ([files[k] for k in run], table.of_files(run))) for at, run in groups
        ]

    def by_parts(table: Table, work: Callable[[Table, Job], Survey]) -> Iterator[Survey]:
        with closing(cluster.run(partial(_on_table, work), orders(table))) as replies:
            for done in replies:
                job.budget.confirm(f"surveying {table.name}", later=0)
                yield done.result

    if encoding:
        table, conversion = conversion_for_model(data, encoding, labelled)
    else:
        found = survey_by_parts(table := table_to_fit(data), data, job, by_parts)
        for warning in found.warnings():
            job.progress.warn(warning)
        learned = found.encoding(table)
        conversion = Conversion(
            learned,
            learned.target,
            learned.weight,
            learned.split,
            found.reading,
            data.skip_unlabelled,
        )
    cache.require_unchanged(files, stamp)
    load = partial(_on_table, partial(_store, conversion, data.float16))
    return Recipe(load, orders(table)), conversion.encoding


def _on_table(work: Callable[[Table, Job], Any], whence: Any, held: Any, job: Job) -> Any:
    """Given files and their table, or a name with a spelling, and a frame."""
    load_table_reader(None, job)
    if isinstance(held, Table):
        files: list[InputFile] = whence
        require_visible(files)
        stamp = cache.settled_stamp(files)
        result = work(held, job)
        cache.require_unchanged(files, stamp)
        return result
    return work(open_table(Dataset(held)).as_part_of(*whence), job)


def _store(conversion: Conversion, float16: bool, table: Table, job: Job) -> Partition:
    def write(file: BinaryIO) -> None:
        write_converted(conversion, float16, table, StoreWriter(file), job)

    store = cache.add([], None, write, job)
    for warning in store.warnings:
        job.progress.warn(warning)
    return whole(store)
