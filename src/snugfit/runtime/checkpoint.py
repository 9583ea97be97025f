"""The state of a fit after its last pass, in one file. See docs/formats.md."""

import json
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from snugfit.errors import InputError
from snugfit.memory.arrays import Array
from snugfit.runtime.files import PathLike, check_writable, write_atomically

VERSION = 3
_MAGIC = b"\x89SNUGCKP"
_HEADER = struct.Struct("<8sQQ")  # magic, version, length of the description
_CHECKSUM_BYTES = 8
_READ_BYTES = 2**20

State = dict[str, Any]
Fill = Callable[[Array], object]  # reads the next numbers into an array


def checkpoint_file(folder: PathLike) -> Path:
    """Make the folder now, so that one which cannot be written fails before the work."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    check_writable(path := Path(folder) / "fit.checkpoint")
    return path


class Checkpoint:
    def __init__(self, path: Path, identity: State) -> None:
        """`identity` is all that must be the same for a fit to go on from here."""
        self.path = path
        self._identity = json.loads(json.dumps(identity))  # as it will be read back

    def save(self, state: State, vectors: Iterable[Array]) -> None:
        description = json.dumps({"identity": self._identity, "state": state}).encode()
        digest = xxhash.xxh3_64()
        with write_atomically(self.path) as file:
            head = _HEADER.pack(_MAGIC, VERSION, len(description)) + description
            digest.update(head)
            file.write(head)
            for vector in vectors:
                digest.update(vector.data)
                file.write(vector.data)
            file.write(digest.digest())

    @contextmanager
    def load(self) -> Iterator[tuple[State, Fill]]:
        with self.path.open("rb") as file:
            saved = json.loads(file.read(self._verify(file)))
            for name, ours in self._identity.items():
                if (theirs := saved["identity"].get(name)) != ours:
                    cause = "other data" if name == "data" else f"{name}={theirs}, not {ours}"
                    raise self._refusal(f"is of a fit with {cause}")
            yield saved["state"], lambda vector: file.readinto(vector.data)

    def _verify(self, file: BinaryIO) -> int:
        """Leaves `file` at its description, and returns the length of that."""
        magic, version, length = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
        if magic == _MAGIC and version > VERSION:
            raise InputError(
                f"{self.path} is a checkpoint of format {version}, and this snugfit reads up to "
                f"{VERSION}. Upgrade snugfit."
            )
        digest, left = xxhash.xxh3_64(), self.path.stat().st_size - _CHECKSUM_BYTES
        file.seek(0)
        while left > 0 and (piece := file.read(min(left, _READ_BYTES))):
            digest.update(piece)
            left -= len(piece)
        if magic != _MAGIC or file.read() != digest.digest():
            raise self._refusal("is damaged")
        file.seek(_HEADER.size)
        return length

    def _refusal(self, fault: str) -> InputError:
        return InputError(
            f"The checkpoint {self.path} {fault}. Delete it, or choose another folder."
        )
