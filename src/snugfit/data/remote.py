"""Files behind a URL. A URL's credentials go to its server, and into no name, message or key."""

import fnmatch
import functools
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

from snugfit.data.formats import HEAD_BYTES, format_of
from snugfit.data.inputs import InputFile, public_name, spool
from snugfit.errors import InputError
from snugfit.memory.spill import cache_folder
from snugfit.runtime.files import scratch_file

_REQUEST_BYTES = 4 * 2**20
_SILENT_SECONDS = 120


@dataclass(frozen=True)
class RemoteFile(InputFile):
    """A data file that is read over HTTP or from an object store, such as S3."""

    url: str = field(default="", repr=False)
    key: str = ""  # its path in an object store. Empty over HTTP
    is_local = False

    @functools.cached_property
    def _status(self) -> tuple[int | None, str]:
        return self._ask()

    def _ask(self) -> tuple[int | None, str]:
        """Its size and its ETag, if the server tells them."""
        with self._explaining_errors():
            if self.key:
                with _object_store(self.url)[0].open_input_file(self.key) as file:
                    tags = file.metadata()
                    return file.size(), (tags.get("ETag") or tags.get("etag") or b"").decode()
            about = _http(self.url).info(self.url)
            return about["size"], about.get("ETag", "")

    @property
    def size(self) -> int:
        return self._status[0] or 0

    @property
    def identity(self) -> str | None:
        """Its key in the cache. A URL with a query has none, as that may hold a secret."""
        return self.name if self._status[1] and (self.key or "?" not in self.url) else None

    def stamp(self, *, afresh: bool = False) -> tuple[Any, ...]:
        return *(self._ask() if afresh else self._status), 0

    @functools.cached_property
    def _head(self) -> bytes:
        with io.BufferedReader(self._reader(seekable=False), HEAD_BYTES) as file:
            return file.read(HEAD_BYTES)

    def head(self, size: int) -> bytes:
        assert size <= HEAD_BYTES
        return self._head[:size]

    def open(self) -> BinaryIO:
        seeks = format_of(self).access == "seekable"
        return io.BufferedReader(self._reader(seekable=seeks), 1 if seeks else _REQUEST_BYTES)

    @contextmanager
    def local_copy(self, extents: Iterable[range]) -> Iterator[Path]:
        with scratch_file(cache_folder()) as copy, self.open() as file:
            copy.truncate(self.size)  # what is not written takes no room
            for extent in _merged(extents):
                file.seek(copy.seek(extent.start))
                for start in extent[::_REQUEST_BYTES]:
                    copy.write(file.read(min(_REQUEST_BYTES, extent.stop - start)))
            copy.flush()
            yield Path(copy.name)

    def readable(self) -> InputFile:
        """Itself, or a copy on disk if it cannot be read where it is."""
        access = "local" if self._status[0] is None else format_of(self).access
        if access == "sequential" or (access == "seekable" and (self.key or self._has_ranges())):
            return self
        with io.BufferedReader(self._reader(seekable=False), _REQUEST_BYTES) as file:
            return spool(file, self.name)

    def _has_ranges(self) -> bool:
        with self._explaining_errors(), self._ranged() as file:
            file.seek(1)
            try:
                return len(file.read(1)) == 1
            except ValueError:  # the server has begun to send the whole
                return False

    def _ranged(self) -> Any:
        return _http(self.url).open(self.url, size=self.size, cache_type="none")

    def _reader(self, *, seekable: bool) -> "_Reader":
        with self._explaining_errors():
            if self.key:
                file = _object_store(self.url)[0].open_input_file(self.key)
            elif seekable:
                file = self._ranged()
            else:
                file = _http(self.url).open(self.url, block_size=0, size=self.size or 1)
        return _Reader(file, self._status[0], self._explaining_errors)

    def _explaining_errors(self) -> Any:
        return _explaining_errors(self.url, self.name)


class _Reader(io.RawIOBase):
    """A raw stream over any library's remote file, which fails if that ends before its `size`."""

    def __init__(self, file: Any, size: int | None, explaining_errors: Callable[[], Any]) -> None:
        self._file, self._size, self._explaining_errors = file, size, explaining_errors

    def readinto(self, buffer: Any) -> int:
        with self._explaining_errors():
            data = self._file.read(len(buffer))
            if not data and self.tell() < (self._size or 0):
                raise OSError(f"it broke off after {self.tell():,} of {self._size:,} bytes")
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def readable(self) -> bool:
        return True

    seekable = readable

    def close(self) -> None:
        self._file.close()
        super().close()


def files_at(url: str) -> list[InputFile]:
    """In an object store, a URL may name a folder, or have * in its path."""
    name = public_name(url)
    if url.lower().startswith("http"):
        return [RemoteFile(Path(name), name, url=url).readable()]
    from pyarrow.fs import FileSelector, FileType

    with _explaining_errors(url, name):
        store, path = _object_store(url)
        root = path.partition("*")[0].rpartition("/")[0] if "*" in path else path.rstrip("/")
        found = [store.get_file_info(root)]
        if found[0].type == FileType.Directory:
            found = store.get_file_info(FileSelector(root, recursive=True))
    keys = sorted(
        each.path.split("/") for each in found if each.is_file and _is_wanted(each.path, root, path)
    )
    if not keys:
        raise InputError(f"{name} does not exist, or holds no files. Check the URL.")
    names = (f"{name.partition(':')[0]}://{'/'.join(key)}" for key in keys)
    return [RemoteFile(Path(x), x, url=url, key=x.partition("://")[2]).readable() for x in names]


def _is_wanted(key: str, root: str, pattern: str) -> bool:
    """Whether a key matches as on a disk: * stays within a name, and _SUCCESS is left out."""
    names, wanted = key.split("/"), pattern.rstrip("/").split("/")
    matches = len(names) >= len(wanted) and all(map(fnmatch.fnmatchcase, names, wanted))
    if "**" in wanted:
        matches = fnmatch.fnmatchcase(key, pattern.replace("**/", "*"))
    is_hidden = any(each.startswith(("_", ".")) for each in key[len(root) :].split("/"))
    return (matches or "*" not in pattern) and not is_hidden


def _merged(extents: Iterable[range]) -> list[range]:
    merged: list[range] = []
    for extent in sorted(extents, key=lambda each: each.start):
        start = merged.pop().start if merged and merged[-1].stop == extent.start else extent.start
        merged.append(range(start, extent.stop))
    return merged


def _object_store(url: str) -> tuple[Any, str]:
    """The URL's file system and path. It reconnects if the environment's credentials change."""
    return _connect(url, tuple(os.environ.items()), os.getpid())


@functools.lru_cache(maxsize=1)
def _connect(url: str, *_key: object) -> tuple[Any, str]:
    from pyarrow.fs import FileSystem

    return FileSystem.from_uri(url)


def _http(url: str) -> Any:
    if not (find_spec("fsspec") and find_spec("aiohttp")):
        raise InputError("Reading over HTTP needs fsspec. Install it: pip install 'snugfit[http]'.")
    import aiohttp
    import fsspec

    # By default aiohttp gives a whole download five minutes.
    timeout = aiohttp.ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
    return fsspec.filesystem(
        "http",
        encoded="?" in url,  # a signature is for the query as it is written
        client_kwargs={"timeout": timeout, "trust_env": True},
        headers={"Accept-Encoding": "identity"},
    )


@contextmanager
def _explaining_errors(url: str, name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each library has its own kinds
        cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
        text = str(cause or error).replace(url, name) or type(cause or error).__name__
        text = re.sub(r"(?<=://)[^/\s]*@|\?[^\s'\"]*", "", text)
        raise InputError(
            f"{name} cannot be read: {text.rstrip('.')}. Check the URL, the credentials and the "
            "connection, and try again."
        ) from None
