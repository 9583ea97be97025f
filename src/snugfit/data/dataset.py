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
_LISTS = ("categorical", "numeric", "text", "date", "bin", "ignore", "cross", "curve", "pair",
          "missing", "not_missing")  # fmt: skip


class SplitSide(NamedTuple):
    """One side of a train/test split: the share that is held out, and whether this is that side."""

    held_out: float
    is_held_out: bool


@dataclass(eq=False, repr=False)
class Dataset:
    """Data that is read a block at a time, so that it need not fit in memory.

    Making one only names the data and says how to read it. Pass it to an estimator's `fit`,
    `predict` or `evaluate` in place of X and y. A table's columns are encoded as features by their
    kind, which is guessed unless you name it.

    A "column" below is a name, or a position counted from 0. "Columns" is one of those, a range of
    positions such as "1-13", or a list.

    Parameters
    ----------
    source : path, URL, open file, list of those, frame or stream
        Files, folders or globs of CSV, TSV, Parquet, Arrow or LIBSVM; a store that
        `snugfit.convert` wrote; "-" for standard input; a pandas, Polars, Arrow or Dask table; or
        a stream of rows, such as a DuckDB relation, a Polars LazyFrame, a Hugging Face dataset or
        a function that yields frames.
    target : column, default=None
        The column of a table that holds the labels.
    weight : column, default=None
        The column that says how much each row counts, in a fit and in an evaluation.
    offset : column, default=None
        For a regression, a known number that is added to each row's score.
    exposure : column, default=None
        For a regression with the log link, a known factor of each row's mean, such as the years
        for which a policy ran. Give either this or `offset`.
    time : column, default=None
        A date or a number. Splits and folds then hold out the latest rows. The column stays a
        feature too, unless `ignore` names it.
    group : column, default=None
        Splits and folds then hold out whole groups, such as all the rows of a customer. Give
        either this or `time`.
    categorical : columns, default=None
        Read these as categories, with a feature for each level, which is each distinct value.
    numeric : columns, default=None
        Read these as numbers, which are standardised.
    text : columns, default=None
        Read these as free text, with hashed features for the words.
    date : columns, default=None
        Read these as dates, with features for the year, month, day, weekday and hour.
    bin : columns, default=None
        Read these as skewed counts, with a feature for each order of magnitude: two for each
        doubling.
    ignore : columns, default=None
        Leave these out.
    cross : str or list of str, default=None
        Each "a:b" adds a category whose levels are the combinations of those columns' values.
    curve : columns, default=None
        Give each of these numbers or dates a piecewise-linear curve, in place of a straight line.
    pair : str or list of str, default=None
        Each "a:b" adds a surface for the joint effect of two numbers, dates or categories.
    ngrams : int, default=1
        Text gets a feature for each run of up to this many words, from 1 to 4.
    char_ngrams : int, default=None
        Text also gets a feature for each run of this many characters in a word, from 2 to 8.
    tfidf : bool, default=False
        Whether to weigh the features of text by TF-IDF. Otherwise each is present or absent.
    max_levels : int, default=None
        A category with more levels than this is hashed, and then cannot be exported. It may be
        from 300 to 2,000,000, and None means 10,000.
    missing : str or list of str, default=None
        Further spellings of a missing value, beside an empty cell, "NA", "null" and the like.
    not_missing : str or list of str, default=None
        Usual spellings of a missing value, such as "NA", that are ordinary values here.
    keep_case : bool, default=False
        Whether categories that differ only in letter case are different levels.
    skip_unlabelled : bool, default=False
        Whether to leave out rows whose label is missing. Otherwise such a row is an error.
    separator : str, default=None
        The character between a text table's cells, or "tab". For this and the next three, None
        works it out from each file, and raises an error if the file leaves it in doubt.
    header : bool, default=None
        Whether the first row names the columns.
    decimal : "." or ",", default=None
        The decimal mark.
    day_first : bool, default=None
        Whether 01/02/2024 is the first of February.
    encoding : str, default="utf-8"
        The character encoding of text files.
    quotes : bool, default=None
        Whether a double quote at the start of a cell opens a quoted cell. With None it does, but
        a quoted cell that swallows lines which all look like rows is an error.
    zero_based : bool, default=None
        Whether a LIBSVM file's first column has the index 0 and not 1. With None, a fit takes 0 if
        any file has that index, and a fitted model reads new files as it read its own.
    float16 : bool, default=False
        Whether to store values in two bytes each. The fit's gap is then for the rounded data.
    client : dask.distributed.Client or str, default=None
        A Dask client, or its scheduler's address, whose workers are to parse and keep the data. A
        Dask table takes the current client by itself.

    Raises
    ------
    InputError
        If `source` is of another type, or an option is out of range or conflicts with another.
        Faults in the data itself are raised later, when it is read.

    Examples
    --------
    >>> import pandas, snugfit
    >>> orders = [(10115, "no"), (80331, "yes"), (80331, "yes"), (80331, "no")] * 25
    >>> pandas.DataFrame(orders, columns=["zip", "late"]).to_csv("orders.csv", index=False)
    >>> data = snugfit.Dataset("orders.csv", target="late", categorical="zip")
    >>> snugfit.LogisticRegression().fit(data).predict({"zip": 80331}).tolist()
    ['yes']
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
        """Divide the rows into some to train on and some to hold out, without copying them.

        The held-out rows are the latest if the `Dataset` has a `time`, whole groups if it has a
        `group`, and otherwise random. They are the same rows every time.

        Parameters
        ----------
        held_out : float
            About what share of the rows to hold out, above 0 and below 1.

        Returns
        -------
        training : Dataset
            The rows to train on.
        validation : Dataset
            The rows that are held out.

        Raises
        ------
        InputError
            If the share is out of range, or if this `Dataset` is itself one side of a split.

        Examples
        --------
        >>> import pandas, snugfit
        >>> frame = pandas.DataFrame({"x": [0, 1, 2, 3] * 250, "y": [1, 3, 5, 7] * 250})
        >>> training, validation = snugfit.Dataset(frame, target="y").split(0.2)
        >>> model = snugfit.Ridge().fit(training)
        >>> model.report_.rows + model.evaluate(validation)["rows"]
        1000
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
    """Whether `data` yields a table's rows in batches. Mere iterables are not counted."""
    marks = ("__arrow_c_stream__", "fetch_record_batch", "to_arrow_reader", "collect_batches",
             "to_batches", "with_format")  # fmt: skip
    is_series = hasattr(type(data), "dtype") and hasattr(type(data), "shape")
    has_mark = any(hasattr(type(data), mark) for mark in marks)
    return not (is_frame(data) or is_series) and (has_mark or callable(data))


def is_read_once(data: Dataset) -> bool:
    source = data.source
    is_cursor = hasattr(source, "read_next_batch") or hasattr(source, "executemany")
    return is_cursor or isinstance(source, Iterator)


def start_reading(data: Dataset) -> None:
    """Refuse a second reading of a stream, whose remainder would pass for the whole."""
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
    is_many = isinstance(given, Iterable) and not isinstance(given, str)
    return list(map(str, given)) if is_many else [str(given)]  # type: ignore[arg-type]


def stated_options(data: Dataset) -> dict[str, Any]:
    """The options for reading that differ from their defaults."""
    options = (f for f in dataclasses.fields(data) if f.kw_only and f.init and f.name != "client")
    return {f.name: getattr(data, f.name) for f in options if getattr(data, f.name) != f.default}


def files_of(data: Dataset) -> list[InputFile]:
    return find_files(data.source, data._found) if isinstance(data.source, list) else []


def with_files(data: Dataset, files: list[InputFile]) -> Dataset:
    """A copy of `data` that has the same options, and reads only these files."""
    (data := copy.copy(data)).source = [key := object()]
    data._found = {key: files}
    return data


def forget_urls(data: object) -> None:
    """Drop what was learned from servers about `data`, so that the next job asks again."""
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
