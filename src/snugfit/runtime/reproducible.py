"""Sums whose bits do not depend on the order of their terms (after Demmel and Nguyen, 2013).

An accumulator starts at a large offset. Adding a term then rounds that term to a multiple of the
offset's last bit, and all else is exact. So threads may share out the terms in any way.
"""

import numpy as np

from snugfit.runtime.kernels import exact

# The most that a term is rounded by, as a share of the bound that its offset was made for.
ROUNDING = 2.0**-51
_EXPONENT = np.uint64(0x7FF << 52)


@exact
def offset_for(bound: float) -> float:
    """Sums above `bound` are still right, but are rounded more, and so depend on the order."""
    return 6 * np.uint64(np.float64(bound).view(np.uint64) & _EXPONENT).view(np.float64)


@exact
def untied(term: float) -> float:
    """With its last bit set, a term is never halfway, where rounding would look at the sum."""
    return np.uint64(np.float64(term).view(np.uint64) | np.uint64(1)).view(np.float64)


@exact
def plus_terms(total: float, accumulator: float, offset: float) -> float:
    """`total` plus the terms that the accumulator has been given."""
    return total + (accumulator - offset)
