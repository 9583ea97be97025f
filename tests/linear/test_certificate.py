"""Under dual ascent, the objective is never further from a peer's optimum than `gap_` says."""

import itertools
import warnings

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

import snugfit
from snugfit.linear.objective.certificate import FeatureSlice, ScoredRows, certify, group_sums
from snugfit.linear.objective.loss import step
from snugfit.linear.objective.problem import LOSSES, Problem
from tests.helpers import MARGIN_LOSSES, objective, problem, reference_optimum


def estimator(loss, **parameters):
    if loss == "logistic":
        return snugfit.LogisticRegression(**parameters)
    return snugfit.LinearSVC(loss=loss, **parameters)


@pytest.fixture(autouse=True)
def on_duals(force):
    force("dual")


CASES = [
    (loss, *flags, (number + sum(flags)) % 2)
    for number, loss in enumerate(MARGIN_LOSSES)
    for flags in itertools.product([False, True], repeat=3)
]


@pytest.mark.parametrize(("loss", "sparse", "intercept", "sorted_by_label", "draw"), CASES)
def test_the_gap_bounds_the_distance_wherever_a_fit_stops(
    cramp, tmp_path, loss, sparse, intercept, sorted_by_label, draw
):
    seed = CASES.index((loss, sparse, intercept, sorted_by_label, draw))
    rng = np.random.default_rng(seed)
    X, y = problem(seed, rows=200, features=int(rng.integers(3, 30)), sparse=sparse)
    X = X.astype(rng.choice([np.float32, np.float64]))
    if sorted_by_label:
        X, y = X[np.argsort(y)], np.sort(y)
    C = 10 ** rng.uniform(-3, -0.5)
    cramp(
        window_bytes=[0, 9000][draw],  # one block, or a few
        fast=int(rng.choice([0, 8000, 100_000])),
        spill=rng.random() < 0.5,
    )
    data = (snugfit.convert(X, y, out=tmp_path / "store"),) if rng.random() < 0.5 else (X, y)
    optimum = reference_optimum(loss, C, X, y, intercept)
    for passes in (1, 2, 3, 5, 8, 5000):
        model = estimator(loss, C=C, fit_intercept=intercept, max_iter=passes, random_state=seed)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model.set_params(n_jobs=int(rng.choice([1, 2, 4]))).fit(*data)
        reached = objective(loss, C, X, y, model.coef_, model.intercept_)
        assert reached == pytest.approx(model.report_.objective, rel=1e-12)
        assert (reached - optimum) / reached <= model.gap_
        assert [w.category for w in caught] == [ConvergenceWarning] * (model.gap_ > 1e-4)
    assert model.gap_ <= 1e-4
    assert optimum <= reached * (1 + 1e-5), "the reference is too loose to test anything"


@pytest.mark.parametrize("loss", MARGIN_LOSSES)
@pytest.mark.parametrize("seed", range(5))
def test_the_dual_bound_holds_for_duals_that_ignore_the_intercept(loss, seed):
    """They maximise a dual that lies above this problem's optimum, unless it is corrected."""
    X, y = problem(seed, features=4)
    C, y, duals = 0.1, y.astype(float), np.zeros(y.size)
    coef = np.zeros(4)
    for row in np.random.default_rng(seed).integers(y.size, size=20_000):
        new = step(LOSSES[loss](), y[row], X[row] @ coef, duals[row], C * X[row] @ X[row])
        coef += C * (new - duals[row]) * X[row]
        duals[row] = new
    rows, bounds = ScoredRows(y, np.full(y.size, C), X @ coef, duals), {}
    piece = FeatureSlice(coef[:, None], C * (duals @ X)[:, None], np.linalg.norm(X, axis=0))
    for intercept in (False, True):
        stated = Problem(LOSSES[loss](), C, intercept)
        sums = group_sums(stated.loss, rows, 0.5, False, np.array([0, rows.costs.size]))[0]
        bounds[intercept] = certify(stated, sums, 0.5, lambda of: [of(piece)]).bounds.dual
    assert bounds[True] <= reference_optimum(loss, C, X, y, True) < bounds[False]


@pytest.mark.parametrize("loss", MARGIN_LOSSES)
@pytest.mark.parametrize("intercept", [False, True])
def test_a_tight_tolerance_is_met(loss, intercept):
    X, y = problem()
    model = estimator(loss, C=0.1, fit_intercept=intercept, tol=1e-11, random_state=0).fit(X, y)
    reached = objective(loss, 0.1, X, y, model.coef_, model.intercept_)
    assert reached <= reference_optimum(loss, 0.1, X, y, intercept) * (1 + 1e-11)


@pytest.mark.parametrize("loss", MARGIN_LOSSES)
def test_a_tolerance_of_zero_stops_at_rounding(loss):
    with pytest.warns(ConvergenceWarning):
        model = estimator(loss, C=0.01, tol=0, max_iter=500, random_state=0).fit(*problem())
    assert 0 < model.gap_ < 1e-11
    assert model.report_.passes < 500


@pytest.mark.parametrize("loss", MARGIN_LOSSES)
def test_threads_and_spilling_change_no_bit_and_seeds_agree_within_the_gap(cramp, loss):
    X, y = problem(rows=1000, sparse=True)
    models = []
    for n_jobs, spill, seed in [(1, False, 0), (1, False, 0), (4, True, 0), (2, False, 1)]:
        cramp(5000, fast=30_000, spill=spill)
        models.append(estimator(loss, C=0.3, n_jobs=n_jobs, random_state=seed).fit(X, y))
    first, *same, other = models
    for model in same:
        np.testing.assert_array_equal(model.coef_, first.coef_)
        assert (model.intercept_, model.gap_) == (first.intercept_, first.gap_)
    assert not np.array_equal(other.coef_, first.coef_)
    objectives = first.report_.objective, other.report_.objective
    assert np.ptp(objectives) / max(objectives) <= max(first.gap_, other.gap_)


def test_a_small_working_set_saves_most_passes(cramp):
    X, y = problem(rows=2000, features=20)
    passes = []
    for size in (0, X.nbytes // 4):
        cramp(20_000, fast=size)
        model = snugfit.LinearSVC(loss="hinge", C=0.3, random_state=0).fit(X, y)
        passes.append(model.report_.passes)
    assert passes[1] < passes[0] / 4
    assert 0 < model.report_.bytes_moved["memory_to_working_set"] < X.nbytes
