"""Writing a file so that it appears whole or not at all."""

import errno
import glob
import io
import os
import secrets
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO

import filelock

from snugfit.errors import InputError
from snugfit.memory.system import IS_WINDOWS

PARTIAL_SUFFIX = ".partial"
_GRACE_SECONDS = 60  # for a partial file that its writer may not hold just now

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
        with ExitStack() as claim:
            with partial.open("xb") as file:
                if not IS_WINDOWS:  # which renames only a closed file. Elsewhere the lock stays on
                    claim.callback(os.close, os.dup(file.fileno()))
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


class _ScratchFile(io.BufferedRandom):
    """Windows would not let a `NamedTemporaryFile` be opened a second time, by its name."""

    def close(self) -> None:
        try:
            super().close()
        finally:
            with suppress(OSError):  # on Windows, a reader may still have it
                Path(self.name).unlink()

    def __del__(self) -> None:
        with suppress(OSError):
            self.close()


def scratch_file(folder: Path) -> IO[bytes]:
    """A named file that is deleted when it is closed or, after a kill, by `remove_abandoned`."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    name = str(folder.absolute() / f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}")
    file = _ScratchFile(io.FileIO(name, "x+", opener=lambda x, flags: os.open(x, flags, 0o600)))
    # In a reference cycle, the collector could reach the raw file first, and warn that it is open.
    weakref.finalize(file, file.raw.close).atexit = False
    _claim(file)
    return file


def remove_abandoned(folder: Path, prefix: str = ".") -> int:
    """Delete the partial files whose writer was killed. Returns the bytes freed."""
    freed = 0
    for path in folder.glob(f"{glob.escape(prefix)}*{PARTIAL_SUFFIX}"):
        with suppress(OSError):
            status = path.stat()
            is_old = status.st_mtime < time.time() - _GRACE_SECONDS
            # A writer locks its file before it fills it. On Windows, it closes it to rename it.
            if (is_old or (status.st_size and not IS_WINDOWS)) and not _is_claimed(path):
                path.unlink()
                freed += status.st_size
    return freed


def _claim(file: IO[bytes]) -> None:
    """Mark a partial file as in use, by a lock that goes with the process, however that ends.

    Windows needs none, since it deletes no open file, and there a lock would keep readers out.
    """
    if not IS_WINDOWS:
        with suppress(OSError):  # where there are no locks, nothing is taken for abandoned either
            filelock.lock_descriptor(file.fileno())


def _is_claimed(path: Path) -> bool:
    with path.open("rb") as file:
        return not (IS_WINDOWS or filelock.lock_descriptor(file.fileno(), blocking=False))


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
