"""Writing a file so that it appears whole or not at all."""

import errno
import fcntl
import glob
import os
import secrets
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO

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
    stem = f".{target.name[:100]}."
    partial = target.with_name(f"{stem}{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    remove_abandoned(target.parent, stem)
    try:
        with partial.open("xb") as file:
            _claim(file)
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


def scratch_file(folder: Path) -> IO[bytes]:
    """A named file that is deleted when it is closed or, after a kill, by `remove_abandoned`."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    file = tempfile.NamedTemporaryFile(dir=folder, prefix=".", suffix=PARTIAL_SUFFIX)  # noqa: SIM115
    _claim(file)
    return file


def remove_abandoned(folder: Path, prefix: str = ".") -> int:
    """Delete the partial files whose writer was killed. Returns the bytes freed."""
    freed = 0
    for path in folder.glob(f"{glob.escape(prefix)}*{PARTIAL_SUFFIX}"):
        with suppress(OSError), path.open("rb") as file:
            status = path.stat()
            if status.st_size or status.st_mtime < time.time() - 60:  # else it is being claimed
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
                freed += status.st_size
    return freed


def _claim(file: IO[bytes]) -> None:
    """The lock goes with the process, however that ends."""
    with suppress(OSError):  # where there are no locks, nothing is taken for abandoned either
        fcntl.flock(file, fcntl.LOCK_EX)


def check_writable(path: PathLike, inputs: Iterable[Path] = ()) -> None:
    """Fail now, not after the work, if `path` cannot be written or is one of the `inputs`."""
    target = Path(path)
    if target.is_file() and any(map(target.samefile, filter(Path.exists, inputs))):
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
