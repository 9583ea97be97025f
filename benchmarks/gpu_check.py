"""Run each GPU path of the project in a process of its own, and write a report.

It needs a checkout and no network. This file imports only the standard library, so that a missing
package fails the parts that need it, and no others.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
SECONDS = 520
_SECONDS_TO_REPORT = 4  # for a part that is interrupted, before it is killed
_PYTEST = "-m pytest -p no:cacheprovider --color=no --verbose -rs --tb=short --durations=3"
_MACHINE = """
import importlib.metadata, os, platform, torch
print(f"Python {platform.python_version()}, {len(os.sched_getaffinity(0))} cores")
for each in importlib.metadata.distributions():
    if each.name.lower() in ("dask", "jax", "numba", "numpy", "torch", "transformers", "triton"):
        print(each.name, each.version)
if os.environ["TRITON_INTERPRET"] == "0":
    print(torch.cuda.get_device_properties(0))
"""


class Part(NamedTuple):
    """Arguments for Python: those that both kinds of run have, and then each one's own."""

    command: str
    on_a_gpu: str = ""
    in_rehearsal: str = ""
    is_timed: bool = False  # and so has the machine to itself


PARTS = {
    "linear-tests": Part(
        f"{_PYTEST} tests/linear/test_gpu.py tests/linear/test_gpu_kernels.py",
        "--numprocesses 4 -k 'not compiles'",
        "-k 'formulas_are and hinge'",
    ),
    "dask-tests": Part(f"{_PYTEST} tests/linear/test_cluster.py -k gpus", "", "--collect-only"),
    "network-tests": Part(
        f"{_PYTEST} tests/nn/test_on_a_gpu.py tests/nn/test_prefetch.py", "", "-k 'tagger-whole'"
    ),
    "planner-tests": Part(
        f"{_PYTEST} tests/nn/accelerator_cases.py", "--numprocesses 3", "-k 'parent_sees'"
    ),
    "jax-tests": Part(f"{_PYTEST} tests/test_jax.py", "", "-k 'sum_is_added'"),
    "linear-speed": Part(
        "-m benchmarks.gpu", "--scale 0.1 --seconds 3", "--rehearse", is_timed=True
    ),
    "network-speed": Part(
        "-m benchmarks.gpu_networks", "distilgpt2 ResNet-50", "--rehearse", is_timed=True
    ),
    "threads": Part("-m benchmarks threads --repeats 1", "", "--rows 3000", is_timed=True),
}


class Outcome(NamedTuple):
    name: str
    verdict: str
    seconds: float
    output: str


def run(name: str, arguments: list[str], env: dict[str, str], seconds: float) -> Outcome:
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        command = [sys.executable, *arguments]
        child = subprocess.Popen(command, env=env, cwd=ROOT, start_new_session=True, **streams)
        try:
            status = child.wait(max(0, seconds - _SECONDS_TO_REPORT))
            verdict = f"failed with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            verdict = "ran out of time"
            child.send_signal(signal.SIGINT)  # for a traceback, and pytest's summary so far
            with suppress(subprocess.TimeoutExpired):
                child.wait(_SECONDS_TO_REPORT)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        output.seek(0)
        return Outcome(name, verdict, time.monotonic() - start, output.read())


def summary(outcomes: list[Outcome]) -> str:
    rows = (f"| {each.name} | {each.verdict} | {each.seconds:.0f} |" for each in outcomes)
    return "\n".join(["| Part | Outcome | Seconds |", "|---|---|---|", *rows])


def report(title: str, outcomes: list[Outcome]) -> str:
    sections = [f"# {title}", summary(outcomes)]
    for each in outcomes:
        sections += [f"## {each.name}", "\n".join(f"    {x}" for x in each.output.splitlines())]
    return "\n\n".join(sections) + "\n"


def check(options: argparse.Namespace, packages: str) -> list[Outcome]:
    deadline, outcomes, rehearses = time.monotonic() + options.seconds, [], options.rehearse
    paths = filter(None, [f"{ROOT / 'src'}", f"{ROOT}", packages, os.environ.get("PYTHONPATH")])
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        # Neither may fall back to the CPU, and pass there.
        "TRITON_INTERPRET": str(int(rehearses)),
        "JAX_PLATFORMS": "cpu" if rehearses else "cuda",
    }
    if rehearses:
        env["CUDA_VISIBLE_DEVICES"] = ""

    def run_together(commands: dict[str, list[str]], share: float = 1) -> bool:
        seconds = share * (deadline - time.monotonic())
        print(f"Running {', '.join(commands)}, for up to {seconds:.0f} s.", flush=True)
        with ThreadPoolExecutor(len(commands)) as pool:
            outcomes.extend(pool.map(lambda each: run(*each, env, seconds), commands.items()))
        title = "GPU check, rehearsed on the CPU" if rehearses else "GPU check"
        options.out.write_text(report(title, outcomes))
        return outcomes[-1].verdict == "passed"

    def arguments(part: Part) -> list[str]:
        return shlex.split(f"{part.command} {part.in_rehearsal if rehearses else part.on_a_gpu}")

    if options.wheels:
        install = ["-m", "pip", "install", "--no-index", "--no-deps", "--target", packages]
        run_together({"wheels": [*install, *map(str, options.wheels.resolve().glob("*.whl"))]})
    if not run_together({"machine": ["-c", _MACHINE]}):
        print("PyTorch is missing, or finds no GPU. Without a GPU, use --rehearse.")
        return outcomes
    names = [name for name in PARTS if name in (options.parts or PARTS)]
    untimed = [name for name in names if not PARTS[name].is_timed]
    left = len(names)
    for stage in filter(None, [untimed, *([name] for name in names if name not in untimed)]):
        run_together({name: arguments(PARTS[name]) for name in stage}, len(stage) / left)
        left -= len(stage)
    return outcomes


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at tiny sizes")
    parser.add_argument("--wheels", type=Path, metavar="DIR", help="of packages that are missing")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check.md"), metavar="FILE")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for all the parts")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part named {unknown.pop()}. Choose from {', '.join(PARTS)}")
    if options.wheels and not any(options.wheels.glob("*.whl")):
        parser.error(f"{options.wheels} holds no .whl files")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as packages:
        outcomes = check(options, packages)
    print(f"\n{summary(outcomes)}\n\nThe report is {options.out}.")
    return int(any(each.verdict != "passed" for each in outcomes))


if __name__ == "__main__":
    sys.exit(main())
