"""Generated problems, and answers worked out without snugfit."""

import io
import re
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC, LinearSVC

from benchmarks.process import Run
from snugfit.cli import app
from snugfit.data.opening import open_source
from snugfit.data.windows import Window, WindowShape
from snugfit.linear.objective.problem import LOSSES
from snugfit.runtime.job import start_job

thorough = partial(pytest.param, marks=pytest.mark.thorough)

EPSILON, QUANTILE = 0.3, 0.75
POWERS = {"compound_poisson": 1.4, "tweedie_log": 2.1, "tweedie_identity": 1.5}
LOSS_FORMULAS = {
    "logistic": lambda y, s: np.logaddexp(0, -y * s),
    "hinge": lambda y, s: np.maximum(1 - y * s, 0),
    "squared_hinge": lambda y, s: np.maximum(1 - y * s, 0) ** 2,
    "squared": lambda y, s: (y - s) ** 2 / 2,
    "epsilon_insensitive": lambda y, s: np.maximum(np.abs(y - s) - EPSILON, 0),
    "squared_epsilon_insensitive": lambda y, s: np.maximum(np.abs(y - s) - EPSILON, 0) ** 2,
    "poisson": lambda y, s: np.exp(s) - y * s - y + scipy.special.xlogy(y, y),
    "gamma": lambda y, s: s - np.log(y) + y * np.exp(-s) - 1,
    "compound_poisson": lambda y, s: half_tweedie_deviance(
        y, np.exp(s), POWERS["compound_poisson"]
    ),
    "pinball": lambda y, s: np.where(y > s, QUANTILE, QUANTILE - 1) * (y - s),
}
MARGIN_LOSSES = ("logistic", "hinge", "squared_hinge")


def half_tweedie_deviance(y, mean, p):
    of_y = np.maximum(y, 0) ** (2 - p) / (1 - p) / (2 - p)
    return of_y - y * mean ** (1 - p) / (1 - p) + mean ** (2 - p) / (2 - p)


def loss_named(name):
    """With the parameters of its formula."""
    given = {"epsilon": EPSILON, "quantile": QUANTILE, "power": POWERS.get(name)}
    return LOSSES[name](*map(given.get, LOSSES[name]._fields))


def problem(seed=0, rows=300, features=12, sparse=False):
    """Features that are not centred, and noisy labels of -1 and 1, a third of them positive."""
    rng = np.random.default_rng(seed)
    X = rng.normal(0.3, 1, (rows, features))
    if sparse:
        X *= rng.random(X.shape) < 0.25
    scores = X @ rng.normal(size=features) + rng.normal(size=rows)
    y = np.where(scores > np.quantile(scores, 2 / 3), 1, -1)
    return (scipy.sparse.csr_matrix(X) if sparse else X), y


def labelled(kind, seed=0, rows=300, features=12, sparse=False):
    """`problem`'s features, half of them useless, with labels of this kind."""
    X, signs = problem(seed, rows, features, sparse)
    rng = np.random.default_rng(seed + 1000)
    scores = X @ (rng.normal(size=features) * (np.arange(features) % 2)) + rng.normal(size=rows)
    return X, {
        "signs": signs,
        "classes": np.digitize(scores, np.quantile(scores, [0.2, 0.5])),
        "numbers": 5 + scores,
        "counts": (counts := rng.poisson(means := np.exp(scores / scores.std()))),
        "amounts": rng.gamma(3, means / 3),
        "claims": rng.gamma(2 * counts, 0.5),
    }[kind]


def objective(loss, C, X, y, coef, intercept):
    coef = np.ravel(coef)
    return C * LOSS_FORMULAS[loss](y, X @ coef + intercept).sum() + coef @ coef / 2


def reference_optimum(loss, C, X, y, fit_intercept):
    """The objective at a tight solution from scikit-learn, or from Newton's method."""
    X = np.asarray(X.todense() if scipy.sparse.issparse(X) else X, float)
    if loss == "squared_hinge":
        return objective(loss, C, X, y, *_squared_hinge_by_newton(C, X, y, fit_intercept))
    if loss == "logistic":
        peer = LogisticRegression(
            C=C, fit_intercept=fit_intercept, solver="newton-cholesky", tol=1e-10
        )
    elif fit_intercept:
        peer = SVC(kernel="linear", C=C, tol=1e-7)  # LIBLINEAR would penalise the intercept
    else:
        peer = LinearSVC(loss=loss, C=C, fit_intercept=False, tol=1e-8, max_iter=10**7)
    peer.fit(X, y)
    return objective(loss, C, X, y, peer.coef_, peer.intercept_)


def _squared_hinge_by_newton(C, X, y, fit_intercept):
    design = np.column_stack([X, np.full(y.size, float(fit_intercept))])
    penalty = np.diag([1.0] * X.shape[1] + [0.0 if fit_intercept else 1.0])
    weights = np.zeros(design.shape[1])
    for _ in range(100):
        inside = y * (design @ weights) < 1
        rows = design[inside]
        solved = np.linalg.solve(penalty + 2 * C * rows.T @ rows, 2 * C * rows.T @ y[inside])
        weights += (solved - weights) / 2
    return weights[:-1], weights[-1]


def read_all(X, y=None, n_jobs=None, encode=lambda labels: labels):
    """The matrix and labels that the kernels would see."""
    with start_job(n_jobs=n_jobs) as job, open_source(X, y, job, labelled=False) as source:
        window = Window(source, WindowShape.within(source, 2**40, 0), encode)
        window.fill(np.arange(source.block_rows.size))
        offsets, indices, values = window.rows
        shape, entries = (source.rows, source.features), int(offsets[-1])
        values = np.ones(entries) if values is None else values[:entries].astype(float)
        if indices is None:
            return scipy.sparse.csr_matrix(values.reshape(shape)), window.targets
        parts = (values, indices[:entries].astype(np.int64), offsets.astype(np.int64))
        return scipy.sparse.csr_matrix(parts, shape), window.targets


def assert_same_matrix(left, right):
    left, right = scipy.sparse.csr_matrix(left), scipy.sparse.csr_matrix(right)
    assert left.shape == right.shape
    assert (left != right).nnz == 0


def command(*arguments):
    """As `process.snugfit`, but in this process, which is seconds faster and measures nothing.

    The notice of compiling is left out, because it depends on which tests have run before.
    """
    out, err = (io.TextIOWrapper(io.BytesIO(), write_through=True) for _ in range(2))
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ending:
        app.run(list(map(str, arguments)))
    stdout, stderr = (each.buffer.getvalue().decode() for each in (out, err))
    return Run(ending.value.code, 0, 0, 0, stdout, re.sub(r"(?m)^Compiling .*\n", "", stderr))


def write_libsvm(path, X, y, first_index=1):
    X = scipy.sparse.csr_matrix(X)
    with path.open("w") as file:
        for label, row in zip(y, X, strict=True):
            pairs = zip(row.indices + first_index, row.data.tolist(), strict=True)
            print(label, *(f"{index}:{value!r}" for index, value in pairs), file=file)
    return path


class OnAGpu:
    """A tensor that only DLPack reaches. Without a GPU, it just says that it is on one."""

    def __init__(self, tensor):
        self._tensor = tensor.cuda() if Path("/dev/nvidiactl").exists() else tensor
        self.shape, self.__dlpack__ = tuple(tensor.shape), self._tensor.__dlpack__

    def __dlpack_device__(self):
        return self._tensor.__dlpack_device__() if self._tensor.is_cuda else (13, 0)
