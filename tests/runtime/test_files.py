import errno
import gc
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from snugfit.runtime.files import remove_abandoned, scratch_file, write_atomically
from tests.platforms import posix_only


def test_a_failed_write_keeps_the_old_file_and_names_it(tmp_path):
    target = tmp_path / "model"
    target.write_bytes(b"old")
    with pytest.raises(OSError) as error, write_atomically(target) as file:
        file.write(b"new")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert error.value.filename == str(target)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@posix_only
def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    with write_atomically(tmp_path / "link") as file:
        file.write(b"new")
    assert (tmp_path / "real").read_bytes() == b"new"


@posix_only
def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor() as threads:
        received = threads.submit((tmp_path / "pipe").read_bytes)
        with write_atomically(tmp_path / "pipe") as file:
            file.write(b"new")
    assert received.result() == b"new"
    assert (tmp_path / "pipe").is_fifo()


def test_only_the_partial_files_that_nobody_holds_are_removed(tmp_path):
    with write_atomically(tmp_path / "model") as file, scratch_file(tmp_path) as scratch:
        (tmp_path / ".killed.partial").write_bytes(b"left")
        for each in (file, scratch):
            each.write(b"new")
            each.flush()
        for path in tmp_path.iterdir():
            os.utime(path, (1, 1))
        assert remove_abandoned(tmp_path) == 4
        assert Path(scratch.name).read_bytes() == b"new"
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_scratch_file_in_a_reference_cycle_goes_without_a_warning(tmp_path):
    cycle = [scratch_file(tmp_path)]
    cycle.append(cycle)
    with warnings.catch_warnings(record=True, action="always") as caught:
        del cycle
        gc.collect()
    assert (caught, list(tmp_path.iterdir())) == ([], [])
