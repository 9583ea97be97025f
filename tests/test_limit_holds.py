"""Peak resident memory of fresh processes, measured from outside."""

import gzip
import json
import re
import sys
from functools import partial

import numpy as np
import pandas as pd
import pyarrow.feather
import pyarrow.parquet
import pytest
import scipy.sparse

import snugfit
from benchmarks import clicks, parquet, process
from tests.helpers import thorough
from tests.platforms import linux_only

pytestmark = pytest.mark.slow

MB = 10**6


@pytest.fixture(scope="module")
def click_log(tmp_path_factory):
    path = clicks.libsvm_file(tmp_path_factory.mktemp("clicks"), 1_100_000)
    yield path
    path.unlink()


def _under_the_least_limit(*arguments, tries=4):
    """Follow the refusals' advice, from just above what the kernels need to load."""
    limit = 195 * MB
    for _ in range(tries):
        ran = process.snugfit(*arguments, "--memory-limit", limit)
        assert ran.peak <= limit
        if not (advice := re.search(r"Raise the limit to (\d+)MB", ran.stderr)):
            break
        limit = int(advice[1]) * MB
    return ran.checked(), limit


def test_a_first_run_compiles_under_the_limit_that_a_refusal_suggests(tmp_path, click_log):
    command = ["train", click_log, "-C", 0.1, "--out", tmp_path / "m", "--json", "--memory-limit"]
    no_kernels = {"NUMBA_CACHE_DIR": tmp_path / "kernels"}
    refused = process.snugfit(*command, "80MB", env=no_kernels)
    assert refused.peak <= 80 * MB
    limit = int(re.search(r"Raise the limit to (\d+)MB", refused.stderr)[1]) * MB
    assert limit < click_log.stat().st_size

    first = process.snugfit(*command, limit, env=no_kernels).checked()
    report, coef = json.loads(first.stdout), snugfit.load(tmp_path / "m").coef_
    assert "Compiling" in first.stderr
    assert first.peak <= limit
    assert report["converged"]
    assert report["passes"] <= 12

    second = process.snugfit(*command, limit, env=no_kernels).checked()
    assert "Compiling" not in second.stderr
    assert second.peak <= limit
    np.testing.assert_array_equal(snugfit.load(tmp_path / "m").coef_, coef)


FREED_ON_A_THREAD = """
import ctypes, sys, threading, snugfit
from snugfit.memory.budget import Budget
from snugfit.memory.limits import Limit
from snugfit.memory.system import free, malloc
def work():
    blocks = [ctypes.memset(malloc(10**6), 1, 10**6) for _ in range(25)]
    del blocks[int(sys.argv[2])]
    for block in blocks:
        free(block)
free(malloc(30 * 10**6))  # smaller blocks now come from the heap
(thread := threading.Thread(target=work)).start()
thread.join()
try:
    Budget(Limit(int(sys.argv[1]))).require(200 * 10**6, "a stage")
except snugfit.MemoryLimitError as error:
    print(error.needed)
"""


@linux_only
def test_advice_holds_when_the_next_run_cannot_return_what_a_thread_has_freed():
    def advice(limit, kept_block):
        ran = process.run(sys.executable, "-c", FREED_ON_A_THREAD, limit, kept_block)
        return ran.checked().stdout.strip()

    limit = int(advice(200 * MB, kept_block=-1))  # which leaves a hole, and that is returned
    assert not advice(limit + MB, kept_block=0)
    assert advice(limit - 20 * MB, kept_block=0)


@pytest.mark.thorough
def test_a_first_run_fits_four_million_features_of_a_table_as_later_runs_do(tmp_path):
    path, limit = clicks.csv_file(tmp_path, 2_000_000), 512 * MB
    options = ["--target", "click", "-C", 0.1, "--out", tmp_path / "m", "--memory-limit", limit]
    ran = process.snugfit("train", path, *options, env={"NUMBA_CACHE_DIR": tmp_path / "kernels"})
    path.unlink()
    assert "Compiling" in ran.checked().stderr
    assert ran.peak <= limit


def test_compiling_stops_at_the_limit_between_one_kernel_and_the_next(tmp_path):
    X = scipy.sparse.random(300, 20_000, density=0.002, format="csr", random_state=0)
    snugfit.convert(X, np.arange(300) % 2, out=tmp_path / "store")
    limit = 275 * MB  # room to begin the solver's kernels, and not to finish them
    options = ["--out", tmp_path / "m", "--memory-limit", limit]
    ran = process.snugfit("train", tmp_path / "store", *options, env={"NUMBA_CACHE_DIR": tmp_path})
    assert ran.peak <= limit
    assert "too small for compiling kernels" in ran.stderr


def test_small_kernels_compile_in_less_room_than_a_large_one_needs(tmp_path):
    program = """if True:
        import numpy as np, snugfit
        from snugfit.memory import meter
        X = np.random.default_rng(0).normal(size=(200, 5))
        snugfit.Ridge().fit(X, X[:, 0])
        limit = meter.resident() + 45 * 10**6
        model = snugfit.LogisticRegression(memory_limit=limit).fit(X, X[:, 0] > 0)
        print(limit, model.report_.converged)
    """
    ran = process.run(sys.executable, "-c", program, env={"NUMBA_CACHE_DIR": tmp_path}).checked()
    limit, converged = ran.stdout.split()
    assert ran.peak <= int(limit)
    assert converged == "True"


@linux_only
def test_every_command_keeps_to_a_tight_limit_on_many_threads(tmp_path, click_log):
    store, model = tmp_path / "store", tmp_path / "m"
    for arguments in [
        ("convert", click_log, "--out", store),
        ("train", store, "--model", "svm", "-C", 0.01, "--tol", 1e-3, "--out", model),
        ("evaluate", model, store),
        ("predict", model, store, "--out", tmp_path / "out.csv"),
    ]:
        _, limit = _under_the_least_limit(*arguments, "--threads", 16)
        assert limit < 330 * MB


@pytest.mark.thorough
def test_a_refresh_and_the_reasons_for_predictions_keep_to_the_limit(tmp_path):
    days, model = [clicks.csv_file(tmp_path, 60_000, seed) for seed in range(4)], tmp_path / "m"
    process.snugfit("train", *days[:2], "--target", "click", "-C", 0.01, "--out", model).checked()
    for arguments in [
        ("refresh", model, *days[:3], "--out", model),
        ("refresh", model, *days[1:], "--out", model),
        ("predict", model, days[0], "--explain", "--out", tmp_path / "out.parquet"),
    ]:
        _, limit = _under_the_least_limit(*arguments, "--threads", 16, tries=7)
        assert limit < 600 * MB


def test_features_in_blocks_keep_to_a_limit_that_the_whole_matrix_passes(tmp_path, click_log):
    script = """import snugfit, sys
data = snugfit.Dataset(sys.argv[1])
model = snugfit.LogisticRegression(C=0.01, tol=0.1, memory_limit="500MB").fit(data)
print(sum(block.shape[0] for block in model.transform_blocks(data)))
model.transform(data)"""
    ran = process.run(sys.executable, "-c", script, click_log)
    assert (int(ran.stdout), ran.peak <= 500 * MB) == (1_100_000, True)
    assert "transform_blocks gives in parts" in ran.stderr


def test_threads_leave_the_room_that_a_large_parquet_page_needs(tmp_path):
    rows, path = 300_000, tmp_path / "large.parquet"
    table = pyarrow.table({"y": np.arange(rows) % 2, "a": ["x" * 85, "y" * 85] * (rows // 2)})
    options = {"data_page_size": 2**30, "max_rows_per_page": rows, "use_dictionary": False}
    pyarrow.parquet.write_table(table, path, **options)
    command = ["convert", path, "--target", "y", "--out", tmp_path / "store", "--threads", 16]
    assert process.snugfit(*command, "--memory-limit", 500 * MB).checked().peak <= 500 * MB


def test_memory_does_not_grow_with_rows(tmp_path):
    rows = 12_000_000  # 96MB for each number kept per row
    with gzip.open(path := tmp_path / "short.svm.gz", "wb", compresslevel=1) as file:
        for _ in range(rows // 40_000):
            file.write(b"1 1:1\n0 2:1\n1 1:1\n0 1:1\n" * 10_000)
    _under_the_least_limit("convert", path, "--out", store := tmp_path / "store")
    _, limit = _under_the_least_limit(
        "train", store, "--model", "svm", "-C", 1e-7, "--tol", 0.05, "--out", tmp_path / "m"
    )
    ran, _ = _under_the_least_limit("evaluate", tmp_path / "m", store, "--json")
    assert limit < 300 * MB
    assert json.loads(ran.stdout)["auc"] == 0.75


@pytest.mark.parametrize(
    "options",
    [
        "--model lasso --alpha 1e-3",
        "--model ridge --cv 2 --strengths 10,100",
        thorough("--model poisson --alpha 0 --max-passes 6"),
    ],
)
def test_regressions_on_a_million_features(tmp_path, options):
    data = clicks.libsvm_file(tmp_path, 60_000)
    _, limit = _under_the_least_limit(
        "train", data, *options.split(), "--tol", 0.05, "--out", tmp_path / "m"
    )
    assert limit < 512 * MB


@pytest.mark.thorough
def test_a_working_set_and_checkpoints_on_a_million_features(tmp_path):
    options = ["--model", "svm", "-C", 0.1, "--max-passes", 8, "--checkpoint", tmp_path, "--json"]
    options += ["--out", tmp_path / "m", "--memory-limit", limit := 470 * MB]
    ran = process.snugfit("train", clicks.libsvm_file(tmp_path, 100_000), *options).checked()
    assert ran.peak <= limit
    assert json.loads(ran.stdout)["bytes_moved"]["memory_to_working_set"] > 0


@pytest.mark.parametrize(
    "fit",
    [
        "LogisticRegression(C=0.01, tol=0.01, memory_limit='+100MB').fit(data)",
        thorough("LassoCV(alphas=8, eps=0.1, cv=3, memory_limit='+120MB').fit(data)"),
        "RidgeCV(memory_limit='+120MB').fit(data)",
    ],
)
def test_gram_matrices_on_a_store_larger_than_the_limit(tmp_path, fit):
    X = np.random.default_rng(0).standard_normal((70_000, 500), np.float32)
    y = np.digitize(X[:, :40].sum(axis=1), [-3, 3])
    snugfit.convert(X, y, out=(path := tmp_path / "store"))
    script = f"""
import numpy as np
from snugfit import *
data = Dataset({str(path)!r})
Ridge().fit([[0.0], [1.0]], [0, 1])
model = {fit}
print(model.report_.memory_limit, abs(np.atleast_2d(model.coef_)[0]).argsort()[-40:].max())
"""
    ran = process.run(sys.executable, "-c", script).checked()
    path.unlink()
    limit, last_of_the_strongest = map(int, ran.stdout.split())
    assert ran.peak <= limit
    assert last_of_the_strongest == 39


def test_a_wide_model_is_fitted_saved_and_loaded_under_the_limit(tmp_path):
    (path := tmp_path / "wide.svm").write_text("1 1:1\n0 20000000:1\n")
    _under_the_least_limit("train", path, "--out", tmp_path / "m")
    _under_the_least_limit("predict", tmp_path / "m", path)


@linux_only
def test_saving_makes_no_copy_of_the_weights(tmp_path):
    script = f"""
import pathlib, scipy.sparse, snugfit
from snugfit.memory import meter
model = snugfit.LogisticRegression().fit(scipy.sparse.eye_array(2, 10**7, format="csr"), [0, 1])
pathlib.Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
before = meter.resident()
model.save({str(tmp_path / "m")!r})
print(meter.peak() - before)
"""
    assert int(process.run(sys.executable, "-c", script).checked().stdout) < 8 * MB
    assert (tmp_path / "m").stat().st_size > 80 * MB


@pytest.mark.parametrize("order", ["C", thorough("F")])
def test_a_memory_map_larger_than_the_limit(tmp_path, order):
    X = np.random.default_rng(0).standard_normal((250_000, 200), np.float32)
    np.save(path := tmp_path / "X.npy", np.asarray(X, order=order))
    np.save(tmp_path / "y.npy", X[:, 0] > 0)
    script = f"""
import numpy as np, snugfit
X, y = np.load({str(path)!r}, mmap_mode="r"), np.load({str(tmp_path / "y.npy")!r})
model = snugfit.LogisticRegression(C=1e-4, tol=0.05).fit(X[:100], y[:100])
model.set_params(memory_limit="+80MB").fit(X, y)
print(model.report_.memory_limit, model.coef_.argmax())
"""
    ran = process.run(sys.executable, "-c", script).checked()
    path.unlink()
    limit, strongest = map(int, ran.stdout.split())
    assert ran.peak <= limit
    assert strongest == 0


@pytest.mark.parametrize("form", ["csv", "parquet", thorough("arrow"), thorough("feather")])
@linux_only
@pytest.mark.thorough
def test_a_table_in_one_huge_group_keeps_to_the_limit(tmp_path, form):
    path = clicks.csv_file(tmp_path, 400_000)
    if form != "csv":
        path = parquet.from_csv(path, tmp_path / "t.parquet", one_row_group=True)
    if form in ("arrow", "feather"):
        table, path = pyarrow.parquet.read_table(path), tmp_path / f"t.{form}"
        plain = {"compression": "uncompressed", "chunksize": table.num_rows}
        pyarrow.feather.write_feather(
            table.combine_chunks(), path, **plain if form == "arrow" else {}
        )
    options = ["--target", "click", "-C", 0.1, "--tol", 0.1, "--threads", 8]
    outputs = ["--out", tmp_path / "m"]
    if form == "csv":  # these read the store, which is the same from every form
        outputs += ["--validation", 0.1, "--report", tmp_path / "r.html"]
    _, limit = _under_the_least_limit("train", path, *options, *outputs)
    assert limit <= 512 * MB
    if form == "csv":
        outputs = ["--keep", "c38", "--out", tmp_path / "p.parquet"]
        _under_the_least_limit("predict", tmp_path / "m", path, *outputs)
    for file in tmp_path.iterdir():
        file.unlink()


@pytest.mark.parametrize("short", [20_000, thorough(90_000)])
@pytest.mark.parametrize("repeats", [True, thorough(False)])
def test_parquet_text_that_turns_long_keeps_to_the_limit(tmp_path, short, repeats):
    """A dictionary hides how long the rows are, unless it has overflowed."""
    long = (
        ["a few words " * 900] * 20_000
        if repeats
        else [f"{k} " + "word " * 8000 for k in range(2000)]
    )
    texts = [f"note {k} is short" for k in range(short)]
    texts = [long[0], *texts[:9000], *long, *texts[9000:]]
    table = pyarrow.table({"body": texts, "y": np.arange(len(texts)) % 2})
    pyarrow.parquet.write_table(table, tmp_path / "t.parquet", write_batch_size=16)
    _, limit = _under_the_least_limit(
        "convert", tmp_path / "t.parquet", "--target", "y", "--out", tmp_path / "s"
    )
    assert limit <= 512 * MB


@pytest.mark.thorough
def test_many_columns_of_many_levels_keep_to_the_limit(tmp_path):
    codes = np.random.default_rng(0).integers(10**6, size=(12_000, 220))
    pd.DataFrame(codes).add_prefix("v").assign(y=codes[:, 0] % 2).to_csv(
        tmp_path / "t.csv", index=False
    )
    options = ["--target", "y", "--categorical", "0-219", "--out", tmp_path / "s"]
    _under_the_least_limit("convert", tmp_path / "t.csv", *options)


@pytest.mark.parametrize(
    "name", ["wide.csv", *map(thorough, ["wide.parquet", "long.parquet", "long.arrow"])]
)
def test_very_wide_tables_and_rows_that_turn_long(tmp_path, name):
    if name.startswith("wide"):
        frame = pd.DataFrame(np.random.default_rng(0).integers(9, size=(400, 3000))).add_prefix("v")
    else:
        frame = pd.DataFrame(
            {"text": [f"{k} " + "a few words " * (1 if k < 20_000 else 500) for k in range(30_000)]}
        )
    frame = pd.concat([frame, pd.Series(np.arange(len(frame)) % 2, name="y")], axis=1)
    write = {"csv": frame.to_csv, "parquet": frame.to_parquet}.get(name.split(".")[1])
    (write or partial(frame.to_feather, compression="uncompressed"))(tmp_path / name)
    _, limit = _under_the_least_limit(
        "convert", tmp_path / name, "--target", "y", "--out", tmp_path / "s"
    )
    assert limit <= 600 * MB


@pytest.mark.parametrize("shape", ["long", thorough("wide"), thorough("text"), thorough("classes")])
@pytest.mark.thorough
def test_choosing_features_and_explaining_them_keep_to_the_limit(tmp_path, shape):
    rng, (rows, width) = np.random.default_rng(0), (4000, 300) if shape == "wide" else (200_000, 3)
    frame = pd.DataFrame(rng.normal(size=(rows, width)).round(3)).add_prefix("x")
    scores = frame.x0 * frame.x1 + frame.x2**2 + rng.logistic(size=rows)
    frame["y"] = scores.clip(-5, 6).round() if shape == "classes" else scores > 1
    if shape == "text":
        words = np.char.add("w", (rng.zipf(1.3, (rows, 9)) % 50_000).astype(str))
        frame["title"] = list(map(" ".join, words.tolist()))
    frame[: 30_000 if shape == "classes" else rows].to_csv(tmp_path / "t.csv", index=False)
    options = "--target", "y", "--auto-features", "--report", tmp_path / "r.html", "--json"
    ran, limit = _under_the_least_limit(
        "train", tmp_path / "t.csv", *options, "--out", tmp_path / "m"
    )
    assert "x0 × x1" in json.loads(ran.stdout)["pairs"] or shape == "wide"
    assert limit < 600 * MB
    _under_the_least_limit(
        "predict", tmp_path / "m", tmp_path / "t.csv", "--out", tmp_path / "p.csv"
    )
