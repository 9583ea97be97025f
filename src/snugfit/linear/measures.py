"""How well a model does on each row. Targets are class places or numbers."""

from collections.abc import Callable

import numpy as np

from snugfit.linear.model import Predictor
from snugfit.memory.arrays import Array

# As in scikit-learn. Else one row of a class that a fold lacks would outweigh all the others.
MOST_LOG_LOSS = -np.log(np.finfo(float).eps)

Measure = Callable[[Predictor, Array, Array], Array]


def hits(model: Predictor, scores: Array, targets: Array) -> Array:
    return model.class_places(scores) == targets


def log_losses(model: Predictor, scores: Array, targets: Array) -> Array:
    if len(model.classes) == 2:
        scores, targets = scores[:, 0], 2 * targets - 1
    return np.minimum(model.loss.value(targets, scores), MOST_LOG_LOSS)


def squared_errors(model: Predictor, scores: Array, targets: Array) -> Array:
    return ((model.predictions(scores) - targets.reshape(scores.shape)) ** 2).mean(axis=1)


def absolute_errors(model: Predictor, scores: Array, targets: Array) -> Array:
    return np.abs(model.predictions(scores) - targets.reshape(scores.shape)).mean(axis=1)


def own_losses(model: Predictor, scores: Array, targets: Array) -> Array:
    """The loss that was fitted, or the deviance of which that is half."""
    return (1 + model.loss.has_deviance) * model.loss.value(targets, scores[:, 0])
