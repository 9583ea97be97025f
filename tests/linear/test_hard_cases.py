"""Raw arrays with default settings. A warning fails a test, so each fit must end certified."""

import functools
import itertools
import warnings
from datetime import datetime
from fractions import Fraction

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import scipy.special
from sklearn import linear_model
from sklearn.base import is_classifier
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning

import snugfit
from benchmarks import clicks, flights, nist, sweep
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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
    X, y = X[:, :-1], delays > 120
    model = _certified(MODELS[name](class_weight="balanced"), X, y, weights)
    # Each class gets half of the total weight, whatever its number of rows.
    balanced = weights * weights.sum() / (2 * np.bincount(y, weights))[y.astype(int)]
    objective = stated_objective(model, X, y, balanced)
    assert model.report_.objective == pytest.approx(objective, rel=1e-7)
    by_hand = MODELS[name]().fit(X, y, balanced)
    assert objective == pytest.approx(stated_objective(by_hand, X, y, balanced), rel=2e-4)


def test_the_ends_of_the_l1_ratio():
    X, y = labelled("numbers")
    for ratio, peer in [
        (0, linear_model.Ridge(0.1 * y.size)),
        (1, linear_model.Lasso(0.1, **TIGHT)),
    ]:
        model = _certified(snugfit.ElasticNet(0.1, l1_ratio=ratio), X, y)
        np.testing.assert_allclose(model.coef_, peer.fit(X, y).coef_, atol=1e-9)


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [snugfit.LogisticRegression(C=3, l1_ratio=1), snugfit.Lasso(1 / 3 / 20_000)],
    ids=["logistic", "lasso"],
)
def test_a_weak_l1_penalty_on_the_click_log(model):
    X, y = clicks.matrix(20_000)
    assert model.set_params(random_state=0).fit(X[:, np.unique(X.indices)], y).report_.passes < 300


def _assert_no_worse(model, X, y, coef, intercept):
    """Than a point that was found without snugfit, which the dual bound may not pass."""
    theirs = stated_objective(model, X, y, None, coef, intercept)
    assert model.report_.objective * (1 - model.gap_) <= theirs * (1 + 1e-12)
    assert theirs <= model.report_.objective * (1 + 1e-3), "the reference is too loose"


def _factors(rows, columns):
    """20 latent factors and noise, in units from 0.1 to 1000, and a noisy signal."""
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(rows, 20))
    X = factors @ rng.normal(size=(20, columns)) + 0.3 * rng.normal(size=(rows, columns))
    return X * np.logspace(-1, 3, columns), factors @ rng.normal(size=20) + rng.normal(size=rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "columns", "limit", "route"),
    [
        (4000, 1300, "+100MB", "L-BFGS"),
        (500, 5000, "auto", "L-BFGS"),
        thorough(6000, 2000, "+100MB", "L-BFGS"),
        thorough(6000, 2600, "auto", "Newton"),
    ],
)
def test_ridge_on_dense_correlated_columns(rows, columns, limit, route):
    X, y = _factors(rows, columns)
    for shape in ((100, 5), (10, 5000)):  # so that no kernel compiles under the limit
        snugfit.Ridge().fit(*_factors(*shape))
    model = _certified(snugfit.Ridge(max_iter=60, memory_limit=limit, random_state=0), X, y)
    assert model.report_.route == route
    peer = linear_model.Ridge(solver="cholesky").fit(X, y)
    _assert_no_worse(model, X, y, peer.coef_, peer.intercept_)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["logistic", "poisson"])
def test_a_sketch_serves_changing_curvature_with_the_same_bits_on_any_threads(name):
    X, signal = _factors(1000, 4200)
    X /= X.std(axis=0)
    y = signal > 0 if name == "logistic" else np.exp(signal / 8).round()
    one, four = (_certified(MODELS[name](n_jobs=n, random_state=0), X, y) for n in (1, 4))
    assert (one.report_.route, one.report_.passes <= 60) == ("L-BFGS", True)
    np.testing.assert_array_equal(one.coef_, four.coef_)
    peer = getattr(linear_model, type(one).__name__)(tol=1e-7, max_iter=5000).fit(X, y)
    _assert_no_worse(one, X, y, peer.coef_, peer.intercept_)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [111, 18, thorough(48)])
def test_l1_on_sparse_columns_whose_support_outgrows_the_limit(seed):
    case = sweep.case(seed)
    assert (case.sparse, case.limit) == (True, "+100MB")
    X, y = sweep.data(case)
    for limit in ("+300MB", case.limit):  # the first has room to compile
        model = _certified(sweep.estimator(case).set_params(memory_limit=limit), X, y)
    peer = sweep.estimator(case, peer=True).fit(X, y)
    _assert_no_worse(model, X, y, peer.coef_, peer.intercept_)


@pytest.mark.slow
@pytest.mark.parametrize("C", [1e4, thorough(100)])
def test_separable_classes_with_a_weak_penalty(C):
    X, y = load_digits(return_X_y=True)
    model = _certified(snugfit.LogisticRegression(C=C, random_state=0), X, y)
    peer = linear_model.LogisticRegression(C=C, solver="newton-cg", tol=1e-12, max_iter=1000)
    with warnings.catch_warnings(action="ignore"):  # at such a tolerance it stops on rounding
        peer.fit(X, y)
    _assert_no_worse(model, X, y, peer.coef_, peer.intercept_)


@pytest.mark.thorough
def test_every_fold_of_separable_classes_is_certified():
    model = snugfit.LogisticRegressionCV(random_state=0).fit(*load_digits(return_X_y=True))
    assert max(model.report_.cross_validation["gap"], model.gap_) <= 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("classes", "unit"), [(200, 1), thorough(200, 3), thorough(1000, 1)])
def test_many_classes(classes, unit):
    rng = np.random.default_rng(0)
    y = rng.permutation(20 * classes) % classes
    X = unit * (rng.normal(size=(classes, 20))[y] + rng.normal(size=(y.size, 20)))
    model = _certified(snugfit.LogisticRegression(random_state=0), X, y)
    peer = linear_model.LogisticRegression(tol=1e-6, max_iter=1000).fit(X, y)
    _assert_no_worse(model, X, y, peer.coef_, peer.intercept_)


@pytest.mark.parametrize("per_second", [1e3, 1e6, 1e9])
def test_unix_times_in_small_units(per_second):
    rng = np.random.default_rng(0)
    X, age = rng.normal(size=(50_000, 5)), rng.random(50_000)
    y = rng.random(50_000) < scipy.special.expit(X @ rng.normal(size=5) + 2 * age - 1)
    unit, origin = 3.15e7 * per_second, 1.7e9 * per_second
    raw = np.column_stack([X, origin + unit * age])
    model = _certified(snugfit.LogisticRegression(C=1e4), raw, y)
    peer = linear_model.LogisticRegression(C=1e4, solver="newton-cholesky", tol=1e-10)
    coef = peer.fit(np.column_stack([X, age]), y).coef_ / [1, 1, 1, 1, 1, unit]
    _assert_no_worse(model, raw, y, coef, peer.intercept_ - coef[0, -1] * origin)


@pytest.mark.parametrize("spread", [1e15, 1e13, 1e11])
def test_times_in_nanoseconds_that_span_days_or_minutes(spread):
    for seed in range(5):
        X, y = labelled("numbers", seed)
        X[:, 1] = 1.7e18 + spread * X[:, 1]
        model = snugfit.Ridge(max_iter=15).fit(X, y)
        X[:, 1] = (X[:, 1] - 1.7e18) / spread * 1e7  # whose weight is as good as unpenalised too
        peer = linear_model.Ridge(solver="svd").fit(X, y)
        lowest = stated_objective(model, X, y, coef=peer.coef_, intercept=peer.intercept_)
        assert 1 - lowest / model.report_.objective <= model.gap_ <= model.tol


@pytest.mark.parametrize("ratio", [0, 0.5, 1])
def test_columns_of_times_that_are_minutes_apart(ratio):
    rng = np.random.default_rng(0)
    X, ordered = rng.normal(size=(5000, 8)), 1.7e9 + 3.15e7 * rng.random(5000)
    times = 1000 * (ordered[:, None] + np.cumsum(rng.exponential(60, (5000, 3)), axis=1))
    y = X @ rng.normal(size=8) + (ordered - 1.7e9) / 1e7 + rng.normal(size=5000)
    raw = np.column_stack([X, times])
    model = _certified(snugfit.ElasticNet(0.01, l1_ratio=ratio, max_iter=60), raw, y)
    # The times' weights are too small to be penalised, so the peer gets the rest's residuals.
    centred = np.column_stack([np.ones(5000), (times - times.mean(axis=0)) / 1e10])
    left = np.column_stack([X, y])
    left -= centred @ (fitted := np.linalg.lstsq(centred, left)[0])
    peer = linear_model.ElasticNet(0.01, l1_ratio=ratio or 1e-9, **TIGHT)
    coef = peer.fit(left[:, :-1], left[:, -1]).coef_
    constant, *of_times = fitted @ np.append(-coef, 1)
    coef = np.append(coef, np.divide(of_times, 1e10))
    _assert_no_worse(model, raw, y, coef, constant - coef[-3:] @ times.mean(axis=0))


@pytest.mark.slow
@pytest.mark.parametrize("share", [1e-3, thorough(1e-2)])
def test_hinge_with_a_rare_class(share):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(50_000, 20))
    risk = X @ rng.normal(size=20) / 4 + rng.normal(size=len(X))
    y = risk > np.quantile(risk, 1 - share)
    model = _certified(snugfit.LinearSVC(loss="hinge", max_iter=60, random_state=0), X, y)
    # Calling every row negative is optimal if duals exist that cancel the positives' features.
    design = np.column_stack([X, np.ones(len(X))])
    duals = scipy.optimize.linprog(
        np.zeros((~y).sum()), A_eq=design[~y].T, b_eq=design[y].sum(axis=0), bounds=(0, 1)
    )
    assert duals.success
    _assert_no_worse(model, X, y, np.zeros(20), -1.0)
