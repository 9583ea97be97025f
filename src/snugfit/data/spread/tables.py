"""A table's files or partitions. Their surveys are merged, so that all get one encoding."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from snugfit.data import cache
from snugfit.data.converting import load_table_reader
from snugfit.data.dataset import Dataset, files_of, is_dask
from snugfit.data.encoding.convert import Conversion, conversion_for_fit, conversion_for_model
from snugfit.data.encoding.learning import Survey, open_table
from snugfit.data.encoding.schema import Encoding
from snugfit.data.inputs import InputFile
from snugfit.data.spread.cluster import Cluster, Order
from snugfit.data.spread.files import grouped, require_visible, whole
from snugfit.data.spread.joined import Part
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

    def orders(table: Table) -> list[Order]:
        if is_dask(data.source):
            partitions = enumerate(data.source.to_delayed())
            return [
                Order(None, ((partition_name(k), table.spelling),), (each,))
                for k, each in partitions
            ]
        groups = zip(itertools.cycle(addresses), grouped(files, len(addresses)), strict=False)
        return [Order(at, ([files[k] for k in run], table.of_files(run))) for at, run in groups]

    def by_parts(table: Table, work: Callable[[Table, Job], Survey]) -> Iterator[Survey]:
        with closing(cluster.run(partial(_on_table, work), orders(table))) as replies:
            for done in replies:
                job.budget.confirm(f"surveying {table.name}", later=0)
                yield done.result

    if encoding:
        table, conversion = conversion_for_model(data, encoding, labelled)
    else:
        table, conversion = conversion_for_fit(data, job, by_parts)
    cache.require_unchanged(files, stamp)
    load = partial(_on_table, partial(_store, conversion))
    return Recipe(load, orders(table)), conversion.encoding


def _on_table(work: Callable[[Table, Job], Any], whence: Any, held: Any, job: Job) -> Any:
    """Given files and their table, or a name with a spelling, and a frame."""
    load_table_reader(job)
    if isinstance(held, Table):
        files: list[InputFile] = whence
        require_visible(files)
        stamp = cache.settled_stamp(files)
        result = work(held, job)
        cache.require_unchanged(files, stamp)
        return result
    return work(open_table(Dataset(held)).as_part_of(*whence), job)


def _store(conversion: Conversion, table: Table, job: Job) -> Part:
    return whole(cache.add([], None, lambda f: conversion.write(table, StoreWriter(f), job), job))
