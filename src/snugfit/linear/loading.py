"""From a model file to the estimator that could have made it, or to one that only predicts."""

from typing import TYPE_CHECKING, Literal, overload

from snugfit.linear.model_file import load_model
from snugfit.linear.serving import PredictOnly
from snugfit.runtime.files import PathLike

if TYPE_CHECKING:
    from snugfit.linear.estimators.base import LinearEstimator


@overload
def load(path: PathLike, *, predict_only: Literal[False] = False) -> "LinearEstimator": ...
@overload
def load(path: PathLike, *, predict_only: Literal[True]) -> PredictOnly: ...
def load(path: PathLike, *, predict_only: bool = False) -> "LinearEstimator | PredictOnly":
    """Read a fitted estimator from a file that `save` or `snugfit train` wrote. Runs no code.

    With `predict_only`, the result is no estimator, and scikit-learn is not imported. It has only
    `predict`, `predict_proba`, `decision_function` and `explain`, for dicts and small inputs.
    """
    model = load_model(path)
    if predict_only:
        return PredictOnly(model)
    from snugfit.linear.estimators.loading import estimator_of

    return estimator_of(model)
