import csv
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from sklearn import metrics

import snugfit
from benchmarks import process
from tests.helpers import command, labelled, objective, problem, reference_optimum, write_libsvm
from tests.platforms import posix_only

X, y = problem(sparse=True)


@pytest.fixture
def data(tmp_path):
    return write_libsvm(tmp_path / "data.svm", X, y)


@pytest.mark.slow
def test_convert_train_predict_evaluate(tmp_path, data):
    store, model, out = tmp_path / "store", tmp_path / "model", tmp_path / "out.csv"
    process.snugfit("convert", data, "--out", store).checked()
    trained = process.snugfit("train", store, "-C", 0.1, "--out", model, "--json").checked()
    report = json.loads(trained.stdout)
    assert (report["rows"], report["features"], report["converged"]) == (300, 12, True)
    optimum = reference_optimum("logistic", 0.1, X, y, True)
    assert report["objective"] == pytest.approx(optimum, rel=report["gap"])
    assert report["peak_memory"] == pytest.approx(trained.peak, rel=0.05)
    assert trained.stderr.count(" gap ") == report["passes"]
    assert "\x1b" not in trained.stderr

    process.snugfit("predict", model, data, "--out", out).checked()
    labels, probabilities = np.loadtxt(out, delimiter=",", skiprows=1, unpack=True)
    np.testing.assert_array_equal(labels, snugfit.load(model).predict(X))
    np.testing.assert_allclose(probabilities, snugfit.load(model).predict_proba(X)[:, 1], 1e-14)

    result = json.loads(process.snugfit("evaluate", model, data, "--json").checked().stdout)
    assert result["auc"] == pytest.approx(metrics.roc_auc_score(y, probabilities))


@pytest.mark.parametrize(
    ("options", "loss"), [([], "hinge"), (["--loss", "squared_hinge"], "squared_hinge")]
)
def test_the_svm(tmp_path, data, options, loss):
    options = ["--model", "svm", "--no-intercept", *options]
    command("train", data, "--out", tmp_path / "m", *options).checked()
    model = snugfit.load(tmp_path / "m")
    reached = objective(loss, 1, X, y, model.coef_, model.intercept_)
    assert reached == pytest.approx(reference_optimum(loss, 1, X, y, False), rel=1e-4)


@pytest.mark.parametrize(
    ("options", "kind", "estimator"),
    [
        ("--model ridge --alpha 3", "numbers", snugfit.Ridge(3)),
        ("--model lasso --alpha 0.1", "numbers", snugfit.Lasso(0.1)),
        (
            "--model elasticnet --alpha 0.1 --l1-ratio 0.2",
            "numbers",
            snugfit.ElasticNet(0.1, l1_ratio=0.2),
        ),
        (
            "--model svr --epsilon 0.3 --tol 1e-9",
            "numbers",
            snugfit.LinearSVR(epsilon=0.3, tol=1e-9),
        ),
        ("--model poisson --alpha 0.1", "counts", snugfit.PoissonRegressor(alpha=0.1)),
        (
            "--model gamma --alpha 0.02 --l1-ratio 1",
            "amounts",
            snugfit.GammaRegressor(alpha=0.02, l1_ratio=1),
        ),
        ("--model tweedie --alpha 0.1", "claims", snugfit.TweedieRegressor(power=1.5, alpha=0.1)),
        (
            "--model quantile --quantile 0.9 --alpha 0.002 --tol 1e-6",
            "numbers",
            snugfit.QuantileRegressor(quantile=0.9, alpha=0.002, tol=1e-6),
        ),
        (
            "--l1-ratio 1 --class-weight 2=3",
            "classes",
            snugfit.LogisticRegression(l1_ratio=1, class_weight={2: 3}),
        ),
    ],
)
def test_each_model_is_the_estimators(tmp_path, options, kind, estimator):
    X, y = labelled(kind, sparse=True)
    data, model = write_libsvm(tmp_path / "data.svm", X, y), tmp_path / "m"
    outputs = ["--out", model, "--report", tmp_path / "r.html", "--validation", data, "--json"]
    ran = command("train", data, *options.split(), *outputs).checked()
    for name, value in estimator.fit(X, y).evaluate(X, y).items():
        assert json.loads(ran.stdout)["validation"][name] == (value and pytest.approx(value, 1e-4))
    np.testing.assert_allclose(snugfit.load(model).coef_, estimator.coef_, atol=1e-3)
    if kind in ("counts", "classes"):
        header, *rows = csv.reader(command("predict", model, data).checked().stdout.splitlines())
        numbers = np.array(rows, float)
        np.testing.assert_allclose(numbers[:, 0], estimator.predict(X), 1e-6)
        assert header[1:] == [f"probability_{k}" for k in getattr(estimator, "classes_", [])]
        assert "index " in command("inspect", model).checked().stdout


def test_cross_validation_shows_its_scores_and_takes_the_best(tmp_path):
    data = write_libsvm(tmp_path / "data.svm", *labelled("numbers", sparse=True))
    options = ["--model", "ridge", "--cv", 4, "--strengths", "1e5,1,1e3", "--out", tmp_path / "m"]
    lines = command("train", data, *options).checked().stdout.splitlines()
    errors = [float(line.split()[1]) for line in lines[1:4]]
    assert errors[1] < errors[2] < errors[0]
    assert lines[2].endswith("chosen")
    assert snugfit.load(tmp_path / "m").alpha == 1


def test_a_fit_that_stops_short_warns(tmp_path, data):
    ran = command("train", data, "--out", tmp_path / "m", "--max-passes", 3, "--json")
    report = json.loads(ran.checked().stdout)
    assert not report["converged"]
    assert (
        f"warning: The fit stopped after 3 passes with a gap of {report['gap']:.2g}" in ran.stderr
    )


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("1 1:1\n0 oops\n", [], 'bad.svm, line 2: "oops" is not'),
        ("1 1:1\n0 1:NaN\n", [], 'bad.svm, line 2: the value in "1:NaN"'),
        ("1 1:1\n1 2:1\n", [], "bad.svm has only one class"),
        ("1 1:1\n0 1:1\n\n2:1\n", [], "bad.svm, line 4: the row has no label"),
        ("1 1:1\n-2 2:1\n", ["--model", "poisson"], "bad.svm, line 2: the label -2"),
        ("1 1:1\n0 2:1\n", ["--alpha", "2"], "--alpha does not apply to --model logistic"),
        ("", [], "bad.svm holds no rows"),
        ("1 1:1\n0 99999999999:1\n", [], "bad.svm, line 2: the index"),
        ("1 1:1\n0 2000000000:1\n", ["--memory-limit", "+1GB"], "2,000,000,000"),
        ("1 1:1\n0 2:1\n", ["--memory-limit", "100MB"], "Raise the limit to"),
        ("1 1:1\n0 2:1\n", ["--memory-limit", "plenty"], "not a size"),
        ("1 1:1\n0 2:1\n", ["missing.svm"], "missing.svm does not exist"),
        ("1 1:1\n0 2:1\n", ["--out", "no/such/m"], "such: No such file"),
    ],
)
def test_a_fault_gives_one_message_and_no_output(tmp_path, text, options, message):
    (tmp_path / "bad.svm").write_text(text)
    ran = command("train", tmp_path / "bad.svm", "--out", tmp_path / "m", *options)
    (line,) = ran.stderr.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert (ran.status, ran.stdout) == (1, "")
    assert [path.name for path in tmp_path.iterdir()] == ["bad.svm"]


@pytest.mark.parametrize("name", ["train", "convert"])
def test_an_input_is_never_overwritten(data, name):
    before = data.read_bytes()
    assert "both an input and the output" in command(name, data, "--out", data).stderr
    assert data.read_bytes() == before


def test_a_label_that_looks_like_a_formula_stays_text(tmp_path, data):
    snugfit.LinearSVC().fit(X, np.where(y > 0, "=1+1", 'a,"b"')).save(tmp_path / "m")
    rows = list(csv.reader(command("predict", tmp_path / "m", data).stdout.splitlines()))
    assert rows[0] == ["prediction", "score"]
    assert {label for label, _ in rows[1:]} == {"'=1+1", 'a,"b"'}


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@posix_only
def test_an_interrupt_leaves_nothing(tmp_path, data, signal_number):
    options = [
        "--out",
        tmp_path / "m",
        "--model",
        "svm",
        "--tol",
        "0",
        "-C",
        "1e9",
        "--max-passes",
        "1000000",
    ]
    command = [sys.executable, "-m", "snugfit", "train", data, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        next(line for line in child.stderr if line.startswith("pass 2"))
        child.send_signal(signal_number)
        assert "Traceback" not in child.stderr.read()
    assert child.returncode == 128 + signal_number
    assert list(tmp_path.iterdir()) == [data]


@pytest.mark.slow
@posix_only
def test_a_terminal_gets_a_live_bar(tmp_path, data):
    screen, terminal = os.openpty()
    command = [
        sys.executable,
        "-m",
        "snugfit",
        "train",
        data,
        "--out",
        tmp_path / "m",
        "--model=svm",
    ]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    shown = b""
    with subprocess.Popen([*command, "--memory-limit=1GB"], stderr=terminal, env=environment):
        os.close(terminal)
        while b"\x1b[?25h" not in shown:  # the cursor comes back at the end
            shown += os.read(screen, 2**16)
    os.close(screen)
    assert all(part in shown for part in (b"Pass ", b"gap ", b"MB of 1000MB"))


@pytest.mark.slow
def test_the_command_imports_only_what_it_needs(tmp_path, data):
    def imported(*arguments):
        ran = process.snugfit(*arguments, env={"PYTHONPROFILEIMPORTTIME": 1}).checked()
        return {line.split("|")[-1].strip() for line in ran.stderr.splitlines()}

    assert "numba" not in imported("--help")
    by_train = imported("train", data, "--out", tmp_path / "m")
    assert "numba" in by_train
    assert not by_train & {"sklearn", "pyarrow", "torch"}


def test_svr_points_to_cross_validation_unless_its_strength_was_chosen(tmp_path, data):
    for options, is_hinted in ([], True), (["-C", 2], False):
        ran = command("train", data, "--model", "svr", *options, "--out", tmp_path / "m")
        assert ("--cv 5 chooses it" in ran.checked().stdout) == is_hinted
