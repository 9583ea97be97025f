"""Dual ascent in batches: its threads, its working set, and what it says of itself."""

import logging
import re
from functools import partial

import numpy as np
import pytest
import scipy.sparse
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfTransformer

import snugfit
from benchmarks import clicks, fashion
from snugfit.linear.solvers.dual import learner, solver, working_set
from snugfit.runtime.team import Team
from tests.helpers import command, labelled, objective, reference_optimum, thorough, write_libsvm
from tests.linear import stopped
from tests.linear.references import TIGHT, stated_objective


@pytest.fixture(autouse=True)
def as_large_data(override):
    override(small_data_has_working_set=False)


@pytest.fixture(scope="module")
def text():
    """tf-idf of 12,000 documents, whose words follow Zipf's law, and a noisy score for each."""
    rng, odds = np.random.default_rng(0), 1 / np.arange(1, 20_001)
    words = rng.choice(odds.size, 360_000, p=odds / odds.sum())
    counts = scipy.sparse.csr_matrix((np.ones(words.size), (np.arange(words.size) // 30, words)))
    X = TfidfTransformer().fit_transform(counts)
    scores = X @ (rng.normal(size=X.shape[1]) * (rng.random(X.shape[1]) < 0.2))
    return X, scores / scores.std() + 0.4 * rng.normal(size=scores.size)


def test_batches_do_not_swing_on_text(text):
    report = snugfit.Ridge(random_state=0).fit(*text).report_
    assert report.route == "dual ascent"
    assert report.passes <= 14


@pytest.mark.parametrize(
    "model",
    [snugfit.LogisticRegression(), snugfit.LogisticRegression(l1_ratio=1), snugfit.LinearSVC(C=10)],
    ids=repr,
)
def test_small_data_with_a_rare_class_takes_few_passes(override, text, model):
    override(small_data_has_working_set=True)
    X, scores = text
    model.set_params(random_state=0).fit(X, scores > np.quantile(scores, 0.997))
    assert model.report_.passes <= 20


def test_a_warm_weight_on_a_constant_feature_goes_to_zero(text):
    X, y = text[0][:4000], text[1][:4000] > 0
    X = scipy.sparse.hstack([X, np.ones((4000, 1))], "csr")
    model = snugfit.LogisticRegression(warm_start=True, fit_intercept=False).fit(X, y)
    model.coef_[0, -1] = 3
    model.set_params(fit_intercept=True).fit(X, y)
    assert (model.report_.route, model.coef_[0, -1]) == ("dual ascent", 0)


@pytest.fixture(scope="module")
def click_log():
    wide, y = clicks.matrix(80_000)
    X = scipy.sparse.csr_matrix((wide.data, wide.indices % 2**15, wide.indptr))
    X.sum_duplicates()
    return X, y


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        partial(snugfit.LogisticRegression, C=0.01, tol=1e-2),
        partial(snugfit.LinearSVC, loss="hinge", C=0.02, tol=1e-2),
        thorough(partial(snugfit.Lasso, 1e-3, fit_intercept=False, tol=1e-2)),
    ],
    ids=["logistic", "hinge", "lasso"],
)
def test_the_passes_and_the_bits_are_the_same_on_any_number_of_threads(
    monkeypatch, click_log, make
):
    # Or data this small would leave most of the threads idle.
    monkeypatch.setattr("snugfit.execution.sweep._LEAST_ENTRIES", 1)
    monkeypatch.setattr(solver, "batches_for", lambda *_: 16)  # barriers are slow on few cores
    run, sweeping, fits = Team.run, set(), []

    def counted(team, work, most):
        if work.__qualname__.startswith("sweep."):
            sweeping.add(min(team.size, most))
        run(team, work, most)

    monkeypatch.setattr(Team, "run", counted)
    for threads in (1, 2, 16, 64):
        model = make(n_jobs=threads, memory_limit="+1GB", random_state=0).fit(*click_log)
        assert model.report_.route == "dual ascent"
        fits.append((model.report_.gap_by_pass, model.intercept_.tobytes(), model.coef_.tobytes()))
    assert fits[1:] == fits[:1] * 3
    assert len(sweeping) == 4, "each fit had another number of threads at work"


@pytest.mark.parametrize("positive", [False, True])
def test_a_lasso_without_an_intercept_reaches_the_optimum_of_scikit_learn(positive):
    X, y = stopped.table(4000, 3000, 12)
    settings = {"alpha": 1e-3, "fit_intercept": False, "positive": positive}
    model = snugfit.Lasso(**settings, tol=1e-6, random_state=0).fit(X, y + 1.0)
    peer = linear_model.Lasso(**settings, **TIGHT).fit(X, y + 1.0)
    at = partial(stated_objective, model, X, y + 1.0)
    assert model.report_.route == "dual ascent"
    assert model.intercept_ == 0
    assert -1e-9 <= 1 - at(coef=peer.coef_) / at() <= model.gap_ <= 1e-6
    assert np.count_nonzero(model.coef_) == pytest.approx(np.count_nonzero(peer.coef_), rel=0.1)


@pytest.mark.slow
def test_a_working_set_far_smaller_than_the_moving_rows_does_no_harm(monkeypatch, force):
    X, y = fashion.relu_features(400, 20_000, partial(fashion.generated_pixels_and_classes, 20_000))
    model = snugfit.LinearSVC(loss="hinge", fit_intercept=False, max_iter=30, random_state=0)
    force("dual")
    roomy = model.fit(X, y).report_
    plan = solver._plan
    size = 500 * (X[0].nbytes + working_set.ROW_BYTES)
    monkeypatch.setattr(solver, "_plan", lambda *given: plan(*given)._replace(working_set=size))
    report = model.fit(X, y).report_
    assert report.bytes_moved["memory_to_working_set"] > 0
    reached = objective("hinge", 1.0, X, y, model.coef_, 0.0)
    assert reached == pytest.approx(roomy.objective, rel=1e-4)


@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix])
def test_a_working_set_copes_with_empty_rows_and_constant_or_absent_features(
    force, form, fit_intercept
):
    X, y = labelled("signs", rows=400)
    X[:, 2], X[:, 5], X[:, 7] = 0, 3, X[:, 7] * (np.arange(400) % 50 == 1)
    X[: 0 if fit_intercept else 40] = 0
    force("dual")
    model = snugfit.LinearSVC(loss="hinge", fit_intercept=fit_intercept, tol=1e-7, random_state=0)
    assert model.fit(form(X), y).report_.bytes_moved["memory_to_working_set"] > 0
    reached = objective("hinge", 1.0, X, y, model.coef_, model.intercept_)
    assert 1 - reference_optimum("hinge", 1.0, X, y, fit_intercept) / reached <= model.gap_ <= 1e-7
    assert model.coef_[0, 2] == 0


def test_a_strong_penalty_that_leaves_a_whole_class_on_the_margin(force):
    X, y = labelled("signs", rows=240, features=16, sparse=True)
    X = (X != 0).astype(float)
    force("dual")
    model = snugfit.LinearSVC(loss="hinge", C=0.01, max_iter=25, random_state=0).fit(X, y)
    reached = objective("hinge", 0.01, X, y, model.coef_, model.intercept_)
    assert 1 - reference_optimum("hinge", 0.01, X, y, True) / reached <= model.gap_ <= model.tol


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_a_warm_start_saves_passes(l1_ratio):
    X, y = stopped.table(4000, 3000, 12)
    make = partial(snugfit.LogisticRegression, l1_ratio=l1_ratio, tol=1e-6, random_state=0)
    cold, warm = make(C=0.5).fit(X, y), make(C=0.499, warm_start=True).fit(X, y)
    assert warm.set_params(C=0.5).fit(X, y).report_.route == "dual ascent"
    assert warm.report_.passes < cold.report_.passes
    assert stated_objective(warm, X, y) == pytest.approx(stated_objective(cold, X, y), rel=1e-6)


@pytest.mark.slow
def test_the_route_and_its_reason_are_reported_saved_and_printed(tmp_path):
    X, y = stopped.table(3000, 16_000, 12)
    report = snugfit.LogisticRegression().fit(X, y).report_
    assert (report.route, report.route_reason) == ("dual ascent", "many sparse features")
    ran = command("train", write_libsvm(tmp_path / "text", X, y), "--out", tmp_path / "m").checked()
    assert "dual ascent (many sparse features)" in ran.stdout
    assert snugfit.load(tmp_path / "m").report_.route_reason == report.route_reason
    assert snugfit.LogisticRegression().fit(X[:, :20], y).report_.route == "Newton"


def test_the_choices_are_traced_at_debug_level_and_no_higher(caplog):
    X, y = labelled("signs")
    model = snugfit.LinearSVC(loss="hinge", C=0.1, random_state=0)
    with caplog.at_level(logging.INFO, "snugfit"):
        model.fit(X, y)
    assert not caplog.records
    with caplog.at_level(logging.DEBUG, "snugfit"):
        report = model.fit(X, y).report_
    assert {record.name for record in caplog.records} == {"snugfit"}
    for choice in (report.route, report.route_reason, report.device_reason, "batches", "threads"):
        assert choice in caplog.text
    assert re.findall(r"gap of (\S+)\.", caplog.text) == [f"{x:.3g}" for x in report.gap_by_pass]


@pytest.fixture(scope="module")
def wide_clicks():
    """Most features are rare, and many are copies of each other."""
    X, y = clicks.matrix(8000)
    return X[:, np.unique(X.indices)], y


def weak_l1(**settings):
    return snugfit.LogisticRegression(C=3, l1_ratio=1, fit_intercept=False, **settings)


@pytest.mark.thorough
def test_recentring_saves_a_weak_l1_fit_passes_and_its_gap_is_true(monkeypatch, wide_clicks):
    model = weak_l1(max_iter=1000, random_state=0).fit(*wide_clicks)
    peer = linear_model.LogisticRegression(
        C=3, l1_ratio=1, fit_intercept=False, solver="liblinear", tol=1e-5, random_state=0
    ).fit(*wide_clicks)
    at = partial(stated_objective, model, *wide_clicks)
    assert model.report_.route == "dual ascent"
    assert 1 - at(coef=peer.coef_) / at() <= model.gap_ <= model.tol
    monkeypatch.setattr(learner, "_RECENTRING_SHARE", 0)
    with pytest.warns(ConvergenceWarning):
        weak_l1(max_iter=model.report_.passes + 10, random_state=0).fit(*wide_clicks)


@pytest.mark.thorough
def test_a_recentred_fit_goes_on_from_its_checkpoint_to_the_same_bits(wide_clicks, tmp_path):
    unbroken = weak_l1(max_iter=1000, random_state=0).fit(*wide_clicks)
    with pytest.warns(ConvergenceWarning):
        stop = unbroken.report_.passes - 2
        weak_l1(max_iter=stop, random_state=0, checkpoint=tmp_path).fit(*wide_clicks)
    assert re.search(rb'"recentred": [1-9]', (tmp_path / "fit.checkpoint").read_bytes())
    resumed = weak_l1(max_iter=1000, random_state=0, checkpoint=tmp_path).fit(*wide_clicks)
    np.testing.assert_array_equal(resumed.coef_, unbroken.coef_)
