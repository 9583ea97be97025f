"""Arguments that several commands share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

Command = TypeVar("Command", bound=Callable[..., None])
Group = dict[str, tuple[Any, Any]]  # a parameter of `Dataset`: its option and its default

Data = Annotated[
    list[str],
    Argument(
        metavar="DATA...",
        help="The data: files, globs or folders of CSV, Parquet, Arrow or LIBSVM, a store "
        "that `convert` wrote, or - for standard input.",
    ),
]
ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A model's file, as `train` writes it.")]
MemoryLimit = Annotated[
    str,
    Option(
        metavar="SIZE",
        help="The most memory that the process may hold: a size such as 2GB or 512MiB, "
        "+500MB for that much more than it holds now, or auto to choose from the free "
        "memory.",
    ),
]
Threads = Annotated[
    int | None, Option(metavar="N", help="The number of threads to use.", show_default="all cores")
]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]


def option(panel: str, kind: Any, default: Any, *flags: str, **details: Any) -> tuple[Any, Any]:
    return Annotated[
        kind, Option(*flags, rich_help_panel=panel, show_default=False, **details)
    ], default


def _column(kind: Any, default: Any, *flags: str, **details: Any) -> tuple[Any, Any]:
    return option(
        "Columns (names, positions from 0, ranges such as 1-13, or lists)",
        kind,
        default,
        *flags,
        **details,
    )


def _columns(help: str) -> tuple[Any, Any]:
    return _column(list[str] | None, None, metavar="COLUMNS", help=help)


def _file(kind: Any, default: Any, *flags: str, **details: Any) -> tuple[Any, Any]:
    return option(
        "How the files are written (worked out where it is clear)", kind, default, *flags, **details
    )


READING: Group = {
    "missing": _file(
        list[str] | None,
        None,
        metavar="TEXT",
        help="Read this text as a missing value, besides the usual spellings such as NA. "
        "Repeat the option for each text.",
    ),
    "not_missing": _file(
        list[str] | None,
        None,
        metavar="TEXT",
        help="Read this text as a real value, though it usually means a missing one, as NA does.",
    ),
    "separator": _file(
        str | None, None, metavar="CHAR", help='The character between the cells of a row, or "tab".'
    ),
    "header": _file(
        bool | None,
        None,
        "--header/--no-header",
        help="Whether the first line holds the names of the columns.",
    ),
    "decimal": _file(
        str | None, None, metavar=".|,", help="The decimal mark in numbers: a point or a comma."
    ),
    "day_first": _file(
        bool | None,
        None,
        "--day-first/--month-first",
        help="Whether a date such as 01/02/2024 starts with the day or with the month.",
    ),
    "encoding": _file(
        str,
        "utf-8",
        metavar="NAME",
        help="The character encoding of text files, such as latin-1. Default: UTF-8.",
    ),
    "quotes": _file(
        bool | None,
        None,
        "--quotes/--no-quotes",
        help="Whether double quotes enclose cells, or are ordinary characters.",
    ),
    "zero_based": _file(
        bool | None,
        None,
        "--zero-based/--one-based",
        help="Whether a LIBSVM file numbers its features from 0 or from 1.",
    ),
}
LABELS: Group = {
    "target": _column(
        str | None, None, metavar="COLUMN", help="The column to predict, which holds the labels."
    ),
    "weight": _column(
        str | None, None, metavar="COLUMN", help="The column that says how much each row counts."
    ),
    "skip_unlabelled": _column(
        bool, False, "--skip-unlabelled", help="Leave out the rows whose label is missing."
    ),
}
ENCODING: Group = {
    "offset": _column(
        str | None,
        None,
        metavar="COLUMN",
        help="A column that is added as it is to each row's score, with no fitted weight.",
    ),
    "exposure": _column(
        str | None,
        None,
        metavar="COLUMN",
        help="A column that multiplies each row's predicted mean, such as the time observed.",
    ),
    "time": _column(
        str | None,
        None,
        metavar="COLUMN",
        help="A column of times. Validation then holds out the latest rows.",
    ),
    "group": _column(
        str | None,
        None,
        metavar="COLUMN",
        help="A column of groups, such as customers. Validation holds out whole groups.",
    ),
    "categorical": _columns("Read these columns as categories."),
    "numeric": _columns("Read these columns as numbers."),
    "text": _columns("Read these columns as free text, made of words."),
    "date": _columns("Read these columns as dates."),
    "bin": _columns("Give these columns of skewed counts a feature for each order of magnitude."),
    "ignore": _columns("Leave these columns out of the model."),
    "cross": _column(
        list[str] | None,
        None,
        metavar="A:B",
        help="Add a category for each combination of the values of columns A and B.",
    ),
    "curve": _columns(
        "Fit a curve, and not a straight line, to these columns of numbers or dates."
    ),
    "pair": _column(
        list[str] | None,
        None,
        metavar="A:B",
        help="Add features that let the effect of column A depend on column B.",
    ),
    "ngrams": _column(
        int,
        1,
        metavar="N",
        help="In text columns, make features of runs of up to N words. Default: 1.",
    ),
    "char_ngrams": _column(
        int | None,
        None,
        metavar="N",
        help="In text columns, also make features of runs of N characters.",
    ),
    "tfidf": _column(
        bool,
        False,
        "--tfidf",
        help="Weigh the features of text columns by TF-IDF, so that common words count less.",
    ),
    "max_levels": _column(
        int | None,
        None,
        metavar="N",
        help="Hash a categorical column that has more than N distinct values. Default: 10000.",
    ),
    "keep_case": _column(
        bool,
        False,
        "--keep-case",
        help="Treat categories that differ only in letter case as different.",
    ),
    "float16": _column(
        bool,
        False,
        "--float16",
        help="Round the parsed values to half precision, so that they take less room.",
    ),
}


def with_options(*groups: Group) -> Callable[[Command], Command]:
    """Show Typer these options in place of a command's `**options`."""

    def decorate(command: Command) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        added = [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, annotation=kind, default=default
            )
            for group in groups
            for name, (kind, default) in group.items()
        ]
        command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in [*own, *added]}
        return command

    return decorate
