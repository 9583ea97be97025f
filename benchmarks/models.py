"""Each model's objective, and each library's ways to minimise it, all without an intercept.

A strength is always given as C, in C Σ loss + penalty. A peer's effort is its cap on iterations.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import snugfit

THREADS = len(os.sched_getaffinity(0))
LOSSES = {
    "logistic": lambda y, s: np.logaddexp(0, (1 - 2 * y) * s),
    "hinge": lambda y, s: np.maximum(1 + (1 - 2 * y) * s, 0),
    "squared_hinge": lambda y, s: np.maximum(1 + (1 - 2 * y) * s, 0) ** 2,
    "squared": lambda y, s: (y - s) ** 2 / 2,
    "absolute": lambda y, s: np.abs(y - s),
    "poisson": lambda y, s: np.exp(s) - y * s - y,  # half the deviance, as each y is 0 or 1
}


class Model(NamedTuple):
    loss: str
    l1_ratio: float = 0.0

    def objective(self, C: float, X, y, coef) -> float:
        coef = np.ravel(coef).astype(float)
        scores = np.concatenate([X[k : k + 50_000] @ coef for k in range(0, y.size, 50_000)])
        penalty = self.l1_ratio * np.abs(coef).sum() + (1 - self.l1_ratio) * coef @ coef / 2
        return C * LOSSES[self.loss](y, scores).sum() + penalty

    def snugfit(self, C: float, rows: int):
        alpha = 1 / (C * rows)
        make = {
            "logistic": partial(snugfit.LogisticRegression, C=C, l1_ratio=self.l1_ratio),
            "hinge": partial(snugfit.LinearSVC, C=C, loss="hinge"),
            "squared_hinge": partial(snugfit.LinearSVC, C=C),
            "squared": partial(snugfit.ElasticNet, alpha, l1_ratio=self.l1_ratio)
            if self.l1_ratio
            else partial(snugfit.Ridge, 1 / C),
            "absolute": partial(snugfit.LinearSVR, C=C),
            "poisson": partial(snugfit.PoissonRegressor, alpha=alpha),
        }
        return make[self.loss](fit_intercept=False, random_state=0, max_iter=1000)


MODELS = {
    "Logistic": Model("logistic"),
    "L1 logistic": Model("logistic", 1.0),
    "Hinge": Model("hinge"),
    "Squared hinge": Model("squared_hinge"),
    "Ridge": Model("squared"),
    "Lasso": Model("squared", 1.0),
    "Elastic net": Model("squared", 0.5),
    "SVR": Model("absolute"),
    "Poisson": Model("poisson"),
}


class Peer(NamedTuple):
    make: Callable  # takes max_iter
    by_columns: bool = False  # it gets the matrix in the layout and the type that it computes in
    dtype: type = np.float32


def peers(model: Model, C: float, rows: int, dense: bool) -> dict[str, Peer]:
    import celer
    import glum
    import skglm
    import snapml
    from sklearn import linear_model, svm

    alpha, ratio = 1 / (C * rows), model.l1_ratio

    def peer(make, by_columns=False, dtype=np.float32, **parameters) -> Peer:
        tight = {"gradient_tol" if make is glum.GeneralizedLinearRegressor else "tol": 1e-12}
        return Peer(partial(make, fit_intercept=False, **tight, **parameters), by_columns, dtype)

    snap = partial(peer, regularizer=1 / C, n_jobs=THREADS)
    liblinear = partial(peer, dtype=np.float64, C=C, random_state=0)
    logistic = partial(peer, linear_model.LogisticRegression, C=C)
    family = {"logistic": "binomial", "squared": "normal", "poisson": "poisson"}.get(model.loss)
    found = {}
    if dense and family:  # it builds a Hessian of all the features
        found["glum"] = peer(
            glum.GeneralizedLinearRegressor, family=family, alpha=alpha, l1_ratio=ratio
        )
    if model == Model("logistic"):
        found["Snap ML"] = snap(snapml.LogisticRegression)
        found["scikit-learn liblinear"] = liblinear(
            linear_model.LogisticRegression, solver="liblinear", dual=True
        )
        found["scikit-learn lbfgs"] = logistic()
        if dense:
            found["scikit-learn newton-cholesky"] = logistic(solver="newton-cholesky")
    elif model.loss == "logistic":
        found["Snap ML"] = snap(snapml.LogisticRegression, True, penalty="l1", dual=False)
        found["scikit-learn liblinear"] = liblinear(
            linear_model.LogisticRegression, solver="liblinear", l1_ratio=1
        )
        found["celer"] = peer(celer.LogisticRegression, True, np.float64, C=C)
        found["skglm"] = peer(skglm.SparseLogisticRegression, True, np.float64, alpha=alpha)
    elif model.loss.endswith("hinge"):
        found["Snap ML"] = snap(snapml.SupportVectorMachine, loss=model.loss)
        found["scikit-learn dual"] = liblinear(svm.LinearSVC, loss=model.loss, dual=True)
        if model.loss == "squared_hinge":
            found["scikit-learn primal"] = liblinear(svm.LinearSVC, dual=False)
    elif model == Model("squared"):
        found["Snap ML"] = snap(snapml.LinearRegression)
        for solver in ["sparse_cg"] + ["cholesky"] * dense:
            found[f"scikit-learn {solver}"] = peer(
                linear_model.Ridge, alpha=1 / C, solver=solver, copy_X=False
            )
    elif model.loss == "squared":
        net = {"alpha": alpha, "l1_ratio": ratio}
        found["scikit-learn"] = peer(linear_model.ElasticNet, True, copy_X=False, **net)
        if dense and rows > 10_000:
            found["scikit-learn Gram"] = peer(
                linear_model.ElasticNet, True, precompute=True, copy_X=False, **net
            )
        found["celer"] = peer(celer.ElasticNet, True, **net)
        found["skglm"] = peer(skglm.ElasticNet, True, **net)
        if ratio == 1:
            found["Snap ML"] = snap(snapml.LinearRegression, True, penalty="l1", dual=False)
    elif model.loss == "absolute":
        found["scikit-learn"] = liblinear(svm.LinearSVR)
    else:
        for solver in ["lbfgs"] + ["newton-cholesky"] * dense:
            found[f"scikit-learn {solver}"] = peer(
                linear_model.PoissonRegressor, alpha=alpha, solver=solver
            )
    return found
