"""One suite for every loss."""

import numpy as np
import pytest

from snugfit.linear.objective.loss import row_gaps
from snugfit.linear.objective.problem import LOSSES
from tests.helpers import LOSS_FORMULAS

pytestmark = pytest.mark.parametrize("name", LOSSES)
GRID = np.linspace(-30, 30, 60_001)


def _cases():
    rng = np.random.default_rng(0)
    targets = rng.choice([-1.0, 1.0], 200)
    shares = np.clip(rng.uniform(-0.3, 1.3, 200), 0, 1)
    return targets, rng.normal(0, 3, 200), targets * shares, 10 ** rng.uniform(-3, 3, 200)


def test_values_follow_the_formula_even_far_out(name):
    scores = np.array([-1e4, -40, -1, 0, 0.5, 1, 40, 1e4])
    for target in (-1.0, 1.0):
        expected = LOSS_FORMULAS[name](target * scores)
        np.testing.assert_allclose(LOSSES[name].value(target, scores), expected, rtol=1e-14)


def test_the_dual_value_is_the_conjugate(name):
    targets, _, duals, _ = _cases()
    by_search = [
        (LOSS_FORMULAS[name](t * GRID) + a * GRID).min()
        for t, a in zip(targets, duals, strict=True)
    ]
    np.testing.assert_allclose(LOSSES[name].dual_value(targets, duals), by_search, atol=1e-6)


def test_steps_ascend_and_close_the_rows_gap(name):
    loss, (targets, scores, duals, stiffness) = LOSSES[name], _cases()
    for _ in range(300):
        new = np.array(list(map(loss.step, targets, scores, duals, stiffness)))
        change = new - duals
        gain = loss.dual_value(targets, new) - loss.dual_value(targets, duals)
        assert (gain - change * scores - stiffness * change**2 / 2 >= -1e-12).all()
        scores, duals = scores + stiffness * change, new
    np.testing.assert_allclose(row_gaps(loss, targets, scores, duals), 0, atol=1e-10)


def test_a_row_has_slack_only_if_its_dual_would_stay(name):
    loss, (targets, scores, duals, stiffness) = LOSSES[name], _cases()
    stays = np.array(list(map(loss.step, targets, scores, duals, stiffness))) == duals
    np.testing.assert_array_equal(loss.slack(targets, scores, duals) > 0, stays)
