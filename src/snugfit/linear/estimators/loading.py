"""From a model file to the estimator that could have made it."""

import dataclasses

from snugfit.linear.estimators.base import LinearClassifier
from snugfit.linear.estimators.logistic import LogisticRegression
from snugfit.linear.estimators.svm import LinearSVC
from snugfit.linear.model_file import load_model
from snugfit.runtime.files import PathLike


def load(path: PathLike) -> LinearClassifier:
    """Read a fitted estimator from a file that `save` or `snugfit train` wrote. Runs no code."""
    model = load_model(path)
    parameters = dataclasses.asdict(model.settings)
    loss = parameters.pop("loss")
    estimator = LogisticRegression() if loss == "logistic" else LinearSVC(loss=loss)
    estimator.set_params(**parameters)._adopt(model)
    return estimator
