"""Which of the named files a model has rows of already, and which of its files have left."""

import hashlib
from typing import NamedTuple

import xxhash

from snugfit.data.inputs import InputFile
from snugfit.errors import InputError
from snugfit.linear.refreshing.folder import Part


class Change(NamedTuple):
    kept: list[Part]  # in their old order
    dropped: list[Part]
    new: list[InputFile]
    replaced: int  # of the dropped, how many have only been written anew


def digest_of(file: InputFile) -> str | None:
    """Folders such as day=3 are columns, so they count too."""
    if not file.is_local:
        return None
    with file.open() as contents:
        digest = hashlib.file_digest(contents, xxhash.xxh3_128)  # type: ignore[call-overload]
    digest.update(ascii([name for name in file.folder.parts if "=" in name]).encode())
    return digest.hexdigest()


def change_of(old: list[Part], files: list[InputFile], keep_old: bool | None) -> Change:
    """A file is known by its path and stamp or, if it was moved or touched, by its contents."""
    unclaimed, found, new = dict(enumerate(old)), dict[int, Part](), []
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
    rewritten = {file.identity for file in new} - {None}
    replaced = {k for k, part in unclaimed.items() if part.identity in rewritten}
    if keep_old:
        found |= {k: unclaimed.pop(k) for k in unclaimed.keys() - replaced}
    elif keep_old is None and 2 * (left := len(unclaimed) - len(replaced)) > len(old):
        raise InputError(
            f"{left} of the model's {len(old)} files are not among those named, such as "
            f"{old[min(unclaimed.keys() - replaced)].name}. Pass --keep-old to keep their rows, or "
            "--drop-old to drop them (in Python, keep_old)."
        )
    return Change([found[k] for k in sorted(found)], list(unclaimed.values()), new, len(replaced))
