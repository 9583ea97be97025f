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
    """Read a model from a file that `save` or `snugfit train` wrote.

    The file holds only numbers and text, so loading it runs no code from it.

    Parameters
    ----------
    path : str or path
        The model's file.
    predict_only : bool, default=False
        Whether to return a lighter object for serving, which does not import scikit-learn.

    Returns
    -------
    estimator or PredictOnly
        The fitted estimator, or else a `PredictOnly`. A model that a `CV` estimator chose comes
        back as the plain estimator, with the chosen penalty.

    Raises
    ------
    InputError
        If the file is not a model, is damaged, or is in the format of a later release.
    OSError
        If the file cannot be opened.

    Examples
    --------
    >>> import snugfit
    >>> snugfit.Ridge(alpha=0).fit([[0], [1], [2]], [1, 3, 5]).save("line.model")
    >>> snugfit.load("line.model").predict([[10]]).round(3)
    array([21.])
    """
    model = load_model(path)
    if predict_only:
        return PredictOnly(model)
    from snugfit.linear.estimators.loading import estimator_of

    return estimator_of(model)
