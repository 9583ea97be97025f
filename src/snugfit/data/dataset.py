"""`Dataset`: data named now, and read in blocks when it is used."""

import codecs
import copy
import dataclasses
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, NamedTuple

from snugfit.data import iterators
from snugfit.data.inputs import InputFile, find_files, is_url, public_name
from snugfit.errors import InputError

Column = str | int
Columns = Column | Iterable[Column] | None

_MOST_WORDS, _MOST_CHARACTERS = 4, 8  # in an n-gram
_MAX_LEVELS = range(300, 2_000_001)  # from enough for all of a column's bins
_LISTS = (
    "categorical",
    "numeric",
    "text",
    "date",
    "bin",
    "ignore",
    "cross",
    "curve",
    "pair",
    "missing",
    "not_missing",
)


class SplitSide(NamedTuple):
    """One side of a split."""

    held_out: float
    is_held_out: bool


@dataclass(eq=False, repr=False)
class Dataset:
    """Data that is read in blocks, within the memory limit. docs/data.md has the details.

    Parameters
    ----------
    source : path, URL, open file, list of those, frame or stream
        Files, folders or globs of CSV, TSV, Parquet, Arrow or LIBSVM; a store; "-" for standard
        input; a pandas, Polars, Arrow or Dask table; or a stream of rows, such as a DuckDB
        relation, a Polars LazyFrame, a Hugging Face dataset or a function that yields frames.
    target : column
        The labels of a table. A column is a name or a position from 0.
    weight : column
        Each row's weight, in a fit and in an evaluation.
    offset, exposure : column
        For a regression, a known term of each row's score. An exposure, such as the years that a
        policy ran, multiplies the mean: its logarithm is the offset.
    time, group : column
        Splits and folds then hold out the latest rows, or whole groups. It stays a feature too,
        unless it is ignored.
    categorical, numeric, text, date : columns
        Read these so, whatever they look like.
    bin : columns
        Skewed counts, to be one-hot by their order of magnitude.
    ignore : columns
    cross : "a:b" or list of them
        Add a category for each combination of two or more columns.
    curve : columns
        Give each of these numbers or dates a piecewise-linear curve, in place of a straight line.
    pair : "a:b" or list of them
        Add a surface for two columns together. Each may be a number, a date or a category.
    ngrams : int, default=1
        Text has a feature for each run of up to so many words.
    char_ngrams : int, default=None
        Text also has a feature for each run of so many characters.
    tfidf : bool, default=False
        Weigh text's features by TF-IDF. Otherwise each is present or absent.
    max_levels : int, default=10000
        A category with more levels than this is hashed. Only one that is not can be exported.
    missing : text or list of texts
        Further spellings of a missing value.
    not_missing : text or list of texts
        Usual spellings of a missing value, such as "NA", that are ordinary values here.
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
    offset: Column | None = None
    exposure: Column | None = None
    time: Column | None = None
    group: Column | None = None
    categorical: Columns = None
    numeric: Columns = None
    text: Columns = None
    date: Columns = None
    bin: Columns = None
    ignore: Columns = None
    cross: str | Iterable[str] | None = None
    curve: Columns = None
    pair: str | Iterable[str] | None = None
    ngrams: int = 1
    char_ngrams: int | None = None
    tfidf: bool = False
    max_levels: int | None = None
    missing: str | Iterable[str] | None = None
    not_missing: str | Iterable[str] | None = None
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
    _share: SplitSide | None = field(default=None, init=False)
    _for_search: bool = field(default=False, init=False)
    # What has been read of a source that cannot simply be read again. A split's sides share it.
    _found: dict[Any, Any] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.source = _checked(self.source)
        if self.client is not None and not (isinstance(self.source, list) or is_dask(self.source)):
            raise InputError(
                "The frame is in this process, and workers read only files or a Dask frame. "
                "Drop the client, or pass dask.dataframe.from_pandas(frame)."
            )
        for name in _LISTS:
            given = getattr(self, name)
            if name in ("cross", "pair") and isinstance(given, list | tuple):
                given = [":".join(as_list(each)) for each in given]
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
        for name, least, most in (("ngrams", 1, _MOST_WORDS), ("char_ngrams", 2, _MOST_CHARACTERS)):
            given = getattr(self, name)
            if given not in range(least, most + 1) and (name, given) != ("char_ngrams", None):
                raise InputError(f"{name} is {given!r}. Give a whole number, {least} to {most}.")
        if self.max_levels is not None and self.max_levels not in _MAX_LEVELS:
            raise InputError(
                f"max_levels is {self.max_levels!r}. Give a whole number, "
                f"{_MAX_LEVELS[0]} to {_MAX_LEVELS[-1]:,}."
            )
        for first, second in (("offset", "exposure"), ("time", "group")):
            if None not in (getattr(self, first), getattr(self, second)):
                raise InputError(f"Both {first} and {second} are given. Choose one.")
        if self.float16 and (self.offset, self.exposure) != (None, None):
            raise InputError("float16 would round the offset or the exposure too. Drop it.")
        try:
            self.encoding = codecs.lookup(self.encoding).name.removesuffix("-sig")
            "".encode(self.encoding)
        except LookupError:
            raise InputError(
                f"There is no text encoding named {self.encoding!r}. Try utf-8, utf-16 or cp1252."
            ) from None

    def split(self, held_out: float) -> tuple["Dataset", "Dataset"]:
        """The rows to train on, and a share of them held out. The same rows every time.

        They are drawn at random, unless the `Dataset` has a `time` or a `group`.
        """
        if not 0 < held_out < 1:
            raise InputError(f"The share to hold out is {held_out}, and must lie between 0 and 1.")
        if self._share:
            raise InputError("This Dataset is one side of a split, and cannot be split again.")
        rest, held = copy.copy(self), copy.copy(self)
        rest._share, held._share = SplitSide(held_out, False), SplitSide(held_out, True)
        return rest, held

    def __repr__(self) -> str:
        source = f"<{type(self.source).__name__}>"
        if isinstance(self.source, list):
            source = repr(list(map(public_name, self.source)))
        options = "".join(f", {name}={value!r}" for name, value in stated_options(self).items())
        return f"Dataset({source}{options})"


def is_frame(data: object) -> bool:
    is_eager = library_of(data) in ("pandas", "polars", "pyarrow") and hasattr(data, "shape")
    return (is_eager or is_dask(data)) and hasattr(data, "columns")


def is_stream(data: object) -> bool:
    """Whether it hands over a table's rows some at a time. Mere iterables are not counted."""
    marks = (
        "__arrow_c_stream__",
        "fetch_record_batch",
        "to_arrow_reader",
        "collect_batches",
        "to_batches",
        "with_format",
    )
    is_series = hasattr(type(data), "dtype") and hasattr(type(data), "shape")
    has_mark = any(hasattr(type(data), mark) for mark in marks)
    return not (is_frame(data) or is_series) and (has_mark or callable(data))


def is_read_once(data: Dataset) -> bool:
    source = data.source
    return (
        isinstance(source, Iterator)
        or hasattr(source, "read_next_batch")
        or hasattr(source, "executemany")
    )


def start_reading(data: Dataset) -> None:
    """What is left of a stream must not pass for the whole."""
    if is_read_once(data) and data._found.setdefault("reader", token := object()) is not token:
        raise InputError(iterators.USED_UP)


def is_dask(data: object) -> bool:
    return library_of(data) == "dask"


def client_of(data: object) -> Any:
    """The Dask client, or its scheduler's address, whose workers are to hold `data`."""
    if isinstance(data, Dataset):
        return client_of(data.source) if data.client is None else data.client
    if is_dask(data) and "distributed" in sys.modules:
        with suppress(ValueError):  # none has been made
            return sys.modules["distributed"].default_client()
    return None


def library_of(data: object) -> str:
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
    return find_files(data.source, data._found) if isinstance(data.source, list) else []


def with_files(data: Dataset, files: list[InputFile]) -> Dataset:
    """The same options, for some of its files."""
    (data := copy.copy(data)).source = [key := object()]
    data._found = {key: files}
    return data


def forget_urls(data: object) -> None:
    """A job asks a server once what it holds. The next job must ask again."""
    for source in list(filter(is_url, data._found)) if isinstance(data, Dataset) else ():
        data._found.pop(source, None)  # type: ignore[attr-defined]


def kept_stores(data: Dataset) -> dict[str, Any] | None:
    """Where a stream's stores stay, if a second reading could not give the same rows."""
    is_split_stream = data._share and not (isinstance(data.source, list) or is_frame(data.source))
    return data._found.setdefault("stores", {}) if is_split_stream or is_read_once(data) else None


def for_search(data: Dataset) -> Dataset:
    """The same data, to be stored with all that `auto_features` chooses from."""
    (data := copy.copy(data))._for_search = True
    return data


def is_for_search(data: Dataset) -> bool:
    return data._for_search


def share_of(data: Dataset) -> SplitSide | None:
    return data._share


def _checked(source: Any) -> Any:
    """A frame, a stream, or else a list of paths, URLs and open files."""
    if is_frame(source) or is_stream(source):
        return source
    is_many = isinstance(source, Iterable) and not (_is_file(source) or is_dask(source))
    is_once = is_many and isinstance(source, Iterator)
    rest = iterators.read_once(source) if is_once else iter(source if is_many else [source])
    if not (first := list(itertools.islice(rest, 1))):
        used_up = " An iterator that has been read must be made anew." * is_once
        raise InputError(f"The list of data files or frames is empty. Name at least one.{used_up}")
    if is_frame(first[0]):
        return itertools.chain(first, rest) if is_once else partial(iter, source)
    if not (_is_file(first[0]) and all(map(_is_file, given := [*first, *rest]))):
        raise InputError(
            f"A Dataset reads paths, a frame or a stream, not {type(source).__name__}. "
            "Pass arrays straight to fit(X, y)."
        )
    return [each if hasattr(each, "readline") else os.fsdecode(each) for each in given]


def _is_file(source: object) -> bool:
    return isinstance(source, str | bytes | os.PathLike) or hasattr(source, "readline")
