"""Which of the named files a model has rows of already, and which of its files have left."""

import hashlib
from typing import NamedTuple

import xxhash

from snugfit.data.dataset import Dataset, client_of, files_of, share_of
from snugfit.data.formats import CODECS, is_store
from snugfit.data.inputs import InputFile
from snugfit.errors import InputError
from snugfit.linear.refreshing.folder import FileStore


class FileChanges(NamedTuple):
    """The files that a refresh keeps, drops and has to parse."""

    kept: list[FileStore]  # in their old order
    dropped: list[FileStore]
    new: list[InputFile]


def check_refreshable(data: Dataset, alternative: str = "") -> None:
    """Refuse data that a refresh cannot keep the state of. `alternative` ends the message."""
    if share_of(data):
        fault = "reads whole files, not one side of a split. Validate on a separate file."
    elif client_of(data):
        fault = "runs in one process. Drop --scheduler (in Python, the client)."
    elif is_store(files_of(data)):
        fault = "keeps a store of each file itself. Name the original files."
    else:
        return
    raise InputError(f"A refresh {fault}{alternative}")


def digest_of(file: InputFile) -> str | None:
    """A hash of a local file's contents, and of its partition folders, such as day=3."""
    if not file.is_local:
        return None
    with file.open() as contents:
        digest = hashlib.file_digest(contents, xxhash.xxh3_128)  # type: ignore[call-overload]
    digest.update(ascii([name for name in file.folder.parts if "=" in name]).encode())
    return digest.hexdigest()


def _names_of(file: InputFile | FileStore) -> set[str]:
    """What it may still be called after its folder has moved, or it has been compressed."""
    names = {str(file.name), str(file.identity)}
    return {x.rpartition(".")[0] if x.endswith(tuple(CODECS)) else x for x in names}


def change_of(old: list[FileStore], files: list[InputFile], keep_old: bool | None) -> FileChanges:
    """Match files to old stores by path and stamp or, if moved or touched, by their contents."""
    unclaimed, found, new = dict(enumerate(old)), dict[int, FileStore](), []
    by_stamp = {(part.identity, tuple(part.stamp)): k for k, part in unclaimed.items()}
    others = []
    for file in dict.fromkeys(files):
        if (
            file.identity
            and (place := by_stamp.get((file.identity, file.stamp()), -1)) in unclaimed
        ):
            found[place] = unclaimed.pop(place)
        else:
            others.append(file)
    sizes = {part.stamp[1] for part in unclaimed.values() if part.digest}
    for file in others:
        digest = digest_of(file) if file.is_local and file.size in sizes else None
        if (place := next((k for k, x in unclaimed.items() if x.digest == (digest or "")), -1)) < 0:
            new.append(file)
            continue
        found[place] = part = unclaimed.pop(place)
        part.name, part.identity, part.stamp = file.name, file.identity, list(file.stamp())
    rewritten = {x for file in new if file.identity for x in _names_of(file)}
    replaced = {k for k, part in unclaimed.items() if part.identity and _names_of(part) & rewritten}
    if keep_old and replaced:
        raise InputError(
            f"The model has other rows from a file that was also called {old[min(replaced)].name}. "
            "If the new rows are to be added to those, rename the file. If they replace them, name "
            "all the files without --keep-old (in Python, keep_old)."
        )
    if keep_old:
        found, unclaimed = found | unclaimed, {}
    elif keep_old is None and 2 * (left := len(unclaimed) - len(replaced)) > len(old):
        raise InputError(
            f"{left} of the model's {len(old)} files are not among those named, such as "
            f"{old[min(unclaimed.keys() - replaced)].name}. Pass --keep-old to keep their rows, or "
            "--drop-old to drop them (in Python, keep_old)."
        )
    return FileChanges([found[k] for k in sorted(found)], list(unclaimed.values()), new)
