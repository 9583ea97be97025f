"""The route of each kind of data, which follows from the data and the stated limit alone."""

import logging
import warnings

import dask.array as da
import distributed
import numpy as np
import pytest
import scipy.sparse
from sklearn.exceptions import ConvergenceWarning

import snugfit
from benchmarks.cluster import NO_DASHBOARD


def dense(rows, columns, scale=1.0):
    return scale * np.random.default_rng(0).standard_normal((rows, columns), np.float32)


def sparse(rows, columns, per_row=10):
    rng = np.random.default_rng(0)
    entries = rng.integers(columns, size=rows * per_row), np.arange(rows + 1) * per_row
    return scipy.sparse.csr_array((np.ones(rows * per_row), *entries), (rows, columns))


def fitted(model, X, classes=2, passes=1):
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.set_params(max_iter=passes, random_state=0)
        return model.fit(X, np.arange(X.shape[0]) % classes).report_


Logistic, Lasso, Ridge = snugfit.LogisticRegression, snugfit.Lasso, snugfit.Ridge
DUAL, COLUMNS = "dual ascent", "working set of columns"


def Hinge(**parameters):
    return snugfit.LinearSVC(loss="hinge", **parameters)


KINDS = {
    "narrow and dense": (Logistic(), (dense, 500, 20), "Newton", "few enough features"),
    "narrow and sparse": (Logistic(), (sparse, 500, 200), "Newton", "few enough features"),
    "3000 dense columns": (Ridge(), (dense, 200, 3000), "Newton", "few enough features"),
    "the same under a limit": (
        Ridge(memory_limit="+200MB"),
        (dense, 200, 3000),
        "L-BFGS",
        "many dense features",
    ),
    "wide and dense": (Logistic(), (dense, 200, 5000), "L-BFGS", "many dense features"),
    "wide and sparse": (Logistic(), (sparse, 5000, 20_000), DUAL, "many sparse features"),
    "long sparse rows, strong penalty": (
        Logistic(C=1e-3),
        (sparse, 5000, 2000, 200),
        DUAL,
        "the penalty is strong",
    ),
    "L1, narrow": (Lasso(1e-3), (dense, 500, 20), COLUMNS, "few enough features"),
    "L1, wide and dense": (Lasso(1e-3), (dense, 200, 5000), COLUMNS, "so few rows"),
    "L1, sparse with few rows": (Lasso(1e-3), (sparse, 500, 20_000), COLUMNS, "so few rows"),
    "L1, wide and sparse": (Lasso(1e-4), (sparse, 5000, 20_000), DUAL, "many sparse features"),
    "hinge": (Hinge(), (dense, 500, 20), DUAL, "the loss is not smooth"),
    "hinge, wide": (Hinge(C=1e4), (sparse, 5000, 20_000), DUAL, "the loss is not smooth"),
    "hinge, unscaled": (Hinge(), (dense, 500, 20, 1e3), "Newton", "the penalty is very weak"),
    "no penalty": (Ridge(0), (dense, 500, 20), "Newton", "no penalty"),
    "no penalty, wide": (Ridge(0), (sparse, 5000, 20_000), "L-BFGS", "no penalty"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_data_has_its_route_on_any_number_of_threads(kind):
    model, (make, *shape), route, reason = KINDS[kind]
    for n_jobs in (1, 16):
        report = fitted(model.set_params(n_jobs=n_jobs), make(*shape))
        assert report.route == route
        assert reason in report.route_reason


@pytest.mark.parametrize(
    ("columns", "ratio", "route"),
    [(200, 0, "Newton"), (2000, 0, "L-BFGS"), (20_000, 0, "L-BFGS"), (200, 1, COLUMNS)],
)
def test_the_multinomial_loss_takes_a_primal_route(columns, ratio, route):
    report = fitted(Logistic(l1_ratio=ratio), sparse(5000, columns), classes=3)
    assert (report.route, report.route_reason) == (route, "there are three or more classes")


def test_a_store_takes_the_route_of_its_arrays(tmp_path):
    for X in (dense(500, 20), sparse(5000, 20_000)):
        y = np.arange(X.shape[0]) % 2
        store = snugfit.convert(X, y, out=tmp_path / f"{X.shape[1]}.store")
        assert Logistic().fit(store).report_.route == Logistic().fit(X, y).report_.route


@pytest.mark.slow
def test_a_cluster_sketches_correlated_columns_as_one_machine_does():
    factors = dense(400, 20)
    X, y = factors @ dense(20, 5000) + dense(400, 5000, 0.3), factors.sum(axis=1) > 0
    alone = Logistic(random_state=0).fit(X, y).report_
    options = {"processes": False, "memory_limit": 0, **NO_DASHBOARD}
    with distributed.Client(n_workers=2, threads_per_worker=1, **options):
        parts = da.from_array(X, (100, -1)), da.from_array(y, 100)
        spread = Logistic(random_state=0).fit(*parts).report_
    assert spread.route == alone.route == "L-BFGS"
    assert spread.passes <= 1.5 * alone.passes
    assert spread.objective == pytest.approx(alone.objective, rel=1e-4)


def test_the_log_has_the_route_and_its_reason(caplog):
    with caplog.at_level(logging.DEBUG, "snugfit"):
        report = fitted(Logistic(), dense(500, 20))
    assert f"The route is {report.route}: {report.route_reason}." in caplog.text
