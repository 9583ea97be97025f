"""Writing any data as a store."""

import math
from typing import Any

import numpy as np

from snugfit.data import cache
from snugfit.data.dataset import (
    Dataset,
    as_list,
    files_of,
    for_search,
    forget_urls,
    share_of,
    stated_options,
)
from snugfit.data.encoding.schema import Encoding
from snugfit.data.formats import (
    TEXT,
    arrow_import_bytes,
    format_of,
    is_store,
    is_table,
    reader_bytes,
    table_bytes,
)
from snugfit.data.inputs import describe
from snugfit.data.labels import MAX_DISTINCT
from snugfit.data.libsvm.convert import convert_libsvm
from snugfit.data.skipped import described
from snugfit.data.source import Source
from snugfit.data.store.writer import EncodedBlock, StoreWriter
from snugfit.errors import InputError
from snugfit.memory.arrays import Array
from snugfit.memory.limits import LimitSetting
from snugfit.runtime.files import PathLike, check_writable, write_atomically
from snugfit.runtime.forks import loading_lock
from snugfit.runtime.job import Job, start_job


def convert(
    X: Any,
    y: Any = None,
    *,
    out: PathLike,
    memory_limit: LimitSetting = "auto",
    n_jobs: int | None = None,
    auto_features: bool = False,
) -> Dataset:
    """Parse data once into a store, which is a file that later fits read without parsing.

    Parameters
    ----------
    X : Dataset, array or sparse matrix
        The rows. A `Dataset` must be whole, and not one side of a split.
    y : array-like of shape (n_rows,), default=None
        The labels of an array or a matrix. A `Dataset` brings its own.
    out : str or path
        The file to write.
    memory_limit : int or str, default="auto"
        A ceiling on the whole process's resident memory, such as "2GB", as for an estimator.
    n_jobs : int or None, default=None
        The number of threads. None uses all cores.
    auto_features : bool, default=False
        Whether a table's store also keeps all that a fit with `auto_features` chooses from.

    Returns
    -------
    Dataset
        The store, ready to pass to `fit`.

    Raises
    ------
    InputError
        If the data cannot be read, or is a store already.
    MemoryLimitError
        If `memory_limit` is too small.
    OSError
        If the store cannot be written.

    Examples
    --------
    >>> import numpy, snugfit
    >>> store = snugfit.convert(numpy.eye(3), [1, 2, 3], out="rows.store")
    >>> snugfit.Ridge().fit(store).report_.rows
    3
    """
    X = for_search(X) if auto_features and isinstance(X, Dataset) else X
    with start_job(memory_limit, n_jobs, reader_bytes=reader_bytes(X)) as job:
        try:
            write_store(X, y, out, job)
        finally:
            forget_urls(X)
    return Dataset(out, zero_based=getattr(X, "zero_based", None))


def write_store(X: Any, y: Any, out: PathLike, job: Job) -> None:
    if not isinstance(X, Dataset):
        from snugfit.data.arrays import open_arrays  # SciPy's sparse module is slow to import

        check_writable(out)
        source = open_arrays(X, y, None, job)
        with write_atomically(out) as file:
            write_arrays(source, StoreWriter(file), job)
        return
    files = files_of(X)
    check_writable(out, inputs=[file.path for file in files])
    if y is not None or share_of(X):
        raise InputError("Convert a whole Dataset, without y. The store can be split afterwards.")
    if is_store(files):
        raise InputError(f"{files[0]} is a store already. Use it as it is.")
    with write_atomically(out) as file:
        parse_into(writer := StoreWriter(file), X, job)
    for warning in writer.description["warnings"]:
        job.progress.warn(warning)
    if skipped := writer.description["skipped"]:
        job.progress.note(f"Left out {described(skipped)}.")


def parse_into(
    out: StoreWriter,
    data: Dataset,
    job: Job,
    encoding: Encoding | None = None,
    labelled: bool = True,
    labels: Array | None = None,
) -> None:
    """Read text, a table or a frame. A table's `encoding` is learned unless it is given.

    `labels` are for a frame that does not hold its own.
    """
    files = files_of(data)
    stamp = cache.settled_stamp(files)
    if encoding or is_table(data):
        load_table_reader(data, job, learning=not encoding)
        from snugfit.data.encoding.applying import conversion_for_model
        from snugfit.data.encoding.convert import learn_and_write, write_converted

        if encoding:
            table, conversion = conversion_for_model(data, encoding, labelled)
            write_converted(conversion, data.float16, table, out, job)
        else:
            learn_and_write(data, out, job, labels)
    else:
        check_libsvm_options(data)
        job.progress.stage(f"Reading {describe(files)}")
        convert_libsvm(files, out, job, data.float16)
    cache.require_unchanged(files, stamp)


def check_libsvm_options(data: Dataset) -> None:
    if options := stated_options(data).keys() - {"zero_based", "float16"}:
        raise InputError(
            f"{describe(files_of(data))} is read as LIBSVM, to which {min(options)} does not "
            "apply. If it is a table, name its column of labels with --target."
        )


def check_validation(training: Dataset, validation: Dataset, job: Job) -> None:
    """Find a column that is missing from a table of validation rows before the fit, not after."""
    if training.target is not None and is_table(training) and is_table(validation):
        load_table_reader(training, job)
        from snugfit.data.encoding.learning import open_table

        ours, theirs = open_table(training), open_table(validation)
        given = filter(lambda name: not ours.only_later(name), as_list(training.ignore))
        ignored = [name for each in given for name in ours.resolve(each, "--ignore")]
        if training.weight is not None:
            ignored += ours.resolve(str(training.weight), "--weight")
            if not theirs.has(ignored[-1]):
                job.progress.note(f"{theirs.name} has no weights, so its rows count equally.")
                validation.weight = None
        theirs.require([name for name in ours.columns if name not in ignored], "which training has")


def load_table_reader(data: Dataset | None, job: Job, *, learning: bool = True) -> None:
    """Import PyArrow and the table readers, if the limit has room for them."""
    job.budget.require(arrow_import_bytes(), "PyArrow", later=job.later_bytes)
    with loading_lock:
        from snugfit.data.encoding.loading import load_kernels
        from snugfit.data.tables.reader import BATCH_WORK_BYTES
    has_text = data is None or any(format_of(file) is TEXT for file in files_of(data))
    load_kernels(job, table_bytes(data) if data else math.inf, learning=learning, text=has_text)
    job.budget.require(BATCH_WORK_BYTES, "a table's first rows", later=job.later_bytes)


def write_arrays(source: Source, out: StoreWriter, job: Job) -> None:
    known = sorted(source.labels.counts)
    # Labels that float64 does not hold, such as words, are stored by their place in a list.
    named = any(isinstance(label, bool | str) or abs(label) > 2**53 for label in known)
    if named and source.labels.overflowed:
        raise InputError(f"y has more than {MAX_DISTINCT} distinct labels that are not numbers.")
    block_and_encoded_copy = 2 * source.read_bytes
    with job.budget.reserve(block_and_encoded_copy, "writing a store"):
        for number in range(source.block_rows.size):
            block = source.read(number)
            if named and block.labels is not None:
                block = block._replace(labels=np.searchsorted(known, block.labels))
            out.append(EncodedBlock.of(block))
    out.finish(
        dense=source.layout.dense,
        columns=source.features,
        labels=source.labels,
        label_names=known if named else None,
    )
