"""Cutting a text file, compressed or not, into chunks of whole rows."""

import codecs
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import NamedTuple

from snugfit.data.formats import CODECS, codec_of
from snugfit.data.inputs import InputFile
from snugfit.errors import InputError
from snugfit.memory.limits import MB

CHUNK_BYTES = 2**20  # fixed, so that the store does not depend on the limit
MAX_LINE_BYTES = 16 * 2**20
NOT_TEXT = f"If it is compressed, unpack it: only files named {', '.join(CODECS)} are read packed."
_PYARROW_BYTES = 40 * MB


class TextChunk(NamedTuple):
    """Some whole rows of a text file, and how far the file had been read by their end."""

    text: bytes | None  # None: the next row is longer than MAX_LINE_BYTES
    file_position: int


def after_last_line(text: bytes) -> int:
    # A carriage return at the very end may be the first half of CRLF.
    return text.rfind(b"\n") + 1 or text.rfind(b"\r", 0, -1) + 1


def whole_rows(
    pieces: Iterator[tuple[bytes, int]],
    find_cut: Callable[[bytes], int] = after_last_line,
    make_room: Callable[[int], None] | None = None,
) -> Iterator[TextChunk]:
    """Regroup pieces of text into chunks that each end with a line break, the last one too.

    `make_room` is called with the length of the unfinished row, before more of it is read.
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
        if make_room:
            make_room(len(unfinished))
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
