"""scikit-learn's own checks, and its tools around the estimators."""

import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model, svm
from sklearn.base import clone
from sklearn.datasets import load_wine
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks
from threadpoolctl import threadpool_info

import snugfit
from tests.helpers import labelled

NAMES = [name for name in snugfit.__all__ if hasattr(getattr(snugfit, name), "fit")]
ESTIMATORS = [
    *(getattr(snugfit, name)() for name in NAMES if not name.endswith("CV")),
    snugfit.LinearSVC(loss="hinge"),
    snugfit.TweedieRegressor(power=1.5),
    snugfit.LogisticRegression(l1_ratio=0.5),
    snugfit.LogisticRegressionCV(Cs=2, cv=3),
    snugfit.RidgeCV(),
    snugfit.LassoCV(alphas=5, cv=3),
    snugfit.ElasticNetCV(alphas=5, cv=3),
]


pytestmark = pytest.mark.in_memory


def _expected_failures(estimator):
    if isinstance(estimator, snugfit.GammaRegressor):
        checks = "data_not_an_array", "general", "preserve_dtypes", "n_iter"
        return {
            f"check_transformer_{each}": "it fits labels of 0, despite the tags" for each in checks
        }
    if getattr(estimator, "loss", "") not in ("hinge", "epsilon_insensitive"):
        return {}
    reason = "a loss with kinks is solved to its gap, and not to the last digit"
    return {
        f"check_sample_weight_equivalence_on_{each}_data": reason for each in ("dense", "sparse")
    }


@pytest.mark.slow
@estimator_checks.parametrize_with_checks(ESTIMATORS, expected_failed_checks=_expected_failures)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_feature_names(estimator):
    estimator_checks.check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.parametrize("name", NAMES)
def test_parameters_and_defaults_are_scikit_learns(name):
    ours = inspect.signature(getattr(snugfit, name)).parameters
    theirs = inspect.signature(getattr(linear_model, name, None) or getattr(svm, name)).parameters
    for key in theirs.keys() - {"store_cv_results", "alpha_per_target"}:
        assert theirs[key].default in (ours[key].default, "warn")
    by_position = [
        [key for key, p in each.items() if p.kind != p.KEYWORD_ONLY] for each in (ours, theirs)
    ]
    assert by_position[0] == by_position[1]


def test_a_grid_search_in_two_processes_pickles():
    X, y = load_wine(return_X_y=True, as_frame=True)
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), snugfit.LinearSVC())
    search = GridSearchCV(pipeline, {"linearsvc__C": [0.01, 0.1]}, cv=3, n_jobs=2).fit(X, y)
    assert pickle.loads(pickle.dumps(search)).score(X, y) > 0.97
    assert list(search.best_estimator_[-1].to_sklearn().feature_names_in_) == list(X.columns)


def test_fits_in_two_threads_give_what_they_give_alone_and_leave_blas_as_it_was():
    models = [
        snugfit.LinearSVC(loss="hinge", C=0.1),
        snugfit.Lasso(0.01),
        snugfit.LogisticRegression(),
    ] * 2

    def fit(seed):
        model = clone(models[seed]).set_params(random_state=0)
        return model.fit(*labelled("classes", seed, rows=5000)).coef_

    fit(1)  # so that every library is loaded
    before = threadpool_info()
    with ThreadPoolExecutor(2) as threads:
        for together, alone in zip(
            list(threads.map(fit, range(6))), map(fit, range(6)), strict=True
        ):
            np.testing.assert_array_equal(together, alone)
    assert threadpool_info() == before


def test_a_table_of_numbers_exports_and_one_of_categories_says_why_not():
    X, y = labelled("numbers", features=3)
    frame = pd.DataFrame(X * [1, 100, 1e4] + 7, columns=["a", "b", "c"])
    model = snugfit.Ridge().fit(snugfit.Dataset(frame.assign(y=y), target="y"))
    plain = model.to_sklearn()
    assert b"snugfit" not in pickle.dumps(plain)
    np.testing.assert_allclose(plain.predict(frame), model.predict(frame))
    model.fit(snugfit.Dataset(frame.assign(y=y, shop=["north", "south"] * 150), target="y"))
    with pytest.raises(snugfit.InputError, match='column "shop" as categorical'):
        model.to_sklearn()
