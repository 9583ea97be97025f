"""Running a command in a fresh process, and measuring it from outside."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

# A child's peak RSS starts at its parent's size, so a small process stands in between.
_LAUNCHER = """
import json, os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
seconds = time.perf_counter() - start
peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
with open(sys.argv[1], "w") as file:
    json.dump([os.waitstatus_to_exitcode(status), seconds, peak, usage.ru_inblock * 512], file)
"""


@dataclass
class Run:
    status: int
    seconds: float
    peak: int
    bytes_from_disk: int
    stdout: str
    stderr: str

    def checked(self) -> "Run":
        if self.status:
            raise RuntimeError(f"The command ended with status {self.status}:\n{self.stderr}")
        return self


def run(*command: object, env: dict[str, object] | None = None) -> Run:
    with tempfile.NamedTemporaryFile() as figures:
        ended = subprocess.run(
            [sys.executable, "-S", "-c", _LAUNCHER, figures.name, *map(str, command)],
            env=os.environ | {name: str(value) for name, value in (env or {}).items()},
            cwd=Path(__file__).parents[1],
            capture_output=True,
            text=True,
            check=True,
        )
        return Run(*json.load(figures), ended.stdout, ended.stderr)


def snugfit(*arguments: object, env: dict[str, object] | None = None) -> Run:
    return run(sys.executable, "-m", "snugfit", *arguments, env=env)
