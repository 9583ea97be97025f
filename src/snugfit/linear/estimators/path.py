"""`fit_path`: one estimator at many strengths."""

from typing import Any, TypeVar

from sklearn.base import clone

from snugfit.errors import InputError
from snugfit.linear.estimators.base import LinearEstimator
from snugfit.linear.estimators.docstrings import LABELLED, with_entries
from snugfit.linear.estimators.jobs import job_of
from snugfit.linear.fitting import FitRequest, open_fitter
from snugfit.linear.paths import fit_in_groups, grid
from snugfit.linear.settings import checked

Estimator = TypeVar("Estimator", bound=LinearEstimator)


@with_entries(LABELLED)
def fit_path(
    estimator: Estimator,
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    strengths: Any = 20,
    eps: float = 1e-3,
) -> list[Estimator]:
    """Fit a copy of an estimator for each of many strengths of its penalty.

    The fits share their passes over the data, as far as the memory limit allows.

    Parameters
    ----------
    estimator : estimator
        One of snugfit's, but not a `CV` form or one with `auto_features`. It is left unchanged.
    strengths : int or list of float
        The values of its `C` or `alpha`, or how many to take. With an L1 penalty, those start
        where the first weight leaves 0. Without one, they span a C of 0.001 to 100, or the values
        of alpha that are as strong.
    eps : float
        With an L1 penalty and a count of strengths, the weakest as a share of the strongest.

    Returns
    -------
    list of estimators
        A fitted copy for each strength, in the order of the strengths.

    Examples
    --------
    >>> import snugfit
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> path = snugfit.fit_path(snugfit.Lasso(), X, y, strengths=[2, 1, 0.1])
    >>> [int((model.coef_ != 0).sum()) for model in path]
    [2, 3, 7]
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
