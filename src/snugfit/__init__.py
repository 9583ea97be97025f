"""Train models inside the memory you have."""

import importlib
from typing import TYPE_CHECKING, Any

from snugfit.errors import InputError, MemoryLimitError

if TYPE_CHECKING:
    from snugfit.data.cache import clear_cache
    from snugfit.data.converting import convert
    from snugfit.data.dataset import Dataset
    from snugfit.exporting.files import export
    from snugfit.linear.estimators.classifiers import LinearSVC, LogisticRegression
    from snugfit.linear.estimators.generalised import (
        GammaRegressor,
        PoissonRegressor,
        TweedieRegressor,
    )
    from snugfit.linear.estimators.path import fit_path
    from snugfit.linear.estimators.refreshing import refresh
    from snugfit.linear.estimators.regressors import (
        ElasticNet,
        Lasso,
        LinearSVR,
        QuantileRegressor,
        Ridge,
    )
    from snugfit.linear.estimators.validated import (
        ElasticNetCV,
        LassoCV,
        LogisticRegressionCV,
        RidgeCV,
    )
    from snugfit.linear.loading import load
    from snugfit.report.html import write_report
    from snugfit.report.inspection import inspect
    from snugfit.report.predictions import write_predictions

__version__ = "0.1.0"
__all__ = [
    "Dataset",
    "ElasticNet",
    "ElasticNetCV",
    "GammaRegressor",
    "InputError",
    "Lasso",
    "LassoCV",
    "LinearSVC",
    "LinearSVR",
    "LogisticRegression",
    "LogisticRegressionCV",
    "MemoryLimitError",
    "PoissonRegressor",
    "QuantileRegressor",
    "Ridge",
    "RidgeCV",
    "TweedieRegressor",
    "clear_cache",
    "convert",
    "export",
    "fit_path",
    "inspect",
    "load",
    "refresh",
    "write_predictions",
    "write_report",
]

# Imported on first use: the command starts at once, and never pays for scikit-learn.
_HOMES = {
    "Dataset": "data.dataset",
    "ElasticNet": "linear.estimators.regressors",
    "ElasticNetCV": "linear.estimators.validated",
    "GammaRegressor": "linear.estimators.generalised",
    "Lasso": "linear.estimators.regressors",
    "LassoCV": "linear.estimators.validated",
    "LinearSVC": "linear.estimators.classifiers",
    "LinearSVR": "linear.estimators.regressors",
    "LogisticRegression": "linear.estimators.classifiers",
    "LogisticRegressionCV": "linear.estimators.validated",
    "PoissonRegressor": "linear.estimators.generalised",
    "QuantileRegressor": "linear.estimators.regressors",
    "Ridge": "linear.estimators.regressors",
    "RidgeCV": "linear.estimators.validated",
    "TweedieRegressor": "linear.estimators.generalised",
    "clear_cache": "data.cache",
    "convert": "data.converting",
    "export": "exporting.files",
    "fit_path": "linear.estimators.path",
    "inspect": "report.inspection",
    "load": "linear.loading",
    "refresh": "linear.estimators.refreshing",
    "write_predictions": "report.predictions",
    "write_report": "report.html",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'snugfit' has no attribute {name!r}")
    if _HOMES[name].startswith("linear.estimators"):
        # Now, or a fit would grow the process by the solvers just before it states "+100MB".
        importlib.import_module("snugfit.linear.estimators.jobs")
    return getattr(importlib.import_module(f"snugfit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
