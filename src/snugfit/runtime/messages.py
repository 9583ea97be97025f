"""Messages on stderr. The work matters more than they do, so they never fail."""

import itertools
import os
import sys
import traceback
import warnings
from contextlib import suppress

from snugfit.memory.system import IS_WINDOWS


def warn(text: str) -> None:
    """As a UserWarning, from the innermost caller that is not snugfit's."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    own = itertools.takewhile(
        lambda name: name.partition(".")[0] in ("snugfit", "contextlib"), modules
    )
    warnings.warn(text, UserWarning, stacklevel=len(list(own)) + 1)


def say(message: object) -> None:
    """Write a line, or drop it if stderr is closed, full or a broken pipe."""
    if (stream := sys.stderr) is None:
        return
    # A console on Windows takes text, and would garble these bytes.
    is_original = stream is sys.__stderr__ and not IS_WINDOWS
    with suppress(OSError, ValueError):
        if is_original:
            # Python's buffer would keep a failed line and fail the exit with it, and a fork
            # would inherit its lock.
            os.write(stream.fileno(), f"{message}\n".encode(stream.encoding, "backslashreplace"))
        else:
            print(message, file=stream, flush=True)
