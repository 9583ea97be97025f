"""`PoissonRegressor`, `GammaRegressor` and `TweedieRegressor`: the generalised linear models."""

import warnings
from dataclasses import KW_ONLY, replace
from typing import TYPE_CHECKING, Any, Self

from sklearn.utils.validation import check_is_fitted

from snugfit.data.tensors import off_the_gpu
from snugfit.linear.estimators.base import Searching, parameters
from snugfit.linear.estimators.docstrings import LABELLED, UNLABELLED, with_entries
from snugfit.linear.estimators.regressors import LinearRegressor
from snugfit.linear.model import Predictor
from snugfit.linear.offsets import given_offsets
from snugfit.linear.settings import Settings, checked
from snugfit.memory.arrays import Array

if TYPE_CHECKING:
    from snugfit.linear.coefficients import Summary


@parameters
class GeneralisedRegressor(LinearRegressor, Searching):
    _: KW_ONLY
    alpha: float = 1.0
    l1_ratio: float = 0.0
    warm_start: bool = False
    max_iter: int | None = 100
    solver: str = "lbfgs"

    @with_entries(LABELLED)
    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
    ) -> Self:
        """Learn the weights from labelled rows, within the memory limit.

        If you give an `offset` or an `exposure`, give one to the other methods too.

        Returns
        -------
        self
            This estimator, now fitted.

        Examples
        --------
        >>> import snugfit
        >>> X, claims, years = [[0], [0], [1], [1]], [1, 2, 3, 6], [1, 2, 1, 2]
        >>> model = snugfit.PoissonRegressor(alpha=0).fit(X, claims, exposure=years)
        >>> model.predict([[0], [1]]).round(2)
        array([1., 3.])
        """
        training = self._training(X, y, sample_weight)
        offsets = self._offsets(self._settings(), offset, exposure)
        return self._finish(self._fit(training._replace(offsets=offsets)), X)

    @with_entries(UNLABELLED)
    def predict(self, X: Any, *, offset: Any = None, exposure: Any = None) -> Array:
        """Predict the mean of each row's label.

        If `fit` had an array of exposures and this call has none, it is for an exposure of 1.

        Returns
        -------
        ndarray of shape (n_rows,)
            The predicted means.

        Examples
        --------
        >>> import snugfit
        >>> model = snugfit.PoissonRegressor(alpha=0).fit([[0], [0], [1], [1]], [0, 2, 2, 4])
        >>> model.predict([[1], [1]], exposure=[1, 10]).round(1)
        array([ 3., 30.])
        """
        offsets = None
        if offset is not None or exposure is not None:
            check_is_fitted(self)
            offsets = self._offsets(self._model.settings, offset, exposure)
        return self._collect(X, Predictor.predictions, offsets)

    @with_entries(LABELLED)
    def summary(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
    ) -> "Summary":
        """Compute the coefficients' standard errors. Pass the same data that `fit` was given.

        This works with up to 10,000 features, and without curves, pairs or TF-IDF. The errors
        leave out the penalty, so a model with one warns.

        Returns
        -------
        Summary
            A `Summary` of the coefficients and their errors, which prints as a table.

        Examples
        --------
        >>> import snugfit
        >>> X, y = [[0], [0], [1], [1]], [1, 3, 5, 7]
        >>> snugfit.PoissonRegressor(alpha=0).fit(X, y).summary(X, y).std_error.round(2)
        array([0.5 , 0.58])
        """
        offsets = self._offsets(self._current_model().settings, offset, exposure)
        return self._summary(X, y, sample_weight, offsets)

    @with_entries(LABELLED)
    def score(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
    ) -> Any:
        """Measure D², the share of the deviance that the model explains.

        The deviance is this model's counterpart of the squared error.

        Returns
        -------
        float
            It is 1 for perfect predictions, 0 for always predicting the mean, and can be lower.

        Examples
        --------
        >>> import snugfit
        >>> X, y = [[0], [1], [2], [3]], [1, 2, 4, 8]
        >>> round(snugfit.PoissonRegressor(alpha=0).fit(X, y).score(X, y), 2)
        1.0
        """
        from sklearn.metrics import d2_tweedie_score  # which a prediction does without

        if all(each is None for each in (y, sample_weight, offset, exposure)):
            metrics = self.evaluate(X, y)
            return metrics.get("d2", metrics["r2"])
        y, weights = off_the_gpu(y), off_the_gpu(sample_weight)
        predicted = self.predict(X, offset=offset, exposure=exposure)
        for warning in self._model.offset_warnings(exposure if offset is None else offset):
            warnings.warn(warning, UserWarning, stacklevel=2)
        power = getattr(self._model.predictor.loss, "variance_power", 0.0)
        return d2_tweedie_score(y, predicted, sample_weight=weights, power=power)

    @staticmethod
    def _offsets(settings: Settings, offset: Any, exposure: Any) -> Array | None:
        settings = checked(replace(settings, strength=1.0))  # which settles the loss
        return given_offsets(settings, off_the_gpu(offset), off_the_gpu(exposure))


@parameters
class PoissonRegressor(GeneralisedRegressor):
    """Poisson regression, for counts. It predicts their mean as exp(x·w + b).

    It minimises `½ mean Poisson deviance + alpha (l1_ratio ‖w‖₁ + ½ (1 - l1_ratio) ‖w‖²)`. No
    label may be negative.

    Examples
    --------
    >>> import snugfit
    >>> model = snugfit.PoissonRegressor(alpha=0).fit([[0], [1], [2], [3]], [1, 2, 4, 8])
    >>> model.predict([[4]]).round(1)
    array([16.])
    """

    _family = "poisson"


@parameters
class GammaRegressor(GeneralisedRegressor):
    """Gamma regression, for amounts above 0. It predicts their mean as exp(x·w + b).

    It minimises `½ mean Gamma deviance + alpha (l1_ratio ‖w‖₁ + ½ (1 - l1_ratio) ‖w‖²)`.

    Examples
    --------
    >>> import snugfit
    >>> model = snugfit.GammaRegressor(alpha=0).fit([[0], [0], [1], [1]], [10, 30, 50, 150])
    >>> model.predict([[0], [1]]).round()
    array([ 20., 100.])
    """

    _family = "gamma"


@parameters
class TweedieRegressor(GeneralisedRegressor):
    """Tweedie regression, for amounts whose variance grows as a power of their mean.

    It minimises `½ mean Tweedie deviance + alpha (l1_ratio ‖w‖₁ + ½ (1 - l1_ratio) ‖w‖²)`. That is
    convex for a power from 1 to 2 with the log link, and for a power of 0 with the identity link.
    Otherwise the fit finds a local optimum, and `gap_` is an estimate.

    Parameters
    ----------
    power : float
        The distribution: 0 is normal, 1 is Poisson, 2 is Gamma and 3 is inverse Gaussian. A power
        between 1 and 2 suits totals that are often exactly 0. There is none between 0 and 1.
    link : "auto", "identity" or "log"
        Whether x·w + b is the mean itself or its logarithm. "auto" is the identity for a power of
        0 or less, and otherwise the logarithm.

    Examples
    --------
    >>> import snugfit
    >>> X, totals = [[0], [0], [1], [1]], [0, 40, 0, 200]
    >>> snugfit.TweedieRegressor(power=1.5, alpha=0).fit(X, totals).predict([[0], [1]]).round()
    array([ 20., 100.])
    """

    _: KW_ONLY
    power: float = 0.0
    link: str = "auto"

    _family = "tweedie"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = isinstance(self.power, int | float) and self.power >= 1
        return tags
