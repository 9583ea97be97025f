"""From a `Dataset` or Dask collections to rows on workers."""

import copy
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from snugfit.data.converting import check_libsvm_options, load_table_reader
from snugfit.data.dataset import Dataset, client_of, files_of
from snugfit.data.distributed.cluster import Cluster
from snugfit.data.distributed.files import of_libsvm, of_store
from snugfit.data.distributed.source import DistributedSource
from snugfit.data.encoding.schema import Encoding
from snugfit.data.formats import is_table
from snugfit.data.inputs import describe, find_files, is_url
from snugfit.data.store.reader import Store
from snugfit.errors import InputError
from snugfit.runtime.job import Job


def distribute_arrays(X: Any, y: Any, weights: Any, job: Job) -> DistributedSource:
    from snugfit.data.distributed.arrays import of_arrays

    with ExitStack() as stack:
        cluster = Cluster(client_of(X), job, stack)
        return DistributedSource("X", of_arrays(X, y, weights), cluster, stack)


def distribute_store(data: Dataset, store: Store, job: Job) -> DistributedSource:
    with closing(store), ExitStack() as stack:
        cluster = Cluster(client_of(data), job, stack)
        store.path = Path(_absolute(data).source[0])
        loader = of_store(store, len(cluster.addresses()))
        source = DistributedSource(store.name, loader, cluster, stack)
        source.encoding, source.float16 = store.encoding, store.float16
        source.description_bytes = store.description_bytes
        return source


def distribute_parsed(
    data: Dataset, labelled: bool, encoding: Encoding | None, job: Job
) -> DistributedSource:
    data = _absolute(data)
    files = files_of(data)
    name = describe(files) if files else "The frame"
    with ExitStack() as stack:
        cluster = Cluster(client_of(data), job, stack)
        count = len(cluster.addresses())
        if encoding or is_table(data):
            load_table_reader(data, job, learning=not encoding)
            from snugfit.data.distributed.tables import of_table

            loader, encoding = of_table(data, encoding, labelled, cluster, job)
        else:
            check_libsvm_options(data)
            loader = of_libsvm(files, data.float16, count)
        if len(loader.submissions) < count:
            job.progress.note(
                f"Only {len(loader.submissions)} of the {count} workers get a part of {name}. "
                "To use them all, give more files or partitions, or convert it to a store."
            )
        job.progress.stage(f"Reading {name}")
        source = DistributedSource(name, loader, cluster, stack)
    source.encoding, source.float16 = encoding, data.float16
    source.description_bytes = encoding.working_bytes if encoding else 0
    return source


def _absolute(data: Dataset) -> Dataset:
    """A copy with absolute paths, since a worker has a working folder of its own."""
    if not (files := files_of(data)):
        return data
    for file in files:
        if file.spool:
            raise InputError(f"Workers cannot read {file}. Save it to a file that they all see.")
    data = copy.copy(data)
    sources, data.source = data.source, []
    for each in sources:
        data.source += (
            [each] if is_url(each) else [str(x.path.absolute()) for x in find_files([each], {})]
        )
    return data
