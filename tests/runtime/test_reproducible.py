import math

import numba
import numpy as np
import pytest

from snugfit.runtime.reproducible import ROUNDING, offset_for, plus_terms, untied


@numba.njit(fastmath={"reassoc", "contract"})  # as kernels are
def _sum(terms, threads, count, bound):
    offset = offset_for(bound)
    accumulators, total = np.full(count, offset), 0.0
    for k in range(terms.size):
        accumulators[threads[k]] += untied(terms[k])
    for accumulator in accumulators:
        total = plus_terms(total, accumulator, offset)
    return total


def _shared_out(terms, bound, rng):
    """The sums of random orders, on several numbers of threads."""
    return {
        _sum(rng.permutation(terms), rng.integers(count, size=terms.size), count, bound)
        for count in (1, 1, 1, 2, 2, 16, 64)
    }


@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e200])
@pytest.mark.parametrize("signs", [(1,), (-1,), (-1, 1)])
def test_a_sum_has_the_same_bits_however_it_is_shared_out(scale, signs):
    rng = np.random.default_rng(0)
    terms = scale * rng.choice(signs, 5000) * rng.lognormal(0, 5, 5000)
    assert len({rng.permutation(terms).sum() for _ in range(20)}) > 1, "plain sums differ"
    bound = float(np.abs(terms).sum())
    (total,) = _shared_out(terms, bound, rng)
    assert abs(total - math.fsum(terms)) <= math.sqrt(terms.size) * ROUNDING * bound


def test_terms_halfway_between_two_sums_round_alike_in_any_order():
    rng = np.random.default_rng(0)
    terms = rng.integers(-9, 10, 5000) * np.spacing(offset_for(1.0)) / 2
    assert len(_shared_out(terms, 1.0, rng)) == 1


@pytest.mark.parametrize("bound", [1.0, 1.999])
def test_one_term_is_rounded_by_no_more_than_stated(bound):
    for term in np.random.default_rng(0).uniform(-bound, bound, 200) / 1024:
        assert abs(_sum(np.array([term]), np.zeros(1, int), 1, bound) - term) <= ROUNDING * bound


def test_a_sum_far_above_its_bound_is_still_right():
    terms = np.random.default_rng(0).normal(1e6, 1e6, 5000)
    assert _sum(terms, np.arange(5000) % 4, 4, 1.0) == pytest.approx(math.fsum(terms), rel=1e-13)
