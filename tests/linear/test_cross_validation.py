import warnings

import numpy as np
import pytest
from sklearn import linear_model
from sklearn.model_selection import KFold, ShuffleSplit

import snugfit
from snugfit.linear import paths
from tests.helpers import labelled
from tests.linear.references import TIGHT, stated_objective

WEIGHTS = np.random.default_rng(0).uniform(0.2, 3, 300)


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("name", "given"), [("LassoCV", {}), ("ElasticNetCV", {"l1_ratio": [0.3, 0.9]})]
)
def test_paths_and_errors_match_scikit_learn(name, given, sparse, weights):
    X, y = labelled("numbers", sparse=sparse)
    ours = getattr(snugfit, name)(alphas=12, **given).fit(X, y, weights)
    theirs = getattr(linear_model, name)(alphas=12, **given, **TIGHT).fit(X, y, weights)
    for attribute in ("alphas_", "mse_path_", "alpha_", "coef_", "intercept_"):
        np.testing.assert_allclose(getattr(ours, attribute), getattr(theirs, attribute), 1e-6, 1e-9)


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    "given",
    [
        {},
        {"fit_intercept": False},
        {"scoring": "r2"},
        {"cv": 4},
        {"cv": ShuffleSplit(3, random_state=0), "scoring": "neg_median_absolute_error"},
    ],
)
def test_ridge_matches_scikit_learn(given, sparse, weights):
    (X, y), alphas = labelled("numbers", features=40, sparse=sparse), [100, 0.01, 10, 1]
    ours = snugfit.RidgeCV(alphas, **given).fit(X, y, weights)
    theirs = linear_model.RidgeCV(alphas, **given).fit(X.toarray() if sparse else X, y, weights)
    assert ours.alpha_ == theirs.alpha_
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-8)
    if weights is None:  # scikit-learn scales a weighted leave-one-out score otherwise
        assert ours.best_score_ == pytest.approx(theirs.best_score_)


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(
    ("kind", "scoring"),
    [("signs", "roc_auc"), ("classes", "neg_log_loss"), ("classes", "accuracy")],
)
def test_logistic_matches_scikit_learn(kind, scoring, legacy):
    X, y = labelled(kind)
    given = {
        "Cs": [0.003, 0.1, 3],
        "scoring": scoring,
        "l1_ratios": (0,),
        "use_legacy_attributes": legacy,
    }
    ours = snugfit.LogisticRegressionCV(**given).fit(X, y)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        theirs = linear_model.LogisticRegressionCV(**given, solver="newton-cg", tol=1e-10).fit(X, y)
    np.testing.assert_array_equal(ours.C_, theirs.C_, strict=True)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-6)
    for key in theirs.scores_ if legacy else [...]:
        np.testing.assert_allclose(ours.scores_[key], theirs.scores_[key], atol=1e-7, strict=True)
    assert ours.score(X, y) == pytest.approx(theirs.score(X, y))


def test_one_row_of_a_class_that_its_fold_lacks_does_not_decide():
    X, y = labelled("classes")
    model = snugfit.LogisticRegressionCV(Cs=[1e-4, 1], cv=KFold(3), scoring="neg_log_loss")
    assert model.fit(X, np.append(y[:-1], 9)).C_[0] == 1


@pytest.mark.slow
def test_folds_of_a_store_share_passes_or_take_turns(tmp_path, monkeypatch):
    X, y = labelled("numbers", rows=2000, features=30)
    store = snugfit.convert(X, y, out=tmp_path / "store")
    lines = []
    monkeypatch.setattr("snugfit.runtime.progress.Progress.passed", lambda *_: lines.append(1))
    together = snugfit.LassoCV(alphas=20).fit(store)
    assert len(lines) < 15, "100 fits and the last one"
    monkeypatch.setattr(paths, "_RESULTS_SHARE", 0)
    np.testing.assert_allclose(snugfit.LassoCV(alphas=20).fit(store).mse_path_, together.mse_path_)
    assert len(lines) > 100
    by_arrays = snugfit.LassoCV(alphas=20).fit(X, y)
    np.testing.assert_allclose(
        together.mse_path_.mean(axis=1), by_arrays.mse_path_.mean(axis=1), 0.02
    )
    with pytest.raises(snugfit.InputError, match="number of folds"):
        snugfit.LassoCV(cv=ShuffleSplit()).fit(store)


@pytest.mark.parametrize("route", ["chosen", "sampled", "dual"])
def test_the_gap_holds_along_a_whole_path(force, route):
    X, y = labelled("numbers", rows=80, features=200, sparse=True)
    force(route)
    path = snugfit.fit_path(snugfit.Lasso(), X, y, strengths=10, eps=0.05)
    for model in path:
        peer = linear_model.Lasso(model.alpha, **TIGHT).fit(X, y)
        best = stated_objective(model, X, y, None, peer.coef_, peer.intercept_)
        assert -1e-9 < 1 - best / stated_objective(model, X, y) <= model.gap_ <= 1e-4
    assert np.abs(path[0].coef_).max() < 0.01 < np.abs(path[1].coef_).max()


def test_a_path_keeps_the_order_that_it_was_given():
    X, y = labelled("classes")
    for C, model in zip(
        [1, 0.01, 10],
        snugfit.fit_path(snugfit.LinearSVC(), X, y, strengths=[1, 0.01, 10]),
        strict=True,
    ):
        np.testing.assert_allclose(model.coef_, snugfit.LinearSVC(C=C).fit(X, y).coef_, atol=1e-7)
        assert model.get_params()["C"] == C


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (snugfit.LassoCV(alphas=0), "no strengths"),
        (snugfit.LassoCV(alphas=[1, -1]), "alpha is -1"),
        (snugfit.LassoCV(eps=0), "eps is 0"),
        (snugfit.ElasticNetCV(l1_ratio=[0.5, 2]), "l1_ratio is 2"),
        (snugfit.RidgeCV([0, 1]), "every alpha above 0"),
        (snugfit.LogisticRegressionCV(refit=False), "refit=False"),
    ],
)
def test_bad_searches(model, message):
    with pytest.raises(snugfit.InputError, match=message):
        model.fit(*labelled("classes"))
