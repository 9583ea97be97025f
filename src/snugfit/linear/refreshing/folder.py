"""The folder beside a model that holds the state of its rows. See docs/reference/formats.md.

No file in it ever changes. A model names its own state, so replacing the model is what puts the
next state into effect, and a kill before that leaves the last one whole.
"""

import dataclasses
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock
import xxhash

from snugfit.errors import InputError
from snugfit.runtime.files import remove_abandoned, write_atomically

VERSION = 1
_NAME = re.compile(r"[0-9a-f]{16}\.(json|store|duals)")


@dataclass
class FileStore:
    """The record of one data file: how to recognise it, and the store that has its rows."""

    name: str  # for messages
    store: str  # a file in the folder
    rows: int
    identity: str | None  # the file's full path, or its URL
    stamp: list[Any]
    digest: str | None  # of a local file's contents and its partition folders
    # For each of a table's fields: the share that is missing, and a number's least and greatest.
    columns: list[list[Any]]


@dataclass
class RefreshState:
    """All that a refresh keeps for the next: its files' stores, new levels and duals."""

    parts: list[FileStore] = field(default_factory=list)
    arrivals: list[int] = field(default_factory=list)  # see `NewLevels`
    duals: dict[str, Any] | None = None  # see `SavedDuals`


def new_name(suffix: str) -> str:
    return f"{secrets.token_hex(8)}.{suffix}"


class StateFolder:
    """The folder of stores and states beside a model. `folder / name` is one of its files."""

    def __init__(self, model: Path) -> None:
        self.path = (whole := model.resolve()).with_name(f"{whole.name}.state")

    def __truediv__(self, name: str) -> Path:
        if not _NAME.fullmatch(name):
            raise self.damaged(f"it names the file {name!r}")
        return self.path / name

    def read(self, name: str | None) -> RefreshState | None:
        if not name or not (self / name).exists():
            return None
        try:
            saved = json.loads((self / name).read_bytes())
            if saved["snugfit_state"] > VERSION:
                raise InputError(
                    f"{self.path} is a state of format {saved['snugfit_state']}, and this snugfit "
                    f"reads up to {VERSION}. Upgrade snugfit."
                )
            if _checksum(state := saved["state"]) != saved["checksum"]:
                raise self.damaged(f"{name} fails its checksum")
            parts = [FileStore(**each) for each in state["parts"]]
            return RefreshState(parts, state["arrivals"], state["duals"])
        except InputError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise self.damaged(f"{name} makes no sense") from error

    def write(self, name: str, state: RefreshState) -> None:
        fields = dataclasses.asdict(state)
        saved = {"snugfit_state": VERSION, "checksum": _checksum(fields), "state": fields}
        with write_atomically(self / name) as file:
            file.write(json.dumps(saved).encode())

    def take(self, name: str, other: "StateFolder") -> None:
        """Have another folder's file here too."""
        if not (self / name).exists():
            try:
                os.link(other / name, self / name)
            except OSError:  # it is on another disk, or this one has no hard links
                with (other / name).open("rb") as source, write_atomically(self / name) as file:
                    shutil.copyfileobj(source, file)

    def names(self) -> set[str]:
        return {path.name for path in self.path.iterdir() if _NAME.fullmatch(path.name)}

    def keep_only(self, name: str | None, others: set[str]) -> None:
        """Delete all but that state's files and `others`. An unreadable state keeps them all."""
        with suppress(InputError):
            state = self.read(name) or RefreshState()
            kept = {name, state.duals and state.duals["file"], *(x.store for x in state.parts)}
            for each in self.names() - kept - others:
                (self / each).unlink()
        remove_abandoned(self.path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(exist_ok=True)
        try:
            held = filelock.FileLock(self.path / "lock", blocking=False).acquire()
        except filelock.Timeout:
            raise InputError(f"Another refresh is writing {self.path}. Wait for its end.") from None
        with held:
            yield

    def damaged(self, fault: str) -> InputError:
        return InputError(f"The state {self.path} is damaged: {fault}. {REMEDY}")


REMEDY = "Delete the model's state folder, and refresh it with all its files."


def _checksum(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields).encode())
