"""A model's strongest features, by name."""

from typing import NamedTuple

import numpy as np

from snugfit.data.labels import show_label
from snugfit.linear.model import LinearModel

STRONGEST = 20
_AT_ONCE = 2**16


class Feature(NamedTuple):
    name: str
    effect: float  # on the score: of being present or, for a number, of one standard deviation
    coefficient: float  # in the column's own units


def strongest_features(model: LinearModel) -> list[Feature]:
    effects, best = model.coef.ravel(), np.empty(0, np.int64)
    for start in range(0, effects.size, _AT_ONCE):
        candidates = np.append(best, start + np.flatnonzero(effects[start : start + _AT_ONCE]))
        best = candidates[np.argsort(-np.abs(effects[candidates]), kind="stable")[:STRONGEST]]
    scales = model.encoding.scales() if model.encoding else {}
    owners = list(map(show_label, model.classes)) or [f"target {k}" for k in range(len(model.coef))]

    def feature(place: int) -> Feature:
        (score, k), effect = divmod(place, model.coef.shape[1]), float(effects[place])
        owner = f", for {owners[score]}" if len(model.coef) > 1 else ""
        return Feature(model.feature_name(k) + owner, effect, effect / scales.get(k, 1.0))

    return list(map(feature, best.tolist()))
