"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Data = Annotated[
    list[str],
    Argument(
        metavar="DATA...",
        help="LIBSVM files (plain, .gz, .bz2, .zst), globs or folders, or one store.",
    ),
]
ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A file that `train` wrote.")]
MemoryLimit = Annotated[
    str,
    Option(metavar="SIZE", help="Ceiling on the process's memory: 2GB, 512MiB, +500MB or auto."),
]
Threads = Annotated[int | None, Option(metavar="N", help="Threads.", show_default="all cores")]
ZeroBased = Annotated[
    bool | None,
    Option(
        "--zero-based/--one-based",
        help="Whether LIBSVM index 0 or 1 is the first column.",
        show_default="0 if the training data has it",
    ),
]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
