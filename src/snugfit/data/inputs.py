"""From the paths, globs, URLs and pipes that a user names to files that can be read twice."""

import glob
import re
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, BinaryIO

from snugfit.errors import InputError
from snugfit.memory.spill import cache_folder
from snugfit.memory.system import change_time
from snugfit.runtime.files import scratch_file

STANDARD_INPUT = "-"
# A password should have no / ? or #, but may. pathlib leaves a URL with one slash.
_URL = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+]+://|(?:https?|s3|gs):/)"
    r"(?P<user>[^/?#]*@|[^/:\[]*:(?![0-9]+(?:[/?#]|$))[^@]*@)?(?P<place>[^?#]*)",
    re.IGNORECASE,
)
_COPIED_BYTES = 2**20


@dataclass(frozen=True)
class InputFile:
    """One data file that can be read more than once. A pipe is first copied to disk."""

    path: Path
    name: str  # as the user knows it
    spool: IO[bytes] | None = field(default=None, compare=False)  # deletes `path` when it goes
    span: tuple[int, int] | None = None  # the bytes to read, if not all
    encoding: str | None = None  # of its text, if that is known whatever the options say
    is_local = True

    def __str__(self) -> str:
        return self.name

    @property
    def suffixes(self) -> list[str]:
        return [suffix.lower() for suffix in Path(self.name).suffixes]

    @property
    def folder(self) -> Path:
        return Path(self.name).parent if self.spool else self.path.parent

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    @property
    def identity(self) -> str | None:
        """Its key in the cache, or None if nothing tells whether it has been read before."""
        return None if self.spool else str(self.path.resolve())

    def stamp(self, *, afresh: bool = False) -> tuple[Any, ...]:
        """Metadata that any write changes. The last item is that write's time in ns, or 0."""
        status = self.path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, change_time(status)

    def open(self) -> BinaryIO:
        return self.path.open("rb")

    def head(self, size: int) -> bytes:
        with self.open() as file:
            return file.read(size)

    def local_copy(self, extents: Iterable[range]) -> AbstractContextManager[Path]:
        """A local file that has at least these of its bytes, in their places."""
        return nullcontext(self.path)


def is_url(source: object) -> bool:
    return isinstance(source, str) and bool(_URL.match(source))


def public_name(source: Any) -> Any:
    """A URL without its user, password and query. Anything else stays as it is."""
    match = isinstance(source, str) and _URL.match(source)
    return match["scheme"] + match["place"] if match else source


def find_files(sources: list[Any], found: dict[Any, Any]) -> list[InputFile]:
    """The files that `sources` name. What can be read only once is copied to disk.

    Such copies, and what a URL was found to hold, are kept in `found`.
    """
    files: list[InputFile] = []
    for source in sources:
        if source not in found and (own := _find_once(source, found)):
            found[source] = own
        if found.get(source) == []:
            raise InputError("The open file broke off when it was read. Open it anew.")
        files += found.get(source) or _matches(Path(source).expanduser(), source)
    return files


def _find_once(source: Any, found: dict[Any, Any]) -> list[InputFile] | None:
    if isinstance(source, str) and (url := _URL.match(source)):
        from snugfit.data.remote import files_at

        if not url["scheme"].endswith("//") or re.search("[/?#]", url["user"] or ""):
            raise InputError(
                f"{public_name(source)} is no valid URL. Pass it as a string with :// in it, and "
                "percent-encode any / ? or # in its password."
            )
        return files_at(source)
    if source == STANDARD_INPUT:
        return [spool(sys.stdin.buffer, "standard input")]
    if not isinstance(source, str):
        found[source] = []  # if it breaks off, its rest must not pass for the whole
        # An unpacking reader has the name of the packed file.
        is_plain = hasattr(getattr(source, "buffer", source), "raw")
        name = getattr(source, "name", None) if is_plain else None
        if not (copy := spool(source, name if isinstance(name, str) else "The open file")).size:
            raise InputError(f"{copy} is open at its end. Open it anew, or seek to its start.")
        return [copy]
    if (path := Path(source).expanduser()).is_fifo():
        with path.open("rb") as pipe:
            return [spool(pipe, source)]
    return None


def describe(files: list[InputFile]) -> str:
    return f"{files[0]} (and {len(files) - 1} more)" if files[1:] else str(files[0])


def spool(stream: Any, name: str) -> InputFile:
    """A copy of the rest of a binary or a text stream."""
    encoding = None
    with ExitStack() as stack:
        copy = stack.enter_context(scratch_file(cache_folder()))
        while piece := stream.read(_COPIED_BYTES):
            encoding = "utf-8" if isinstance(piece, str) else None
            copy.write(piece.encode() if encoding else piece)
        copy.flush()
        stack.pop_all()
    return InputFile(Path(copy.name), name, copy, encoding=encoding)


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
        children = sorted(x for x in path.iterdir() if not x.name.startswith(("_", ".")))
        return [file for child in children for file in _files_under(child)]
    if not path.is_file():
        raise InputError(f"{path} is not a regular file. Save the data to one first.")
    return [path]
