"""A model's strongest features, by name."""

from typing import NamedTuple

import numpy as np

from snugfit.linear.model import LinearModel

STRONGEST = 20
_AT_ONCE = 2**16


class Feature(NamedTuple):
    name: str
    effect: float  # on the score: of being present or, for a number, of one standard deviation
    coefficient: float  # in the column's own units


def strongest_features(model: LinearModel, count: int = STRONGEST) -> list[Feature]:
    effects, best = model.coef[0], np.empty(0, np.int64)
    for start in range(0, effects.size, _AT_ONCE):
        candidates = np.append(best, start + np.flatnonzero(effects[start : start + _AT_ONCE]))
        best = candidates[np.argsort(-np.abs(effects[candidates]), kind="stable")[:count]]
    scales = model.encoding.scales() if model.encoding else {}
    return [
        Feature(model.feature_name(k), float(effects[k]), float(effects[k]) / scales.get(k, 1.0))
        for k in best.tolist()
    ]
