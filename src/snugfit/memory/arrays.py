"""The type of a NumPy array of any element type, and indexing by runs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def join_runs(array: Array, starts: Array, sizes: Array, out: Array | None = None) -> Array:
    """Runs of `array`, side by side. They are cast to the type of `out`."""
    runs = [array[a:b] for a, b in zip(starts.tolist(), (starts + sizes).tolist(), strict=True)]
    return np.concatenate(runs or [array[:0]], out=out, casting="unsafe")
