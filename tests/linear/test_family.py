"""Every loss and penalty, on every route, against a peer's optimum."""

import functools
import warnings

import numpy as np
import pytest
from sklearn import linear_model, metrics
from sklearn.exceptions import ConvergenceWarning

import snugfit
from snugfit.linear.solvers import driver
from tests.helpers import labelled
from tests.linear.references import CASES, TIGHT, optimum, stated_objective
from tests.platforms import needs_triton


@functools.cache
def _data(name, sparse, weighted):
    X, y = labelled(CASES[name].labels, 2 * sparse + weighted, sparse=sparse)
    weights = np.random.default_rng(0).choice([0, 0.5, 1, 3], y.size) if weighted else None
    kept = slice(None) if weights is None else weights > 0
    return (
        X,
        y,
        weights,
        optimum(CASES[name], X[kept], y[kept], weights if weights is None else weights[kept]),
    )


def _applies(name, route, sparse):
    if route == "dual" and name in ("quantile", "hinge-l1"):
        return False
    if route == "dual":
        has_corner = any(mark in name for mark in ("l1", "net", "lasso", "positive"))
        return "multinomial" not in name and (sparse or not has_corner)
    return route != "wide" or name not in ("hinge", "svr")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "route", "sparse", "weighted"),
    [
        # Each model meets every pair of layout and weighting on some route.
        (name, route, sparse, (place // 2 + sparse + number) % 2 == 1)
        for number, name in enumerate(CASES)
        for place, route in enumerate(("chosen", "dual", "sampled", "wide"))
        for sparse in (False, True)
        if _applies(name, route, sparse)
    ],
)
def test_the_gap_bounds_the_distance_wherever_a_fit_stops(
    cramp, force, name, route, sparse, weighted
):
    X, y, weights, best = _data(name, sparse, weighted)
    force(route)
    if weighted != sparse:
        cramp(20_000, spill=True)
    for passes in (2, 4, 9, 3000):
        model = CASES[name].estimator(**CASES[name].parameters, max_iter=passes, random_state=0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model.fit(X, y, weights)
        reached = stated_objective(model, X, y, weights)
        assert reached == pytest.approx(model.report_.objective, rel=1e-11)
        assert (reached - best) / reached <= model.gap_
        assert [w.category for w in caught] == [ConvergenceWarning] * (model.gap_ > 1e-4)
    assert model.gap_ <= 1e-4
    assert best <= reached * (1 + 1e-6), "the reference is too loose to test anything"


@pytest.mark.slow
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_streamed_store_gives_the_optimum_and_a_file_keeps_it(cramp, tmp_path, name, sparse):
    X, y, _, best = _data(name, sparse, False)
    cramp(0, spill=True)
    store = snugfit.convert(X, y, out=tmp_path / "store")
    model = CASES[name].estimator(**CASES[name].parameters).fit(store)
    assert -1e-6 <= 1 - best / stated_objective(model, X, y) <= model.gap_ <= 1e-4
    model.save(tmp_path / "model")
    loaded, plain = snugfit.load(tmp_path / "model"), model.to_sklearn()
    assert type(loaded) is type(model)
    assert stated_objective(loaded, X, y) == stated_objective(model, X, y)
    assert type(plain).__module__.startswith("sklearn")
    for method in ("predict", "predict_proba", "predict_log_proba", "decision_function"):
        if hasattr(plain, method):
            expected = getattr(plain, method)(X)
            np.testing.assert_allclose(getattr(loaded, method)(store), expected, atol=1e-12)
    assert loaded.score(store) == pytest.approx(plain.score(X, y)) == model.score(X, y)


@pytest.mark.parametrize("route", ["chosen", "dual", "sampled", "wide"])
def test_l1_leaves_exact_zeros_where_scikit_learn_does(force, route):
    X, y = labelled("numbers", features=40, sparse=True)
    force(route)
    ours, theirs = (
        snugfit.Lasso(0.05, tol=1e-9).fit(X, y),
        linear_model.Lasso(0.05, **TIGHT).fit(X, y),
    )
    np.testing.assert_array_equal(ours.coef_ == 0, theirs.coef_ == 0)
    assert 10 < (ours.coef_ == 0).sum() < 35
    names = {"dual": "dual ascent", "wide": "L-BFGS"}  # a set of 5 columns is outgrown
    assert ours.report_.route == names.get(route, "working set of columns")


@pytest.mark.parametrize("route", ["chosen", "dual"])
def test_one_against_the_rest_is_the_binary_fits_in_shared_passes(force, route):
    X, y = labelled("classes")
    force(route)
    make = functools.partial(snugfit.LinearSVC, C=0.05, tol=1e-10, random_state=0)
    model = make(class_weight={"b": 3}).fit(X, np.array(["c", "a", "b"])[y])
    alone = [make(class_weight={True: 3 if k == 2 else 1}).fit(X, y == k) for k in (1, 2, 0)]
    np.testing.assert_allclose(model.coef_, [each.coef_[0] for each in alone], atol=1e-4)
    assert model.report_.passes <= 1.3 * max(each.report_.passes for each in alone)


@pytest.mark.parametrize("kind", ["signs", "classes"])
@pytest.mark.parametrize("class_weight", ["balanced", {1: 4.0}])
def test_class_weights_with_sample_weights(kind, class_weight):
    (X, y), weights = labelled(kind), np.random.default_rng(0).uniform(0, 3, 300)
    ours = snugfit.LogisticRegression(class_weight=class_weight).fit(X, y, weights)
    theirs = linear_model.LogisticRegression(
        class_weight=class_weight, solver="newton-cholesky", tol=1e-10
    )
    np.testing.assert_allclose(
        ours.predict_proba(X), theirs.fit(X, y, weights).predict_proba(X), atol=1e-7
    )


@pytest.mark.parametrize("estimator", [snugfit.LogisticRegression, snugfit.LinearSVC])
def test_a_class_without_weight_is_never_predicted(estimator):
    X, y = labelled("classes", rows=400)
    y[:50] = -1
    model, without = estimator().fit(X, y, y >= 0), estimator().fit(X[50:], y[50:])
    np.testing.assert_allclose(model.coef_[1:], without.coef_, atol=1e-7)
    np.testing.assert_array_equal(model.predict(X), without.predict(X))


@pytest.mark.parametrize("name", ["Ridge", "Lasso"])
def test_several_targets(name):
    X, y = labelled("numbers")
    Y = np.column_stack([y, X[:, 0] - y, X[:, 2]])
    ours, theirs = (
        getattr(snugfit, name)(0.1).fit(X, Y),
        getattr(linear_model, name)(0.1, **TIGHT).fit(X, Y),
    )
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-8)
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-8)


@pytest.mark.parametrize("name", ["logistic", "multinomial-l1", "lasso", "poisson"])
def test_a_warm_refit_ends_at_once(force, name):
    X, y, *_ = _data(name, False, False)
    force("sampled")
    model = CASES[name].estimator(**CASES[name].parameters, warm_start=True, tol=1e-7).fit(X, y)
    assert model.report_.passes > 2
    assert model.set_params(tol=1e-4).fit(X, y).report_.passes <= 2


@pytest.mark.parametrize("route", ["chosen", "dual"])
def test_a_warm_start_that_breaks_a_new_constraint(force, route):
    X, y, _, best = _data("lasso-positive", True, False)
    force(route)
    model = snugfit.Lasso(0.05, warm_start=True).fit(X, y).set_params(positive=True).fit(X, y)
    assert model.coef_.min() == 0
    assert model.report_.objective == pytest.approx(best, 1e-4)


@pytest.mark.parametrize("name", ["LogisticRegression", "PoissonRegressor", "Ridge"])
def test_without_a_penalty_the_gap_is_an_estimate(name, tmp_path):
    X, y = labelled("classes" if name == "LogisticRegression" else "counts")
    free = {"C": np.inf} if name == "LogisticRegression" else {"alpha": 0}
    ours = getattr(snugfit, name)(**free).fit(X, y)
    theirs = getattr(linear_model, name)(
        **free,
        tol=1e-10,
        solver="svd" if name == "Ridge" else "newton-cg" if "C" in free else "newton-cholesky",
    )
    np.testing.assert_allclose(ours.coef_, theirs.fit(X, y).coef_, atol=1e-6)
    assert (ours.report_.gap_is_estimate, ours.report_.converged) == (True, True)
    ours.save(tmp_path / "model")
    assert snugfit.load(tmp_path / "model").report_ == ours.report_


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("alpha", [0, 1e-3])
@pytest.mark.parametrize(
    ("power", "link"), [(0, "log"), (3, "auto"), (-1, "auto"), (1, "identity")]
)
@needs_triton
def test_a_tweedie_loss_that_is_not_convex_ends_with_an_estimate(
    quickly, power, link, alpha, device
):
    X, y = labelled("amounts", features=5)
    given, y = {"power": power, "link": link, "alpha": alpha}, y + 10  # no mean comes near 0
    ours = snugfit.TweedieRegressor(**given, tol=1e-11, device=device).fit(X, y)
    theirs = linear_model.TweedieRegressor(**given, tol=1e-12).fit(X, y)
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), 1e-4)
    assert (ours.report_.gap_is_estimate, ours.report_.converged) == (True, True)
    assert ours.evaluate(X, y)["d2"] == pytest.approx(theirs.score(X, y), 1e-5)


@pytest.mark.parametrize("quantile", [0.02, 0.5])
def test_a_quantile_without_a_penalty_is_within_its_estimated_gap(quantile):
    X, y = labelled("amounts")
    ours = snugfit.QuantileRegressor(quantile=quantile, alpha=0).fit(X, y := 1e5 * y)
    theirs = linear_model.QuantileRegressor(quantile=quantile, alpha=0).fit(X, y)
    lowest = metrics.mean_pinball_loss(y, theirs.predict(X), alpha=quantile)
    assert 0 <= 1 - lowest / ours.evaluate(X, y)["pinball_loss"] <= ours.gap_ <= 1e-4


def test_dual_ascent_hands_over_when_it_stalls_unless_memory_is_short(monkeypatch, force, capsys):
    X, y = labelled("signs")
    force("dual", patience=None)
    model = snugfit.LogisticRegression(C=1e3, random_state=0, verbose=1).fit(30 * X, y)
    assert 6 < model.report_.passes < 40

    def refuse(*_):
        raise snugfit.MemoryLimitError("no room", 1)

    monkeypatch.setattr(driver, "open_newton", refuse)
    first, report = model.report_, model.fit(30 * X, y).report_
    assert first.route_reason == "dual ascent was too slow"
    assert (report.route, report.route_reason) == ("dual ascent", "no faster route has room")
    assert report.objective == pytest.approx(first.objective, rel=1e-4)
    assert "a higher memory limit" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["multinomial", "lasso", "svr"])
def test_threads_change_no_bit(cramp, force, name):
    X, y = labelled(CASES[name].labels, rows=2000)
    cramp(50_000)
    force("sampled")
    fits = [
        CASES[name].estimator(**CASES[name].parameters, n_jobs=n, random_state=0).fit(X, y)
        for n in (1, 4)
    ]
    np.testing.assert_array_equal(fits[0].coef_, fits[1].coef_)
