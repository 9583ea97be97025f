"""The entry point: one message and an exit status for every way that a command can end."""

import gc
import os
import signal
import sys
from typing import Annotated

import typer

import snugfit
from snugfit.cli import commands, watch
from snugfit.cli.doctor import doctor
from snugfit.cli.estimate import estimate
from snugfit.cli.refresh import refresh
from snugfit.cli.streams import guard_streams
from snugfit.cli.train import train
from snugfit.errors import InputError, MemoryLimitError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    train,
    commands.predict,
    commands.evaluate,
    refresh,
    commands.export,
    commands.inspect,
    commands.convert,
    commands.cache,
    estimate,
    doctor,
):
    app.command()(command)
app.command(context_settings=watch.SETTINGS)(watch.watch)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"snugfit {snugfit.__version__}")
        raise typer.Exit


@app.callback()
def _snugfit(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Train models inside the memory you have."""


class _WithoutPandas:
    """PyArrow imports pandas wherever it can, which would cost a command 48MB for nothing."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def main() -> None:
    guard_streams()
    # Unwinding, unlike the default, removes files that are half written.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # Parquet's pages come from this pool whatever is set later, and mimalloc never returns them.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    on_dask = any(word.startswith("--scheduler") for word in sys.argv)
    if sys.argv[1:2] not in (["estimate"], ["watch"]) and not on_dask:  # others' code may need it
        sys.meta_path.insert(0, _WithoutPandas())
    try:
        run(sys.argv[1:])
    finally:
        if "triton" not in sys.modules:  # which would list each frozen object as a leak
            gc.freeze()  # spares the exit a slow search through Numba's many objects


def run(arguments: list[str]) -> None:
    """It ends by `SystemExit`."""
    try:
        try:
            return app(arguments, prog_name="snugfit")
        finally:
            sys.stdout.flush()  # at the exit, a failure would be a traceback
    except BrokenPipeError:
        sys.exit(1)  # the reader has what it wanted, as `head` does
    except (InputError, MemoryLimitError) as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: " * bool(error.filename) + f"{error.strerror or error}."
    print(f"error: {message}", file=sys.stderr)
    sys.exit(1)
