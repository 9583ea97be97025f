"""From a model file to the estimator that could have made it."""

from snugfit.linear.estimators import classifiers, regressors
from snugfit.linear.estimators.base import LinearEstimator
from snugfit.linear.estimators.plain import construct
from snugfit.linear.model_file import load_model
from snugfit.runtime.files import PathLike


def load(path: PathLike) -> LinearEstimator:
    """Read a fitted estimator from a file that `save` or `snugfit train` wrote. Runs no code."""
    model = load_model(path)
    home = classifiers if model.classes else regressors
    estimator = construct(getattr(home, model.settings.family.estimator), model.settings)
    estimator._adopt(model)
    return estimator
