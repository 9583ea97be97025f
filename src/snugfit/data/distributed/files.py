"""Files that every worker can read, divided among them."""

import dataclasses
import itertools
from functools import partial
from typing import BinaryIO

from snugfit.data import cache
from snugfit.data.chunks import MAX_LINE_BYTES
from snugfit.data.distributed.cluster import Submission
from snugfit.data.distributed.partitions import Partition
from snugfit.data.distributed.source import PartitionLoader
from snugfit.data.formats import codec_of
from snugfit.data.inputs import InputFile
from snugfit.data.libsvm.convert import convert_libsvm
from snugfit.data.store.reader import Store
from snugfit.data.store.writer import StoreWriter
from snugfit.errors import InputError
from snugfit.runtime.job import Job


def of_store(store: Store, count: int) -> PartitionLoader:
    """Divide a store's blocks among `count` workers, each of which reads its own in place."""
    ends = sorted({store.block_rows.size * k // count for k in range(count + 1)})
    file = InputFile(store.path, store.name)
    submissions = [Submission(None, (blocks,)) for blocks in map(range, ends, ends[1:])]
    return PartitionLoader(partial(_open, file), submissions)


def of_libsvm(files: list[InputFile], float16: bool, count: int) -> PartitionLoader:
    sizes = [file.size for file in files]
    cuts = [sum(sizes) * k // count for k in range(1, count)]
    starts = itertools.accumulate(sizes, initial=0)
    pieces = [
        piece
        for file, size, start in zip(files, sizes, starts, strict=False)
        for piece in _cut(file, size, [at - start for at in cuts if start < at < start + size])
    ]
    submissions = [Submission(None, ([pieces[k] for k in run],)) for run in grouped(pieces, count)]
    return PartitionLoader(partial(_parse, float16), submissions)


def grouped(files: list[InputFile], count: int) -> list[list[int]]:
    """Up to `count` runs of places in `files`, of about the same size."""
    sizes = [len(range(*f.span)) if f.span else f.size for f in files]
    total, ends = max(1, sum(sizes)), list(itertools.accumulate(sizes))
    runs = itertools.groupby(range(len(files)), lambda k: (ends[k] - sizes[k] / 2) * count // total)
    return [list(run) for _, run in runs]


def require_visible(files: list[InputFile]) -> None:
    for file in files:
        if file.is_local and not file.path.exists():
            raise InputError(
                f"A worker cannot see {file.path}. Put the data on a file system that they all "
                "have, under the same path."
            )


def whole_partition(store: Store) -> Partition:
    return Partition(store, range(store.block_rows.size))


def _cut(file: InputFile, size: int, places: list[int]) -> list[InputFile]:
    """Cut a text file into spans, at the end of the line that each of `places` is in."""
    ends = {0, size}
    if codec_of(file) or not file.is_local:
        return [file]
    with file.open() as text:
        for place in places:
            text.seek(place)
            if text.readline(MAX_LINE_BYTES).endswith(b"\n"):
                ends.add(text.tell())
    if len(ends) <= 2:
        return [file]
    return [dataclasses.replace(file, span=span) for span in itertools.pairwise(sorted(ends))]


def _open(file: InputFile, blocks: range, job: Job) -> Partition:
    require_visible([file])
    return Partition(Store(file.path, job.budget), blocks)


def _parse(float16: bool, files: list[InputFile], job: Job) -> Partition:
    def write(out: BinaryIO) -> None:
        stamp = cache.settled_stamp(files)
        convert_libsvm(files, StoreWriter(out), job, float16)
        cache.require_unchanged(files, stamp)

    require_visible(files)
    variant = ["part", float16, [(file.name, file.span) for file in files]]
    return whole_partition(cache.find(files, variant, job) or cache.add(files, variant, write, job))
