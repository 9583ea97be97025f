import pickle

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import snugfit
from snugfit.linear import model_file
from tests.helpers import problem


@pytest.mark.parametrize("classes", [(0, 1), (-1.0, 0.5), ("no", "yes"), (False, True)])
@pytest.mark.parametrize(
    "model", [snugfit.LogisticRegression(C=0.5), snugfit.LinearSVC(loss="hinge")]
)
def test_a_saved_model_comes_back_whole(tmp_path, model, classes):
    X, y = problem()
    model.fit(X, np.where(y > 0, *classes)).save(tmp_path / "m")
    loaded = snugfit.load(tmp_path / "m")
    assert (repr(loaded), loaded.report_, loaded.gap_) == (repr(model), model.report_, model.gap_)
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X), strict=True)
    np.testing.assert_array_equal(loaded.decision_function(X), model.decision_function(X))
    np.testing.assert_array_equal(safetensors.numpy.load_file(tmp_path / "m")["coef"], model.coef_)


def test_a_loaded_model_refuses_a_frame_with_its_columns_reordered(tmp_path):
    X, y = problem(features=2)
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1] > 0})
    snugfit.LogisticRegression().fit(frame, y).save(tmp_path / "m")
    with pytest.raises(ValueError, match="same order"):
        snugfit.load(tmp_path / "m").predict(frame[["b", "a"]])


def test_damage_is_noticed_and_a_pickle_is_not_opened(tmp_path):
    path = tmp_path / "m"
    model = snugfit.LogisticRegression().fit(*problem())
    model.save(path)
    whole = path.read_bytes()
    flipped = whole[:-1] + bytes([whole[-1] ^ 1])
    for damaged in (b"", whole[:-1], flipped, whole.replace(b"1.0", b"2.0"), pickle.dumps(model)):
        path.write_bytes(damaged)
        with pytest.raises(snugfit.InputError, match=r"damaged|not a snugfit model"):
            snugfit.load(path)


def test_a_newer_format_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(model_file, "VERSION", model_file.VERSION + 1)
        snugfit.LogisticRegression().fit(*problem()).save(tmp_path / "m")
    with pytest.raises(snugfit.InputError, match="Upgrade snugfit"):
        snugfit.load(tmp_path / "m")
