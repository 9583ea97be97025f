"""Named curves and pairs, against a design matrix that SciPy's B-splines build."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
import safetensors
import safetensors.numpy
import scipy.interpolate
import sklearn.linear_model

import snugfit
from snugfit.data.expansion.terms import Grid
from snugfit.linear import model_file
from tests.helpers import command

NAMED = {"curve": ["age", "noise"], "pair": ["age:speed", "speed:road", "road:colour"]}


def basis_of(frame, basis, encoding):
    variable, encoder = basis.variable, encoding.encoders[basis.variable.field]
    column = frame[variable.name]
    if not variable.is_number:
        names = [encoding.feature_name(k).replace(" is missing", "=") for k in variable.features]
        found = np.array([f"{variable.name}=" + column.fillna("") == x for x in names], float).T
        return np.column_stack([found, 1 - found.sum(axis=1)])
    knots = np.array(basis.knots) * encoder.scale + encoder.mean
    values = column.fillna(knots[0]).clip(knots[0], knots[-1])
    hats = scipy.interpolate.BSpline.design_matrix(values, np.pad(knots, 1, "edge"), 1).toarray()
    return np.column_stack([hats * column.notna().to_numpy()[:, None], column.isna()])


def design_of(frame, model, training):
    encoding, grids, parts = model._model.encoding, model._model.expansion.grids, []
    for field, encoder in zip(encoding.fields, encoding.encoders, strict=True):
        column = frame[field.name]
        if field.kind == "numeric":
            ends = training[field.name].agg(["min", "max"]) if field.curve else (None, None)
            parts.append(((column.clip(*ends) - encoder.mean) / encoder.scale).fillna(0))
        else:
            parts += [column == level for level in encoder.levels]
        parts.append(column.isna())
    for grid in grids:
        product = np.full((len(frame), 1), grid.scale)
        for basis in grid.bases:
            product = product[:, :, None] * basis_of(frame, basis, encoding)[:, None]
            product = product.reshape(len(frame), -1)
        parts.append(product)
    return np.column_stack(parts).astype(float)


@pytest.fixture
def holed(trips):
    frame, rng = trips("cost", 600).drop(columns="day"), np.random.default_rng(1)
    for name in ("age", "speed", "road"):
        frame[name] = frame[name].mask(rng.random(len(frame)) < 0.05)
    return frame


@pytest.mark.slow
@pytest.mark.parametrize("route", ["chosen", "dual"])
def test_the_fit_is_ridge_on_the_splines_and_their_products(holed, cramp, force, route):
    cramp(20_000)
    force(route)
    model = snugfit.Ridge(3, tol=1e-9).fit(snugfit.Dataset(holed, target="cost", **NAMED))
    X = design_of(holed, model, holed)
    peer = sklearn.linear_model.Ridge(3).fit(X, holed.cost)
    optimum = ((peer.predict(X) - holed.cost) ** 2).sum() + 3 * peer.coef_ @ peer.coef_
    assert model.report_.objective == pytest.approx(optimum, rel=1e-8)
    new = holed.assign(age=holed.age * 1.5 - 20, speed=holed.speed * 2 - 60)
    new.loc[::7, "colour"] = "green"
    expected = peer.predict(design_of(new, model, holed))
    np.testing.assert_allclose(model.predict(new), expected, atol=1e-3)


def test_knots_are_quantiles_and_a_common_zero_takes_only_one(holed):
    model = snugfit.Ridge().fit(snugfit.Dataset(holed, target="cost", **NAMED))._model
    age, noise = (model.expansion.grids[k].bases[0] for k in (1, 4))
    encoder = model.encoding.encoders[0]
    expected = holed.age.quantile(np.linspace(0, 1, 17))
    np.testing.assert_allclose(np.array(age.knots) * encoder.scale + encoder.mean, expected, 0.02)
    assert (noise.variable.name, (holed.noise == 0).mean() > 0.6) == ("noise", True)
    assert len(noise.knots) >= 16


def test_a_curve_and_a_dates_trend_are_flat_past_the_training_range(trips):
    frame = trips("cost")
    model = snugfit.Ridge().fit(snugfit.Dataset(frame, target="cost", curve="age,day"))
    rows = frame[:1].loc[[0] * 3]
    for ages in ([frame.age.max(), 90, 1e9], [frame.age.min(), 3, -1e9]):
        assert np.ptp(model.predict(rows.assign(age=ages))) < 1e-9
    # The same weekday and date, in the last year or after it.
    later = model.predict(
        rows.assign(day=pd.to_datetime(["2025-12-25", "2031-12-25", "2053-12-25"]))
    )
    assert np.ptp(later) < 1e-9
    step = model.predict(rows[:2].assign(day=pd.to_datetime(["2025-02-10", "2025-04-14"])))
    assert step[1] - step[0] > 0.5


def test_every_way_to_predict_agrees_after_saving(trips, tmp_path):
    frame = trips("crash")
    frame.loc[::9, "day"] = None
    frame.to_csv(path := tmp_path / "trips.csv", index=False)
    options = ["--target", "crash", "--curve", "age,day", "--pair", "day:road,age:speed"]
    command("convert", path, *options, "--out", tmp_path / "store").checked()
    ran = command("train", tmp_path / "store", "--out", tmp_path / "m").checked()
    assert "2: day × road, age × speed" in ran.stdout
    command("predict", tmp_path / "m", path, "--out", tmp_path / "out.csv").checked()
    model, written = snugfit.load(tmp_path / "m"), pd.read_csv(tmp_path / "out.csv").probability
    for data in (frame, snugfit.Dataset(path), snugfit.Dataset(tmp_path / "store")):
        np.testing.assert_allclose(model.predict_proba(data)[:, 1], written, 1e-9)
    names = model.get_feature_names_out()
    assert len(set(names)) == len(names) == model.coef_.size
    assert "day near 2024-01-01 and road=city (grid 6)" in names


def test_a_checkpoint_is_of_one_expansion(trips, tmp_path):
    frame, model = trips("crash"), snugfit.LogisticRegression(checkpoint=tmp_path)
    first = model.fit(snugfit.Dataset(frame, target="crash", pair="age:speed")).report_
    assert model.fit(snugfit.Dataset(frame, target="crash", pair="age:speed")).gap_ == first.gap
    with pytest.raises(snugfit.InputError, match="other data"):
        model.fit(snugfit.Dataset(frame, target="crash", pair="speed:age"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"curve": "road"}, '"road" is read as categorical, and --curve needs a number'),
        ({"curve": "cost"}, "has another role"),
        ({"curve": "age", "ignore": "age"}, "is ignored"),
        ({"curve": "agee"}, "which --curve names"),
        ({"pair": "age"}, "must join two columns"),
        ({"pair": "age:age"}, "must join two columns"),
        ({"pair": "age:speed:road"}, "must join two columns"),
        ({"pair": "age:road", "text": "road"}, "--pair needs a number, a date or a category"),
        ({"ngrams": 2}, "no column is read as that"),
        ({"ngrams": 0}, "ngrams is 0"),
    ],
)
def test_what_cannot_have_a_term_is_refused(trips, options, message):
    with pytest.raises(snugfit.InputError, match=message):
        snugfit.Ridge().fit(snugfit.Dataset(trips("cost", 100), target="cost", **options))


def test_what_only_snugfit_can_repeat_is_not_handed_on(trips):
    data = snugfit.Dataset(trips("cost")[["age", "cost"]], target="cost", curve="age")
    model = snugfit.Ridge().fit(data)
    with pytest.raises(snugfit.InputError, match="has curves"):
        model.to_sklearn()
    with pytest.raises(snugfit.InputError, match="no standard errors"), pytest.warns(UserWarning):
        model.summary(data)


@pytest.mark.parametrize("fault", ["feature", "knots", "levels"])
def test_a_model_whose_expansion_would_lead_a_kernel_astray_is_refused(holed, tmp_path, fault):
    snugfit.Ridge().fit(snugfit.Dataset(holed, target="cost", **NAMED)).save(path := tmp_path / "m")
    with safetensors.safe_open(path, "numpy") as file:
        metadata, tensors = file.metadata(), safetensors.numpy.load_file(path)
    description = json.loads(metadata["description"])
    saved = description["expansion"]
    if fault == "knots":
        saved["grids"][0][0][0][1].reverse()
    else:
        saved["variables"][0][2] = [10**6] if fault == "feature" else list(range(9))
    metadata["description"] = json.dumps(description)
    metadata["checksum"] = model_file._checksum(metadata["description"], tensors)
    safetensors.numpy.save_file(tensors, path, metadata)
    with pytest.raises(snugfit.InputError, match="not a snugfit model"):
        snugfit.load(path)


@pytest.mark.parametrize("pair", ["a:b:size, cm", [("a:b", "size, cm")], "0:1"])
def test_a_pairs_names_may_hold_colons_and_commas(trips, pair):
    frame = trips("cost", 100).rename(columns={"age": "a:b", "speed": "size, cm"})
    model = snugfit.Ridge().fit(snugfit.Dataset(frame, target="cost", pair=pair))
    assert snugfit.inspect(model)["pairs"] == ["a:b × size, cm"]


@pytest.mark.parametrize(
    "names", ["age speed noise", "age road speed", "road colour age", "age speed road"]
)
def test_a_triple_is_the_product_of_three_bases(holed, names):
    model = snugfit.Ridge().fit(snugfit.Dataset(holed, target="cost", **NAMED))
    old, rng = model._model.expansion, np.random.default_rng(0)
    bases = {x.variable.name: x for grid in old.grids[::-1] for x in grid.bases}
    new = dataclasses.replace(
        old, grids=(*old.grids, Grid(tuple(map(bases.get, names.split())), 0.5))
    )
    coef = rng.normal(size=(1, new.starts[-1]))
    model._adopt(dataclasses.replace(model._model, expansion=new, coef=coef, intercept=np.zeros(1)))
    np.testing.assert_allclose(
        model.predict(holed), design_of(holed, model, holed) @ coef[0], atol=1e-9
    )
