"""Each system's calls and the portable ones behave alike."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from snugfit.memory import mapped, system
from tests.platforms import posix_only


@pytest.fixture(params=["own", "portable"])
def either_branch(request, monkeypatch):
    if request.param == "portable":
        for name in ("_preadv", "_pwrite", "CAN_DROP_PAGES"):
            monkeypatch.setattr(system, name, None)


def test_threads_read_and_write_their_own_places(tmp_path, either_branch, monkeypatch):
    def write_and_read(row):
        descriptor = descriptors[row % 2]
        system.write_at(descriptor, rows[row].data, 800 * row)
        found = np.empty(100)
        assert system.read_at(descriptor, found, 800 * row) == 800
        return found

    monkeypatch.setattr(system, "_MOST_AT_ONCE", 300)
    rows = np.random.default_rng(0).random((500, 100))
    with (tmp_path / "f").open("w+b") as file, ThreadPoolExecutor(4) as threads:
        descriptors = file.fileno(), os.dup(file.fileno())
        np.testing.assert_array_equal(list(threads.map(write_and_read, range(500))), rows)
        assert system.read_at(file.fileno(), bytearray(100), rows.nbytes - 30) == 30
        os.close(descriptors[1])
    assert (tmp_path / "f").read_bytes() == rows.tobytes()


@pytest.mark.parametrize("order", ["C", "F"])
def test_any_view_of_a_memory_map_is_read_as_numpy_reads_it(tmp_path, either_branch, order):
    expected = np.asarray(np.random.default_rng(0).random((200_000, 6)), order=order)
    np.save(tmp_path / "X.npy", expected)
    X = np.load(tmp_path / "X.npy", mmap_mode="r")
    assert mapped.is_releasable(X)
    for part in (np.s_[:], np.s_[5:90_000, 1:4], np.s_[::-3, 2], np.s_[7:7]):
        np.testing.assert_array_equal(mapped.read(X[part]), expected[part])


@posix_only
def test_a_memory_map_keeps_its_values_when_its_file_is_replaced(tmp_path, either_branch):
    np.save(tmp_path / "X.npy", np.ones(10_000))
    X = np.load(tmp_path / "X.npy", mmap_mode="r")
    (tmp_path / "X.npy").unlink()
    assert mapped.read(X).all()
    np.save(tmp_path / "X.npy", np.zeros(10_000))
    assert mapped.read(X).all()
    assert mapped.unread_bytes(X) == (0 if system.CAN_DROP_PAGES else X.nbytes)


def test_a_file_that_is_opened_and_deleted_can_be_read_until_it_is_closed(tmp_path):
    (tmp_path / "f").write_bytes(b"a\r\n\x1a")
    with system.open_and_delete(tmp_path / "f") as file:
        assert file.read() == b"a\r\n\x1a"
    assert not list(tmp_path.iterdir())
