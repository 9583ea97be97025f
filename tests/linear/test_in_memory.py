"""Small problems, which are solved without passes, against a peer's optimum."""

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

import snugfit
from snugfit.linear.solvers.in_memory import REASON
from tests.helpers import labelled
from tests.linear.references import CASES, optimum, stated_objective

pytestmark = pytest.mark.in_memory
SMOOTH = [name for name in CASES if not name.startswith(("hinge", "svr", "quantile"))]


@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.parametrize("sparse", [False, True])
def test_the_optimum_is_found_to_its_last_digits(name, sparse):
    case, (X, y) = CASES[name], labelled(CASES[name].labels, sparse=sparse)
    weights = np.random.default_rng(0).choice([0, 0.5, 3] if sparse else [1.0], y.size)
    model, kept = case.estimator(**case.parameters).fit(X, y, weights), weights > 0
    assert (model.report_.route_reason, model.report_.passes) == (REASON, 1)
    found = stated_objective(model, X, y, weights)
    assert model.report_.objective == pytest.approx(found, 1e-12)
    assert found <= optimum(case, X[kept], y[kept], weights[kept]) * (1 + 1e-12)
    assert model.gap_ < 1e-11


@pytest.mark.parametrize("name", ["logistic", "multinomial-l1", "ridge", "lasso", "poisson"])
@pytest.mark.parametrize("fit_intercept", [False, True])
def test_hard_columns_end_where_the_passes_do(name, fit_intercept, tmp_path):
    case, (X, y) = CASES[name], labelled(CASES[name].labels)
    X = np.column_stack([X, X[:, 0], 0 * y + 0.1, 1.7e9 + 1e6 * X[:, 1] ** 2, 1e-9 * X[:, 2]])
    model = case.estimator(**case.parameters, fit_intercept=fit_intercept, max_iter=999).fit(X, y)
    found = stated_objective(model, X, y)
    assert model.report_.objective == pytest.approx(found, 1e-9)
    model.set_params(checkpoint=tmp_path).fit(X, y)  # which needs passes
    assert model.report_.route_reason != REASON
    assert found == pytest.approx(model.report_.objective, 1e-4)


def test_max_iter_still_stops_a_fit():
    with pytest.warns(ConvergenceWarning):
        assert snugfit.LogisticRegression(max_iter=2).fit(*labelled("signs")).n_iter_ == 2
