"""LIBSVM files to a store: chunks are parsed on all threads and written in order."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from snugfit.data.labels import LabelCensus
from snugfit.data.libsvm import faults
from snugfit.data.libsvm.chunks import CHUNK_BYTES, Chunk, decompression_bytes, read_chunks
from snugfit.data.libsvm.parser import Fault, Parsed, parse
from snugfit.data.rows import Rows
from snugfit.data.source import MAX_INDEX, Block, block_starts, slice_block
from snugfit.data.store.writer import EncodedBlock, StoreWriter
from snugfit.errors import InputError
from snugfit.memory.arrays import Array
from snugfit.memory.limits import format_size
from snugfit.memory.pool import Pool
from snugfit.runtime.job import TYPICAL_WORK_BYTES, Job
from snugfit.runtime.threads import in_flight, ordered_map, threads_within

_ORDINARY_CHUNK_BYTES = 2 * CHUNK_BYTES + 1  # a read, and the start of its first line
_BYTES_PER_CHUNK = 24 * CHUNK_BYTES  # at worst, with rows of one character
_BYTES_PER_LONG_LINE_BYTE = 8


@dataclass
class _ParsedChunk:
    file_position: int
    lines: int = 0  # whole ones, before any fault
    fault: str | None = None
    blocks: list[EncodedBlock] = field(default_factory=list)
    labels: Array = field(default_factory=lambda: np.empty(0))
    label_lines: Array = field(default_factory=lambda: np.empty(0))
    columns: int = 0
    has_index_0: bool = False


def convert_libsvm(paths: list[Path], out: BinaryIO, job: Job) -> None:
    with job.loading_kernels():
        _parse(Chunk(b"\n", 0), Parsed.for_text(1))
    fixed = max(map(decompression_bytes, paths))

    def cost(threads: int) -> int:
        return fixed + in_flight(threads) * _BYTES_PER_CHUNK

    later = TYPICAL_WORK_BYTES - _BYTES_PER_CHUNK
    half = job.budget.require(cost(1), "parsing text", later=later) // 2  # the rest: long lines
    with job.budget.reserve(cost(1), "parsing text", most=min(cost(job.threads), half)) as room:
        _Conversion(out, job, threads_within(room, cost, job.threads)).run(paths)


class _Conversion:
    def __init__(self, out: BinaryIO, job: Job, threads: int) -> None:
        self._job = job
        self._threads = threads
        self._writer = StoreWriter(out)
        self._scratch = Pool(lambda: Parsed.for_text(_ORDINARY_CHUNK_BYTES), threads)
        self._labels = LabelCensus()
        self._columns = 0
        self._has_index_0 = False

    def run(self, paths: list[Path]) -> None:
        sizes = [path.stat().st_size for path in paths]
        rows = 0
        for path, done in zip(paths, itertools.accumulate(sizes, initial=0), strict=False):
            line = 1
            with closing(ordered_map(self._finish, self._chunks(path), self._threads)) as chunks:
                for chunk in chunks:
                    self._append(chunk, path, line)
                    line += chunk.lines
                    rows += chunk.labels.size
                    self._job.progress.advance((done + chunk.file_position) / max(1, sum(sizes)))
        if rows == 0:
            raise InputError(
                f"{paths[0]} holds no rows{', nor do the other files' if paths[1:] else ''}. "
                "Check the path, and that the file was written to its end."
            )
        self._writer.finish(
            dense=False,
            columns=self._columns,
            labels=self._labels,
            libsvm_has_index_0=self._has_index_0,
        )

    def _chunks(self, path: Path) -> Iterator[Chunk | _ParsedChunk]:
        def make_room(line_bytes: int) -> None:
            size = _BYTES_PER_LONG_LINE_BYTE * (line_bytes + CHUNK_BYTES) - _BYTES_PER_CHUNK
            if size > 0:
                purpose = f"a line of over {format_size(line_bytes)} in {path}"
                self._job.budget.require(size, purpose, later=size, wait=False)

        for chunk in read_chunks(path, make_room):
            if chunk.text is not None and len(chunk.text) > _ORDINARY_CHUNK_BYTES:
                # Parsed here and now, so that only one such line takes room at a time.
                yield _parse(chunk, Parsed.for_text(len(chunk.text)))
            else:
                yield chunk

    def _finish(self, chunk: Chunk | _ParsedChunk) -> _ParsedChunk:
        if isinstance(chunk, _ParsedChunk):
            return chunk
        with self._scratch.borrow() as scratch:
            return _parse(chunk, scratch)

    def _append(self, chunk: _ParsedChunk, path: Path, first_line: int) -> None:
        if chunk.fault:
            raise InputError(f"{path}, line {first_line + chunk.lines}: {chunk.fault}")
        self._labels.add(
            chunk.labels, lambda row: f"{path}, line {first_line + int(chunk.label_lines[row])}"
        )
        self._columns = max(self._columns, chunk.columns)
        self._has_index_0 |= chunk.has_index_0
        for block in chunk.blocks:
            self._writer.append(block)


def _parse(chunk: Chunk, scratch: Parsed) -> _ParsedChunk:
    if chunk.text is None:
        return _ParsedChunk(chunk.file_position, fault=faults.LINE_TOO_LONG)
    rows, lines, fault, detail = parse(np.frombuffer(chunk.text, np.uint8), MAX_INDEX, scratch)
    if fault != Fault.NONE:
        return _ParsedChunk(chunk.file_position, lines, faults.describe(fault, chunk.text, detail))
    offsets, labels = scratch.offsets[: rows + 1], scratch.labels[:rows].copy()
    indices = scratch.indices[: offsets[-1]]
    whole = Block(Rows(offsets, indices, scratch.values), labels)
    cuts = itertools.pairwise(block_starts(offsets))
    return _ParsedChunk(
        chunk.file_position,
        lines,
        blocks=[EncodedBlock.of(slice_block(whole, start, end)) for start, end in cuts],
        labels=labels,
        label_lines=scratch.lines[:rows].copy(),
        columns=int(indices.max()) + 1 if indices.size else 0,
        has_index_0=bool(indices.min(initial=1) == 0),
    )
