"""max(0, z), smoothed. The losses that have a corner are made of it."""

import numpy as np

from snugfit.memory.arrays import Array


def smoothed_ramp(z: Array, width: float) -> tuple[Array, Array, Array]:
    """max(0, z) as max over p of pz + width·log(4p(1 - p)), with its two derivatives.

    These are an interior-point method's barriers, on which Newton's method is safe at any width.
    """
    size = np.abs(z)
    root = np.sqrt(z * z + 4 * width * width)
    minor = 2 * width / (root + size + 2 * width)  # the smaller of p and 1 - p
    spread = minor * (1 - minor)
    slope = np.where(z > 0, 1 - minor, minor)
    return slope * z + width * np.log(4 * spread), slope, spread / root
