"""`Dataset`: data named now, and read in blocks when it is used."""

import codecs
import copy
import dataclasses
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from snugfit.data.inputs import InputFile, find_files
from snugfit.errors import InputError

Column = str | int
Columns = Column | Iterable[Column] | None

_LISTS = ("categorical", "numeric", "text", "date", "bin", "ignore", "cross", "missing")


class Share(NamedTuple):
    """One side of a split."""

    held_out: float
    is_held_out: bool


@dataclass(eq=False, repr=False)
class Dataset:
    """Data that is read in blocks, within the memory limit. docs/data.md has the details.

    Parameters
    ----------
    source : path, list of paths, or frame
        Files, folders or globs of CSV, TSV, Parquet, Arrow or LIBSVM; a store; "-" for standard
        input; or a pandas, Polars, Arrow or Dask table.
    target : column
        The labels of a table. A column is a name or a position from 0.
    weight : column
        Each row's weight in the fit.
    categorical, numeric, text, date : columns
        Read these so, whatever they look like.
    bin : columns
        Skewed counts, to be one-hot by their order of magnitude.
    ignore : columns
    cross : "a:b" or list of them
        Add a category for each combination of two or more columns.
    missing : text or list of texts
        Further spellings of a missing value.
    keep_case : bool, default=False
        Tell categories apart by their letter case.
    skip_unlabelled : bool, default=False
        Leave out rows whose target is missing, rather than refuse them.
    separator, header, decimal, day_first : default=None
        How a text table is written. None works it out for each file, or refuses if it cannot.
    encoding : str, default="utf-8"
    quotes : bool, default=None
        Whether a double quote at the start of a cell opens a quoted cell. By default it does,
        but a cell that swallows lines which all look like rows is refused.
    zero_based : bool, default=None
        Whether LIBSVM index 0 or 1 is the first column. By default a fit takes 0 if any file has
        that index, as scikit-learn does, and a fitted model keeps to what it was trained with.
    float16 : bool, default=False
        Store the values rounded to half precision. The certificate is then for the rounded data.
    client : dask.distributed.Client or its scheduler's address, default=None
        Its workers parse and keep the data. A Dask table takes the current client by itself.
    """

    source: Any
    _: KW_ONLY
    target: Column | None = None
    weight: Column | None = None
    categorical: Columns = None
    numeric: Columns = None
    text: Columns = None
    date: Columns = None
    bin: Columns = None
    ignore: Columns = None
    cross: str | Iterable[str] | None = None
    missing: str | Iterable[str] | None = None
    keep_case: bool = False
    skip_unlabelled: bool = False
    separator: str | None = None
    header: bool | None = None
    decimal: str | None = None
    day_first: bool | None = None
    encoding: str = "utf-8"
    quotes: bool | None = None
    zero_based: bool | None = None
    float16: bool = False
    client: Any = None
    _share: Share | None = field(default=None, init=False)
    _spooled: dict[str, InputFile] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if not is_frame(self.source):
            self.source = _paths(self.source)
        elif self.client is not None and not is_dask(self.source):
            raise InputError(
                "The frame is in this process, and workers read only files or a Dask frame. "
                "Drop the client, or pass dask.dataframe.from_pandas(frame)."
            )
        for name in _LISTS:
            given = getattr(self, name)
            setattr(self, name, tuple(as_list(given)) or None)
        self.separator = {"tab": "\t", "\\t": "\t"}.get(self.separator or "", self.separator)
        if self.separator is not None and (
            len(self.separator.encode()) != 1 or self.separator in '"\r\n'
        ):
            raise InputError(f'The separator is {self.separator!r}. Give one character, or "tab".')
        if self.decimal not in (None, ".", ","):
            raise InputError(f'The decimal mark is {self.decimal!r}, and must be "." or ",".')
        for name in ("header", "day_first", "quotes", "zero_based"):
            if getattr(self, name) not in (None, True, False):
                raise InputError(f"{name} is {getattr(self, name)!r}, not True, False or None.")
        try:
            self.encoding = codecs.lookup(self.encoding).name.removesuffix("-sig")
            "".encode(self.encoding)
        except LookupError:
            raise InputError(
                f"There is no text encoding named {self.encoding!r}. Try utf-8, utf-16 or cp1252."
            ) from None

    def split(self, held_out: float) -> tuple["Dataset", "Dataset"]:
        """The rows to train on, and a share of them held out. The same rows every time."""
        if not 0 < held_out < 1:
            raise InputError(f"The share to hold out is {held_out}, and must lie between 0 and 1.")
        if self._share:
            raise InputError("This Dataset is one side of a split, and cannot be split again.")
        rest, held = copy.copy(self), copy.copy(self)
        rest._share, held._share = Share(held_out, False), Share(held_out, True)
        return rest, held

    def __repr__(self) -> str:
        source = f"<{type(self.source).__name__}>" if is_frame(self.source) else repr(self.source)
        options = "".join(f", {name}={value!r}" for name, value in stated_options(self).items())
        return f"Dataset({source}{options})"


def is_frame(data: object) -> bool:
    return _library(data) in ("pandas", "polars", "pyarrow", "dask") and hasattr(data, "columns")


def is_dask(data: object) -> bool:
    return _library(data) == "dask"


def client_of(data: object) -> Any:
    """The Dask client, or its scheduler's address, whose workers are to hold `data`."""
    if isinstance(data, Dataset):
        return client_of(data.source) if data.client is None else data.client
    if is_dask(data) and "distributed" in sys.modules:
        with suppress(ValueError):  # none has been made
            return sys.modules["distributed"].default_client()
    return None


def _library(data: object) -> str:
    return type(data).__module__.split(".")[0]


def as_list(given: Columns) -> list[str]:
    if given is None:
        return []
    return (
        list(map(str, given))
        if isinstance(given, Iterable) and not isinstance(given, str)
        else [str(given)]
    )


def stated_options(data: Dataset) -> dict[str, Any]:
    """The options for reading that differ from their defaults."""
    options = (f for f in dataclasses.fields(data) if f.kw_only and f.init and f.name != "client")
    return {f.name: getattr(data, f.name) for f in options if getattr(data, f.name) != f.default}


def files_of(data: Dataset) -> list[InputFile]:
    return [] if is_frame(data.source) else find_files(data.source, data._spooled)


def share_of(data: Dataset) -> Share | None:
    return data._share


def _paths(source: Any) -> list[str]:
    try:
        if is_dask(source):
            raise TypeError
        given = [source] if isinstance(source, str | os.PathLike) else list(source)
        paths = [os.fsdecode(path) for path in given]
    except TypeError:
        raise InputError(
            f"A Dataset reads paths or a frame, not {type(source).__name__}. "
            "Pass arrays straight to fit(X, y)."
        ) from None
    if not paths:
        raise InputError("The list of data files is empty. Name at least one.")
    return paths
