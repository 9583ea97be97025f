"""What a release has written still opens, and what it has named is still there.

A folder of fixtures is never made again. A new format version gets a new folder.
"""

import inspect
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import typer

import snugfit
from snugfit.cli.app import app

VERSIONS = sorted((Path(__file__).parent / "fixtures").iterdir())


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_an_old_model_scores_raw_rows_and_an_old_store_as_it_did(folder):
    model, expected = snugfit.load(folder / "orders.model"), np.loadtxt(folder / "scores.txt")
    for data in ("orders.csv", "orders.store"):
        scores = model.decision_function(snugfit.Dataset(folder / data))
        np.testing.assert_allclose(scores, expected, atol=1e-12)


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", ["orders", "hinge"])  # by Newton's method, and by dual ascent
def test_an_old_checkpoint_goes_on_to_the_old_optimum(folder, name, tmp_path):
    shutil.copy(folder / f"{name}.checkpoint", tmp_path / "fit.checkpoint")
    model = snugfit.load(folder / f"{name}.model")
    old = model.report_
    model.set_params(checkpoint=tmp_path, random_state=1).fit(
        snugfit.Dataset(folder / "orders.store")
    )
    assert model.report_.gap_by_pass[:3] == old.gap_by_pass[:3]
    assert model.report_.objective == pytest.approx(old.objective, rel=2 * model.tol)


@pytest.mark.parametrize("name", ["tweedie", "quantile"])
def test_an_old_regression_keeps_its_settings_and_goes_on_from_its_checkpoint(name, tmp_path):
    folder = VERSIONS[4]
    shutil.copy(folder / f"{name}.checkpoint", tmp_path / "fit.checkpoint")
    model, data = snugfit.load(folder / f"{name}.model"), snugfit.Dataset(folder / "prices.store")
    np.testing.assert_allclose(model.predict(data), np.loadtxt(folder / f"{name}.txt"), 1e-12)
    old = model.report_
    assert model.set_params(checkpoint=tmp_path).fit(data).report_.objective == pytest.approx(
        old.objective, rel=2 * model.tol
    )
    parameter = {"tweedie": {"power": 1.2}, "quantile": {"quantile": 0.2}}[name]
    with pytest.raises(snugfit.InputError, match=f"with {next(iter(parameter))}="):
        model.set_params(**parameter).fit(data)


def test_an_old_model_and_store_keep_their_exposure_and_their_split_by_time():
    folder = VERSIONS[5]
    model, data = snugfit.load(folder / "searched.model"), snugfit.Dataset(folder / "timed.store")
    assert model.auto_features
    for rows in (data, snugfit.Dataset(folder / "timed.csv")):
        np.testing.assert_allclose(model.predict(rows), np.loadtxt(folder / "searched.txt"), 1e-12)
    np.testing.assert_array_equal(model.predict(data.split(0.25)[1]), model.predict(data)[-30:])


def test_an_old_state_gives_its_rows_its_levels_and_its_duals(tmp_path):
    folder = shutil.copytree(VERSIONS[6], tmp_path / "copy")
    old = snugfit.load(path := folder / "refreshed.model").report_
    report = snugfit.refresh(path, folder / "later.csv", out=path, keep_old=True).report_
    assert (report.refresh["kept"], report.refresh["new"], report.rows) == (2, 0, old.rows)
    assert report.objective == pytest.approx(old.objective, rel=2e-6)
    assert report.gap_by_pass[0] < 1e-3 < old.gap_by_pass[0]


def test_an_old_checkpoint_of_a_table_goes_on_from_its_weights(tmp_path):
    """Its digest is of blocks that the table no longer gives. 903b45e found this optimum."""
    shutil.copy(VERSIONS[0] / "table.checkpoint", tmp_path / "fit.checkpoint")
    options = {"target": "returned", "bin": "views", "weight": "weight", "ignore": "note"}
    model = snugfit.LogisticRegression(tol=1e-9, checkpoint=tmp_path)
    with pytest.raises(snugfit.InputError, match="other data"):
        model.fit(snugfit.Dataset(VERSIONS[0] / "orders.csv", **options | {"bin": None}))
    report = model.fit(snugfit.Dataset(VERSIONS[0] / "orders.csv", **options)).report_
    assert report.gap_by_pass[3] == pytest.approx(1.1726e-4, rel=1e-4)
    assert report.objective == pytest.approx(26.32125398688513, rel=2e-9)
    shutil.copy(VERSIONS[0] / "table.checkpoint", tmp_path / "fit.checkpoint")
    model.set_params(max_iter=5, tol=1e-2).fit(
        snugfit.Dataset(VERSIONS[0] / "orders.csv", **options)
    )
    assert model.report_.objective == pytest.approx(report.objective, rel=2e-4)


def test_an_old_model_keeps_its_rules_for_what_it_has_not_seen():
    model = snugfit.load(VERSIONS[0] / "orders.model")
    row = pd.read_csv(VERSIONS[0] / "orders.csv")[:1].assign(price=1.0, placed="2024-02-08")
    weights = dict(zip(model.get_feature_names_out(), model.coef_[0], strict=True))
    scores = model.decision_function(pd.concat([row, row.assign(placed="2052-02-08")]))
    assert scores[0] - scores[1] == pytest.approx(weights["placed in 2024"])
    assert abs(weights["placed in 2024"]) > 1e-6


def test_the_public_names_for_networks():
    from snugfit import nn

    assert nn.__all__ == [
        "Estimate",
        "Plan",
        "Watch",
        "estimate",
        "limit",
        "plan",
        "prefetch",
        "watch",
    ]
    assert [name for name in dir(nn.Plan) if name[0] != "_"] == ["close", "predicted_peak", "step"]


def test_every_flag_and_parameter_that_was_released_is_still_there():
    """A new one goes into the file. None is ever taken out of it."""
    released = json.loads((Path(__file__).parent / "surface.json").read_text())
    found = surface()
    assert found.keys() == released.keys()
    for name, parts in released.items():
        assert sorted(found[name]) == sorted(parts), name


def surface():
    import snugfit.jax
    import snugfit.nn

    found = {
        f"snugfit {name}": [flag for p in each.params for flag in (*p.opts, *p.secondary_opts)]
        for name, each in typer.main.get_command(app).commands.items()
    }
    for package in (snugfit, snugfit.nn, snugfit.jax):
        for name in set(package.__all__) - {"InputError", "Plan", "Watch"}:
            parameters = inspect.signature(getattr(package, name)).parameters.values()
            found[f"{package.__name__}.{name}"] = [
                p.name if p.kind == p.KEYWORD_ONLY else f"{place}: {p.name}"
                for place, p in enumerate(parameters)
            ]
    return found


def test_the_public_names():
    names = "Dataset ElasticNet ElasticNetCV GammaRegressor InputError Lasso LassoCV LinearSVC"
    names += " LinearSVR LogisticRegression LogisticRegressionCV MemoryLimitError PoissonRegressor"
    names += " QuantileRegressor Ridge RidgeCV TweedieRegressor"
    names += (
        " clear_cache convert export fit_path inspect load refresh write_predictions write_report"
    )
    assert snugfit.__all__ == names.split()
    assert all(callable(getattr(snugfit, name)) for name in snugfit.__all__)
