"""A fit survives the process around it: forks, lost streams, a sandbox and a read-only disk."""

import errno
import io
import json
import os
import re
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import ExitStack, contextmanager, redirect_stderr

import numpy as np
import pandas as pd
import pytest
from llvmlite.binding import ffi
from numba.core.compiler_lock import global_compiler_lock
from threadpoolctl import threadpool_info, threadpool_limits

import snugfit
from benchmarks import process
from snugfit.data import cache
from snugfit.data.source import Source
from snugfit.memory import budget, meter, pages, system
from snugfit.memory.limits import MB, parse_size
from snugfit.memory.memory_file import MemoryFile
from snugfit.runtime.blas import serial_blas
from snugfit.runtime.forks import settings_lock
from snugfit.runtime.job import start_job
from tests.platforms import linux_only, open_paths, posix_only

X = np.random.default_rng(0).normal(size=(300, 5))
y = X[:, 0] + X[:, 1] > 0


@pytest.fixture
def orders(tmp_path):
    pd.DataFrame({"size": X[:, 0], "late": 1 * y}).to_csv(path := tmp_path / "o.csv", index=False)
    return path


# Forks

forking = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:os.fork")


def _fit():
    assert snugfit.LogisticRegression().fit(X, y).report_.converged


def _status_in_a_child(work):
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@contextmanager
def _held_by_another_thread(held, seconds=None):
    entered, done = threading.Event(), threading.Event()

    def hold():
        with held:
            entered.set()
            done.wait(seconds)

    (thread := threading.Thread(target=hold)).start()
    try:
        assert entered.wait(20)
        yield
    finally:
        done.set()
        thread.join()


@contextmanager
def _loading_kernels():
    with start_job() as job, job.loading_kernels():
        yield


LOCKS = {
    "budgets": lambda: budget._accounts,
    "loading": _loading_kernels,
    "settings": lambda: settings_lock,
    "compiler": lambda: global_compiler_lock,
    "llvm": lambda: ffi.lib._lock,
    "cached property": lambda: getattr(Source.used_rows, "lock", threading.Lock()),
}


@forking
@pytest.mark.parametrize("name", LOCKS)
@posix_only
def test_a_child_inherits_no_held_lock(name):
    def work():
        _fit()
        with global_compiler_lock, ffi.lib._lock:  # as for a kernel that is not loaded yet
            pass

    _fit()
    with _held_by_another_thread(LOCKS[name](), seconds=0.3):
        assert _status_in_a_child(work) == 0


@forking
@posix_only
def test_a_child_inherits_neither_the_limit_nor_the_settings_of_a_job():
    @contextmanager
    def job_with_all_the_room():
        with start_job("+50MB") as job, job.budget.reserve(0, "a", most=10**12), serial_blas():
            yield

    def work():
        assert (threads(), sys.unraisablehook) == usual, (threads(), usual)
        _fit()
        assert threads() == usual[0]

    def threads():  # threadpoolctl lists the libraries in the order of a set
        found = {each["filepath"]: each["num_threads"] for each in threadpool_info()}
        return {path: n for path, n in found.items() if "/torch/" not in path}  # it sets its own

    _fit()
    with threadpool_limits(3, "openmp"):  # which is this thread's own setting
        usual = threads(), sys.unraisablehook
        with _held_by_another_thread(job_with_all_the_room()):
            assert _status_in_a_child(work) == 0


@forking
@posix_only
def test_a_job_that_forks_ends_in_the_child_too():
    _fit()
    with ExitStack() as stack:
        stack.enter_context(start_job())
        stack.enter_context(serial_blas())
        assert _status_in_a_child(lambda: (_fit(), stack.close())) == 0


@pytest.mark.slow
@linux_only
def test_children_forked_all_through_a_first_fit_can_fit(orders):
    script = """
import faulthandler, multiprocessing, sys, threading, time
from snugfit import Dataset, LogisticRegression
faulthandler.enable()
def fit():
    if multiprocessing.parent_process():
        faulthandler.dump_traceback_later(100, exit=True)
    LogisticRegression().fit(Dataset(sys.argv[1], target="late"))
def keep_fitting():
    while not done:
        fit()
done = False
(thread := threading.Thread(target=keep_fitting)).start()
try:
    for _ in range(12):
        time.sleep(0.013)
        (child := multiprocessing.get_context("fork").Process(target=fit, daemon=True)).start()
        child.join(120)
        assert child.exitcode == 0, child.exitcode
finally:
    done = True
"""
    process.run(sys.executable, "-c", script, orders).checked()


# Streams


def _python(redirection, *arguments):
    """With "|", the stream is a pipe that nobody reads any more."""
    reading, writing = os.pipe()
    os.close(reading)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    if broken := {"|": "stdout", "2|": "stderr"}.get(redirection):
        streams[broken], redirection = writing, ""
    command = ["sh", "-c", f'exec "$0" "$@" {redirection}', sys.executable, *map(str, arguments)]
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    with os.fdopen(writing, "wb"):
        return subprocess.run(command, text=True, timeout=240, env=buffered, **streams)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("redirection", "status", "error"),
    [
        ("2>/dev/full", 0, None),
        ("2|", 0, None),
        ("2>&-", 0, None),
        ("<&- >&- 2>&-", 0, None),
        (">/dev/full", 1, "error: standard output: No space left on device."),
        ("|", 1, None),
    ],
)
@linux_only
def test_train_saves_its_model_whatever_its_streams(orders, tmp_path, redirection, status, error):
    train = ["train", orders, "--target", "late", "--out", tmp_path / "m", "--json"]
    ran = _python(redirection, "-m", "snugfit", *train)
    assert ran.returncode == status
    assert snugfit.load(tmp_path / "m").report_.converged
    lines = (ran.stderr or "").splitlines()
    assert [each for each in lines if not each.startswith(("pass", "Compiling"))] == [error] * bool(
        error
    )
    if redirection.startswith("2"):
        assert json.loads(ran.stdout)["converged"]


@pytest.mark.slow
@linux_only
def test_predictions_that_cannot_be_written_are_an_error(orders, tmp_path):
    snugfit.Ridge().fit(snugfit.Dataset(orders, target="late")).save(tmp_path / "m")
    ran = _python(">/dev/full", "-m", "snugfit", "predict", tmp_path / "m", orders)
    assert ran.returncode == 1
    assert ran.stderr.endswith("error: standard output: No space left on device.\n")


@pytest.mark.slow
@linux_only
def test_a_verbose_fit_in_a_script_outlives_a_full_stderr():
    script = "import snugfit; print(snugfit.Ridge(verbose=1).fit([[0], [1]], [0, 1]).coef_.size)"
    ran = _python("2>/dev/full", "-c", script)
    assert (ran.returncode, ran.stdout) == (0, "1\n")


@pytest.mark.parametrize("is_none", [True, False])
def test_a_verbose_fit_outlives_a_closed_stderr(capsys, is_none):
    (closed := io.StringIO()).close()
    with redirect_stderr(None if is_none else closed):
        assert snugfit.LogisticRegression(verbose=1).fit(X, y).report_.converged
    assert capsys.readouterr().out == ""


# A sandbox such as gVisor


@linux_only
def test_a_fit_reports_a_peak_where_proc_has_none(tmp_path, monkeypatch):
    (tmp_path / "status").write_text("VmSize:\t9 kB\nVmRSS:\t9 kB\n")
    known = meter.peak()
    monkeypatch.setattr(system, "PROCESS_FOLDER", tmp_path)
    assert 0.9 * known <= snugfit.LogisticRegression().fit(X, y).report_.peak_memory < 100 * known


@linux_only
def test_a_container_with_only_a_limit_file_still_binds(tmp_path, monkeypatch):
    (tmp_path / "cgroup").write_text("0::/\n")
    (tmp_path / "memory.max").write_text("9000\n")
    monkeypatch.setattr(system, "PROCESS_FOLDER", tmp_path)
    monkeypatch.setattr(system, "CGROUP_FOLDER", tmp_path)
    monkeypatch.setattr(meter, "resident", lambda: 4000)
    assert meter.available() == 5000


@linux_only
def test_without_a_page_map_no_changed_page_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "page_table", lambda *_: None)
    np.zeros(10_000).tofile(tmp_path / "zeros")
    mapped, own = np.memmap(tmp_path / "zeros", float, "c"), np.ones(10_000)
    spans = [
        pages.AddressRange(each.ctypes.data, each.ctypes.data + each.nbytes)
        for each in (mapped, own)
    ]
    assert [pages.resident_bytes([each], 0) for each in spans] == [0, own.nbytes]
    mapped[:] = 1
    pages.drop_unchanged(spans[0])
    assert mapped.all()


# A read-only disk


@pytest.fixture
def no_cache(orders, monkeypatch):
    monkeypatch.setenv("SNUGFIT_CACHE_DIR", str(orders / "cache"))  # not even root can make it


def test_a_frame_needs_no_cache_folder(orders, request):
    frame = pd.read_csv(orders)
    model = snugfit.LogisticRegression(random_state=0)
    expected = model.fit(snugfit.Dataset(frame, target="late")).predict_proba(frame)
    request.getfixturevalue("no_cache")
    descriptors = len(open_paths())
    model.fit(snugfit.Dataset(frame, target="late"))
    np.testing.assert_array_equal(model.predict_proba(frame), expected)
    assert len(open_paths()) <= descriptors


def test_a_frame_too_large_for_memory_asks_for_a_cache_folder(orders, no_cache, monkeypatch):
    monkeypatch.setattr(cache, "MemoryFile", lambda _: MemoryFile(1000))
    with pytest.raises(snugfit.InputError, match="Set SNUGFIT_CACHE_DIR"):
        snugfit.Ridge().fit(snugfit.Dataset(pd.read_csv(orders), target="late"))


def test_a_file_in_memory_counts_towards_the_limit():
    with MemoryFile(40 * MB) as file:
        file.write(bytes(40 * MB))
        before = meter.resident()
        file.count_as_resident()
        assert meter.resident() - before > 35 * MB


@pytest.mark.parametrize("is_warm", [False, True])
def test_kernels_run_where_numba_cannot_write(tmp_path, monkeypatch, is_warm):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    def load():
        return runpy.run_path(str(tmp_path / "doubling.py"), run_name="snugfit")["double"]

    source = "from snugfit.runtime.kernels import kernel\n@kernel\ndef double(x): return 2 * x\n"
    (tmp_path / "doubling.py").write_text(source)
    if is_warm:
        load()(1)
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)  # by which Numba tries a folder
    assert (double := load())(2) == 4
    assert len(double.stats.cache_hits) == is_warm


# Advice


@pytest.mark.slow
def test_long_cells_train_within_the_first_advised_limit(tmp_path):
    def train(limit):
        options = ["--target", "kept", "--threads", 16, "--memory-limit", limit]
        return process.snugfit("train", path, "--out", tmp_path / "m", *options)

    rows = [f"a short note on item {n},{n % 2}\n" for n in range(200)]
    rows[100:102] = [f"{'some longer remarks ' * count},0\n" for count in (250_000, 750_000)]
    (path := tmp_path / "notes.csv").write_text("body,kept\n" + "".join(rows))
    refused = train(440 * MB)
    assert "too small for a row of" in refused.stderr
    assert refused.peak <= 440 * MB
    advised = parse_size(re.search(r"Raise the limit to (\S+)", refused.stderr)[1], "The advice")
    assert train(advised).checked().peak <= advised
