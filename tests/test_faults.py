"""Each fault ends in the right result or in one message, and leaves nothing behind."""

import ctypes
import itertools
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import numba
import numpy as np
import pytest

import snugfit
from benchmarks import process
from snugfit.data.libsvm.parser import ParseFault
from snugfit.data.store import format as store_format
from snugfit.data.store import writer
from snugfit.runtime.job import Job, start_job
from snugfit.runtime.progress import PlainLines
from snugfit.runtime.timeline import Timeline
from tests.helpers import assert_same_matrix, command, labelled, read_all, write_libsvm
from tests.platforms import open_paths, posix_only

X, y = labelled("signs", sparse=True)


@pytest.fixture
def data(tmp_path, cache_folder):
    threads = set(threading.enumerate())
    yield write_libsvm(tmp_path / "data.svm", X, y)
    assert set(threading.enumerate()) <= threads
    assert not [*tmp_path.rglob("*.partial"), *cache_folder.rglob("*.partial")]
    assert not [path for path in open_paths() if {tmp_path, cache_folder} & set(path.parents)]


def _files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _the_one_message(ran):
    assert (ran.status, ran.stdout) == (1, "")
    (line,) = (line for line in ran.stderr.splitlines() if not line.startswith(("pass", "Going")))
    assert line.startswith("error: ")
    return line


@contextmanager
def _a_disk_that_takes(size):
    """The kernel writes so much of any file, and then fails, as it does on a full disk."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("during", ["convert", "cache", "checkpoint", "spill", "save"])
@posix_only
def test_a_disk_that_fills(data, tmp_path, cache_folder, cramp, force, during):
    out, place = tmp_path / "out", tmp_path / "out"
    arguments = ["convert" if during == "convert" else "train", data, "--out", out]
    if during == "checkpoint":
        arguments += ["--checkpoint", place := tmp_path / "saved", "--max-passes", 2]
    if during == "spill":
        cramp(3000, spill=True)
        force("dual")
    command(*arguments).checked()
    if during == "cache":
        snugfit.clear_cache()
    before = _files(tmp_path)
    with _a_disk_that_takes(200):
        ran = command(*arguments, *["--max-passes", 9] * (during == "checkpoint"))
    assert str(cache_folder if during in ("cache", "spill") else place) in _the_one_message(ran)
    assert _files(tmp_path) == before


def test_a_cache_folder_that_cannot_be_made(data, tmp_path, monkeypatch, cramp, force):
    snugfit.convert(snugfit.Dataset(data), out=(store := tmp_path / "store"))
    monkeypatch.setenv("SNUGFIT_CACHE_DIR", str(data / "cache"))  # not even by root
    assert "SNUGFIT_CACHE_DIR" in _the_one_message(command("train", data, "--out", tmp_path / "m"))
    command("train", store, "--out", tmp_path / "m").checked()
    cramp(3000, spill=True)
    force("dual")
    assert "SNUGFIT_CACHE_DIR" in _the_one_message(command("train", store, "--out", tmp_path / "m"))


def test_a_store_of_a_newer_version(data, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "VERSION", store_format.VERSION + 1)
    command("convert", data, "--out", store := tmp_path / "store")
    assert "Upgrade snugfit" in _the_one_message(command("train", store, "--out", tmp_path / "m"))


@pytest.mark.parametrize("change", ["text", "store", "store replaced"])
@posix_only
def test_a_source_that_changes_during_a_fit(data, tmp_path, monkeypatch, cramp, change):
    cramp(3000)  # so that each pass reads the file
    if change != "text":
        snugfit.convert(X, y, out=(data := tmp_path / "store"))
    model = snugfit.LogisticRegression(verbose=1, random_state=0)
    expected = model.fit(snugfit.Dataset(data)).coef_

    def spoil(*_):
        if change == "store replaced":
            data.unlink()
        data.write_bytes(b"\0" * 20_000)

    monkeypatch.setattr(PlainLines, "passed", spoil)
    if change == "store":
        with pytest.raises(snugfit.InputError, match="is damaged"):
            model.fit(snugfit.Dataset(data))
    else:
        np.testing.assert_array_equal(model.fit(snugfit.Dataset(data)).coef_, expected)


@pytest.mark.slow
@posix_only
def test_two_processes_convert_one_file_at_once(data, tmp_path, monkeypatch):
    """The other starts and ends while this one is in the middle of writing."""
    store, append, others = tmp_path / "store", writer.StoreWriter.append, []

    def interrupted(*arguments):
        append(*arguments)
        script = "import sys, snugfit as s; data = s.Dataset(sys.argv[1]); "
        script += "s.inspect(data)" if others else "s.convert(data, out=sys.argv[2])"
        others.append(subprocess.run([sys.executable, "-c", script, data, store], check=True))

    monkeypatch.setattr(writer.StoreWriter, "append", interrupted)
    snugfit.convert(snugfit.Dataset(data), out=store)
    assert_same_matrix(read_all(snugfit.Dataset(data))[0], X)  # through the cache
    assert_same_matrix(read_all(snugfit.Dataset(store))[0], X)
    assert len(others) == 2


@pytest.mark.slow
@pytest.mark.parametrize("route", ["dual", "chosen"])
def test_ctrl_c_at_any_point_of_a_command(data, tmp_path, monkeypatch, cramp, force, route):
    """At points spread over reading a table, the passes, checkpoints, scoring and the page."""
    np.savetxt(table := tmp_path / "t.csv", np.column_stack([y, X.toarray()[:, :3]]), "%g", ",")
    cramp(20_000, spill=True)
    force(route)
    out = tmp_path / "m"
    arguments = ["train", table, "--target", 0, "--out", out, "--validation", 0.2, "--tol", 0.01]
    arguments += ["--checkpoint", tmp_path / "saved", "--report", tmp_path / "r.html"]
    calls, chosen = itertools.count(), None

    def interrupting(own):
        def call(*given):
            if threading.current_thread() is threading.main_thread() and next(calls) == chosen:
                signal.raise_signal(signal.SIGINT)
            return own(*given)

        return call

    monkeypatch.setattr(Job, "advance", interrupting(Job.advance))
    monkeypatch.setattr(Timeline, "phase", interrupting(Timeline.phase))
    command(*arguments).checked()
    for chosen in np.linspace(0, next(calls) - 1, 12).astype(int):
        while True:
            snugfit.clear_cache()
            (tmp_path / "saved" / "fit.checkpoint").unlink(missing_ok=True)
            calls = itertools.count()
            ran = command(*arguments)
            if (made := next(calls)) > chosen:
                break
            chosen = made - 1  # the other threads took more of the windows in this run
        assert (ran.status, ran.stdout) == (130, "")
        assert snugfit.load(out).report_.converged


@posix_only
def test_ctrl_c_inside_a_kernel_stays_an_interrupt():
    send = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(("raise", ctypes.CDLL(None)))

    @numba.njit
    def interrupted(number):
        return send(number), ParseFault.NONE  # as the parser's does, this result runs Python code

    with pytest.raises(KeyboardInterrupt), start_job():
        interrupted(int(signal.SIGINT))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_a_signal_inside_a_finaliser_is_not_lost(data, tmp_path, name, status):
    script = f"""
import signal, time
from snugfit.__main__ import main
from snugfit.runtime.job import Job
signal.signal(signal.SIGINT, signal.default_int_handler)
class Doomed:
    def __del__(self):
        signal.raise_signal(signal.{name})
def loading_kernels(job, usual=Job.loading_kernels):
    Doomed()
    time.sleep(0.5)
    return usual(job)
Job.loading_kernels = loading_kernels
main()
"""
    ran = process.run(sys.executable, "-c", script, "train", data, "--out", tmp_path / "m")
    assert (ran.status, ran.stderr) == (status, "")
    assert not (tmp_path / "m").exists()


def test_ctrl_c_while_the_command_imports():
    script = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
def interrupt(event, details):
    if event == "import" and details[0] == "typer":
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(interrupt)
runpy.run_module("snugfit", run_name="__main__")
"""
    ran = process.run(sys.executable, "-c", script)
    assert (ran.status, ran.stderr) == (130, "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "columns.csv",
            lambda: (",".join(map(str, range(100_000))) + "\n") * 3,
            "100,000 columns, past the limit of 20,000",
        ),
        (
            "line.svm",
            lambda: "0 1:1\n1" + " 1:1" * 10**7,
            "line 2: .*16MiB|too small for a row of over",
        ),
        ("index.svm", lambda: "0 1:1\n1 99999999999:1\n", "line 2: .*limit of 2,147,483,647"),
        ("classes.svm", lambda: "".join(f"{n % 1500} 1:1\n" for n in range(9000)), "1,?000"),
    ],
    ids=["columns", "line", "index", "classes"],
)
def test_input_past_a_stated_limit_is_refused_within_the_memory_limit(
    tmp_path, name, text, message
):
    (path := tmp_path / name).write_text(text())
    target = ["--target", 0] * name.endswith("csv")
    ran = process.snugfit(
        "train", path, *target, "--memory-limit", "400MB", "--out", tmp_path / "m"
    )
    assert ran.status == 1
    assert re.search(message, ran.stderr)
    assert ran.peak <= 400 * 10**6


@pytest.mark.slow
def test_fifty_fits_do_not_grow_a_process(tmp_path):
    script = """
import snugfit, sys
from benchmarks import clicks
from snugfit.memory import meter
X, y = clicks.matrix(2000)
X, narrow = X[:, :100_000], X[:, X.getnnz(0).argsort()[-200:]].toarray()
data = snugfit.convert(X, y, out=sys.argv[1])
for count in (5, 25):
    for _ in range(count):
        snugfit.LogisticRegression(C=0.1).fit(data)
        snugfit.Lasso(0.01).fit(narrow, y).predict(narrow)
    meter.return_freed_memory()
    print(meter.resident())
"""
    ran = process.run(sys.executable, "-c", script, tmp_path / "store").checked()
    before, after = map(int, ran.stdout.split())
    assert after - before < 5 * 10**6  # one model's weights, kept each time, would be 20MB
