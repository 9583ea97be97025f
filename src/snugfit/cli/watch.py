"""`snugfit watch`."""

import runpy
import sys
import traceback
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from snugfit.errors import InputError

# Everything after the script is the script's.
SETTINGS = {"allow_interspersed_args": False}


def watch(
    script: Annotated[
        Path, Argument(metavar="SCRIPT", help="A Python file that trains with PyTorch.")
    ],
    arguments: Annotated[
        list[str] | None, Argument(metavar="[ARGS]...", help="The arguments to pass to the script.")
    ] = None,
    report: Annotated[
        Path, Option(metavar="HTML", help="Write the findings and charts to this HTML file.")
    ] = Path("snugfit-watch.html"),
    memory_limit: Annotated[
        str,
        Option(
            metavar="SIZE",
            help="A size, such as 2GB, to compare the process's memory with. The report shows "
            "it, and it is not enforced.",
        ),
    ] = "auto",
    device_memory_limit: Annotated[
        str,
        Option(
            metavar="SIZE",
            help="A size, such as 8GB, to compare the GPU's memory with. It is not enforced.",
        ),
    ] = "auto",
    tensorboard: Annotated[
        Path | None,
        Option(metavar="DIR", help="Also write time and memory to this folder, for TensorBoard."),
    ] = None,
    ranges: Annotated[
        bool,
        Option(
            "--ranges",
            help="Label each phase and block of a step in PyTorch's profiler and in Nsight.",
        ),
    ] = False,
) -> None:
    """Run a training script, and show where its memory and time go."""
    if not script.is_file():
        raise InputError(f"There is no file {script}. Give the script that you run with python.")
    if report.resolve() == script.resolve():
        raise InputError(f"--report is the script {script} itself. Give the page its own file.")
    try:
        import snugfit.nn
    except ModuleNotFoundError:
        raise InputError("This needs PyTorch. Install it: pip install 'snugfit[torch]'") from None

    watched = snugfit.nn.watch(
        memory_limit=memory_limit,
        device_memory_limit=device_memory_limit,
        report=report,
        tensorboard=tensorboard and tensorboard.absolute(),
        ranges=ranges,
    )
    sys.argv, sys.path[0] = [str(script), *(arguments or [])], str(script.resolve().parent)
    failure = None
    try:
        with watched:
            try:
                runpy.run_path(str(script.absolute()), run_name="__main__")
            except Exception as error:
                traceback.print_exception(failure := error)
                raise
    except Exception as error:
        if error is not failure:
            raise
        raise Exit(1) from None
