"""LIBSVM files to a store: chunks are parsed on all threads and written in order."""

import dataclasses
import itertools
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from snugfit.data.chunks import (
    CHUNK_BYTES,
    MAX_LINE_BYTES,
    TextChunk,
    decompression_bytes,
    read_pieces,
    whole_rows,
)
from snugfit.data.formats import text_bytes
from snugfit.data.inputs import InputFile
from snugfit.data.labels import LabelCounts
from snugfit.data.libsvm import faults
from snugfit.data.libsvm.parser import ParseBuffers, ParseFault, parse
from snugfit.data.rows import Rows
from snugfit.data.source import MAX_INDEX, Block
from snugfit.data.store.writer import EncodedBlock, Float16RangeError, StoreWriter, encode_blocks
from snugfit.errors import InputError, NoRowsError
from snugfit.memory.arrays import Array
from snugfit.memory.limits import MB, format_size
from snugfit.memory.pool import Pool
from snugfit.runtime.job import TYPICAL_WORK_BYTES, Job
from snugfit.runtime.threads import in_flight, ordered_map, threads_within

_ORDINARY_CHUNK_BYTES = 2 * CHUNK_BYTES + 1  # a read, and the start of its first line
_BYTES_PER_CHUNK = 24 * CHUNK_BYTES  # at worst, with rows of one character
_BYTES_PER_LONG_LINE_BYTE = 8  # its text, its `ParseBuffers` and its blocks
_LONG_LINE_ALLOWANCE = 24 * MB  # within what is reserved for any chunk


@dataclass
class _ParsedChunk:
    """The encoded blocks and the labels of one chunk of text, or else its first error."""

    file_position: int
    lines: int = 0  # whole ones, before any fault
    fault: str | None = None
    blocks: list[EncodedBlock] = field(default_factory=list)
    labels: Array = field(default_factory=lambda: np.empty(0))
    label_lines: Array = field(default_factory=lambda: np.empty(0))
    columns: int = 0
    has_index_0: bool = False


def convert_libsvm(files: list[InputFile], out: StoreWriter, job: Job, float16: bool) -> None:
    with job.loading_kernels(text_bytes(files)):
        _parse(TextChunk(b"\n", 0), ParseBuffers.for_text(1))
    fixed = max(map(decompression_bytes, files))

    def cost(threads: int) -> int:
        return fixed + in_flight(threads) * _BYTES_PER_CHUNK

    later = TYPICAL_WORK_BYTES - _BYTES_PER_CHUNK
    half = job.budget.require(cost(1), "parsing text", later=later) // 2  # the rest: long lines
    with job.budget.reserve(cost(1), "parsing text", most=min(cost(job.threads), half)) as room:
        _LibsvmConversion(out, job, threads_within(room, cost, job.threads), float16).run(files)


class _LibsvmConversion:
    """One run of parsing LIBSVM files into a store."""

    def __init__(self, out: StoreWriter, job: Job, threads: int, float16: bool) -> None:
        self._float16 = float16
        self._job = job
        self._threads = threads
        self._writer = out
        self._scratch = Pool(lambda: ParseBuffers.for_text(_ORDINARY_CHUNK_BYTES), threads)
        self._labels = LabelCounts()
        self._columns = 0
        self._has_index_0 = False

    def run(self, files: list[InputFile]) -> None:
        sizes = [file.size for file in files]
        rows = 0
        for file, done in zip(files, itertools.accumulate(sizes, initial=0), strict=False):
            line = 1
            with closing(ordered_map(self._finish, self._chunks(file), self._threads)) as chunks:
                for chunk in chunks:
                    self._append(chunk, file, line)
                    line += chunk.lines
                    rows += chunk.labels.size
                    self._job.advance((done + chunk.file_position) / max(1, sum(sizes)))
        if rows == 0:
            raise NoRowsError(
                f"{files[0]} holds no rows{', nor do the other files' if files[1:] else ''}. "
                "Check the path, and that the file was written to its end."
            )
        self._writer.finish(
            dense=False,
            columns=self._columns,
            labels=self._labels,
            libsvm_has_index_0=self._has_index_0,
            float16=self._float16,
        )

    def _chunks(self, file: InputFile) -> Iterator[TextChunk | _ParsedChunk]:
        def make_room(length: int) -> None:
            size = _BYTES_PER_LONG_LINE_BYTE * (length + CHUNK_BYTES) - _LONG_LINE_ALLOWANCE
            if size > 0:
                purpose = f"a row of over {format_size(length)} in {file}"
                # The advice is for the longest row allowed, and threads take half of any new room.
                later = 2 * _BYTES_PER_LONG_LINE_BYTE * MAX_LINE_BYTES - size
                self._job.budget.require(size, purpose, later=later, wait=False)

        for chunk in whole_rows(read_pieces(file, CHUNK_BYTES), make_room=make_room):
            if chunk.text is not None and len(chunk.text) > _ORDINARY_CHUNK_BYTES:
                # Parsed here and now, so that only one such line takes room at a time.
                yield _parse(chunk, ParseBuffers.for_text(len(chunk.text)), self._float16)
            else:
                yield chunk

    def _finish(self, chunk: TextChunk | _ParsedChunk) -> _ParsedChunk:
        if isinstance(chunk, _ParsedChunk):
            return chunk
        with self._scratch.borrow() as scratch:
            return _parse(chunk, scratch, self._float16)

    def _append(self, chunk: _ParsedChunk, file: InputFile, first_line: int) -> None:
        start = file.span[0] if file.span else 0
        if chunk.fault:
            line = _lines_before(file, start) + first_line + chunk.lines
            raise InputError(f"{file}, line {line}: {chunk.fault}")
        name = f"{file} from byte {start:,} on" if start else file  # counting would read it all
        self._labels.add(
            chunk.labels, lambda row: f"{name}, line {first_line + int(chunk.label_lines[row])}"
        )
        self._columns = max(self._columns, chunk.columns)
        self._has_index_0 |= chunk.has_index_0
        for block in chunk.blocks:
            self._writer.append(block)


def _lines_before(file: InputFile, start: int) -> int:
    pieces = read_pieces(dataclasses.replace(file, span=(0, start)), CHUNK_BYTES) if start else ()
    return sum(piece.count(b"\n") for piece, _ in pieces)


def _parse(chunk: TextChunk, scratch: ParseBuffers, float16: bool = False) -> _ParsedChunk:
    if chunk.text is None:
        return _ParsedChunk(chunk.file_position, fault=faults.LINE_TOO_LONG)
    rows, lines, fault, detail = parse(np.frombuffer(chunk.text, np.uint8), MAX_INDEX, scratch)
    if fault != ParseFault.NONE:
        return _ParsedChunk(chunk.file_position, lines, faults.describe(fault, chunk.text, detail))
    offsets, labels = scratch.offsets[: rows + 1], scratch.labels[:rows].copy()
    indices = scratch.indices[: offsets[-1]]
    whole = Block(Rows(offsets, indices, scratch.values), labels)
    try:
        blocks = encode_blocks(whole, float16=float16)
    except Float16RangeError as error:
        return _ParsedChunk(chunk.file_position, int(scratch.lines[error.row]), str(error))
    return _ParsedChunk(
        chunk.file_position,
        lines,
        blocks=blocks,
        labels=labels,
        label_lines=scratch.lines[:rows].copy(),
        columns=int(indices.max()) + 1 if indices.size else 0,
        has_index_0=bool(indices.min(initial=1) == 0),
    )
