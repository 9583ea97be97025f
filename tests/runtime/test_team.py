import threading

import numba
import numpy as np
import pytest

from snugfit.runtime.team import Team, meet, team_size


@numba.njit(nogil=True)
def _count_in_step(barrier, thread, counts, rounds):
    """The rounds in which this thread saw all the others at its own count."""
    agreed = 0
    for _ in range(rounds):
        counts[thread] += 1
        if not meet(barrier, thread):
            break
        agreed += (counts[: team_size(barrier)] == counts[thread]).all()
        if not meet(barrier, thread):
            break
    return agreed


@pytest.fixture
def team():
    yield (team := Team(8))
    team.close()


def _in_step(team, most, rounds, failing=None):
    counts, agreed = np.zeros(team.size, int), {}

    def work(thread):
        if thread == failing:
            _count_in_step(team.barrier, thread, counts, 3)
            raise KeyError(thread)
        agreed[thread] = _count_in_step(team.barrier, thread, counts, rounds)
        team.check()

    team.run(work, most)
    return agreed


@pytest.mark.parametrize(("most", "threads"), [(0, 1), (2, 2), (3, 3), (99, 8)])
def test_no_thread_passes_a_barrier_before_the_others(team, most, threads):
    assert _in_step(team, most, 200) == dict.fromkeys(range(threads), 200)


@pytest.mark.parametrize("failing", [0, 5])
def test_the_first_error_frees_the_waiting_threads_and_the_team_works_again(team, failing):
    with pytest.raises(KeyError, match=str(failing)):
        _in_step(team, 8, 2**62, failing)
    assert _in_step(team, 8, 10) == dict.fromkeys(range(8), 10)


def test_the_caller_is_thread_0_and_closing_ends_the_others(team):
    threads, together = {}, threading.Barrier(8)

    def work(number):
        threads[number] = threading.current_thread()
        together.wait(60)

    team.run(work, 8)
    team.close()
    assert threads.pop(0) is threading.current_thread()
    assert len(set(threads.values())) == 7
    assert not any(each.is_alive() for each in threads.values())
