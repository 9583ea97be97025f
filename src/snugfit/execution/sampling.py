"""A random sample of a source's rows, as a temporary store."""

from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

import numpy as np

from snugfit.data import cache
from snugfit.data.labels import Label, LabelCounts
from snugfit.data.rows import Rows
from snugfit.data.runs import join_runs
from snugfit.data.source import Block, Source, even_blocks
from snugfit.data.splits import draws
from snugfit.data.store.reader import Store
from snugfit.data.store.writer import EncodedBlock, StoreWriter
from snugfit.data.windows import LabelEncoder, Window
from snugfit.errors import InputError
from snugfit.execution.executor import executor_for
from snugfit.execution.footprint import LEAST_WINDOW_BYTES, Footprint
from snugfit.execution.shard import Shard
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job

# Fixed, so that what is learned from a sample does not depend on the limit.
MOST_ROWS, MOST_ENTRIES, _MOST_SCORES = 150_000, 16_000_000, 1_000_000
_ROW_BYTES, _WINDOW_COPIES = 100, 4


def drawn_sample(
    source: Source,
    encode: LabelEncoder,
    classes: list[Label],
    job: Job,
    rows: float = MOST_ROWS,
    rare_share: float = 0.0,
) -> Store:
    """About so many `rows`, of those with weight. Their numbers alone decide which.

    Rare classes are drawn more often, until together they have up to `rare_share` of the sample.
    """
    most = min(
        rows, MOST_ENTRIES * source.rows / source.entries, _MOST_SCORES / max(1, len(classes))
    )
    shares = np.array([source.labels.counts.get(each, 1) / source.rows for each in classes] or [1])
    rates = most / source.used_rows * np.maximum(1, rare_share / max(1, shares.size - 1) / shares)
    scan, census = partial(_scan, rates), LabelCounts()
    copies = _WINDOW_COPIES * max(LEAST_WINDOW_BYTES, source.read_bytes)
    needs = Footprint(row=_ROW_BYTES, solver=copies, thread=copies)
    row_bytes = _ROW_BYTES + source.layout.entry_bytes * source.entries // source.rows

    def counted(blocks: Iterator[Block]) -> Iterator[Block]:
        for block in filter(lambda each: each.size, blocks):
            census.add(block.labels, lambda _: source.name)  # type: ignore[arg-type]
            yield block

    def write(file: BinaryIO) -> None:
        out = StoreWriter(file)
        with executor_for(source, encode, job).stream(scan, needs, row_bytes, "a sample") as blocks:
            for block in even_blocks(counted(blocks)):
                out.append(EncodedBlock.of(block))
        if not census.counts:
            raise InputError(f"Too few rows of {source.name} have a weight above zero. Check them.")
        out.finish(
            dense=False,
            columns=source.features,
            labels=census.renamed(dict(enumerate(classes))),
            label_names=classes or None,
            split_by=source.split_by,
        )

    job.progress.stage("Sampling")
    sample = cache.add([], None, write, job)
    sample.name, sample.encoding = source.name, source.encoding
    return sample


def _scan(rates: Array, shard: Shard) -> Iterator[Block]:
    def picked(window: Window) -> Block:
        rate = rates[window.targets.astype(int)] if rates.size > 1 else rates
        picks = np.flatnonzero((draws(window.row_numbers(), 2) < rate) & (window.weights > 0))
        offsets = window.rows.offsets[: window.count + 1].view(np.int64)
        runs = offsets[picks], np.diff(offsets)[picks]
        entries = (None if each is None else join_runs(each, *runs) for each in window.rows[1:])
        keys = window.split_keys()[picks] if shard.source.split_by else None
        rows = Rows(np.append(0, runs[1].cumsum()), *entries)
        return Block(rows, window.targets[picks], window.weights[picks], keys)

    return shard.scan(picked)
