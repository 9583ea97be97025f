"""`LogisticRegression`."""

from typing import Any

import numpy as np

from snugfit.linear.estimators.base import LinearClassifier
from snugfit.linear.objective.logistic import probabilities
from snugfit.memory.arrays import Array
from snugfit.memory.limits import LimitSetting
from snugfit.runtime.files import PathLike


class LogisticRegression(LinearClassifier):
    """Logistic regression for two classes, fitted inside a memory limit and certified.

    Minimises C Σ log(1 + exp(-y (x·w + b))) + ½‖w‖².

    Parameters
    ----------
    C : float, default=1.0
        The inverse of the penalty's strength.
    tol : float, default=1e-4
        Stop once `gap_` is at most this.
    fit_intercept : bool, default=True
        The intercept is never penalised.
    max_iter : int, default=100
        The most passes over the data. The last one only certifies.
    memory_limit : int or str, default="auto"
        A ceiling on the whole process's resident memory: bytes, "2GB", "512MiB", "+500MB"
        (above what it holds now) or "auto".
    n_jobs : int or None, default=None
        Threads. None uses all cores.
    random_state : int, RandomState or None, default=None
        Seeds the order of the rows.
    verbose : int, default=0
        Print a line for each pass.
    checkpoint : path or None, default=None
        A folder in which each pass is saved. The same fit, run again, goes on from there.
    spill_dir : path or None, default=None
        Where per-row state goes when memory is short. None is the cache folder.
    device, device_memory_limit
        Fits run on the CPU, so `device` is "auto" or "cpu".
    solver, dual
        Accepted for scikit-learn's sake. They have no effect.

    Attributes
    ----------
    coef_, intercept_, classes_, n_features_in_, n_iter_
        As in scikit-learn. For a table, `coef_` is in the columns' own units.
    gap_ : float
        A proven upper bound on (objective - optimum) / objective.
    report_ : FitReport
        Passes, seconds, peak memory, bytes moved and the gap after each pass.
    """

    def __init__(
        self,
        *,
        C: float = 1.0,
        tol: float = 1e-4,
        fit_intercept: bool = True,
        max_iter: int = 100,
        memory_limit: LimitSetting = "auto",
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
        checkpoint: PathLike | None = None,
        spill_dir: PathLike | None = None,
        device: str = "auto",
        device_memory_limit: LimitSetting = "auto",
        solver: str = "lbfgs",
        dual: bool = False,
    ) -> None:
        self.C = C
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.max_iter = max_iter
        self.memory_limit = memory_limit
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose
        self.checkpoint = checkpoint
        self.spill_dir = spill_dir
        self.device = device
        self.device_memory_limit = device_memory_limit
        self.solver = solver
        self.dual = dual

    def _loss_name(self) -> str:
        return "logistic"

    def predict_proba(self, X: Any) -> Array:
        """For each row, the probability of each of `classes_`."""
        return self._collect(X, _both_probabilities)

    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of `predict_proba`."""
        return self._collect(X, lambda scores: -np.logaddexp(0, np.outer(scores, [1, -1])))


def _both_probabilities(scores: Array) -> Array:
    return probabilities(np.outer(scores, [-1, 1]))
