"""From the paths, globs and pipes that a user names to files that can be read twice."""

import glob
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from snugfit.errors import InputError
from snugfit.memory.spill import cache_folder
from snugfit.runtime.files import scratch_file

STANDARD_INPUT = "-"


@dataclass(frozen=True)
class InputFile:
    path: Path
    name: str  # as the user knows it
    spool: IO[bytes] | None = field(default=None, compare=False)  # deletes `path` when it goes
    span: tuple[int, int] | None = None  # the bytes to read, if not all

    def __str__(self) -> str:
        return self.name

    @property
    def suffixes(self) -> list[str]:
        return [suffix.lower() for suffix in Path(self.name).suffixes]

    def head(self, size: int) -> bytes:
        with self.path.open("rb") as file:
            return file.read(size)


def find_files(sources: list[str], spooled: dict[str, InputFile]) -> list[InputFile]:
    """The files that `sources` name. A pipe is copied to disk once, and kept in `spooled`."""
    files = []
    for source in sources:
        path = Path(source).expanduser()
        if source not in spooled and source == STANDARD_INPUT:
            spooled[source] = _spool(sys.stdin.buffer, "standard input")
        elif source not in spooled and path.is_fifo():
            with path.open("rb") as pipe:
                spooled[source] = _spool(pipe, source)
        files += [spooled[source]] if source in spooled else _matches(path, source)
    return files


def describe(files: list[InputFile]) -> str:
    return f"{files[0]} (and {len(files) - 1} more)" if files[1:] else str(files[0])


def _spool(stream: Any, name: str) -> InputFile:
    copy = scratch_file(cache_folder())
    shutil.copyfileobj(stream, copy)
    copy.flush()
    return InputFile(Path(copy.name), name, copy)


def _matches(path: Path, source: str) -> list[InputFile]:
    found = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    files = dict.fromkeys(file for match in found for file in _files_under(match))
    if not files:
        cause = "holds no files" if found else "does not exist"
        raise InputError(f"{source} {cause}. Check the path.")
    return [InputFile(file, str(file)) for file in files]


def _files_under(path: Path) -> list[Path]:
    if path.is_dir():
        # Such names are bookkeeping, as in _SUCCESS and .part-0.crc.
        children = sorted(
            child for child in path.iterdir() if not child.name.startswith(("_", "."))
        )
        return [file for child in children for file in _files_under(child)]
    if not path.is_file():
        raise InputError(f"{path} is not a regular file. Save the data to one first.")
    return [path]
