"""Every loss and penalty: its estimator, a peer that solves it tightly, and its objective."""

import warnings
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import scipy.sparse
import scipy.special
from sklearn import linear_model, svm
from sklearn.base import is_classifier

import snugfit
from tests.helpers import EPSILON, LOSS_FORMULAS, POWERS, QUANTILE

TIGHT = {"tol": 1e-12, "max_iter": 100_000}
_logistic = partial(linear_model.LogisticRegression, solver="newton-cholesky", **TIGHT)
_saga = partial(linear_model.LogisticRegression, solver="saga", random_state=0, **TIGHT)


class Case(NamedTuple):
    labels: str
    estimator: Any
    parameters: dict
    peer: Any = None  # None: SciPy's L-BFGS-B, since LIBLINEAR would penalise the intercept


CASES = {
    "logistic": Case("signs", snugfit.LogisticRegression, {"C": 0.2}, _logistic),
    "logistic-l1": Case("signs", snugfit.LogisticRegression, {"C": 0.1, "l1_ratio": 1}, _saga),
    "logistic-net": Case("signs", snugfit.LogisticRegression, {"C": 0.1, "l1_ratio": 0.6}, _saga),
    "multinomial": Case("classes", snugfit.LogisticRegression, {"C": 0.2}, _logistic),
    "multinomial-l1": Case("classes", snugfit.LogisticRegression, {"C": 0.2, "l1_ratio": 1}, _saga),
    "multinomial-net": Case(
        "classes", snugfit.LogisticRegression, {"C": 0.2, "l1_ratio": 0.5}, _saga
    ),
    "hinge": Case(
        "signs",
        partial(snugfit.LinearSVC, loss="hinge"),
        {"C": 0.1},
        partial(svm.SVC, kernel="linear", tol=1e-8),
    ),
    "squared-hinge": Case("signs", snugfit.LinearSVC, {"C": 0.1}),
    "squared-hinge-l1": Case("signs", snugfit.LinearSVC, {"C": 0.03, "penalty": "l1"}),
    "svr": Case(
        "numbers",
        snugfit.LinearSVR,
        {"C": 0.1, "epsilon": EPSILON},
        partial(svm.SVR, kernel="linear", tol=1e-8),
    ),
    "squared-svr": Case(
        "numbers",
        partial(snugfit.LinearSVR, loss="squared_epsilon_insensitive"),
        {"C": 0.05, "epsilon": EPSILON},
    ),
    "ridge": Case("numbers", snugfit.Ridge, {"alpha": 20}, linear_model.Ridge),
    "ridge-positive": Case(
        "numbers",
        snugfit.Ridge,
        {"alpha": 20, "positive": True},
        partial(linear_model.Ridge, **TIGHT),
    ),
    "lasso": Case("numbers", snugfit.Lasso, {"alpha": 0.05}, partial(linear_model.Lasso, **TIGHT)),
    "lasso-positive": Case(
        "numbers",
        snugfit.Lasso,
        {"alpha": 0.05, "positive": True},
        partial(linear_model.Lasso, **TIGHT),
    ),
    "elasticnet": Case(
        "numbers", snugfit.ElasticNet, {"alpha": 0.1}, partial(linear_model.ElasticNet, **TIGHT)
    ),
    "poisson": Case(
        "counts",
        snugfit.PoissonRegressor,
        {"alpha": 0.1},
        partial(linear_model.PoissonRegressor, solver="newton-cholesky", **TIGHT),
    ),
    "gamma": Case(
        "amounts",
        snugfit.GammaRegressor,
        {"alpha": 0.1},
        partial(linear_model.GammaRegressor, solver="newton-cholesky", **TIGHT),
    ),
    "gamma-net": Case("amounts", snugfit.GammaRegressor, {"alpha": 0.05, "l1_ratio": 0.5}),
    "tweedie": Case(
        "claims",
        snugfit.TweedieRegressor,
        {"alpha": 0.1, "power": POWERS["compound_poisson"]},
        partial(linear_model.TweedieRegressor, solver="newton-cholesky", **TIGHT),
    ),
    "quantile": Case(
        "numbers",
        snugfit.QuantileRegressor,
        {"alpha": 0.01, "quantile": QUANTILE},
        linear_model.QuantileRegressor,
    ),
    "quantile-l2": Case(
        "numbers", snugfit.QuantileRegressor, {"alpha": 0.03, "quantile": QUANTILE, "l1_ratio": 0}
    ),
    "hinge-l1": Case("signs", snugfit.LinearSVC, {"C": 0.1, "penalty": "l1", "loss": "hinge"}),
}
_LOSSES = {
    "LogisticRegression": "logistic",
    "PoissonRegressor": "poisson",
    "GammaRegressor": "gamma",
    "TweedieRegressor": "compound_poisson",
    "QuantileRegressor": "pinball",
}


def stated_objective(model, X, y, weights=None, coef=None, intercept=None):
    """That of scikit-learn's documentation, at the model's own weights or at those given."""
    coef = np.atleast_2d(model.coef_ if coef is None else coef)
    scores = X @ coef.T + (model.intercept_ if intercept is None else intercept)
    weights = np.ones(len(y)) if weights is None else weights
    name, given = type(model).__name__, model.get_params()
    ratio = given.get("l1_ratio", name == "Lasso" or given.get("penalty") == "l1")
    penalty = ratio * np.abs(coef).sum() + (1 - ratio) * (coef**2).sum() / 2
    usual = _LOSSES.get(name, "squared")
    targets = y[:, np.newaxis]
    if is_classifier(model):
        targets = np.where(targets == np.unique(y)[-len(coef) :], 1, -1)
    if usual == "logistic" and len(coef) > 1:
        losses = -scipy.special.log_softmax(scores, axis=1)[targets > 0]
    else:
        losses = LOSS_FORMULAS[given.get("loss", usual)](targets, scores).sum(axis=1)
    if "C" in given:
        return model.C * weights @ losses + penalty
    if name == "Ridge":
        return 2 * (weights @ losses + model.alpha * penalty)
    return np.average(losses, weights=weights) + model.alpha * penalty


def _polished(peer, X, y, weights):
    """LIBSVM keeps its kernel in float32, so it only tells which rows lie on a corner of the loss.

    The other rows' duals are at their bounds, which makes the conditions for an optimum linear.
    """
    costs = peer.C * (np.ones(len(y)) if weights is None else weights)
    scores = X @ peer.coef_.ravel() + peer.intercept_
    if is_classifier(peer):
        corners = signs = np.where(y == peer.classes_[1], 1.0, -1.0)
    else:
        signs = np.sign(y - scores)
        corners = y - peer.epsilon * signs
    beyond = signs * (corners - scores)
    free = (np.abs(beyond) < 1e-4) & (costs > 0)
    duals = costs * signs * ((beyond > 0) & ~free)
    rows, ones = X[free], np.ones((free.sum(), 1))
    system = np.block([[rows @ rows.T, ones], [ones.T, 0]])
    wanted = np.append(corners[free] - rows @ (duals @ X), -duals.sum())
    *duals[free], intercept = np.linalg.lstsq(system, wanted)[0]
    return duals @ X, intercept


def _by_programming(model, X, y, weights):
    """From the dual: a linear program for the hinge with L1, and a quadratic one for a quantile."""
    ones = np.ones((1, len(y)))
    if is_classifier(model):
        bounds = np.sort([0 * y, model.C * weights * y], axis=0).T
        limits = np.vstack([X.T, -X.T]), np.ones(2 * X.shape[1])
        found = scipy.optimize.linprog(-y, *limits, ones, [0], bounds)
        return np.subtract(*-found.ineqlin.marginals.reshape(2, -1)), -found.eqlin.marginals[0]
    costs, q = weights / weights.sum() / model.alpha, model.quantile
    duals = scipy.optimize.minimize(
        lambda a: (a @ X @ (a @ X) / 2 - a @ y, X @ (a @ X) - y),
        0 * y,
        jac=True,
        method="SLSQP",
        bounds=np.outer(costs, [q - 1, q]),
        constraints=scipy.optimize.LinearConstraint(ones, 0, 0),
        options={"ftol": 1e-14, "maxiter": 2000},
    ).x
    errors = y - X @ (duals @ X)
    return duals @ X, np.quantile(errors, q, method="inverted_cdf", weights=weights)


def optimum(case, X, y, weights=None):
    X, model = X.toarray() if scipy.sparse.issparse(X) else X, case.estimator(**case.parameters)
    at = partial(stated_objective, model, X, y, weights)
    if case.peer:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # at such a tolerance it may stop on rounding
            peer = case.peer(**case.parameters).fit(X, y, sample_weight=weights)
        reached = at(peer.coef_, peer.intercept_)
        if isinstance(peer, svm.SVC | svm.SVR):
            return min(reached, at(*_polished(peer, X, y, weights)))
        return reached
    if case.parameters.get("loss") == "hinge" or "quantile" in case.parameters:
        return at(*_by_programming(model, X, y, np.ones(len(y)) if weights is None else weights))
    count, given = X.shape[1], case.parameters
    l1 = given.get("penalty") == "l1" or given.get("l1_ratio", 0) * given.get("alpha", 0)

    def of_parts(parts):  # the weights' positive and negative parts, which makes L1 smooth
        coef = parts[:count] - parts[count:-1]
        return at(coef, parts[-1]) + l1 * (parts[:-1].sum() - np.abs(coef).sum())

    bounds, options = [(0, None)] * 2 * count + [(None, None)], {"ftol": 1e-15, "gtol": 1e-9}
    if not l1:
        return scipy.optimize.minimize(lambda z: at(z[:-1], z[-1]), np.zeros(count + 1)).fun
    return scipy.optimize.minimize(
        of_parts, np.zeros(2 * count + 1), bounds=bounds, options=options
    ).fun
