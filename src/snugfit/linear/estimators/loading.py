"""From a model file to the estimator that could have made it."""

from snugfit.linear.estimators import classifiers, generalised, regressors
from snugfit.linear.estimators.base import LinearEstimator
from snugfit.linear.estimators.plain import construct
from snugfit.linear.model_file import load_model
from snugfit.runtime.files import PathLike


def load(path: PathLike) -> LinearEstimator:
    """Read a fitted estimator from a file that `save` or `snugfit train` wrote. Runs no code."""
    model = load_model(path)
    by_name = vars(classifiers) | vars(generalised) | vars(regressors)
    kind, was_searched = by_name[model.settings.family.estimator], bool(model.report.feature_search)
    estimator = construct(kind, model.settings, auto_features=was_searched)
    estimator._adopt(model)
    return estimator
