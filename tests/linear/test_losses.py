"""One suite for every loss."""

import numba
import numpy as np
import pytest
import scipy.special
from sklearn.metrics import mean_tweedie_deviance

from snugfit.linear.objective.certificate import ScoredRows, add_slopes
from snugfit.linear.objective.loss import row_gaps, step
from snugfit.linear.objective.multinomial import Multinomial
from snugfit.linear.objective.problem import LOSSES, Problem
from tests.helpers import LOSS_FORMULAS, MARGIN_LOSSES, loss_named

every_loss = pytest.mark.parametrize("name", [name for name in LOSSES if LOSSES[name].is_convex])
GRID = np.linspace(-30, 30, 60_001)


def _cases(name):
    """Duals are valid: a share of minus the slope at some other score."""
    loss, rng = loss_named(name), np.random.default_rng(0)
    amounts = [0.25 * (loss.least_target > 0), 1.0, 4.0]
    targets = rng.choice([-1.0, 1.0] if name in MARGIN_LOSSES else amounts, 200)
    duals = loss.slopes(targets, rng.normal(0, 2, 200), 1e-30).duals.round(12)
    duals *= np.clip(rng.uniform(-0.3, 1.3, 200), 0, 1)
    return loss, targets, rng.normal(0, 3, 200), duals, 10 ** rng.uniform(-3, 3, 200)


def _steps(loss, *arrays):
    return np.array([step(loss, *row) for row in zip(*arrays, strict=True)])


@numba.njit
def _compiled_step(loss, target, score, dual, curvature):
    return step(loss, target, score, dual, curvature)


@every_loss
@pytest.mark.slow
def test_the_step_compiles_to_the_same(name):
    loss, *arrays = _cases(name)
    compiled = [_compiled_step(loss, *row) for row in zip(*arrays, strict=True)]
    np.testing.assert_allclose(compiled, _steps(loss, *arrays), rtol=1e-6, atol=1e-9)


@every_loss
def test_values_follow_the_formula_even_far_out(name):
    loss, targets, *_ = _cases(name)
    scores = np.array([-600, -40, -1, 0, 0.5, 1, 40, 600])
    for target in np.unique(targets):
        expected = LOSS_FORMULAS[name](target, scores)
        np.testing.assert_allclose(loss.value(np.full(8, target), scores), expected, rtol=1e-12)


@every_loss
def test_the_dual_value_is_the_conjugate(name):
    loss, targets, _, duals, _ = _cases(name)
    pairs = zip(targets, duals, strict=True)
    by_search = [(LOSS_FORMULAS[name](t, GRID) + a * GRID).min() for t, a in pairs]
    np.testing.assert_allclose(loss.dual_value(targets, duals), by_search, atol=2e-5)


@every_loss
@pytest.mark.parametrize(
    "data_rows", [200, pytest.param(10**9, marks=pytest.mark.slow)], ids=["in NumPy", "compiled"]
)
def test_the_certificate_sums_each_sign_of_the_duals(name, data_rows):
    loss, targets, scores, _, costs = _cases(name)
    costs[::7], slopes = 0, loss.slopes(targets, scores, 0.1)
    rows, duals, sums = (
        ScoredRows(targets, costs, scores, slopes.duals),
        slopes.duals,
        np.zeros((2, 5)),
    )
    add_slopes(Problem(loss, 1.0, True), rows, slopes, 0.25, sums, data_rows)

    values = np.array([LOSS_FORMULAS[name](*row) for row in zip(targets, scores, strict=True)])
    gaps = [values - loss.dual_value(targets, a) + a * scores for a in (duals, 0.75 * duals)]
    terms = costs * np.array([*gaps, values, duals, costs * duals**2])
    expected = [terms[:, side].sum(axis=1) for side in (duals >= 0, duals < 0)]
    np.testing.assert_allclose(sums, expected, rtol=1e-9, atol=1e-12 * terms[2].sum())


@every_loss
def test_slopes_match_differences(name):
    loss, targets, scores, *_ = _cases(name)
    (below, at, above), h = (loss.slopes(targets, scores + d, 0.1) for d in (-1e-6, 0, 1e-6)), 1e-6
    values = [loss.value(targets, scores + d) for d in (-h, h)]
    if at.smoothed is not None:
        values = below.smoothed, above.smoothed
    np.testing.assert_allclose(at.duals, (values[0] - values[1]) / (2 * h), 1e-5, 1e-7)
    np.testing.assert_allclose(at.curvature, (below.duals - above.duals) / (2 * h), 1e-5, 1e-7)
    assert loss.is_smooth == (at.smoothed is None)
    assert loss.is_quadratic == (np.ptp(at.curvature) == 0)


@every_loss
def test_steps_ascend_and_close_the_rows_gap(name):
    loss, targets, scores, duals, curvature = _cases(name)
    for _ in range(300):
        new = _steps(loss, targets, scores, duals, curvature)
        change = new - duals
        gain = loss.dual_value(targets, new) - loss.dual_value(targets, duals)
        assert (gain - change * scores - curvature * change**2 / 2 >= -1e-12).all()
        scores, duals = scores + curvature * change, new
    np.testing.assert_allclose(row_gaps(loss, targets, scores, duals), 0, atol=1e-10)


@every_loss
def test_a_row_has_slack_only_if_its_dual_would_stay(name):
    loss, targets, scores, duals, curvature = _cases(name)
    stays = _steps(loss, targets, scores, duals, curvature) == duals
    np.testing.assert_array_equal(loss.slack(targets, scores, duals) > 0, stays)


@pytest.mark.parametrize("power", [1.001, 1.02, 1.5, 1.98, 1.999])
def test_the_compound_poisson_bound_is_tight_at_any_power_and_scale(power):
    loss, rng = LOSSES["compound_poisson"](power), np.random.default_rng(0)
    targets = 10 ** rng.uniform(-6, 9, 5000)
    scores = np.log(targets) + rng.choice([-1, 1], 5000) * 10 ** rng.uniform(-2, 1, 5000)
    gaps = row_gaps(loss, targets, scores, loss.slopes(targets, scores, 0).duals)
    assert np.abs(gaps / loss.value(targets, scores)).max() < 1e-7


@pytest.mark.parametrize("name", ["tweedie_log", "tweedie_identity"])
@pytest.mark.parametrize("power", [-1, 0, 1, 1.5, 2, 3])
def test_a_deviance_that_is_not_convex_is_scikit_learns(name, power):
    loss, rng = LOSSES[name](power), np.random.default_rng(0)
    targets = np.maximum(rng.normal(2, 3, 50), 0.1 * (power >= 2) if power > 0 else -np.inf)
    scores, h = rng.uniform(0.2, 3, 50), 1e-6
    pairs = zip(targets, loss.predictions(scores), strict=True)
    expected = [mean_tweedie_deviance([y], [mean], power=power) / 2 for y, mean in pairs]
    np.testing.assert_allclose(loss.value(targets, scores), expected, 1e-9)
    differences = (loss.value(targets, scores - h) - loss.value(targets, scores + h)) / (2 * h)
    np.testing.assert_allclose(loss.slopes(targets, scores, 0).duals, differences, 1e-5, 1e-7)
    at_mean = [loss.slopes(loss.predictions(scores), scores + d, 0) for d in (-h, 0, h)]
    fishers = (at_mean[0].duals - at_mean[2].duals) / (2 * h)
    np.testing.assert_allclose(at_mean[1].curvature, fishers, 1e-5)


def test_the_multinomial_loss():
    rng, loss = np.random.default_rng(0), Multinomial()
    scores, targets = rng.normal(0, 20, (200, 4)), rng.integers(4, size=200)
    own, shares = np.eye(4)[targets], scipy.special.softmax(scores, axis=1)
    expected = -scipy.special.log_softmax(scores, axis=1)[own > 0]
    np.testing.assert_allclose(loss.value(targets, scores), expected, atol=1e-13)
    slopes = loss.slopes(targets, scores, 0)
    np.testing.assert_allclose(slopes.duals, own - shares, atol=1e-15)
    np.testing.assert_allclose(slopes.curvature, shares * (1 - shares), atol=1e-15)
    entropy = scipy.special.entr(own - 0.7 * slopes.duals).sum(axis=1)
    gaps = expected - entropy + (0.7 * slopes.duals * scores).sum(axis=1)
    np.testing.assert_allclose(loss.shrunk_gaps(expected, 0.3), gaps, atol=1e-12)
