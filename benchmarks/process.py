"""Running a command in a fresh process, and measuring it from outside."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

RELEASE = "903b45e"

# A child's peak RSS starts at its parent's size, so a small process stands in between.
_LAUNCHER = """
import json, os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
seconds = time.perf_counter() - start
peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
figures = [os.waitstatus_to_exitcode(status), seconds, peak, usage.ru_inblock * 512]
with open(sys.argv[1], "w") as file:
    json.dump([*figures, usage.ru_utime + usage.ru_stime], file)
"""
# Windows keeps the peak only while a process lives, and Python in a venv starts a second one.
_WINDOWS_LAUNCHER = """
import contextlib, json, sys, time, psutil
start, peak, cpu_seconds = time.perf_counter(), 0, 0
child = psutil.Popen(sys.argv[2:])
while child.poll() is None:
    with contextlib.suppress(psutil.Error):
        for each in (child, *child.children()):
            peak = max(peak, each.memory_info().peak_wset)
            cpu_seconds = max(cpu_seconds, sum(each.cpu_times()[:2]))
    time.sleep(0.01)
with open(sys.argv[1], "w") as file:
    json.dump([child.returncode, time.perf_counter() - start, peak, 0, cpu_seconds], file)
"""


@dataclass
class Run:
    status: int
    seconds: float
    peak: int
    bytes_from_disk: int
    stdout: str
    stderr: str
    cpu_seconds: float = 0.0

    def checked(self) -> "Run":
        if self.status:
            raise RuntimeError(f"The command ended with status {self.status}:\n{self.stderr}")
        return self


def run(*command: object, env: dict[str, object] | None = None) -> Run:
    launcher = ["-c", _WINDOWS_LAUNCHER] if sys.platform == "win32" else ["-S", "-c", _LAUNCHER]
    with tempfile.TemporaryDirectory() as folder:
        figures = Path(folder) / "figures.json"
        ended = subprocess.run(
            [sys.executable, *launcher, figures, *map(str, command)],
            env=os.environ | {name: str(value) for name, value in (env or {}).items()},
            cwd=Path(__file__).parents[1],
            capture_output=True,
            encoding="utf-8",
            check=True,
        )
        *measured, cpu_seconds = json.loads(figures.read_text())
        return Run(*measured, ended.stdout, ended.stderr, cpu_seconds)


def source_of(commit: str, folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", commit, "src"], check=True, capture_output=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "src"


def snugfit(*arguments: object, env: dict[str, object] | None = None) -> Run:
    return run(sys.executable, "-m", "snugfit", *arguments, env=env)
