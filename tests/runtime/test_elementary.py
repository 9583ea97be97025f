"""The exponential and the logarithms that kernels use, against NumPy's."""

import numba
import numpy as np
import pytest

from snugfit.runtime.elementary import exp, log, log1p

RNG = np.random.default_rng(0)
SIZES = 10.0 ** RNG.uniform(-300, 300, 20_000)
SMALL = 10.0 ** RNG.uniform(-20, 0, 20_000) * RNG.choice([-1, 1], 20_000)


@pytest.mark.parametrize(
    ("ours", "theirs", "numbers"),
    [
        (exp, np.exp, [RNG.uniform(-760, 760, 20_000), SMALL, SIZES, -SIZES, [np.inf, -np.inf]]),
        (log, np.log, [SIZES, 1 + SMALL, [1, np.finfo(float).tiny, np.finfo(float).max]]),
        (log1p, np.log1p, [SIZES, SMALL, [0, 5e-324]]),
    ],
)
def test_a_kernel_gets_numpys_result_to_within_rounding(ours, theirs, numbers):
    numbers = np.concatenate([*numbers, [np.nan]])
    found = numba.njit(lambda each: np.array([ours(x) for x in each]))(numbers)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(found, theirs(numbers), rtol=7e-16, atol=1e-323)
