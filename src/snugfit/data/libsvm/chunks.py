"""Cutting a text file, compressed or not, into chunks of whole lines."""

import codecs
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from snugfit.errors import InputError
from snugfit.memory.limits import MB

CHUNK_BYTES = 2**20  # fixed, so that the store does not depend on the limit
MAX_LINE_BYTES = 16 * 2**20
CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_PYARROW_BYTES = 40 * MB


class Chunk(NamedTuple):
    text: bytes | None  # None: the next line is longer than MAX_LINE_BYTES
    file_position: int


def read_chunks(path: Path, make_room: Callable[[int], None]) -> Iterator[Chunk]:
    """Each chunk ends with a line break, and the last gets one if the file has none.

    `make_room` is told the length so far of a line that outgrows a chunk.
    """
    unfinished = bytearray()
    position = 0
    for piece, position in _pieces(path):
        # A carriage return at the very end may be the first half of CRLF.
        cut = piece.rfind(b"\n") + 1 or piece.rfind(b"\r", 0, -1) + 1
        if cut:
            yield Chunk(b"".join([unfinished, memoryview(piece)[:cut]]), position)
            unfinished.clear()
        unfinished += memoryview(piece)[cut:]
        if len(unfinished) > MAX_LINE_BYTES:
            yield Chunk(None, position)
            return
        if len(unfinished) > CHUNK_BYTES:
            make_room(len(unfinished))
    if unfinished:
        yield Chunk(b"".join([unfinished, b"\n"]), position)


def decompression_bytes(path: Path) -> int:
    """The memory that reading `path` takes, beyond its chunks."""
    codec = CODECS.get(path.suffix.lower())
    if codec != "zstd":
        return _PYARROW_BYTES if codec else 0
    with path.open("rb") as file:
        header = file.read(6).ljust(6, b"\0")
    # RFC 8878, 3.1.1.1. A frame of one segment states no window; decoders allow it 128MiB.
    one_segment, exponent, eighths = header[4] & 0x20, header[5] >> 3, header[5] & 7
    window = 64 * path.stat().st_size if one_segment else (8 + eighths) << (7 + exponent)
    return _PYARROW_BYTES + min(window, 2**27)


def _pieces(path: Path) -> Iterator[tuple[bytes, int]]:
    with ExitStack() as stack:
        stream = file = stack.enter_context(path.open("rb"))
        if codec := CODECS.get(path.suffix.lower()):
            import pyarrow

            stream = stack.enter_context(pyarrow.CompressedInputStream(file, codec))
        try:
            piece = stream.read(CHUNK_BYTES).removeprefix(codecs.BOM_UTF8)
            while piece:
                yield piece, file.tell()
                piece = stream.read(CHUNK_BYTES)
        except OSError as error:
            raise InputError(
                f"{path} cannot be read{f' as {codec}' if codec else ''}: {error}. "
                "Check that the file is whole and that its name ends as its format does."
            ) from None
