from fractions import Fraction

import numpy as np
import pytest

from snugfit.runtime import precise_dot as module


@pytest.mark.parametrize("dot", [module.precise_dot, module.compensated_dot])
def test_the_two_parts_add_up_to_the_rational_sum_beyond_float64(dot, monkeypatch):
    monkeypatch.setattr(module, "_ENTRIES_AT_ONCE", 12)
    rng = np.random.default_rng(0)
    vector, matrix = 1.7e18 * rng.random(30), rng.normal(size=(30, 3))
    vector[4:12] = 0
    for column, rounded, lost in zip(matrix.T, *dot(vector, matrix), strict=True):
        exact = sum(Fraction(a) * Fraction(b) for a, b in zip(vector, column, strict=True))
        error = abs(Fraction(rounded) + Fraction(lost) - exact)
        assert error < 2.0**-62 * (vector @ np.abs(column))
        assert abs(lost) <= np.spacing(abs(rounded))
