"""The state of a fit after its last pass, in one file. See docs/reference/formats.md."""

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

VERSION = 5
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
    def __init__(self, path: Path, identity: State, old_features: Array | None = None) -> None:
        """`identity` is all that must be the same for a fit to go on from here.

        Its "data" is a digest, the rows, the features and the classes. Before version 4 a table
        was stored otherwise, so its digest was another. For a table, `old_features` marks those
        of its features at that time which it still has.
        """
        self.path, self.old_features = path, old_features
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
        """The state has "has_old_features" if only its weights can be trusted, as a start."""
        with self.path.open("rb") as file:
            version, length = self._verify(file)
            saved, identity = json.loads(file.read(length)), dict(self._identity)
            theirs = saved["identity"].get("data")
            if version < 4 and self.old_features is not None and theirs != identity["data"]:
                _, rows, _, classes = identity["data"]
                identity["data"] = [theirs[0], rows, self.old_features.size, classes]
                saved["state"]["has_old_features"] = True
            for name, ours in identity.items():
                if (theirs := saved["identity"].get(name)) != ours:
                    cause = "other data" if name == "data" else f"{name}={theirs}, not {ours}"
                    raise self._refusal(f"is of a fit with {cause}")
            yield saved["state"], lambda vector: file.readinto(vector.data)

    def _verify(self, file: BinaryIO) -> tuple[int, int]:
        """Leaves `file` at its description, and returns the version and the length of that."""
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
        return version, length

    def _refusal(self, fault: str) -> InputError:
        return InputError(
            f"The checkpoint {self.path} {fault}. Delete it, or choose another folder."
        )
