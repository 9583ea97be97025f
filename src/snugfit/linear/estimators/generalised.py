"""`PoissonRegressor`, `GammaRegressor` and `TweedieRegressor`: the generalised linear models."""

import warnings
from dataclasses import KW_ONLY, replace
from typing import TYPE_CHECKING, Any, Self

from sklearn.utils.validation import check_is_fitted

from snugfit.data.tensors import off_the_gpu
from snugfit.linear.estimators.base import LinearRegressor, Searching, parameters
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

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
    ) -> Self:
        """Fit a `Dataset`, or a frame, array, memory map or sparse matrix `X` with labels `y`.

        Each row's `offset` is added to its score, or its `exposure` multiplies its mean. Give the
        same to the other methods. A `Dataset` names a column of its own instead.
        """
        training = self._training(X, y, sample_weight)
        offsets = self._offsets(self._settings(), offset, exposure)
        return self._finish(self._fit(training._replace(offsets=offsets)), X)

    def predict(self, X: Any, *, offset: Any = None, exposure: Any = None) -> Array:
        """The mean of each row. If `fit` had an exposure and this has none, it is for 1 of that."""
        offsets = None
        if offset is not None or exposure is not None:
            check_is_fitted(self)
            offsets = self._offsets(self._model.settings, offset, exposure)
        return self._collect(X, Predictor.predictions, offsets)

    def summary(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
    ) -> "Summary":
        """The coefficients against base levels, with standard errors. Pass what `fit` was given."""
        offsets = self._offsets(self._current_model().settings, offset, exposure)
        return self._summary(X, y, sample_weight, offsets)

    def score(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
    ) -> Any:
        """D², the share of the deviance that is explained. A `Dataset` brings its own labels."""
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
    """Counts whose mean is exp(x·w + b). It streams, and is certified.

    Minimises half the mean Poisson deviance + alpha (l1_ratio ‖w‖₁ + ½ (1 - l1_ratio) ‖w‖²).

    Parameters
    ----------
    alpha : float, default=1.0
    l1_ratio : float, default=0.0
    warm_start : bool, default=False
    solver
        Accepted for scikit-learn's sake. It has no effect.
    """

    _family = "poisson"


@parameters
class GammaRegressor(GeneralisedRegressor):
    """Amounts above 0 whose mean is exp(x·w + b). It streams, and is certified.

    Minimises half the mean Gamma deviance + the penalty of `PoissonRegressor`.

    Parameters
    ----------
    alpha, l1_ratio, warm_start, solver
        As in `PoissonRegressor`.
    """

    _family = "gamma"


@parameters
class TweedieRegressor(GeneralisedRegressor):
    """Amounts whose variance is proportional to a power of their mean. It streams.

    Minimises half the mean Tweedie deviance + the penalty of `PoissonRegressor`. That is convex,
    and certified, for a power from 1 to 2 with the log link and for 0 with the identity link.
    Otherwise the fit finds a local optimum, and `gap_` is an estimate.

    Parameters
    ----------
    power : float, default=0.0
        0 is the normal distribution, 1 Poisson, 2 Gamma and 3 the inverse Gaussian. One between
        1 and 2 suits totals of claims, which are often 0. There is none between 0 and 1.
    link : {"auto", "identity", "log"}, default="auto"
        From the mean to x·w + b. "auto" is the identity up to a power of 0, and otherwise log.
    alpha, l1_ratio, warm_start, solver
        As in `PoissonRegressor`.
    """

    _: KW_ONLY
    power: float = 0.0
    link: str = "auto"

    _family = "tweedie"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = isinstance(self.power, int | float) and self.power >= 1
        return tags
