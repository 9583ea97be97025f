"""The independent answer is scikit-learn's fit to the refreshed model's own features."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model

import snugfit
from benchmarks import clicks
from snugfit import Dataset, InputError
from snugfit.data.tables import delimited
from snugfit.linear.refreshing.folder import StateFolder
from tests.helpers import command, problem, write_libsvm
from tests.platforms import posix_only
from tests.production.tables import CITY, TERMS, options_for, orders, with_notes

pytestmark = pytest.mark.usefixtures("quiet")


def day(number, rows=300):
    """Each has a city and a shop of its own."""
    frame = with_notes(orders(rows, number), number)
    frame.loc[::7, CITY], frame.loc[::5, "shop"] = f"Town {number}", 100 + number
    return frame


@pytest.fixture
def days(tmp_path):
    paths = [tmp_path / f"day{number}.csv" for number in range(6)]
    for number, path in enumerate(paths):
        day(number).to_csv(path, index=False)
    return paths


@pytest.fixture
def model(days, tmp_path):
    """Of the first three days, with its state."""
    fitted = snugfit.LogisticRegression(C=0.3).fit(
        Dataset(days[:3], **options_for("late", ignore=["cost", "claims", "size", "note"]))
    )
    snugfit.refresh(fitted, days[:3], out=(path := tmp_path / "model"))
    return path


def assert_optimal(model, paths, target="late", weight=None):
    """For a logistic regression, whose penalty is on the standardised features."""
    frame, inner = pd.concat(map(pd.read_csv, paths)), model._model
    X, scales = model.transform(Dataset(paths)), np.ones(inner.coef.shape[1])
    scales[inner.units.features] = inner.units.scales
    X, weights = (X / scales).tocsc(), frame[weight] if weight else np.ones(len(frame))
    used = np.flatnonzero(np.diff(X.indptr))
    peer = linear_model.LogisticRegression(C=model.C, tol=1e-9, solver="newton-cg", max_iter=999)
    peer.fit(X[:, used], frame[target], weights)

    def objective(coef, probabilities):
        own = probabilities[np.arange(len(frame)), peer.classes_.searchsorted(frame[target])]
        return -model.C * (weights * np.log(own)).sum() + (coef**2).sum() / 2

    optimum = objective(peer.coef_, peer.predict_proba(X[:, used]))
    ours = objective(inner.coef, model.predict_proba(Dataset(paths)))
    assert (model.report_.rows, model.report_.converged) == (len(frame), True)
    assert model.report_.objective == pytest.approx(ours, 1e-9)
    assert -1e-7 < 1 - optimum / ours <= model.gap_ + 1e-9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("late", {"text": "note", "weight": "years"}),
        ("late", {"text": "note", "tfidf": True} | TERMS),
        ("size", {"ignore": ["cost", "claims", "late", "note"]}),
    ],
)
def test_a_window_that_grows_and_slides_ends_at_its_optimum(days, tmp_path, target, options):
    out, data = tmp_path / "model", Dataset(days[:2], **options_for(target, **options))
    first = snugfit.LogisticRegression(C=0.3, max_iter=500).fit(data)
    first.save(out)
    for window in (days[:3], days[:4], days[1:5], days[2:], days[3:]):
        model = snugfit.refresh(out, window, out=out)
        assert_optimal(model, window, target, options.get("weight"))
    names = list(model.get_feature_names_out())
    assert {f"{CITY}=Town 5", "shop=105", *first.get_feature_names_out()} <= set(names)
    assert (
        model.coef_[0, names.index("shop=105")]
        != 0
        == model.coef_[0, names.index("shop=100")].round(3)
    )
    assert (
        model._model.encoding.scales().values().__repr__()
        == first._model.encoding.scales().values().__repr__()
    )
    np.testing.assert_allclose(snugfit.load(out).coef_, model.coef_)
    assert len(list(StateFolder(out).path.glob("*.store"))) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "estimator",
    [
        snugfit.LogisticRegression(C=0.1),
        snugfit.LogisticRegression(C=0.1, class_weight="balanced", fit_intercept=False),
        snugfit.LinearSVC(C=0.01, loss="hinge"),
        snugfit.ElasticNet(1e-3),
    ],
    ids=repr,
)
def test_clicks_go_on_from_their_duals(tmp_path, estimator):
    paths, out = [tmp_path / f"{k}.svm" for k in range(12)], tmp_path / "model"
    for seed, path in enumerate(paths):
        clicks.write_libsvm(path, 1500, seed)
    snugfit.refresh(
        estimator.set_params(max_iter=999).fit(Dataset(paths[:10])), paths[:10], out=out
    )
    for window in (paths[:11], paths[1:]):
        warm, cold = snugfit.refresh(out, window, out=out), estimator.fit(Dataset(window))
        assert warm.report_.converged
        assert warm.report_.objective == pytest.approx(
            cold.report_.objective, max(warm.gap_, cold.gap_)
        )
        assert warm.report_.gap_by_pass[0] < 0.2 < cold.report_.gap_by_pass[0]


def test_an_exposure_stays_an_offset(days, tmp_path):
    options = options_for("claims", exposure="years", ignore=["cost", "late", "size", "note"])
    model = snugfit.PoissonRegressor(alpha=1e-3).fit(Dataset(days[:2], **options))
    snugfit.refresh(model, days[:2], out=(out := tmp_path / "model"))
    model = snugfit.refresh(out, days[1:4], out=out)
    claims = pd.concat(map(pd.read_csv, days[1:4])).claims
    assert model.predict(Dataset(days[1:4])).sum() == pytest.approx(claims.sum(), 1e-2)
    assert model.coef_[list(model.get_feature_names_out()).index("years")] == 1


def test_old_files_are_not_parsed_again_even_if_they_moved(model, days, tmp_path, monkeypatch):
    parsed, pieces = [], delimited.DelimitedReader.lazy_batches

    def spy(self, *arguments):
        parsed.append(Path(self.name).name)
        return pieces(self, *arguments)

    monkeypatch.setattr(delimited.DelimitedReader, "lazy_batches", spy)
    days[0] = days[0].rename(tmp_path / "moved.csv")
    days[1].touch()
    day(9).to_csv(days[2], index=False)
    refreshed = snugfit.refresh(model, days[:4], out=model)
    assert parsed == ["day2.csv", "day3.csv"]
    assert refreshed.report_.refresh["new_levels"] == {CITY: 2, "shop": 2}
    assert_optimal(refreshed, days[:4])


def test_most_files_are_dropped_only_on_request(model, days, tmp_path):
    with pytest.raises(InputError, match=r"3 of the model's 3 files .*--keep-old"):
        snugfit.refresh(model, days[3], out=model)
    alone = snugfit.refresh(model, days[3], out=tmp_path / "alone", keep_old=False)
    assert_optimal(alone, days[3:4])
    snugfit.refresh(model, days[3], out=model, keep_old=True)
    snugfit.refresh(model, days[3], out=model, keep_old=True)  # which must not count it twice
    assert_optimal(snugfit.refresh(model, pd.read_csv(days[4]), out=model, keep_old=True), days[:5])


def test_a_model_without_its_state_needs_its_old_files(model, days, tmp_path):
    shutil.copy(model, copy := tmp_path / "copy")
    with pytest.raises(InputError, match=r"900 rows.*only 300"):
        snugfit.refresh(copy, days[3], out=copy)
    with pytest.raises(InputError, match="no old rows to keep"):
        snugfit.refresh(copy, days[3], out=copy, keep_old=True)
    assert_optimal(snugfit.refresh(copy, days[:4], out=copy), days[:4])


def test_a_name_that_is_used_again_is_refused_if_old_rows_are_kept(model, days, tmp_path):
    day(9).to_csv(days[2], index=False)
    pd.read_csv(days[0]).to_csv(packed := tmp_path / "day0.csv.gz", index=False)
    for again in (days[2], packed):
        with pytest.raises(InputError, match=r"also called .*day[02]\.csv\. .*rename the file"):
            snugfit.refresh(model, again, out=model, keep_old=True)


def test_a_renamed_model_keeps_its_state(model, days, tmp_path):
    backup, before = model.rename(tmp_path / "backup"), StateFolder(model).names()
    with pytest.raises(InputError, match="--keep-old"):
        snugfit.refresh(backup, days[3], out=model)
    assert StateFolder(model).names() == before
    assert_optimal(snugfit.refresh(backup, days[3], out=model, keep_old=True), days[:4])


def test_what_would_make_another_model_is_refused(model, days, tmp_path):
    new = day(3).assign(other=lambda frame: ~frame.late.astype(bool))
    with pytest.raises(InputError, match=r'column "late", and a refresh cannot put "other"'):
        snugfit.refresh(model, Dataset(new, target="other"), out=model, keep_old=True)
    with pytest.raises(InputError, match="parameters have changed"):
        snugfit.refresh(snugfit.load(model).set_params(C=9), days[:4], out=model)
    X, y = problem(sparse=True)
    old, new = (write_libsvm(tmp_path / f"{x}.svm", X, np.where(y > 0, 1, x)) for x in (0, -1))
    with pytest.raises(InputError, match='class "-1", which the model has not'):
        snugfit.refresh(snugfit.LinearSVC().fit(Dataset(old)), [old, new], out=tmp_path / "svm")


def test_many_new_levels_draw_one_warning(model, days):
    for number in (3, 4):
        day(3).assign(shop=777, age=lambda x: x.age[::-1].values).to_csv(days[number], index=False)
    with pytest.warns(UserWarning, match="has a new level") as caught:
        snugfit.refresh(model, days[:5], out=model)
    (warning,) = (str(x.message) for x in caught if '"shop"' in str(x.message))
    assert 'day3.csv: In 100% of the rows, column "shop"' in warning


def contents(model):
    paths = [model, *StateFolder(model).path.iterdir()]
    return {path.name: path.read_bytes() for path in paths if path.name != "lock"}


def test_yesterday_is_left_as_it_was(model, days, tmp_path):
    before = contents(model)
    snugfit.refresh(model, days[1:4], out=(today := tmp_path / "today"))
    day(4).assign(price="dear").to_csv(days[4], index=False)
    with pytest.raises(InputError, match=r"day4\.csv, line 2"):
        snugfit.refresh(model, days[:5], out=model)
    with StateFolder(model).locked(), pytest.raises(InputError, match="Another refresh"):
        snugfit.refresh(model, days[:4], out=model)
    assert contents(model) == before
    shutil.rmtree(StateFolder(model).path)
    assert snugfit.refresh(today, days[1:4], out=today).report_.refresh["kept"] == 3


KILLED = """import os, pathlib, signal, sys
from snugfit.cli import app
left = int(sys.argv.pop())
usual = {name: getattr(pathlib.Path, name) for name in ("replace", "unlink")}
def counted(name):
    def call(path, *arguments, **options):
        global left
        if "model" in str(path) and (left := left - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return usual[name](path, *arguments, **options)
    return call
for name in usual:
    setattr(pathlib.Path, name, counted(name))
app.main()
"""


@pytest.mark.slow
@posix_only
def test_a_kill_before_any_rename_or_deletion_leaves_a_whole_model_and_state(model, days, tmp_path):
    shutil.copytree(StateFolder(model).path, tmp_path / "state")
    old, was_replaced = model.read_bytes(), []
    for step in range(9):
        model.write_bytes(old)
        shutil.copytree(tmp_path / "state", StateFolder(model).path, dirs_exist_ok=True)
        arguments = ["refresh", model, *days[1:4], "--out", model, str(step)]
        ran = subprocess.run([sys.executable, "-c", KILLED, *arguments], capture_output=True)
        was_replaced.append(model.read_bytes() != old)
        assert ran.returncode == -signal.SIGKILL
        again = snugfit.refresh(model, days[1:4], out=model)
        assert again.report_.refresh["kept"] == 2 + was_replaced[-1]
        assert_optimal(again, days[1:4])
        assert len(contents(model)) == 5
        if was_replaced[-1]:
            break
    assert was_replaced[-2:] == [False, True]


def test_damage_is_named_or_done_without(tmp_path):
    paths, out = [tmp_path / f"{k}.svm" for k in range(3)], tmp_path / "model"
    for seed, path in enumerate(paths):
        clicks.write_libsvm(path, 500, seed)
    snugfit.refresh(snugfit.LogisticRegression(C=0.1).fit(Dataset(paths)), paths, out=out)
    objective = snugfit.load(out).report_.objective

    def damage(suffix):
        path = next(StateFolder(out).path.glob(f"*.{suffix}"))
        path.write_bytes((data := path.read_bytes())[:200] + b"7" * 50 + data[250:])

    damage("duals")
    assert snugfit.refresh(out, paths, out=out).report_.objective == pytest.approx(objective, 1e-4)
    for suffix in ("store", "json"):
        damage(suffix)
        with pytest.raises(InputError, match=r"damaged.*Delete the model's state folder"):
            snugfit.refresh(out, paths, out=out)


def test_libsvm_gains_columns_and_keeps_its_first_index(tmp_path):
    X, y = problem(sparse=True)
    old, new = (
        write_libsvm(tmp_path / "a", X[:200, :8], y[:200]),
        write_libsvm(tmp_path / "b", X[200:], y[200:]),
    )
    model = snugfit.refresh(snugfit.Ridge().fit(Dataset(old)), [old, new], out=tmp_path / "model")
    np.testing.assert_allclose(model.coef_, snugfit.Ridge().fit(Dataset([old, new])).coef_, 1e-6)
    with pytest.raises(InputError, match="index 0"):
        snugfit.refresh(model, [old, write_libsvm(tmp_path / "c", X, y, 0)], out=tmp_path / "model")


def test_drift_is_then_measured_from_the_new_window(model, days):
    for number in (3, 4):
        day(number).assign(age=1000.0).to_csv(days[number], index=False)
    with pytest.warns(UserWarning, match=r'day[34]\.csv: In 100% of the rows, column "age" lies'):
        refreshed = snugfit.refresh(model, days[3:5], out=model, keep_old=False)
    assert "drift" not in refreshed.evaluate(Dataset(days[4]))


def test_a_model_of_the_first_release_is_refreshed_from_its_weights(tmp_path):
    folder = Path(__file__).parents[1] / "fixtures/version-1"
    frame = pd.read_csv(folder / "orders.csv")
    frame[::2].assign(city="Nice").to_csv(new := tmp_path / "new.csv", index=False)
    arguments = folder / "orders.model", folder / "orders.csv", new, "--out", tmp_path / "model"
    ran = command("refresh", *arguments, "--weight", "weight", "--json").checked()
    assert json.loads(ran.stdout)["refresh"]["new_levels"]["city"] == 1
    assert_optimal(
        snugfit.load(tmp_path / "model"), [folder / "orders.csv", new], "returned", "weight"
    )


def test_the_commands(days, tmp_path):
    options = ["--target", "late", "--ignore", "cost,claims,size,note", "--out", tmp_path / "model"]
    trained = command("train", *days[:3], *options, "--refreshable").checked()
    assert "for a refresh.\npass 1" in trained.stderr, "why the passes are counted anew"
    ran = command("refresh", tmp_path / "model", *days[1:4], *options[-2:]).checked()
    assert "2 kept, 1 new, 1 dropped" in ran.stdout
    assert_optimal(snugfit.load(tmp_path / "model"), days[1:4])
    (tmp_path / "model").unlink()
    refused = command("train", *days, *options, "--refreshable", "--validation", 0.1)
    assert "not one side of a split" in refused.stderr
    assert "drop --refreshable" in refused.stderr
    assert not (tmp_path / "model").exists()  # it was refused before the fit


def test_swapped_arguments_are_named_as_the_cause(model, days):
    for data in (days[0], days, Dataset(days)):
        for fitted in (model, str(model), snugfit.load(model)):
            with pytest.raises(InputError, match="Give the model first, then the data"):
                snugfit.refresh(data, fitted, out=model)
    assert "Give the model first" in command("refresh", *days, model, "--out", model).stderr
