import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from snugfit.memory import mapped
from snugfit.memory.pool import Pool
from snugfit.memory.sorting import sorted_pieces
from snugfit.memory.spill import SpilledVector


def test_a_pool_never_lends_a_buffer_twice_or_makes_too_many():
    made = []
    pool = Pool(lambda: made.append([None]) or made[-1], 3)

    def use(token):
        with pool.borrow() as buffer:
            buffer[0] = token
            time.sleep(0.001)
            return buffer[0]

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(use, range(200))) == list(range(200))
    assert len(made) <= 3


@pytest.mark.parametrize("capacity", [10_000, 5000, 999, 100])
@pytest.mark.parametrize("largest", [3, 2**64 - 1])
def test_sorting_matches_numpy_at_any_capacity(tmp_path, capacity, largest):
    keys = np.random.default_rng(0).integers(largest, size=5000, dtype=np.uint64)
    pieces = sorted_pieces(np.array_split(keys, 7), keys.size, capacity, tmp_path)
    np.testing.assert_array_equal(np.concatenate(list(pieces)), np.sort(keys))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("mode", ["r+", "c"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_reading_a_memory_map_keeps_the_callers_changes(tmp_path, mode, order):
    np.save(tmp_path / "X.npy", np.zeros((300_000, 5), order=order))
    X = np.load(tmp_path / "X.npy", mmap_mode=mode)
    X[10:20] = 7
    assert mapped.read(X[5:15]).sum() == 175
    assert X.sum() == 350


def test_a_vector_that_the_disk_cannot_hold_is_refused_at_once(tmp_path):
    with pytest.raises(OSError, match=r"8000000.0GB has to go to disk, and .* is free"):
        SpilledVector(10**15, tmp_path)
