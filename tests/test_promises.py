"""What a release has written still opens, and what it has named is still there.

A folder of fixtures is never made again. A new format version gets a new folder.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import snugfit

VERSIONS = sorted((Path(__file__).parent / "fixtures").iterdir())


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_an_old_model_scores_raw_rows_and_an_old_store_as_it_did(folder):
    model, expected = snugfit.load(folder / "orders.model"), np.loadtxt(folder / "scores.txt")
    for data in ("orders.csv", "orders.store"):
        scores = model.decision_function(snugfit.Dataset(folder / data))
        np.testing.assert_allclose(scores, expected, atol=1e-12)


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_an_old_checkpoint_goes_on_to_the_old_optimum(folder, tmp_path):
    shutil.copy(folder / "fit.checkpoint", tmp_path)
    model = snugfit.LogisticRegression(checkpoint=tmp_path, tol=1e-9)
    model.fit(snugfit.Dataset(folder / "orders.store"))
    old = snugfit.load(folder / "orders.model").report_
    assert model.report_.gap_by_pass[:3] == old.gap_by_pass[:3]
    assert model.report_.objective == pytest.approx(old.objective, rel=2e-9)


def test_the_public_names():
    names = "Dataset InputError LinearSVC LogisticRegression MemoryLimitError"
    names += " clear_cache convert inspect load write_predictions write_report"
    assert snugfit.__all__ == names.split()
    assert all(callable(getattr(snugfit, name)) for name in snugfit.__all__)
