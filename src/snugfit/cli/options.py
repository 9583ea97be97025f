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
        help="Files, globs or folders of CSV, Parquet, Arrow or LIBSVM; a store; or - for stdin.",
    ),
]
ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A file that `train` wrote.")]
MemoryLimit = Annotated[
    str,
    Option(metavar="SIZE", help="Ceiling on the process's memory: 2GB, 512MiB, +500MB or auto."),
]
Threads = Annotated[int | None, Option(metavar="N", help="Threads.", show_default="all cores")]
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
        list[str] | None, None, metavar="TEXT", help="One more spelling of a missing value."
    ),
    "not_missing": _file(
        list[str] | None,
        None,
        metavar="TEXT",
        help="A usual spelling of one, such as NA, is a value.",
    ),
    "separator": _file(
        str | None, None, metavar="CHAR", help='Between cells: one character, or "tab".'
    ),
    "header": _file(bool | None, None, "--header/--no-header", help="Whether columns are named."),
    "decimal": _file(str | None, None, metavar=".|,", help="The decimal mark."),
    "day_first": _file(
        bool | None, None, "--day-first/--month-first", help="What 01/02/2024 means."
    ),
    "encoding": _file(str, "utf-8", metavar="NAME", help="Of the text, if it is not UTF-8."),
    "quotes": _file(
        bool | None, None, "--quotes/--no-quotes", help="Whether quotes enclose cells."
    ),
    "zero_based": _file(
        bool | None, None, "--zero-based/--one-based", help="LIBSVM's first index."
    ),
}
LABELS: Group = {
    "target": _column(str | None, None, metavar="COLUMN", help="The labels."),
    "weight": _column(str | None, None, metavar="COLUMN", help="Each row's weight."),
    "skip_unlabelled": _column(
        bool, False, "--skip-unlabelled", help="Leave out rows without one."
    ),
}
ENCODING: Group = {
    "offset": _column(str | None, None, metavar="COLUMN", help="A known term of the score."),
    "exposure": _column(str | None, None, metavar="COLUMN", help="A known factor of the mean."),
    "time": _column(str | None, None, metavar="COLUMN", help="Hold out the latest rows."),
    "group": _column(str | None, None, metavar="COLUMN", help="Hold out whole groups."),
    "categorical": _columns("Read as categories."),
    "numeric": _columns("Read as numbers."),
    "text": _columns("Read as free text."),
    "date": _columns("Read as dates."),
    "bin": _columns("Skewed counts: one-hot by order of magnitude."),
    "ignore": _columns("Leave out."),
    "cross": _column(list[str] | None, None, metavar="A:B", help="Add their combinations."),
    "curve": _columns("Numbers or dates that get a curve."),
    "pair": _column(list[str] | None, None, metavar="A:B", help="Add a surface for the two."),
    "ngrams": _column(int, 1, metavar="N", help="Runs of up to N words of a text."),
    "char_ngrams": _column(int | None, None, metavar="N", help="Also runs of N characters."),
    "tfidf": _column(bool, False, "--tfidf", help="Weigh a text's features by TF-IDF."),
    "max_levels": _column(
        int | None, None, metavar="N", help="Hash a column that has more levels. Default: 10000."
    ),
    "keep_case": _column(bool, False, "--keep-case", help="Tell categories apart by letter case."),
    "float16": _column(bool, False, "--float16", help="Store values rounded to half precision."),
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
