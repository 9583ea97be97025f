"""A model's strongest features, and its curves and pairs, by name."""

from typing import NamedTuple

import numpy as np

from snugfit.data.encoding.encoders import Hashed
from snugfit.data.expansion.terms import Expansion
from snugfit.data.labels import show_label
from snugfit.linear.model import LinearModel
from snugfit.memory.arrays import Array

STRONGEST = 20
_AT_ONCE = 2**16


class Feature(NamedTuple):
    """One feature of a model, with its name and its weight."""

    name: str
    effect: float  # on the score: of being present or, for a number, of one standard deviation
    coefficient: float  # in the column's own units


def strongest_features(model: LinearModel, deviations: Array | None = None) -> list[Feature]:
    """The features with the largest effects: of one standard deviation, given `deviations`."""
    coef, width, best = model.coef.ravel(), model.coef.shape[1], np.empty(0, np.int64)
    sizes = _is_interpretable(model) if deviations is None else deviations[:width]

    def effects(places: Array) -> Array:
        features = places % width
        return coef[places] * sizes.take(features, mode="clip") * (features < sizes.size)

    for start in range(0, coef.size, _AT_ONCE):
        candidates = np.append(best, np.arange(start, min(start + _AT_ONCE, coef.size)))
        candidates = candidates[effects(candidates) != 0]
        best = candidates[np.argsort(-np.abs(effects(candidates)), kind="stable")[:STRONGEST]]
    scales = model.encoding.scales() if model.encoding else {}
    owners = list(map(show_label, model.classes)) or [f"target {k}" for k in range(len(model.coef))]

    def feature(place: int, effect: float) -> Feature:
        score, k = divmod(place, width)
        owner = f", for {owners[score]}" if len(model.coef) > 1 else ""
        coefficient = float(coef[place]) / scales.get(k, 1.0)
        return Feature(model.feature_name(k) + owner, effect, coefficient)

    return list(map(feature, best.tolist(), effects(best).tolist()))


def terms_of(model: LinearModel) -> dict[str, list[str]]:
    expansion = model.expansion or Expansion(0)
    return {
        kind: [" × ".join(each.name for each in term) for term in expansion.terms(order)]
        for order, kind in enumerate(("curves", "pairs", "triples"), 1)
    }


def _is_interpretable(model: LinearModel) -> Array:
    """Whether a feature's weight means something by itself, and it has a name."""
    found = np.ones(model.coef.shape[1], bool)
    if encoding := model.encoding:
        for encoder, first in zip(encoding.encoders, encoding.starts, strict=False):
            if isinstance(encoder, Hashed):
                found[first : first + encoder.width] = False
                found[first + np.array(encoder.named())] = True
        offset = encoding.offset_feature
        found[encoding.starts[-1] if offset is None else offset :] = False
    for (variable,) in model.expansion.terms(1) if model.expansion else ():
        found[variable.features] = False
    return found
