"""`Ridge`, `Lasso`, `ElasticNet`, `LinearSVR` and `QuantileRegressor`."""

from dataclasses import KW_ONLY, replace
from typing import Any

from snugfit.linear.estimators.base import LinearRegressor, Searching, parameters
from snugfit.linear.settings import Settings


@parameters
class Ridge(LinearRegressor, Searching):
    """Least squares with an L2 penalty. It streams, and is certified.

    Minimises Σ (y - x·w - b)² + alpha ‖w‖², for each column of y.

    Parameters
    ----------
    alpha : float, default=1.0
        0 gives ordinary least squares.
    positive : bool, default=False
        Allow no negative weight.
    warm_start : bool, default=False
    solver, copy_X
        Accepted for scikit-learn's sake. They have no effect, and X is never changed.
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
    """Least squares with an L1 penalty. It streams, and is certified.

    Minimises ½ mean (y - x·w - b)² + alpha ‖w‖₁, for each column of y.

    Parameters
    ----------
    alpha : float, default=1.0
    positive : bool, default=False
        Allow no negative weight.
    warm_start : bool, default=False
    precompute, selection, copy_X
        Accepted for scikit-learn's sake. They have no effect, and X is never changed.
    """

    alpha: float = 1.0
    _: KW_ONLY
    warm_start: bool = False

    _family, _several_targets = "lasso", True

    def _settings(self) -> Settings:
        return replace(super()._settings(), l1_ratio=1)


@parameters
class ElasticNet(SparseRegressor, Searching):
    """Least squares with both penalties. It streams, and is certified.

    Minimises ½ mean (y - x·w - b)² + alpha (l1_ratio ‖w‖₁ + ½ (1 - l1_ratio) ‖w‖²).

    Parameters
    ----------
    l1_ratio : float, default=0.5
    alpha, positive, warm_start, precompute, selection, copy_X
        As in `Lasso`.
    """

    alpha: float = 1.0
    _: KW_ONLY
    l1_ratio: float = 0.5
    warm_start: bool = False

    _family, _several_targets = "elasticnet", True


@parameters
class LinearSVR(LinearRegressor, Searching):
    """Linear support vector regression. It streams, and is certified.

    Minimises C Σ max(0, |y - x·w - b| - epsilon) + ½‖w‖². Unlike scikit-learn's, it leaves b free.

    Parameters
    ----------
    epsilon : float, default=0.0
    C : float, default=1.0
    loss : {"epsilon_insensitive", "squared_epsilon_insensitive"}, default="epsilon_insensitive"
    l1_ratio : float, default=0.0
        The share of the penalty that is ‖w‖₁.
    warm_start : bool, default=False
    dual, intercept_scaling
        Accepted for scikit-learn's sake. They have no effect.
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
    """A quantile of y, such as its median, as x·w + b. It streams, and is certified.

    Minimises the mean pinball loss + alpha ‖w‖₁.

    Parameters
    ----------
    quantile : float, default=0.5
    alpha : float, default=1.0
        The default is scikit-learn's, and so strong that it keeps no standardised feature.
    l1_ratio : float, default=1.0
        The share of the penalty that is ‖w‖₁. The rest is ½‖w‖².
    warm_start : bool, default=False
    solver, solver_options
        Accepted for scikit-learn's sake. They have no effect.
    """

    _: KW_ONLY
    quantile: float = 0.5
    alpha: float = 1.0
    l1_ratio: float = 1.0
    warm_start: bool = False
    solver: str = "highs"
    solver_options: Any = None

    _family = "quantile"
