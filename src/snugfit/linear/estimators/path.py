"""`fit_path`: one estimator at many strengths."""

from typing import Any, TypeVar

from sklearn.base import clone

from snugfit.errors import InputError
from snugfit.linear.estimators.base import LinearEstimator
from snugfit.linear.estimators.jobs import job_of
from snugfit.linear.fitting import FitRequest, open_fitter
from snugfit.linear.paths import fit_in_groups, grid
from snugfit.linear.settings import checked

Estimator = TypeVar("Estimator", bound=LinearEstimator)


def fit_path(
    estimator: Estimator,
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    strengths: Any = 20,
    eps: float = 1e-3,
) -> list[Estimator]:
    """A fitted copy of `estimator` for each strength. They share their passes over the data.

    `strengths` are values of its `C` or `alpha`, or their number. With an L1 penalty, a number of
    them starts where the first weight leaves 0, and ends at a penalty `eps` times as strong.
    """
    if not isinstance(estimator, LinearEstimator) or hasattr(estimator, "cv"):
        given = f"{type(estimator).__module__.split('.')[0]}'s {type(estimator).__name__}"
        raise InputError(f"This needs a snugfit estimator of one strength, not {given}.")
    if getattr(estimator, "auto_features", False):
        raise InputError("auto_features chooses one strength, so it has no path. Turn it off.")
    settings, training = checked(estimator._settings()), estimator._training(X, y, sample_weight)
    with job_of(estimator, X) as job, open_fitter(training, settings, job) as fitter:
        (path,) = grid(fitter, settings, strengths, [settings.l1_ratio], eps)
        (outputs,) = fitter.targets.outputs([None])
        groups = fit_in_groups(fitter, [FitRequest(each, outputs) for each in path])
        models = {k: model for group in groups for k, model in zip(*group, strict=True)}
    name = settings.family.strength
    return [
        clone(estimator).set_params(**{name: each.strength})._finish(models[k], X, on_a_path=True)
        for k, each in enumerate(path)
    ]
