"""`LinearSVC`."""

from typing import Any

from snugfit.errors import InputError
from snugfit.linear.estimators.base import LinearClassifier
from snugfit.memory.limits import LimitSetting
from snugfit.runtime.files import PathLike


class LinearSVC(LinearClassifier):
    """A linear support vector machine for two classes, fitted inside a memory limit and certified.

    Minimises C Σ loss(y (x·w + b)) + ½‖w‖². Unlike scikit-learn's, it does not penalise b.

    Parameters
    ----------
    loss : {"squared_hinge", "hinge"}, default="squared_hinge"
    max_iter : int, default=1000
        The most passes over the data.

    The other parameters, and the attributes, are those of `snugfit.LogisticRegression`.
    """

    def __init__(
        self,
        *,
        loss: str = "squared_hinge",
        C: float = 1.0,
        tol: float = 1e-4,
        fit_intercept: bool = True,
        max_iter: int = 1000,
        memory_limit: LimitSetting = "auto",
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
        checkpoint: PathLike | None = None,
        spill_dir: PathLike | None = None,
        device: str = "auto",
        device_memory_limit: LimitSetting = "auto",
        dual: bool | str = "auto",
    ) -> None:
        self.loss = loss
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
        self.dual = dual

    def _loss_name(self) -> str:
        if self.loss not in ("hinge", "squared_hinge"):
            raise InputError(f'loss is {self.loss!r}, and must be "hinge" or "squared_hinge".')
        return self.loss
