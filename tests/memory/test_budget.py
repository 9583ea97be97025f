import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from snugfit import MemoryLimitError
from snugfit.memory import heap, meter
from snugfit.memory.budget import MARGIN, Budget
from snugfit.memory.limits import MB, Limit


@pytest.fixture(autouse=True)
def _holding_100_mb(monkeypatch):
    monkeypatch.setattr(meter, "resident", lambda: 100 * MB - MARGIN)
    monkeypatch.setattr(heap, "used_and_free", lambda: (0, 0))


def test_a_reservation_takes_what_there_is_and_gives_it_back():
    with Budget(Limit(300 * MB)) as budget:
        with (
            budget.reserve(10 * MB, "a", most=50 * MB) as first,
            budget.reserve(10 * MB, "b", most=900 * MB) as second,
        ):
            assert (first, second) == (50 * MB, 150 * MB)
        assert budget.require(0, "c") == 200 * MB


def test_a_refusal_names_a_limit_that_does():
    with Budget(Limit(300 * MB)) as budget, pytest.raises(MemoryLimitError, match="for a") as error:
        budget.require(250 * MB, "a")
    copy = pickle.loads(pickle.dumps(error.value))
    assert 350 * MB <= copy.needed <= 360 * MB
    assert str(copy) == str(error.value)
    with Budget(Limit(copy.needed)) as budget:
        assert budget.require(250 * MB, "a") >= 250 * MB


def test_the_lowest_limit_binds_every_job():
    with Budget(Limit(300 * MB)), Budget(Limit(900 * MB)) as generous:
        assert generous.require(0, "a") == 200 * MB


def test_a_job_waits_for_room_that_another_thread_holds():
    granted = threading.Event()

    def second_job():
        with Budget(Limit(300 * MB)) as budget, budget.reserve(150 * MB, "b"):
            granted.set()

    with ThreadPoolExecutor() as threads:
        with Budget(Limit(300 * MB)) as budget, budget.reserve(150 * MB, "a"):
            waiting = threads.submit(second_job)
            assert not granted.wait(0.2)
        waiting.result(timeout=10)
    assert granted.is_set()


def test_jobs_that_can_never_fit_do_not_wait_on_each_other():
    both_open = threading.Barrier(2)

    def job():
        with Budget(Limit(300 * MB)) as budget:
            both_open.wait()
            budget.require(500 * MB, "a")

    with ThreadPoolExecutor() as threads:
        for future in [threads.submit(job), threads.submit(job)]:
            assert isinstance(future.exception(timeout=10), MemoryLimitError)
