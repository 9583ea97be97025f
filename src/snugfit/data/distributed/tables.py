"""A table's files or partitions on workers. Their profiles are merged, for one encoding."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, BinaryIO

from snugfit.data import cache
from snugfit.data.converting import load_table_reader
from snugfit.data.dataset import Dataset, files_of, is_dask
from snugfit.data.distributed.cluster import Cluster, Submission
from snugfit.data.distributed.files import grouped, require_visible, whole_partition
from snugfit.data.distributed.partitions import Partition
from snugfit.data.distributed.source import PartitionLoader
from snugfit.data.encoding.applying import Conversion, conversion_for_model
from snugfit.data.encoding.convert import table_to_fit, write_converted
from snugfit.data.encoding.learning import TableProfile, open_table, profile_by_parts
from snugfit.data.encoding.schema import Encoding
from snugfit.data.inputs import InputFile
from snugfit.data.store.writer import StoreWriter
from snugfit.data.tables.frames import partition_name
from snugfit.data.tables.table import Table
from snugfit.runtime.job import Job


def of_table(
    data: Dataset, encoding: Encoding | None, labelled: bool, cluster: Cluster, job: Job
) -> tuple[PartitionLoader, Encoding]:
    files, addresses = files_of(data), cluster.addresses()
    stamp = cache.settled_stamp(files)

    def submissions(table: Table) -> list[Submission]:
        if is_dask(data.source):
            partitions = enumerate(data.source.to_delayed())
            return [
                Submission(None, ((partition_name(k), table.cell_format),), (each,))
                for k, each in partitions
            ]
        groups = zip(itertools.cycle(addresses), grouped(files, len(addresses)), strict=False)
        return [
            Submission(at, ([files[k] for k in run], table.of_files(run))) for at, run in groups
        ]

    def by_parts(
        table: Table, work: Callable[[Table, Job], TableProfile]
    ) -> Iterator[TableProfile]:
        with closing(cluster.run(partial(_on_table, work), submissions(table))) as replies:
            for done in replies:
                job.budget.confirm(f"profiling {table.name}", later=0)
                yield done.result

    if encoding:
        table, conversion = conversion_for_model(data, encoding, labelled)
    else:
        found = profile_by_parts(table := table_to_fit(data), data, job, by_parts)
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
    return PartitionLoader(load, submissions(table)), conversion.encoding


def _on_table(work: Callable[[Table, Job], Any], origin: Any, held: Any, job: Job) -> Any:
    """Run `work` on files and their `Table`, or on a name with a cell format, and a frame."""
    load_table_reader(None, job)
    if isinstance(held, Table):
        files: list[InputFile] = origin
        require_visible(files)
        stamp = cache.settled_stamp(files)
        result = work(held, job)
        cache.require_unchanged(files, stamp)
        return result
    return work(open_table(Dataset(held)).as_partition(*origin), job)


def _store(conversion: Conversion, float16: bool, table: Table, job: Job) -> Partition:
    def write(file: BinaryIO) -> None:
        write_converted(conversion, float16, table, StoreWriter(file), job)

    store = cache.add([], None, write, job)
    for warning in store.warnings:
        job.progress.warn(warning)
    return whole_partition(store)
