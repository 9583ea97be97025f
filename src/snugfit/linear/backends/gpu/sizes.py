"""What `GpuSums` takes of a device. A plan can ask this without loading PyTorch."""

from snugfit.data.source import Source
from snugfit.execution.gpu.budget import ALIGNMENT, copies_for, sums_length

_LEAST_ROWS_AT_ONCE = 16
_ARRAYS = 12


def sums_bytes(source: Source, scores: list[int]) -> int:
    """For tasks with so many scores, in float64, with the features' ranks and the least scratch."""
    total, features = sum(scores), source.features
    vectors = 8 * total * (2 + features + sums_length(features, source.rows, total))
    groups = sum(128 + (k > 1) * 8 * copies_for(source.rows, k) * k * (4 + 2 * k) for k in scores)
    scratch = _LEAST_ROWS_AT_ONCE * 8 * (total + 3 * max(scores) + 1)
    return 4 * features + vectors + groups + scratch + _ARRAYS * ALIGNMENT
