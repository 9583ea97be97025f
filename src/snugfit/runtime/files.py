"""Writing a file so that it appears whole or not at all."""

import errno
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from snugfit.errors import InputError

PARTIAL_SUFFIX = ".partial"

PathLike = str | os.PathLike[str]


@contextmanager
def write_atomically(path: PathLike, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a new file that takes the place of `path` only if the block ends without an error.

    A file that is not `durable` may be found damaged after a power cut, but costs no wait.
    """
    if Path(path).exists() and not Path(path).is_file():
        with Path(path).open("wb") as stream:  # a pipe or a device must not be replaced
            yield stream
        return
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.filename == str(partial) or (error.errno and error.filename is None):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        if partial.exists():
            partial.unlink()


def check_writable(path: PathLike, inputs: Iterable[Path] = ()) -> None:
    """Fail now, not after the work, if `path` cannot be written or is one of the `inputs`."""
    target = Path(path)
    if target.is_file() and any(map(target.samefile, inputs)):
        raise InputError(f"{target} is both an input and the output. Choose another output.")
    if target.is_dir():
        problem = errno.EISDIR
    elif not target.parent.is_dir():
        problem, target = errno.ENOENT, target.parent
    elif not os.access(target if target.exists() else target.parent, os.W_OK):
        problem = errno.EACCES
    else:
        return
    raise OSError(problem, os.strerror(problem), str(target))
