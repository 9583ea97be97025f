"""From what the user passes, a `Dataset` or arrays, to a source of blocks."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from typing import Any, BinaryIO

from snugfit.data import cache, skipped
from snugfit.data.converting import parse_into
from snugfit.data.dataset import (
    Dataset,
    client_of,
    files_of,
    for_search,
    forget_urls,
    is_dask,
    is_for_search,
    is_frame,
    is_stream,
    kept_stores,
    library_of,
    share_of,
    stated_options,
)
from snugfit.data.encoding.schema import Encoding
from snugfit.data.formats import is_store, is_table
from snugfit.data.inputs import describe
from snugfit.data.source import Source
from snugfit.data.splits import settle_share
from snugfit.data.store.reader import Store
from snugfit.data.store.writer import StoreWriter
from snugfit.data.trained import TrainingSchema
from snugfit.data.unnamed import as_table, as_unnamed, is_dense_array
from snugfit.errors import InputError
from snugfit.memory.arrays import Array
from snugfit.memory.limits import MB
from snugfit.runtime.forks import loading_lock
from snugfit.runtime.job import Job

_DASK_BYTES = 80 * MB


@contextmanager
def open_source(
    X: Any,
    y: Any,
    job: Job,
    *,
    labelled: bool = True,
    weights: Any = None,
    trained: TrainingSchema | None = None,
    searched: bool = False,
) -> Iterator[Source]:
    """Open a `Dataset`, a frame or arrays as a source, which is closed at the block's end.

    New data is read as the `trained` model's was. Data that will be `searched` for features is read
    as a table, if it can be.
    """
    if library_of(X) in ("pandas", "polars") and type(X).__name__ == "Series":
        raise InputError(
            "X is a Series, which could be one row or one column. For a row, pass a dict or a "
            "frame, as frame.iloc[[0]] is. For a column, pass X.to_frame()."
        )
    if searched and isinstance(X, Dataset):
        X = for_search(X)
    if encoding := trained.encoding if trained else None:
        X = as_unnamed(X, encoding)
    if encoding and (is_frame(X) or is_stream(X)) and y is None:
        X = Dataset(X)
    with job.timeline.phase("reading"), ExitStack() as stack:
        stack.callback(forget_urls, X)
        if isinstance(X, Dataset):
            if y is not None or weights is not None:
                raise InputError("A Dataset holds its own labels and weights. Pass it alone.")
            source: Source = _open_dataset(X, labelled, trained, job)
        elif is_dense_array(X) and (searched or (encoding and encoding.takes_arrays)):
            source = _open_as_table(X, y, weights, labelled, trained, job)
        elif y is not None and _needs_encoding(X, trained, searched):
            data = for_search(Dataset(X)) if searched else Dataset(X)
            source = _open_frame(data, len(X), y, weights, trained, job)
        else:
            source = _open_arrays(X, y, weights, labelled, trained, job)
    with closing(source):
        settle_share(source, job)
        if trained and trained.expansion:
            source.expand(trained.expansion, job)
        if trained and source.first_index is None:
            _require_width(source, trained.features, trained)
        if not labelled:
            note_unpredicted(source.skipped, job)
        yield source


def note_unpredicted(counts: Mapping[str, int], job: Job) -> None:
    """Tell the user of the rows that were left out, since predictions have no summary."""
    if counts:
        (job.progress.warn if skipped.BLANK in counts else job.progress.note)(
            f"There is no prediction for {skipped.described(counts)}."
        )


def _open_as_table(
    X: Any, y: Any, weights: Any, labelled: bool, trained: TrainingSchema | None, job: Job
) -> Source:
    with loading_lock:
        from snugfit.data.arrays import as_array
    X = as_array(X, job)
    checked = _open_arrays(X, y, weights, labelled, None, job)
    encoding = trained.encoding if trained else None
    if trained and encoding:
        _require_width(checked, len(encoding.fields), trained)
    if y is None:
        return _open_parsed(as_table(X, encoding), False, encoding, job)
    return _open_frame(as_table(X, encoding), len(X), y, weights, trained, job)


def _require_width(source: Source, width: int, trained: TrainingSchema) -> None:
    if source.features != width:
        raise InputError(
            f"{source.name} has {source.features} features, but {trained.name} is expecting "
            f"{width} features as input."
        )


def _needs_encoding(X: Any, trained: TrainingSchema | None, searched: bool) -> bool:
    if not is_frame(X) or is_dask(X):
        return False
    with loading_lock:
        from snugfit.data.labelled import is_all_numeric
    return bool(trained.encoding) if trained else searched or not is_all_numeric(X)


def _open_frame(
    data: Dataset, rows: int, y: Any, weights: Any, trained: TrainingSchema | None, job: Job
) -> Source:
    from snugfit.data.labelled import LabelledStore

    source, encoding = LabelledStore(rows, y, weights), trained.encoding if trained else None
    source.labels.require_all()
    source.attach(_open_parsed(data, False, encoding, job, source.y))
    return source


def _open_arrays(
    X: Any, y: Any, weights: Any, labelled: bool, trained: TrainingSchema | None, job: Job
) -> Source:
    with loading_lock:
        from snugfit.data.arrays import open_arrays  # SciPy's sparse module is slow to import
    if trained and trained.encoding:
        raise InputError(
            "The model was trained on a table. Pass a Dataset, or a frame that holds its columns "
            "and, to be scored, its labels."
        )
    if is_stream(X) and not hasattr(X, "__len__"):
        raise InputError("X is a stream, which brings its own labels. Pass Dataset(X, target=...).")
    if labelled and y is None:
        raise InputError(
            "This requires y to be passed, but the target y is None. Pass arrays as X and y, "
            "and files as snugfit.Dataset(path)."
        )
    if client_of(X):
        return _distributing(job).distribute_arrays(X, y, weights, job)
    return open_arrays(X, y, weights, job)


def _distributing(job: Job) -> Any:
    if not find_spec("distributed"):
        raise InputError("A cluster needs Dask. Install it: pip install 'snugfit[dask]'.")
    job.budget.require(_DASK_BYTES * ("distributed" not in sys.modules), "Dask's client")
    from snugfit.data.distributed import opening

    return opening


def _open_dataset(data: Dataset, labelled: bool, trained: TrainingSchema | None, job: Job) -> Store:
    files = files_of(data)
    encoding = trained.encoding if trained else None
    if is_store(files):
        store = _open_stored(data, job)
        if client_of(data):
            store = _distributing(job).distribute_store(data, store, job)
    elif trained and not encoding and is_table(data):
        raise InputError(
            "The model was trained on LIBSVM or arrays, so it has no encoding for a table. "
            "Give it data of that kind."
        )
    elif client_of(data):
        store = _distributing(job).distribute_parsed(data, labelled, encoding, job)
    else:
        store = _open_parsed(data, labelled, encoding, job)
    store.name = (
        describe(files) if files else "The frame" if is_frame(data.source) else "The stream"
    )
    store.share = share_of(data)
    try:
        if trained and store.encoding != encoding:
            raise InputError(
                f"{store.name} is encoded otherwise than the model's data. Pass the original files."
            )
        if store.libsvm_has_index_0 is not None:
            facts = store.name, store.libsvm_has_index_0, store.columns, data.zero_based
            store.count_from(first_index_of(*facts, trained, job))
    except InputError:
        store.close()
        raise
    return store


def _open_stored(data: Dataset, job: Job) -> Store:
    (file,) = files_of(data)
    if options := stated_options(data).keys() - {"zero_based"}:
        raise InputError(
            f"{file} is a store, which is encoded already, so {min(options)} cannot apply to it. "
            "Drop the option, or convert the original files with it."
        )
    return Store(file.path, job.budget)


def _open_parsed(
    data: Dataset, labelled: bool, encoding: Encoding | None, job: Job, labels: Array | None = None
) -> Store:
    files, variant, kept = files_of(data), _variant(data), kept_stores(data)

    def find(variant: object) -> Store | None:
        if kept and (held := kept.get(repr(variant))):
            return held.open(job)
        return cache.find(files, variant, job)

    if encoding:
        fitted = map(_variant, (data, for_search(data)))  # as a fit would have parsed it
        for store in filter(None, map(find, fitted)):
            if store.encoding == encoding:
                return store
            store.close()
        job.budget.require(encoding.working_bytes, "the model's levels", later=job.later_bytes)
        variant += [labelled, bool(share_of(data)), json.dumps(encoding.to_json())]

    def parse(file: BinaryIO) -> None:
        # A checkpoint knows its data by these blocks. If they change, so must its version.
        parse_into(StoreWriter(file, joins=False), data, job, encoding, labelled, labels)

    store = find(variant) or cache.add(files, variant, parse, job)
    if kept is not None:
        kept[repr(variant)] = cache.HeldStore(store)
    with ExitStack() as stack:
        stack.callback(store.close)  # a warning may be set to raise
        for warning in store.warnings:
            job.progress.warn(warning)
        stack.pop_all()
    return store


def _variant(data: Dataset) -> list[object]:
    """All that its store depends on, beside the files' contents."""
    options = stated_options(data)
    options.pop("zero_based", None)
    # Partition folders are columns, and messages name the files, so their spelling counts too.
    return [options, [file.name for file in files_of(data)], is_for_search(data)]


def first_index_of(
    name: str,
    has_index_0: bool,
    columns: int,
    zero_based: bool | None,
    trained: TrainingSchema | None,
    job: Job,
) -> int:
    """The LIBSVM index that is column 0. `columns` is one more than the largest."""
    if has_index_0 and zero_based is False:
        raise InputError(f"{name} has the index 0, so it is not one-based. Drop the option.")
    known = trained.first_index if trained else None
    if zero_based is not None:
        first = 0 if zero_based else 1
        if known not in (None, first):
            job.progress.note(
                f"Index {first} of {name} is taken for the column that had index {known} "
                "in training. If they are numbered alike, drop the option."
            )
    elif known is not None:
        first = known  # a guess from this file alone may differ from the model's
    else:
        first = 0 if has_index_0 else 1
        if trained and first == 1 and columns - 1 != trained.features:
            raise InputError(
                f"{name} has neither the index 0 nor {trained.features} as its last, and the "
                "model was trained on arrays, so its first column may be index 0 or index 1. "
                "Pass --zero-based or --one-based (in Python, Dataset's zero_based)."
            )
    return first
