"""The type of a NumPy array whose element type the annotations leave open."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
