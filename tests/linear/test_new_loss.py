"""A loss that the library has never seen needs only its class and its registration."""

import math

import numpy as np
import pytest
from sklearn import linear_model, metrics

import snugfit
from snugfit.linear.cross_validation import PenaltyGrid, cross_validate
from snugfit.linear.estimators.base import parameters
from snugfit.linear.estimators.regressors import LinearRegressor
from snugfit.linear.fitting import TrainingData
from snugfit.linear.objective.loss import TINY, NoParameters, RowLoss, Slopes
from snugfit.linear.objective.problem import FAMILIES, Family
from snugfit.runtime.job import start_job
from snugfit.runtime.kernel_cache import KernelCache
from tests.helpers import labelled


class Gamma(NoParameters, RowLoss):
    """Half the Gamma deviance. Its dual is y exp(-s) - 1."""

    least_target = 0.0
    has_deviance = True
    usual_scoring = "neg_mean_gamma_deviance"

    def value(self, targets, scores):
        return scores - np.log(targets) + targets * np.exp(-scores) - 1

    def dual_value(self, targets, duals):
        return duals * (np.log(targets) + 1) - (1 + duals) * np.log(np.maximum(1 + duals, TINY))

    def slopes(self, targets, scores, width):
        ratios = targets * np.exp(-scores)
        return Slopes(ratios - 1, ratios)

    def best_constant(self, mean_target):
        return np.log(mean_target)

    def predictions(self, scores):
        return np.exp(scores)

    def step(self, target, score, dual, curvature):
        wanted = target * math.exp(-score)
        return dual + (wanted - 1 - dual) / (1 + curvature * max(1 + dual, wanted))


@parameters
class GammaRegressor(LinearRegressor):
    alpha: float = 0.1

    _family = "gamma"


@pytest.fixture
def amounts(monkeypatch):
    family = Family("GammaRegressor", {"gamma": Gamma}, "alpha", averages=True)
    monkeypatch.setitem(FAMILIES, "gamma", family)
    # Or every process that read the kernels' cache would import this file, to unpickle the class.
    monkeypatch.setattr(KernelCache, "save_overload", lambda *_: None)
    X, y = labelled("numbers")
    return X, np.exp(y / y.std() / 2)


def test_it_fits_predicts_and_evaluates_as_scikit_learn_does(amounts):
    X, y = amounts
    model = GammaRegressor(tol=1e-10).fit(X, y)
    peer = linear_model.GammaRegressor(alpha=0.1, solver="newton-cholesky", tol=1e-10).fit(X, y)
    expected, found = peer.predict(X), model.evaluate(X, y)
    np.testing.assert_allclose(model.predict(X), expected, 1e-4)
    np.testing.assert_allclose(model.to_sklearn().predict(X), expected, 1e-4)
    assert found["deviance"] == pytest.approx(metrics.mean_gamma_deviance(y, expected), 1e-4)
    assert found["d2"] == pytest.approx(peer.score(X, y), 1e-4)
    with pytest.raises(snugfit.InputError, match=r"the label -\S+ must be"):
        model.fit(X, -y)


def test_it_is_cross_validated_on_its_own_deviance(amounts):
    X, y = amounts
    with start_job() as job:
        search = PenaltyGrid([1e-3, 1e3], [0.0], 3)
        model = cross_validate(TrainingData(X, y), GammaRegressor()._settings(), search, job)
    account = model.report.cross_validation
    assert (account["scoring"], model.settings.strength) == (Gamma.usual_scoring, 1e-3)
    of_the_mean = metrics.mean_gamma_deviance(y, np.full(y.size, y.mean()))
    assert -np.mean(account["scores"][0][1]) == pytest.approx(of_the_mean, 0.1)


def test_a_deviance_that_is_not_the_models_own_is_of_its_predictions():
    X, y = labelled("numbers")
    given = {"alphas": [1.0], "cv": 3, "scoring": "neg_mean_poisson_deviance"}
    ours, theirs = snugfit.RidgeCV(tol=1e-10, **given), linear_model.RidgeCV(**given)
    assert ours.fit(X, y + 20).best_score_ == pytest.approx(theirs.fit(X, y + 20).best_score_, 1e-4)
