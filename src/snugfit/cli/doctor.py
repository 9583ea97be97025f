"""`snugfit doctor`."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Annotated, Any

from typer import Exit, Option

from snugfit.cli import environment
from snugfit.cli.doctor_text import section_text
from snugfit.cli.environment import Facts
from snugfit.cli.options import Json
from snugfit.memory.limits import format_size as size
from snugfit.memory.spill import cache_folder
from snugfit.runtime.messages import say

_MOST_SECONDS = 600  # for one fresh process, which may have to compile
_NO_TORCH = "PyTorch is not installed. It comes with snugfit's torch extra"


class _ChildError(Exception):
    """A fresh process has failed. The message is its last words."""


def doctor(
    check: Annotated[
        bool,
        Option(
            "--check", help="Also test a small fit and a network's training step on each device."
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Show what a bug report needs: versions, memory, threads, the cache and the devices."""
    sections: dict[str, Callable[[], Facts]] = {
        "versions": environment.versions,
        "memory": environment.memory,
        "threads": environment.threads,
        "cache": environment.cache,
        "kernels": environment.kernels,
        "devices": lambda: _devices(is_thorough=check),
        "variables": environment.variables,
    }
    facts: Facts = {name: _or_its_error(find) for name, find in sections.items()}
    if not as_json:
        print(*(section_text(*each) for each in facts.items()), sep="\n", flush=True)
    if check:
        facts["checks"] = list(_checks(facts["devices"]))
    if as_json:
        print(json.dumps(facts))
    elif check:
        print(section_text("checks", facts["checks"]))
    if any(each["outcome"] == "failed" for each in facts.get("checks", ())):
        raise Exit(1)


def _or_its_error(find: Callable[[], Facts]) -> Facts:
    try:
        return find()
    except Exception as error:  # which is what the report is for
        return {"error": _described(error)}


def _described(error: Exception) -> str:
    return str(error) if isinstance(error, _ChildError) else f"{type(error).__name__}: {error}"


def _in_a_fresh_process(*arguments: str, **variables: str) -> Any:
    """The result of a function in checks.py."""
    command = [sys.executable, "-P", "-m", "snugfit.cli.checks", *arguments]
    env = os.environ | variables | {"PYTHONIOENCODING": "utf-8"}
    ran = subprocess.run(command, capture_output=True, env=env, timeout=_MOST_SECONDS)
    if ran.returncode:
        said = ran.stderr.decode(errors="replace").rpartition("Traceback (most recent call last):")
        words = " ".join(line for line in said[2].splitlines() if line[:1].strip())
        raise _ChildError(words or f"the process ended with status {ran.returncode}")
    return json.loads(ran.stdout.splitlines()[-1])


def _devices(*, is_thorough: bool) -> Facts:
    """Importing PyTorch takes seconds, so a quick look does that only if a GPU is likely."""
    from snugfit.execution.gpu.libraries import has_driver

    is_likely = has_driver() or sys.platform == "darwin"
    if not (is_likely or (is_thorough and find_spec("torch"))):
        return {"gpus": [], "why_none": "no driver for an NVIDIA or AMD GPU is installed"}
    if not find_spec("torch"):
        return {"gpus": [], "why_none": _NO_TORCH}
    found = _in_a_fresh_process("gpus")
    return {"gpus": found, "why_none": None if found else "PyTorch finds no GPU"}


def _checks(devices: Facts) -> Iterator[Facts]:
    """On the CPU, and on the first GPU of each model."""
    first_of_each = {gpu["name"]: gpu["device"] for gpu in reversed(devices.get("gpus", []))}
    for device in ["cpu", *(sorted(first_of_each.values()) or ["gpu"])]:
        for name in ("fit", "plan"):
            found = {"name": name, "device": device}
            if reason := _obstacle(name, device, devices):
                yield found | {"outcome": "skipped", "reason": reason}
            else:
                say(f"Checking a {name} on {device}.")
                yield found | _outcome(name, device)


def _obstacle(name: str, device: str, devices: Facts) -> str | None:
    if device == "gpu":
        return devices.get("why_none") or f"no GPU could be looked for ({devices['error']})"
    if name == "plan" and not find_spec("torch"):
        return _NO_TORCH
    if device != "cpu" and not device.startswith("cuda"):
        return "snugfit does not use this kind of GPU"
    if name == "fit" and device != "cpu" and not find_spec("triton"):
        return "Triton is not installed. On Linux it comes with snugfit's gpu extra"
    return None


def _outcome(name: str, device: str) -> Facts:
    try:
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
            found = _in_a_fresh_process(name, device, SNUGFIT_CACHE_DIR=folder)
    except (_ChildError, OSError, subprocess.TimeoutExpired) as error:
        return {"outcome": "failed", "reason": _described(error)}
    holds, agrees = found["peak"] <= found["limit"], found["difference"] <= found["tolerance"]
    reason = (
        f"its peak was {size(found['peak'])}, {'within' if holds else 'OVER'} the limit of "
        f"{size(found['limit'])}, and it {'matches' if agrees else 'DIFFERS FROM'} "
        f"{'scikit-learn' if name == 'fit' else 'plain PyTorch'} "
        f"(difference {found['difference']:.0e})"
    )
    return {"outcome": "passed" if holds and agrees else "failed", "reason": reason} | found
