import numpy as np
import pytest
from sklearn import calibration, metrics

from snugfit.metrics.curves import CALIBRATION_BINS, ROC_POINTS, Curves
from snugfit.metrics.ranking import rank_keys


@pytest.mark.parametrize("decimals", [0, 12])
def test_the_curves_lie_on_scikit_learns(decimals):
    rng = np.random.default_rng(0)
    scores = rng.normal(0.01, 1, 5000).round(decimals) + 0.01
    positive = scores + rng.logistic(size=5000) > 1
    curves, probabilities = Curves(), 1 / (1 + np.exp(-scores))
    curves.add_probabilities(probabilities, positive)
    list(curves.watch(np.array_split(np.sort(rank_keys(scores, positive)), 13), 5000))

    false_rates, true_rates, _ = metrics.roc_curve(positive, scores, drop_intermediate=False)
    exact = set(zip(false_rates.round(9), true_rates.round(9), strict=True))
    assert set(map(tuple, np.round(curves.roc, 9))) <= exact
    assert min(len(exact) / 2, ROC_POINTS) <= len(curves.roc) <= ROC_POINTS + 2

    observed, predicted = calibration.calibration_curve(
        positive, probabilities, n_bins=CALIBRATION_BINS
    )
    np.testing.assert_allclose(np.array(curves.calibration)[:, :2].T, [predicted, observed])
