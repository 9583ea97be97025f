"""The command's standard streams, any of which may be closed, full or a broken pipe."""

import errno
import io
import os
import sys
from typing import Any

from snugfit.memory.system import IS_WINDOWS

_STDOUT = 1


class _StandardStream(io.FileIO):
    """After a failed write it discards the rest. Only the loss of results is an error."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            with io.FileIO(os.devnull, "w") as null:
                os.dup2(null.fileno(), self.fileno())
            if self.fileno() == _STDOUT:
                # Windows reports a broken pipe as an invalid argument.
                code = errno.EPIPE if IS_WINDOWS and error.errno == errno.EINVAL else error.errno
                raise OSError(code, error.strerror, "standard output") from None
            return super().write(data)


def guard_streams() -> None:
    """A closed stream becomes the null device, or the next file opened would get its number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdin = sys.stdin or io.TextIOWrapper(io.FileIO(0, closefd=False))
    sys.stdout, sys.stderr = _guarded(sys.stdout, 1), _guarded(sys.stderr, 2)


def _guarded(usual: Any, descriptor: int) -> io.TextIOWrapper:
    if IS_WINDOWS and usual and usual.isatty():  # a console, which takes text and not bytes
        return usual
    raw = _StandardStream(descriptor, "w", closefd=False)
    if usual is None:
        return io.TextIOWrapper(raw, errors="backslashreplace")
    # The code page that Windows gives files and pipes lacks most of the world's letters.
    is_legacy = IS_WINDOWS and "PYTHONIOENCODING" not in os.environ
    return io.TextIOWrapper(
        raw if usual.write_through else io.BufferedWriter(raw),
        "utf-8" if is_legacy else usual.encoding,
        usual.errors,
        line_buffering=usual.line_buffering,
        write_through=usual.write_through,
    )
