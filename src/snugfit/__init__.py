"""Train models inside the memory you have."""

import importlib
from typing import TYPE_CHECKING, Any

from snugfit.errors import InputError, MemoryLimitError

if TYPE_CHECKING:
    from snugfit.data.cache import clear_cache
    from snugfit.data.converting import convert
    from snugfit.data.dataset import Dataset
    from snugfit.linear.estimators.loading import load
    from snugfit.linear.estimators.logistic import LogisticRegression
    from snugfit.linear.estimators.svm import LinearSVC
    from snugfit.report.html import write_report
    from snugfit.report.inspection import inspect
    from snugfit.report.predictions import write_predictions

__version__ = "0.1.0"
__all__ = [
    "Dataset",
    "InputError",
    "LinearSVC",
    "LogisticRegression",
    "MemoryLimitError",
    "clear_cache",
    "convert",
    "inspect",
    "load",
    "write_predictions",
    "write_report",
]

# Imported on first use: the command starts at once, and never pays for scikit-learn.
_HOMES = {
    "Dataset": "data.dataset",
    "LinearSVC": "linear.estimators.svm",
    "LogisticRegression": "linear.estimators.logistic",
    "clear_cache": "data.cache",
    "convert": "data.converting",
    "inspect": "report.inspection",
    "load": "linear.estimators.loading",
    "write_predictions": "report.predictions",
    "write_report": "report.html",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'snugfit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"snugfit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
