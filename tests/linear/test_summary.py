"""Coefficients and standard errors, against statsmodels."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm

import snugfit
from tests.helpers import labelled

LOG = sm.families.links.Log()
MODELS = {
    "logistic": (partial(snugfit.LogisticRegression, C=np.inf), sm.families.Binomial(), "signs"),
    "squares": (partial(snugfit.Ridge, alpha=0), sm.families.Gaussian(), "numbers"),
    "poisson": (partial(snugfit.PoissonRegressor, alpha=0), sm.families.Poisson(), "counts"),
    "gamma": (partial(snugfit.GammaRegressor, alpha=0), sm.families.Gamma(LOG), "amounts"),
    "tweedie": (
        partial(snugfit.TweedieRegressor, alpha=0, power=1.3),
        sm.families.Tweedie(LOG, 1.3),
        "claims",
    ),
}


def _peers(family, X, y, **options):
    """The coefficients, the plain errors and the robust ones."""
    with warnings.catch_warnings(action="ignore"):
        glm = sm.GLM(y, X, family, **options)
        plain, robust = (glm.fit(tol=1e-13, cov_type=each) for each in ("nonrobust", "HC0"))
        return np.array([plain.params, plain.bse, robust.bse])


def _numbers(summary):
    return np.array([summary.coef, summary.std_error, summary.robust_std_error])


@pytest.mark.parametrize("form", ["dense", "sparse", "no intercept"])
@pytest.mark.parametrize("name", MODELS)
def test_arrays_with_weights(cramp, name, form):
    (estimator, family, kind), weights = MODELS[name], np.arange(300) % 4 / 2
    X, y = labelled(kind, features=5, sparse=form == "sparse")
    y, used = (y > 0) * 1 if kind == "signs" else y, weights > 0
    cramp(5000)
    model = estimator(tol=1e-12, fit_intercept=form != "no intercept").fit(X, y, weights)
    design = X.toarray() if scipy.sparse.issparse(X) else X
    design = sm.add_constant(design) if model.fit_intercept else design
    expected = _peers(family, design[used], y[used], var_weights=weights[used])
    np.testing.assert_allclose(_numbers(model.summary(X, y, weights)), expected, 1e-6)


@pytest.fixture
def policies():
    rng, rows = np.random.default_rng(0), 2000
    frame = pd.DataFrame(
        {
            "value": rng.normal(3e4, 5e3, rows),
            "region": rng.choice(["east", "north", "west", None], rows, p=[0.2, 0.5, 0.2, 0.1]),
            "years": rng.uniform(0.1, 2, rows),
        }
    )
    rates = np.exp(frame["value"] / 3e4 - 1 + 0.4 * (frame["region"] == "west"))
    return frame.assign(claims=rng.poisson(rates * frame["years"]))


def test_a_table_of_rates_is_the_model_with_an_exposure_against_its_commonest_level(policies):
    rates = policies.assign(claims=policies["claims"] / policies["years"])
    data = snugfit.Dataset(rates, target="claims", weight="years")
    summary = snugfit.PoissonRegressor(alpha=0, tol=1e-12).fit(data).summary(data)
    found, region = pd.DataFrame(vars(summary)).set_index("feature"), policies["region"]
    design = {"intercept": 1, "value": policies["value"], "region is missing": region.isna()}
    design |= {f"region={each}": region == each for each in ("east", "west")}
    X, family = pd.DataFrame(design).astype(float), sm.families.Poisson()
    expected = _peers(family, X, policies["claims"], exposure=policies["years"])
    np.testing.assert_allclose(found.loc[list(design)].T, expected, 1e-6)
    assert set(found.index) == {*design, "region=north"}
    np.testing.assert_array_equal(found.loc["region=north"], [0, np.nan, np.nan])
    assert ["region=north", "base"] in [line.split() for line in str(summary).splitlines()]


def test_a_copy_and_a_constant_are_bases_and_a_time_keeps_its_digits():
    X, y = labelled("numbers", features=3)
    expected = _peers(sm.families.Gaussian(), sm.add_constant(X), y)
    X = np.column_stack([X + np.array([1.7e9, 0, 0]), X[:, 1] - X[:, 2], np.full(300, 7)])
    found = _numbers(snugfit.Ridge(0, tol=1e-12).fit(X, y).summary(X, y))
    np.testing.assert_allclose(found[:, 1:4], expected[:, 1:], 1e-5)
    np.testing.assert_array_equal(found[:, 4:].T, [[0, np.nan, np.nan]] * 2)


@pytest.mark.parametrize("name", ["logistic", "poisson", "tweedie"])
def test_a_group_without_events_is_no_base(name):
    rng = np.random.default_rng(0)
    X = (rng.random((3000, 1)) < 0.1) * 1.0
    y = (rng.random(3000) < 0.1) * (1 - X[:, 0])
    model, family = MODELS[name][0]().fit(X, y), MODELS[name][1]
    summary, others = model.summary(X, y), y[X[:, 0] == 0]
    assert summary.coef[1] == pytest.approx(model.coef_.item())
    assert summary.std_error[1] > 100
    if name != "tweedie":  # whose dispersion counts all the rows
        expected = _peers(family, np.ones(others.size), others)
        np.testing.assert_allclose(_numbers(summary)[:, :1], expected, 1e-3)


def test_a_feature_that_is_nearly_a_sum_of_others_is_refused():
    rng = np.random.default_rng(0)
    years = rng.integers(2005, 2021, 3000) * 1.0
    X, y = years[:, None] ** [1, 2, 3], rng.gamma(2, np.exp(0.002 * (years - 2012) ** 3))
    with pytest.raises(snugfit.InputError, match='"x2" is so nearly a sum'):
        snugfit.GammaRegressor(alpha=0, tol=1e-10).fit(X, y).summary(X, y)


def test_what_has_no_valid_standard_errors_says_so():
    X, y = labelled("amounts")
    with pytest.warns(UserWarning, match="leave out the penalty"):
        snugfit.GammaRegressor().fit(X, y).summary(X, y)
    with pytest.raises(snugfit.InputError, match="must be an amount above 0"):
        snugfit.GammaRegressor(alpha=0).fit(X, y).summary(X, -y)
    with pytest.raises(snugfit.InputError, match="need the likelihood"):
        snugfit.QuantileRegressor(alpha=0).fit(X, y).summary(X, y)
    X = scipy.sparse.random_array((300, 5000), density=0.001, rng=0)
    model = snugfit.Ridge().fit(X, y).set_params(memory_limit="+200MB")
    with pytest.warns(UserWarning), pytest.raises(snugfit.MemoryLimitError, match="5,000 features"):
        model.summary(X, y)
