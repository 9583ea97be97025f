import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from snugfit.runtime.files import write_atomically


def test_a_failed_write_keeps_the_old_file_and_names_it(tmp_path):
    target = tmp_path / "model"
    target.write_bytes(b"old")
    with pytest.raises(OSError) as error, write_atomically(target) as file:
        file.write(b"new")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert error.value.filename == str(target)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    with write_atomically(tmp_path / "link") as file:
        file.write(b"new")
    assert (tmp_path / "real").read_bytes() == b"new"


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor() as threads:
        received = threads.submit((tmp_path / "pipe").read_bytes)
        with write_atomically(tmp_path / "pipe") as file:
            file.write(b"new")
    assert received.result() == b"new"
    assert (tmp_path / "pipe").is_fifo()
