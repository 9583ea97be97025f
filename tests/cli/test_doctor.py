import json
import os
import platform
import re
import sys
import tomllib
from pathlib import Path

import numpy as np
import psutil
import pytest

import snugfit
from benchmarks import process
from snugfit.cli import doctor
from snugfit.execution.gpu import libraries
from snugfit.memory import system
from tests.helpers import command
from tests.platforms import linux_only

GOOD = {"peak": 90, "limit": 100, "difference": 1e-7, "tolerance": 1e-3}


def _outcomes(ran):
    checks = json.loads(ran.stdout)["checks"]
    return {(x["name"], x["device"]): (x["outcome"], x["reason"]) for x in checks}


def test_it_reports_the_versions_the_memory_and_the_cache(tmp_path, cache_folder):
    (tmp_path / "rows.svm").write_text("1 1:1\n0 1:2\n")
    snugfit.Ridge().fit(snugfit.Dataset(tmp_path / "rows.svm"))
    facts = json.loads(command("doctor", "--json").checked().stdout)
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    needed = {re.match(r"[\w-]+", x)[0] for x in project["project"]["dependencies"] if ";" not in x}
    assert needed <= facts["versions"]["required"].keys()
    assert facts["versions"]["required"]["numpy"] == np.__version__
    assert facts["memory"]["physical"] == psutil.virtual_memory().total
    assert facts["memory"]["held"] < facts["memory"]["auto"]
    assert facts["cache"]["folder"] == str(cache_folder)
    assert facts["cache"]["size"] == sum(x.stat().st_size for x in cache_folder.rglob("*.store"))
    text = command("doctor").checked().stdout
    assert platform.python_version() in text
    assert f"numpy={np.__version__}" in text


@linux_only
def test_it_names_the_cgroup_that_sets_the_automatic_limit(tmp_path, monkeypatch):
    files = {"cgroup": "0::/", "memory.max": 3 * 10**9, "memory.current": 2 * 10**9}
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(system, "PROCESS_FOLDER", tmp_path)
    monkeypatch.setattr(system, "CGROUP_FOLDER", tmp_path)
    memory = json.loads(command("doctor", "--json").stdout)["memory"]
    assert memory["auto"] - memory["held"] == pytest.approx(0.7e9)
    assert "3000MB, with 1000MB free" in command("doctor").stdout


@pytest.mark.slow
def test_it_counts_the_kernels_that_are_compiled(tmp_path):
    def compiled():
        ran = process.snugfit("doctor", "--json", env=env).checked()
        return json.loads(ran.stdout)["kernels"]["compiled"]

    env = {"NUMBA_CACHE_DIR": tmp_path}
    assert compiled() == 0
    script = "from snugfit.data.runs import load_run_kernels; load_run_kernels()"
    process.run(sys.executable, "-c", script, env=env).checked()
    assert compiled() == len(list(tmp_path.rglob("*.nbi"))) > 0


def test_a_broken_library_or_setting_is_a_finding(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('libtorch is damaged')")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    monkeypatch.setenv("SNUGFIT_CACHE_SIZE", "plenty")
    monkeypatch.setattr(libraries, "has_driver", lambda: True)
    text = command("doctor").checked().stdout
    assert "ImportError: libtorch is damaged" in text
    assert "SNUGFIT_CACHE_SIZE is 'plenty'" in text
    assert doctor._outcome("plan", "cpu") == {
        "outcome": "failed",
        "reason": "ImportError: libtorch is damaged",
    }


@pytest.mark.parametrize(
    ("fault", "words"), [({"peak": 101}, "OVER"), ({"difference": float("nan")}, "DIFFERS")]
)
def test_a_check_fails_over_the_limit_or_with_another_answer(monkeypatch, fault, words):
    def run(name, device=None, **_):
        gpus = [("cuda:0", "A"), ("cuda:1", "A"), ("mps", "B")]
        if name == "gpus":
            return [{"device": device, "name": model, "memory": 0} for device, model in gpus]
        return GOOD | fault if (name, device) == ("plan", "cuda:0") else GOOD

    monkeypatch.setattr(doctor, "_in_a_fresh_process", run)
    outcomes = _outcomes(ran := command("doctor", "--check", "--json"))
    assert ran.status == 1
    assert {device: found[0] for (name, device), found in outcomes.items() if name == "plan"} == {
        "cpu": "passed",
        "cuda:0": "failed",
        "mps": "skipped",
    }
    assert words in outcomes["plan", "cuda:0"][1]


def test_a_check_fails_where_the_cache_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SNUGFIT_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(doctor, "find_spec", lambda _: None)
    ran = command("doctor", "--check")
    assert ran.status == 1
    assert "CANNOT BE WRITTEN" in " ".join(ran.stdout.split())
    assert re.search("fit on cpu +failed: ", ran.stdout)
    assert re.search("plan on cpu +skipped: PyTorch is not installed", ran.stdout)


@pytest.mark.thorough  # the manual's page on installing runs the same command
def test_the_checks_pass_on_the_cpu_and_leave_nothing_behind(cache_folder):
    outcomes = _outcomes(process.snugfit("doctor", "--check", "--json").checked())
    assert outcomes["fit", "cpu"][0] == outcomes["plan", "cpu"][0] == "passed"
    assert not list(cache_folder.iterdir())
