import threading
import time

import pytest

from snugfit.runtime.threads import in_flight, ordered_map, read_ahead, thread_count


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_results_keep_their_order_and_work_stays_close_behind(threads):
    started = []

    def work(item):
        started.append(item)
        time.sleep(item % 3 / 1000)
        return -item

    for item, result in enumerate(ordered_map(work, range(60), threads)):
        assert result == -item
        assert max(started) < item + in_flight(threads)
    assert sorted(started) == list(range(60))


def test_the_first_error_is_the_one_raised_and_helpers_stop():
    def work(item):
        time.sleep(0.05 if item == 3 else 0)
        if item >= 3:
            raise KeyError(item)

    before = set(threading.enumerate())
    with pytest.raises(KeyError, match="3"):
        list(ordered_map(work, range(100), 3))
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("threads", [1, 4])
def test_reading_ahead_makes_one_item_more_and_closes_its_source(threads):
    made = []

    def source():
        try:
            for item in range(100):
                made.append(item)
                yield item
        finally:
            made.append("closed")

    before, items = set(threading.enumerate()), read_ahead(source(), threads)
    assert [next(items) for _ in range(3)] == [0, 1, 2]
    items.close()
    assert made == [*range(3 + (threads > 1)), "closed"]
    assert set(threading.enumerate()) <= before
    with pytest.raises(ZeroDivisionError):
        list(read_ahead((1 / item for item in (1, 0)), threads))


def test_ctrl_c_as_the_helper_starts_is_not_turned_into_another_error(monkeypatch):
    start, entered = threading.Thread.start, threading.Event()

    def interrupted(thread):
        start(thread)
        entered.wait()
        raise KeyboardInterrupt

    def source():
        entered.set()
        time.sleep(0.1)
        yield 1

    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        next(read_ahead(source(), 2))


def test_negative_counts_leave_cores_out(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    assert [thread_count(n) for n in (None, -1, -2, -99, 3)] == [8, 8, 7, 1, 3]
