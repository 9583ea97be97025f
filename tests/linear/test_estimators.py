import numpy as np
import pytest
import scipy.sparse
from sklearn import linear_model, metrics
from sklearn.datasets import load_svmlight_file
from sklearn.exceptions import NotFittedError

from snugfit import (
    Dataset,
    GammaRegressor,
    InputError,
    LinearSVC,
    LogisticRegression,
    PoissonRegressor,
    QuantileRegressor,
    Ridge,
    TweedieRegressor,
)
from snugfit.linear import evaluation
from tests.helpers import labelled, problem, write_libsvm


def test_predictions_match_scikit_learn():
    X, y = problem(rows=3000)
    y = np.where(y > 0, "spam", "ham")
    ours = LogisticRegression(C=0.1, tol=1e-12).fit(X, y)
    theirs = linear_model.LogisticRegression(C=0.1, solver="newton-cholesky", tol=1e-10).fit(X, y)
    np.testing.assert_array_equal(ours.classes_, theirs.classes_)
    np.testing.assert_array_equal(ours.predict(X), theirs.predict(X))
    for method in ("decision_function", "predict_proba", "predict_log_proba"):
        np.testing.assert_allclose(getattr(ours, method)(X), getattr(theirs, method)(X), atol=1e-3)
    assert (ours.coef_.shape, ours.intercept_.shape) == ((1, 12), (1,))


@pytest.mark.parametrize("first_index", [0, 1])
def test_a_files_columns_are_laid_out_as_scikit_learn_does(tmp_path, first_index):
    path = write_libsvm(tmp_path / "data.svm", *problem(sparse=True), first_index)
    X, y = load_svmlight_file(path)
    from_file = LogisticRegression(tol=1e-12).fit(Dataset(path))
    np.testing.assert_allclose(
        from_file.coef_, LogisticRegression(tol=1e-12).fit(X, y).coef_, atol=1e-4
    )
    np.testing.assert_allclose(
        from_file.decision_function(Dataset(path)), from_file.decision_function(X), 0, 1e-14
    )
    assert from_file.score(Dataset(path)) == from_file.score(X, y)


@pytest.mark.parametrize("first_index", [0, 1])
def test_new_files_keep_the_models_numbering_and_unseen_indices_add_nothing(tmp_path, first_index):
    model = LogisticRegression(fit_intercept=False)
    model.fit(Dataset(write_libsvm(tmp_path / "train.svm", *problem(), first_index)))
    weight_of = dict(enumerate(model.coef_[0], first_index))
    for text, index in [("3:1", 3), ("0:1", 0), ("1 3:1 2000000000:5", 3)]:
        (tmp_path / "new.svm").write_text(text)
        assert model.decision_function(Dataset(tmp_path / "new.svm")) == [weight_of.get(index, 0)]


def test_a_model_of_arrays_does_not_guess_a_files_numbering(tmp_path):
    model = LogisticRegression(fit_intercept=False).fit(*problem())
    (path := tmp_path / "new.svm").write_text("1 3:1")
    with pytest.raises(InputError, match="zero_based"):
        model.predict(Dataset(path))
    assert model.decision_function(Dataset(path, zero_based=True)) == model.coef_[0, 3]
    assert model.decision_function(Dataset(path, zero_based=False)) == model.coef_[0, 2]


@pytest.mark.parametrize("decimals", [0, 12])
def test_metrics_match_scikit_learn_with_and_without_ties(monkeypatch, decimals):
    monkeypatch.setattr(evaluation, "_KEYS_AT_ONCE", 7)
    X, y = problem(rows=3000, features=2)
    X = X.round(decimals)
    model = LogisticRegression().fit(X, y)
    assert model.evaluate(X, y) == pytest.approx(
        {
            "rows": 3000,
            "log_loss": metrics.log_loss(y, model.predict_proba(X)),
            "auc": metrics.roc_auc_score(y, model.decision_function(X)),
            "accuracy": metrics.accuracy_score(y, model.predict(X)),
        },
        rel=1e-12,
    )


def test_metrics_of_classes_and_of_numbers_match_scikit_learn():
    X, y = labelled("classes")
    model = LogisticRegression().fit(X, y)
    expected = {
        "log_loss": metrics.log_loss(y, model.predict_proba(X)),
        "accuracy": model.score(X, y),
    }
    assert model.evaluate(X, y) == pytest.approx({"rows": 300, "auc": None} | expected)
    X, y = labelled("counts", rows=100_000, features=3)
    model = PoissonRegressor().fit(X, y)
    by_name = {
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
        "r2": metrics.r2_score,
        "deviance": metrics.mean_poisson_deviance,
        "d2": lambda *pair: metrics.d2_tweedie_score(*pair, power=1),
    }
    expected = {name: metric(y, model.predict(X)) for name, metric in by_name.items()}
    assert model.evaluate(X, y) == pytest.approx({"rows": y.size} | expected)


def test_metrics_that_do_not_exist_are_none_and_strange_labels_are_refused():
    X, y = problem()
    model = LinearSVC().fit(X, y)
    result = model.evaluate(X[y > 0], y[y > 0])
    assert (result["log_loss"], result["auc"]) == (None, None)
    with pytest.raises(InputError, match="the label 0 is not one of the model's classes"):
        model.evaluate(X, (y > 0) * 1)


@pytest.mark.parametrize("model", [LogisticRegression(), LinearSVC(loss="hinge"), LinearSVC()])
def test_features_that_are_all_zero_leave_the_majority(model):
    y = np.arange(100) < 80
    assert model.fit(scipy.sparse.csr_matrix((100, 3)), y).predict(np.zeros((1, 3))) == [True]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (LogisticRegression(C=0), "C is 0"),
        (LinearSVC(C=np.inf), "C is inf"),
        (LogisticRegression(l1_ratio=2), "l1_ratio is 2"),
        (LogisticRegression(class_weight={7: 1}), "class_weight names 7"),
        (LogisticRegression(class_weight={1: 0}), "have 1 class"),
        (GammaRegressor(), "y, row \\d+: the label -1 must be an amount above 0"),
        (TweedieRegressor(power=0.5), "power is 0.5"),
        (TweedieRegressor(link="logit"), "link is 'logit'"),
        (TweedieRegressor(link="log"), "mean is not above 0"),
        (TweedieRegressor(power=-1, fit_intercept=False), "needs an intercept"),
        (QuantileRegressor(quantile=1), "quantile is 1"),
        (Ridge(-1), "alpha is -1"),
        (PoissonRegressor(), "y, row \\d+: the label -1 must be a count"),
        (LogisticRegression(tol=-1), "tol is -1"),
        (LogisticRegression(max_iter=0), "max_iter is 0"),
        (LogisticRegression(n_jobs=0), "threads"),
        (LogisticRegression(device="gpu"), '"auto", "cpu" or "cuda"'),
        (LinearSVC(loss="logistic"), "loss is"),
    ],
)
def test_bad_parameters(model, message):
    with pytest.raises(InputError, match=message):
        model.fit(*problem())


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (None, "y is None"),
        ([1, 1, 1, 1, 1], "only one class"),
        ([0, 1, 0.5, 0, 1], "y, row 2: the label 0.5 makes the labels look continuous"),
        ([0, 1, 0, np.nan, 1], "y, row 3: the row has no label"),
        (np.array([0, 1, 0, np.nan, 1], object), "y, row 3: the row has no label"),
    ],
)
def test_bad_labels(y, message):
    with pytest.raises(InputError, match=message):
        LogisticRegression().fit(np.eye(5), y)


def test_values_whose_squares_overflow_are_refused():
    X, y = problem()
    with pytest.raises(InputError, match="Scale the features"):
        LogisticRegression().fit(X * 1e200, y)


def test_predicting_needs_a_fit_and_the_same_columns():
    with pytest.raises(NotFittedError):
        LinearSVC().predict(np.eye(2))
    with pytest.raises(InputError, match="expecting 12 features"):
        LinearSVC().fit(*problem()).predict(np.eye(2))
