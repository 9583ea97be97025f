"""What a release has written still opens, and what it has named is still there.

A folder of fixtures is never made again. A new format version gets a new folder.
"""

import inspect
import json
import shutil
from pathlib import Path

import numpy as np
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
    names = "Dataset ElasticNet ElasticNetCV InputError Lasso LassoCV LinearSVC LinearSVR"
    names += (
        " LogisticRegression LogisticRegressionCV MemoryLimitError PoissonRegressor Ridge RidgeCV"
    )
    names += " clear_cache convert fit_path inspect load write_predictions write_report"
    assert snugfit.__all__ == names.split()
    assert all(callable(getattr(snugfit, name)) for name in snugfit.__all__)
