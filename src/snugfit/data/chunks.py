"""Cutting a text file, compressed or not, into chunks of whole rows."""

import codecs
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import NamedTuple

from snugfit.data.inputs import InputFile
from snugfit.errors import InputError
from snugfit.memory.budget import Budget
from snugfit.memory.limits import MB, format_size

CHUNK_BYTES = 2**20  # fixed, so that the store does not depend on the limit
MAX_LINE_BYTES = 16 * 2**20
CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
NOT_TEXT = f"If it is compressed, unpack it: only files named {', '.join(CODECS)} are read packed."
_PYARROW_BYTES = 40 * MB
_BYTES_PER_LONG_LINE_BYTE = 8
_LONG_LINE_ALLOWANCE = 24 * MB  # within what readers reserve for any chunk


class TextChunk(NamedTuple):
    text: bytes | None  # None: the next row is longer than MAX_LINE_BYTES
    file_position: int


def after_last_line(text: bytes) -> int:
    # A carriage return at the very end may be the first half of CRLF.
    return text.rfind(b"\n") + 1 or text.rfind(b"\r", 0, -1) + 1


def whole_rows(
    file: InputFile,
    pieces: Iterator[tuple[bytes, int]],
    budget: Budget | None,
    find_cut: Callable[[bytes], int] = after_last_line,
) -> Iterator[TextChunk]:
    """Each chunk ends with a line break, and the last gets one if the file has none.

    Without a `budget`, the caller finds the room for long rows.
    """
    unfinished, position = b"", 0
    for piece, position in pieces:
        text = unfinished + piece
        if cut := find_cut(text):
            yield TextChunk(text[:cut], position)
        unfinished = text[cut:]
        if len(unfinished) > MAX_LINE_BYTES:
            yield TextChunk(None, position)
            return
        size = _BYTES_PER_LONG_LINE_BYTE * (len(unfinished) + CHUNK_BYTES) - _LONG_LINE_ALLOWANCE
        if budget and size > 0:
            purpose = f"a row of over {format_size(len(unfinished))} in {file}"
            # The advice is for the longest row allowed, and threads take half of any new room.
            later = 2 * _BYTES_PER_LONG_LINE_BYTE * MAX_LINE_BYTES - size
            budget.require(size, purpose, later=later, wait=False)
    if unfinished:
        yield TextChunk(unfinished + b"\n", position)


def read_pieces(
    file: InputFile, size: int, encoding: str = "utf-8"
) -> Generator[tuple[bytes, int]]:
    """The file's text as UTF-8, in pieces of about `size`, each with the position reached."""
    codec = codec_of(file)
    with ExitStack() as stack:
        stream = raw = stack.enter_context(file.open())
        if codec:
            import pyarrow

            stream = stack.enter_context(pyarrow.CompressedInputStream(raw, codec))
        pieces: Iterator[bytes] = iter(lambda: stream.read(size), b"")
        if file.span:
            starts = range(raw.seek(file.span[0]), file.span[1], size)
            pieces = (raw.read(min(size, starts.stop - start)) for start in starts)
        if encoding != "utf-8":
            pieces = (text.encode() for text in codecs.iterdecode(pieces, encoding))
        try:
            for number, piece in enumerate(pieces):
                yield (piece if number else piece.removeprefix(codecs.BOM_UTF8)), raw.tell()
        except UnicodeError as error:
            raise InputError(f"{file} is not {encoding}: {error}. Check --encoding.") from None
        except OSError as error:
            raise InputError(
                f"{file} cannot be read{f' as {codec}' if codec else ''}: {error}. "
                "Check that the file is whole and that its name ends as its format does."
            ) from None


def decompression_bytes(file: InputFile) -> int:
    """The memory that reading `file` takes, beyond its chunks."""
    if codec_of(file) != "zstd":
        return _PYARROW_BYTES if codec_of(file) else 0
    header = file.head(6).ljust(6, b"\0")
    # RFC 8878, 3.1.1.1. A frame of one segment states no window; decoders allow it 128MiB.
    one_segment, exponent, eighths = header[4] & 0x20, header[5] >> 3, header[5] & 7
    window = 64 * file.size if one_segment else (8 + eighths) << (7 + exponent)
    return _PYARROW_BYTES + min(window, 2**27)


def codec_of(file: InputFile) -> str | None:
    return CODECS.get("".join(file.suffixes[-1:]))
