"""From a model to the estimator that could have made it."""

from typing import Any

from snugfit.linear.estimators import classifiers, generalised, regressors
from snugfit.linear.estimators.base import LinearEstimator
from snugfit.linear.estimators.plain import construct
from snugfit.linear.model import LinearModel


def estimator_of(model: LinearModel, **parameters: Any) -> LinearEstimator:
    by_name = vars(classifiers) | vars(generalised) | vars(regressors)
    kind, was_searched = by_name[model.settings.family.estimator], bool(model.report.feature_search)
    estimator = construct(kind, model.settings, auto_features=was_searched, **parameters)
    estimator._adopt(model)
    return estimator
