"""Offsets and exposures, against statsmodels."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn.metrics import mean_poisson_deviance

import snugfit
from tests.helpers import command

FAMILIES = {
    0: sm.families.Gaussian(sm.families.links.Log()),
    1: sm.families.Poisson(),
    1.5: sm.families.Tweedie(var_power=1.5),
    2: sm.families.Gamma(sm.families.links.Log()),
}


@pytest.fixture(scope="module")
def policies():
    rng, rows = np.random.default_rng(0), 500
    frame = pd.DataFrame({"years": rng.uniform(0.1, 3, rows), "age": rng.uniform(18, 80, rows)})
    frame["area"] = rng.choice(["a", "b", "c"], rows, p=[0.6, 0.3, 0.1])
    frame["weight"] = rng.uniform(0.5, 2, rows)
    means = frame.years * np.exp(1 - frame.age / 50 + 0.5 * (frame.area == "b"))
    return frame.assign(amount=rng.gamma(4, means / 4))


def design_of(frame):
    return np.column_stack([frame.age, frame.area == "b", frame.area == "c"])


@pytest.mark.parametrize("power", FAMILIES)
@pytest.mark.parametrize("form", ["exposure", "offset", "arrays"])
def test_coefficients_errors_and_predictions_are_statsmodels(policies, cramp, power, form):
    cramp(3000)
    X, logs = design_of(policies), np.log(policies.years)
    given = {"family": FAMILIES[power], "offset": logs, "var_weights": policies.weight}
    peer = sm.GLM(policies.amount, sm.add_constant(X), **given).fit(tol=1e-13, scale="X2")
    model, extra = snugfit.TweedieRegressor(power=power, link="log", alpha=0, tol=1e-13), {}
    if form == "arrays":
        data, extra = (X, policies.amount, policies.weight), {"exposure": policies.years}
    else:
        frame = policies if form == "exposure" else policies.assign(years=logs)
        data = (snugfit.Dataset(frame, target="amount", weight="weight", **{form: "years"}),)
    summary = model.fit(*data, **extra).summary(*data, **extra)
    estimated = ~np.isnan(summary.std_error)
    np.testing.assert_allclose(summary.coef[estimated], peer.params, 1e-5)
    np.testing.assert_allclose(summary.std_error[estimated], peer.bse, 1e-5)
    np.testing.assert_allclose(model.predict(data[0], **extra), peer.fittedvalues, 1e-5)


@pytest.mark.parametrize("route", ["chosen", "dual"])
@pytest.mark.parametrize("l1_ratio", [0, 0.5])
def test_the_penalty_is_set_against_the_mean_over_the_rows(policies, force, route, l1_ratio):
    force(route)
    X, (y, years, weights) = (
        design_of(policies) / [50, 1, 1],
        policies[["amount", "years", "weight"]].T.values,
    )
    model = snugfit.PoissonRegressor(alpha=0.05, l1_ratio=l1_ratio, tol=1e-9, max_iter=1000)
    model.fit(X, y, weights, exposure=years)
    means, w = years * np.exp(X @ model.coef_ + model.intercept_), model.coef_
    penalty = 0.05 * (l1_ratio * np.abs(w).sum() + (1 - l1_ratio) * w @ w / 2)
    stated = mean_poisson_deviance(y, means, sample_weight=weights) / 2 + penalty
    assert model.report_.objective == pytest.approx(stated, rel=1e-10)
    slopes = X.T @ (weights * (means - y)) / weights.sum() + 0.05 * (1 - l1_ratio) * w
    np.testing.assert_allclose(slopes[w != 0], -0.05 * l1_ratio * np.sign(w[w != 0]), atol=1e-4)


@pytest.mark.parametrize(
    "model", [snugfit.Ridge(), snugfit.QuantileRegressor(alpha=0.01)], ids=repr
)
def test_with_the_identity_link_an_offset_is_taken_from_the_target(policies, model):
    model.set_params(tol=1e-6)
    found = model.fit(snugfit.Dataset(policies, target="amount", offset="years")).predict(policies)
    objective, rest = (
        model.report_.objective,
        policies.assign(amount=policies.amount - policies.years),
    )
    model.fit(snugfit.Dataset(rest, target="amount", ignore="years"))
    assert objective == pytest.approx(model.report_.objective, rel=2e-6)
    np.testing.assert_allclose(found, model.predict(rest) + policies.years, atol=0.01)


def test_an_exposure_counts_in_folds_curves_warm_starts_and_the_command(policies, tmp_path):
    policies.to_csv(path := tmp_path / "p.csv", index=False)
    options = ["--target", "amount", "--model", "poisson", "--exposure", "years", "--curve", "age"]
    ran = command("train", path, *options, "--cv", 3, "--out", tmp_path / "m", "--json").checked()
    model, account = snugfit.load(tmp_path / "m"), json.loads(ran.stdout)["cross_validation"]
    doubled = model.predict(policies.assign(years=2 * policies.years))
    np.testing.assert_allclose(doubled, 2 * (predicted := model.predict(policies)))
    deviance = mean_poisson_deviance(policies.amount, predicted)
    assert model.evaluate(snugfit.Dataset(path))["deviance"] == pytest.approx(deviance)
    assert -np.mean(account["scores"][0], axis=1).max() == pytest.approx(deviance, rel=0.1)
    data = snugfit.Dataset(path, target="amount", exposure="years", curve="age")
    again = model.set_params(warm_start=True).fit(data)
    np.testing.assert_allclose(again.predict(policies), predicted, 0.01)


def test_the_command_prints_standard_errors(policies, tmp_path):
    policies.to_csv(path := tmp_path / "p.csv", index=False)
    options = ["--target", "amount", "--model", "gamma", "--exposure", "years", "--alpha", 0]
    options += ["--ignore", "weight", "--tol", 1e-12, "--summary", "--out", tmp_path / "m"]
    found = json.loads(command("train", path, *options, "--json").checked().stdout)["summary"]
    X, family = sm.add_constant(design_of(policies)), FAMILIES[2]
    peer = sm.GLM(policies.amount, X, family, exposure=policies.years).fit(
        cov_type="HC0", tol=1e-13
    )
    np.testing.assert_allclose(list(filter(None, found["robust_std_error"])), peer.bse, 1e-5)
    assert ["area=a", "base"] in map(str.split, command("train", path, *options).stdout.split("\n"))


@pytest.mark.parametrize("value", [0, -1, None])
def test_an_exposure_that_is_not_above_zero_is_refused_by_row(policies, tmp_path, value):
    frame, model = policies.copy(), snugfit.PoissonRegressor()
    frame.loc[7, "years"] = value
    frame.to_csv(path := tmp_path / "p.csv", index=False)
    with pytest.raises(snugfit.InputError, match=r'line 9: column "years".*must be above 0'):
        model.fit(snugfit.Dataset(path, target="amount", exposure="years"))
    with pytest.raises(snugfit.InputError, match="exposure, row 7"):
        model.fit(design_of(frame), frame.amount, exposure=frame.years)
    model.fit(snugfit.Dataset(policies, target="amount", exposure="years"))
    with pytest.raises(snugfit.InputError, match="line 9"):
        model.predict(snugfit.Dataset(path))


def test_an_offset_that_cannot_be_honoured_is_refused(policies):
    X, y, model = design_of(policies), policies.amount, snugfit.PoissonRegressor()
    with pytest.raises(snugfit.InputError, match="needs a model with the log link"):
        snugfit.Ridge().fit(snugfit.Dataset(policies, target="amount", exposure="years"))
    with pytest.raises(snugfit.InputError, match="not for logistic"):
        snugfit.LogisticRegression().fit(snugfit.Dataset(policies, target="area", offset="years"))
    with pytest.raises(snugfit.InputError, match="has 500 rows, but the offset or exposure has 3"):
        model.fit(X, y, offset=[1, 2, 3])
    with pytest.raises(snugfit.InputError, match="Name the column instead"):
        model.fit(snugfit.Dataset(policies, target="amount"), offset=policies.years)
    with pytest.raises(snugfit.InputError, match="Choose one"):
        model.fit(X, y, offset=policies.years, exposure=policies.years)


def test_folds_are_scored_with_an_array_of_exposures_as_with_a_column(policies):
    model, frame = snugfit.PoissonRegressor(alpha="auto"), policies.drop(columns="weight")
    named = model.fit(snugfit.Dataset(frame, target="amount", exposure="years")).report_
    given = model.fit(X := frame[["age", "area"]], frame.amount, exposure=frame.years).report_
    for report in (named, given):
        best = np.mean(report.cross_validation["scores"][0], axis=1).max()
        assert -best == pytest.approx(2 * named.objective, rel=0.05)
    for figures in (model.score, model.evaluate):
        with pytest.warns(UserWarning, match="these figures are without"):
            figures(X, frame.amount)


def test_an_offset_of_all_ones_beside_categories(policies):
    frame = policies[["area", "amount"]].assign(one=1)
    model = snugfit.Ridge(0, tol=1e-12).fit(snugfit.Dataset(frame, target="amount", offset="one"))
    np.testing.assert_allclose(model.predict(frame), frame.groupby("area").amount.transform("mean"))
    with pytest.raises(snugfit.InputError, match="float16 would round"):
        snugfit.Dataset(frame, offset="one", float16=True)
