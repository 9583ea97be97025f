"""Raw arrays with default settings. A warning fails a test, so each fit must end certified."""

import functools
import itertools
import warnings
from datetime import datetime
from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse
from sklearn import linear_model
from sklearn.base import is_classifier
from sklearn.exceptions import ConvergenceWarning

import snugfit
from benchmarks import clicks, flights, nist
from tests.helpers import labelled, thorough
from tests.linear.references import TIGHT, stated_objective

MODELS = {
    "logistic": snugfit.LogisticRegression,
    "l1": functools.partial(snugfit.LogisticRegression, l1_ratio=1),
    "svm": snugfit.LinearSVC,
    "hinge": functools.partial(snugfit.LinearSVC, loss="hinge"),
    "ridge": snugfit.Ridge,
    "lasso": snugfit.Lasso,
    "net": snugfit.ElasticNet,
    "svr": functools.partial(snugfit.LinearSVR, epsilon=0.3),
    "poisson": snugfit.PoissonRegressor,
}


@functools.cache
def _flights():
    """Every tenth flight: miles, feet, a share of the day, a flag, ..., and the Unix time."""
    rows = [
        [
            *(float(f[name]) for name in ("month", "dep_delay", "sched_dep_time", "distance")),
            5280 * float(f["air_time"]),
            float(f["minute"]) / 1440,
            f["origin"] == "JFK",
            datetime.fromisoformat(f["time_hour"]).timestamp(),
            float(f["arr_delay"]),
        ]
        for f in itertools.islice(flights.all_flights(), 0, None, 10)
        if f["arr_delay"] != "NA"
    ]
    return np.array(rows)[:, :-1], np.array(rows)[:, -1]


def _certified(model, X, y, weights=None):
    model.fit(X, y, weights)
    assert model.gap_ <= 1e-4
    assert not model.report_.gap_is_estimate
    if model.get_params().get("class_weight") is None:
        assert stated_objective(model, X, y, weights) == pytest.approx(
            model.report_.objective, rel=1e-7
        )
    return model


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("name", MODELS)
def test_raw_flights_with_unix_times(name, form):
    (X, delays), model = _flights(), MODELS[name]()
    y = delays > 15 if is_classifier(model) else np.maximum(delays, 0)
    _certified(model, form(X), y)
    # The same family on standardised columns gives a point that the certificate must allow for.
    shifts, scales = X.mean(axis=0), X.std(axis=0)
    other = MODELS[name]().fit((X - shifts) / scales, y)
    coef = other.coef_ / scales
    elsewhere = stated_objective(model, X, y, None, coef, other.intercept_ - coef @ shifts)
    assert model.report_.objective * (1 - model.gap_) <= elsewhere


def test_raw_flights_in_three_classes():
    X, delays = _flights()
    for ratio in (0, 1):
        _certified(snugfit.LogisticRegression(l1_ratio=ratio), X, np.digitize(delays, [0, 30]))


@pytest.mark.parametrize("separable", [False, True])
@pytest.mark.parametrize("name", ["logistic", "l1", "svm", "hinge", "svr"])
def test_a_very_weak_penalty(name, separable):
    X, y = labelled("signs", rows=5000, features=30)
    _certified(MODELS[name](C=1e4), X, np.sign(X[:, 0] - X[:, 1]) if separable else y)


@pytest.mark.parametrize("name", ["logistic", "l1", "svm", thorough("hinge"), "poisson"])
def test_one_positive_in_ten_thousand(name):
    X, scores = labelled("numbers", rows=100_000, features=6)
    _certified(MODELS[name](), X, 1 * (scores > np.quantile(scores, 0.9999)))


@pytest.mark.parametrize("name", MODELS)
def test_duplicate_and_constant_columns(name):
    model = MODELS[name]()
    X, y = labelled("signs" if is_classifier(model) else "counts", rows=2000)
    X = np.column_stack(
        [X, X[:, 1], 1e6 * X[:, 3], 1e6 * X[:, 3], np.full((2000, 3), [0, 0.1, 1e9])]
    )
    _certified(model, X, y)
    np.testing.assert_array_equal(np.ravel(model.coef_)[-3:], 0)


@pytest.mark.parametrize("name", ["logistic", "lasso", "hinge"])
def test_a_million_rows_of_float32(name):
    model = MODELS[name]()
    X, y = labelled("signs" if is_classifier(model) else "numbers", rows=1_000_000, features=8)
    _certified(model, (X + 100).astype(np.float32), y)


@pytest.mark.parametrize("alpha", [1, 1e-6])
def test_counts_up_to_a_million(alpha):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (20_000, 5))
    y = rng.poisson(np.exp(6.5 + X @ [5, 2, 1, 0, 0]))
    assert (y.min(), y.max() > 10**6) == (0, True)
    model = _certified(snugfit.PoissonRegressor(alpha=alpha), X, y)
    np.testing.assert_allclose(model.coef_, [5, 2, 1, 0, 0], atol=0.01)


@pytest.mark.parametrize("name", ["logistic", "l1", "svm", "hinge"])
def test_balanced_classes_with_sample_weights(name):
    X, delays = _flights()
    weights = np.random.default_rng(0).lognormal(0, 2, delays.size)
    _certified(MODELS[name](class_weight="balanced"), X[:, :-1], delays > 120, weights)


def test_the_ends_of_the_l1_ratio():
    X, y = labelled("numbers")
    for ratio, peer in [
        (0, linear_model.Ridge(0.1 * y.size)),
        (1, linear_model.Lasso(0.1, **TIGHT)),
    ]:
        model = _certified(snugfit.ElasticNet(0.1, l1_ratio=ratio), X, y)
        np.testing.assert_allclose(model.coef_, peer.fit(X, y).coef_, atol=1e-9)


@pytest.mark.parametrize("name", ["logistic", "ridge"])
def test_wide_data_beside_unscaled_columns(name):
    X, y = clicks.matrix(20_000)
    raw = np.random.default_rng(0).normal([1.7e9, 1e4], [1e7, 3e3], (y.size, 2)) + 1e3 * y[:, None]
    _certified(MODELS[name](), scipy.sparse.hstack([X[:, np.unique(X.indices)], raw], "csr"), y)


@pytest.mark.parametrize("name", MODELS)
def test_constant_labels_and_a_single_row(name):
    if not is_classifier(model := MODELS[name]()):
        for X in (labelled("numbers")[0], np.ones((1, 3))):
            np.testing.assert_allclose(model.fit(X, np.full(len(X), 0.7)).predict(X), 0.7, atol=0.3)


@pytest.mark.skipif(not nist.FOLDER.exists(), reason="needs Debian's gretl-data")
@pytest.mark.parametrize("name", nist.DEGREES)
def test_nists_certified_coefficients(name):
    assert nist.correct_digits(name) >= 7


def test_least_squares_keeps_seven_digits_of_the_exact_rational_solution():
    """A parabola far from 0, and columns that are nearly collinear, as in NIST's sets."""
    rng = np.random.default_rng(0)
    t = 1950.0 + np.arange(30)
    X = np.column_stack([t, t**2, 1e5 * t + rng.integers(3000, size=30)])
    y = rng.integers(1000, size=30) + 3e-2 * t**2
    design = np.vectorize(Fraction)(np.column_stack([np.ones(30), X, y]))
    system = design[:, :-1].T @ design
    for k in range(4):
        system[k] /= system[k, k]
        system -= np.outer(system[:, k] * (np.arange(4) != k), system[k])
    model = snugfit.Ridge(alpha=0).fit(X, y)
    np.testing.assert_allclose([model.intercept_, *model.coef_], system[:, -1].astype(float), 1e-7)


def test_a_column_that_varies_only_in_its_last_digits_is_not_taken_for_a_constant():
    steps = np.random.default_rng(0).integers(100, size=300)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = snugfit.Ridge().fit(1.7e15 + steps[:, np.newaxis], steps)
    assert model.coef_ == pytest.approx([1], 0.01)


@pytest.mark.parametrize("alpha", [0, 1])
def test_a_row_without_weight_may_hold_anything(alpha):
    X, y = labelled("numbers")
    X[0, 1] = 1e20
    model = snugfit.Ridge(alpha).fit(X, y, np.arange(y.size) > 0)
    np.testing.assert_allclose(model.coef_, linear_model.Ridge(alpha).fit(X[1:], y[1:]).coef_)


@pytest.mark.parametrize(
    "model",
    [snugfit.LogisticRegression(C=3, l1_ratio=1), snugfit.Lasso(1 / 3 / 20_000)],
    ids=["logistic", "lasso"],
)
def test_a_weak_l1_penalty_on_the_click_log(model):
    X, y = clicks.matrix(20_000)
    assert model.set_params(random_state=0).fit(X[:, np.unique(X.indices)], y).report_.passes < 300
