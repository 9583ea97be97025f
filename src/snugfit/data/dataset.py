"""`Dataset`: data on disk, named now and read when it is used."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path

from snugfit.errors import InputError
from snugfit.runtime.files import PathLike


class Dataset:
    """LIBSVM text (plain, .gz, .bz2 or .zst) or a store, read in blocks within the memory limit.

    Parameters
    ----------
    source : path or list of paths
        Each is a file, a folder or a glob. Matches are read in the order of their names.
    zero_based : bool or None, default=None
        Whether index 0 or index 1 is the first column. By default a fit takes 0 if any file has
        that index, as scikit-learn does, and a fitted model keeps to what it was trained with.
    """

    def __init__(
        self, source: PathLike | Iterable[PathLike], *, zero_based: bool | None = None
    ) -> None:
        sources = [source] if isinstance(source, str | os.PathLike) else source
        self.sources = [os.fspath(each) for each in sources]
        if not self.sources:
            raise InputError("The list of data files is empty. Name at least one.")
        if zero_based not in (None, True, False):
            raise InputError(f"zero_based is {zero_based!r}, and must be True, False or None.")
        self.zero_based = zero_based

    def __repr__(self) -> str:
        return f"Dataset({self.sources if self.sources[1:] else self.sources[0]!r})"


def files_of(data: Dataset) -> list[Path]:
    return [file for source in data.sources for file in _matches(source)]


def _matches(source: str) -> list[Path]:
    path = Path(source).expanduser()
    found = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    files = list(dict.fromkeys(file for match in found for file in _files_under(match)))
    if not files:
        cause = "holds no files" if found else "does not exist"
        raise InputError(f"{source} {cause}. Check the path.")
    return files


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
