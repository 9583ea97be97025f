import shlex
import time
import zipfile

import psutil
import pytest

from benchmarks import gpu_check
from benchmarks.gpu_check import Part
from tests.helpers import thorough
from tests.platforms import linux_only

pytestmark = pytest.mark.slow


def _check(tmp_path, *arguments):
    status = gpu_check.main(["--out", str(tmp_path / "report.md"), *map(str, arguments)])
    return status, (tmp_path / "report.md").read_text()


def _program(code, **facts):
    return Part(f"-c {shlex.quote(code)}", **facts)


@pytest.mark.parametrize(
    "part", [x if x == "linear-tests" else thorough(x) for x in gpu_check.PARTS]
)
@linux_only
def test_a_part_passes_its_rehearsal(tmp_path, monkeypatch, part):
    monkeypatch.setattr(gpu_check, "_MACHINE", "")
    status, report = _check(tmp_path, "--rehearse", part)
    assert status == 0, report
    assert f"| {part} | passed |" in report
    assert "skipped" not in report


@linux_only
def test_it_carries_on_after_a_failure_a_crash_and_a_hang(tmp_path, monkeypatch):
    hang = "import os, time; os.fork() or print('child', os.getpid()); time.sleep(600)"
    parts = {
        "fails": _program("1 / 0"),
        "crashes": _program("import os; os.abort()"),
        "hangs": _program(hang, is_timed=True),
        "measures": _program("import from_a_wheel; print(from_a_wheel.FIGURE)", is_timed=True),
        "unwanted": _program("pass"),
    }
    with zipfile.ZipFile(tmp_path / "from_a_wheel-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("from_a_wheel.py", "FIGURE = 6 * 7")
        wheel.writestr("from_a_wheel-1.dist-info/METADATA", "Name: from_a_wheel\nVersion: 1\n")
        wheel.writestr("from_a_wheel-1.dist-info/WHEEL", "Wheel-Version: 1.0\n")
        wheel.writestr("from_a_wheel-1.dist-info/RECORD", "")
    monkeypatch.setattr(gpu_check, "PARTS", parts)
    monkeypatch.setattr(gpu_check, "_MACHINE", "")
    status, report = _check(tmp_path, "--seconds", 30, "--wheels", tmp_path, *list(parts)[:-1])
    assert status == 1
    for words in ("fails | failed", "ZeroDivisionError", "crashes | failed", "hangs | ran out"):
        assert words in report
    assert report.endswith("## measures\n\n    42\n")
    assert "unwanted" not in report
    orphan = int(report.split("    child ")[1].split()[0])
    time.sleep(0.1)
    assert not psutil.pid_exists(orphan) or psutil.Process(orphan).status() == "zombie"


@linux_only
def test_without_a_gpu_nothing_passes(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, report = _check(tmp_path)
    assert status == 1
    assert "| passed" not in report
    assert "triton 3." in report
    assert "--rehearse" in capsys.readouterr().out
