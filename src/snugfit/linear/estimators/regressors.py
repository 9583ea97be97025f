"""`Ridge`, `Lasso`, `ElasticNet`, `LinearSVR` and `QuantileRegressor`."""

from dataclasses import KW_ONLY, replace
from typing import Any

from sklearn.base import RegressorMixin

from snugfit.data.tensors import off_the_gpu
from snugfit.linear.estimators.base import LinearEstimator, Searching, parameters
from snugfit.linear.estimators.docstrings import LABELLED, with_entries
from snugfit.linear.estimators.labels import labels_are_in_data
from snugfit.linear.settings import Settings


class LinearRegressor(RegressorMixin, LinearEstimator):
    @with_entries(LABELLED)
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Measure R², the share of the labels' variance that the model explains.

        Returns
        -------
        float
            It is 1 for perfect predictions, 0 for always predicting the mean, and can be lower.

        Examples
        --------
        >>> import snugfit
        >>> X, y = [[0], [1], [2], [3]], [1, 3, 4, 8]
        >>> round(snugfit.Ridge(alpha=0).fit(X, y).score(X, y), 2)
        0.93
        """
        if labels_are_in_data(y, sample_weight):
            return self.evaluate(X, y)["r2"]
        return super().score(X, off_the_gpu(y), off_the_gpu(sample_weight))


@parameters
class Ridge(LinearRegressor, Searching):
    """Least squares with an L2 penalty, which shrinks the weights towards 0.

    It minimises `Σ (y - x·w - b)² + alpha ‖w‖²`, for each column of y. An `alpha` of 0 gives
    ordinary least squares.

    See Also
    --------
    RidgeCV : The same, with the penalty chosen from a list by cross-validation.

    Examples
    --------
    >>> import snugfit
    >>> snugfit.Ridge(alpha=5).fit([[0], [1], [2], [3]], [1, 3, 5, 7]).coef_.round(3)
    array([1.])
    """

    alpha: float = 1.0
    _: KW_ONLY
    positive: bool = False
    warm_start: bool = False
    max_iter: int | None = None
    solver: str = "auto"
    copy_X: bool = True

    _family, _several_targets = "ridge", True


@parameters
class SparseRegressor(LinearRegressor):
    _: KW_ONLY
    positive: bool = False
    precompute: Any = False
    selection: str = "cyclic"
    copy_X: bool = True


@parameters
class Lasso(SparseRegressor, Searching):
    """Least squares with an L1 penalty, which sets some weights to exactly 0.

    It minimises `½ mean (y - x·w - b)² + alpha ‖w‖₁`, for each column of y.

    See Also
    --------
    LassoCV : The same, with the penalty chosen from a list by cross-validation.

    Examples
    --------
    >>> import snugfit
    >>> X, y = [[0, 1], [1, 0], [2, 0], [3, 1]], [1, 3, 5, 7]
    >>> snugfit.Lasso(alpha=0.25).fit(X, y).coef_.round(2)
    array([1.8, 0. ])
    """

    alpha: float = 1.0
    _: KW_ONLY
    warm_start: bool = False

    _family, _several_targets = "lasso", True

    def _settings(self) -> Settings:
        return replace(super()._settings(), l1_ratio=1)


@parameters
class ElasticNet(SparseRegressor, Searching):
    """Least squares with a mix of the L1 and L2 penalties.

    It minimises `½ mean (y - x·w - b)² + alpha (l1_ratio ‖w‖₁ + ½ (1 - l1_ratio) ‖w‖²)`, for each
    column of y.

    See Also
    --------
    ElasticNetCV : The same, with the penalty chosen from a list by cross-validation.

    Examples
    --------
    >>> import snugfit
    >>> X, y = [[0, 1], [1, 0], [2, 0], [3, 1]], [1, 3, 5, 7]
    >>> snugfit.ElasticNet(alpha=0.5).fit(X, y).coef_.round(2)
    array([1.5, 0. ])
    """

    alpha: float = 1.0
    _: KW_ONLY
    l1_ratio: float = 0.5
    warm_start: bool = False

    _family, _several_targets = "elasticnet", True


@parameters
class LinearSVR(LinearRegressor, Searching):
    """Linear support vector regression, which ignores small errors.

    It minimises `C Σ loss + l1_ratio ‖w‖₁ + ½ (1 - l1_ratio) ‖w‖²`. Unlike scikit-learn's, it does
    not penalise the intercept.

    Parameters
    ----------
    epsilon : float
        The largest error that costs nothing, in the units of the labels.
    loss : "epsilon_insensitive" or "squared_epsilon_insensitive"
        The first is `max(0, abs(y - x·w - b) - epsilon)`, and the second is its square.

    Examples
    --------
    >>> import snugfit
    >>> model = snugfit.LinearSVR(C=10).fit([[0], [1], [2], [3]], [1, 3, 5, 7])
    >>> model.predict([[4]]).round(1)
    array([9.])
    """

    _: KW_ONLY
    epsilon: float = 0.0
    C: float = 1.0
    loss: str = "epsilon_insensitive"
    l1_ratio: float = 0.0
    warm_start: bool = False
    dual: bool | str = "auto"
    intercept_scaling: float = 1.0

    _family = "svr"


@parameters
class QuantileRegressor(LinearRegressor, Searching):
    """Quantile regression, which predicts a quantile of the label, such as its median.

    It minimises `mean pinball loss + alpha (l1_ratio ‖w‖₁ + ½ (1 - l1_ratio) ‖w‖²)`. The default
    `alpha` is scikit-learn's, and is so strong that it keeps no standardised feature.

    Parameters
    ----------
    quantile : float
        The share of the labels that should lie below the prediction, above 0 and below 1.

    Examples
    --------
    >>> import snugfit
    >>> X, y = [[0], [1], [2], [3], [4]], [1, 3, 500, 7, 9]
    >>> snugfit.QuantileRegressor(alpha=0.01).fit(X, y).predict([[2]]).round()
    array([5.])
    """

    _: KW_ONLY
    quantile: float = 0.5
    alpha: float = 1.0
    l1_ratio: float = 1.0
    warm_start: bool = False
    solver: str = "highs"
    solver_options: Any = None

    _family = "quantile"
