"""The type of a NumPy array of any element type, and indexing by runs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def run_places(starts: Array, bounds: Array) -> Array:
    """Runs of consecutive numbers, side by side: run k counts from starts[k], at bounds[k]."""
    return np.arange(bounds[-1]) + np.repeat(starts - bounds[:-1], np.diff(bounds))
