"""Seeded fits over shape, correlation, scale, loss, penalty and memory limit, at default settings.

scikit-learn solves a problem if it ends without a warning, at a tight tolerance, within two
minutes and the iterations that `estimator` gives it, and no objective is known that is lower by
over 1e-4. Solved or not, its objective is no lower than the optimum, so snugfit's dual bound may
never pass it.
"""

import json
import multiprocessing
import os
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.sparse
import scipy.special
from sklearn import linear_model, svm
from sklearn.exceptions import ConvergenceWarning

import snugfit
from benchmarks.models import LOSSES
from benchmarks.table import print_table

FITS = 156
TOLERANCE = 1e-4
PEER_SECONDS = 120
MODELS = {  # the loss, and the L1 ratio
    "logistic": ("logistic", 0.0),
    "L1 logistic": ("logistic", 1.0),
    "multinomial": ("multinomial", 0.0),
    "hinge": ("hinge", 0.0),
    "squared hinge": ("squared_hinge", 0.0),
    "SVR": ("absolute", 0.0),
    "ridge": ("squared", 0.0),
    "lasso": ("squared", 1.0),
    "elastic net": ("squared", 0.5),
    "Poisson": ("poisson", 0.0),
}
NARROW = [(20_000, 12), (5000, 100), (2000, 400), (300, 1000), (2000, 1300)]
WIDE = [(400, 6000), (1200, 3000), (3000, 2600)]
WIDE_SPARSE = [(1000, 20_000), (5000, 5000), (20_000, 3000)]
ENTRIES_PER_SPARSE_ROW, FACTORS, CLASSES = 30, 20, 4


class Case(NamedTuple):
    seed: int
    model: str
    rows: int
    columns: int
    sparse: bool
    correlation: str
    scale: str
    C: float  # as in C Σ loss + penalty
    intercept: bool
    limit: str

    def __str__(self) -> str:
        form = "sparse" if self.sparse else "dense"
        return (
            f"{self.seed}: {self.model}, {self.rows} × {self.columns} {form}, {self.correlation}, "
            f"{self.scale}, C={self.C:g}, {'no ' * (not self.intercept)}intercept, {self.limit}"
        )


def case(seed: int) -> Case:
    rng = np.random.default_rng([seed, 0])

    def one_of(choices):
        return choices[rng.integers(len(choices))]

    sparse = bool(rng.random() < 0.4)
    return Case(
        seed,
        list(MODELS)[seed % len(MODELS)],
        *one_of(NARROW if seed % 3 else WIDE_SPARSE if sparse else WIDE),
        sparse,
        one_of(["independent", "factors", "chain"]),
        one_of(["unit", "unit", "mixed", "shifted"]),
        one_of([0.01, 0.1, 1.0, 1.0, 10.0]),
        bool(rng.random() < 0.75),
        one_of(["auto", "auto", "+100MB"]),
    )


def _dense(case: Case, rng):
    X = rng.normal(size=(case.rows, case.columns))
    if case.correlation == "factors":
        X = 0.3 * X + rng.normal(size=(case.rows, FACTORS)) @ rng.normal(size=(FACTORS, X.shape[1]))
    elif case.correlation == "chain":  # neighbours correlate by 0.95
        for j in range(1, case.columns):
            X[:, j] = 0.95 * X[:, j - 1] + 0.31 * X[:, j]
    return X / X.std(axis=0)


def _sparse(case: Case, rng):
    """Heavy-tailed columns. With factors a row keeps to a topic, and in a chain to a stretch."""
    shape = case.rows, min(ENTRIES_PER_SPARSE_ROW, case.columns // 3)
    columns, values = (case.columns * rng.random(shape) ** 3).astype(int), rng.normal(size=shape)
    if case.correlation == "factors":
        columns += rng.integers(FACTORS, size=(case.rows, 1)) * (case.columns // FACTORS)
    elif case.correlation == "chain":
        columns = columns[:, :1] + np.arange(shape[1])
    if case.correlation != "independent":
        values = 0.3 * values + rng.normal(1, 1, (case.rows, 1))
    places = (
        np.indices(shape, np.int32)[0].ravel(),
        (columns % case.columns).astype(np.int32).ravel(),
    )
    return scipy.sparse.csr_array((values.ravel(), places), (case.rows, case.columns))


def data(case: Case):
    rng, loss = np.random.default_rng([case.seed, 1]), MODELS[case.model][0]
    X = (_sparse if case.sparse else _dense)(case, rng)
    used = rng.random((case.columns, 1)) < max(0.1, 10 / case.columns)
    signal = X @ (rng.normal(size=(case.columns, CLASSES)) * used)
    signal *= 2 / signal.std(axis=0)
    if loss == "multinomial":
        y = (signal + rng.gumbel(size=signal.shape)).argmax(axis=1)
    elif loss == "poisson":
        y = rng.poisson(np.exp(signal[:, 0].clip(-6, 6) / 2))
    elif loss in ("squared", "absolute"):
        y = signal[:, 0] + rng.normal(size=case.rows)
    else:
        y = 1 * (signal[:, 0] + rng.logistic(size=case.rows) > 1)
    if case.scale == "mixed":
        X = X * rng.permutation(np.logspace(-1, 3, case.columns))
    elif case.scale == "shifted":
        values = X.data if case.sparse else X
        values += 5
    return scipy.sparse.csr_array(X) if case.sparse else X, y


def objective(case: Case, X, y, model) -> float:
    loss, ratio = MODELS[case.model]
    coef = np.atleast_2d(model.coef_)
    scores = X @ coef.T + model.intercept_
    if loss == "multinomial":
        losses = -scipy.special.log_softmax(scores, axis=1)[np.arange(y.size), y]
    elif loss == "poisson":
        losses = scipy.special.kl_div(y, np.exp(scores[:, 0]))
    else:
        losses = LOSSES[loss](y, scores[:, 0])
    return case.C * losses.sum() + ratio * np.abs(coef).sum() + (1 - ratio) * (coef**2).sum() / 2


def estimator(case: Case, *, peer: bool = False):
    (loss, ratio), C, alpha = MODELS[case.model], case.C, 1 / (case.C * case.rows)
    name, given, for_peer = {
        "logistic": ("LogisticRegression", {"C": C, "l1_ratio": ratio}, {"max_iter": 1000}),
        "multinomial": ("LogisticRegression", {"C": C}, {"max_iter": 1000}),
        "hinge": ("LinearSVC", {"C": C, "loss": "hinge"}, {}),
        "squared_hinge": ("LinearSVC", {"C": C}, {}),
        "absolute": ("LinearSVR", {"C": C}, {}),
        "squared": ("ElasticNet", {"alpha": alpha, "l1_ratio": ratio}, {})
        if ratio
        else ("Ridge", {"alpha": 1 / C}, {}),
        "poisson": ("PoissonRegressor", {"alpha": alpha}, {"max_iter": 1000}),
    }[loss]
    given["fit_intercept"] = case.intercept
    if not peer:
        return getattr(snugfit, name)(**given, memory_limit=case.limit, random_state=0)
    given |= {"tol": 1e-7, "max_iter": 10_000} | for_peer
    if name.startswith("LinearSV") or (loss == "logistic" and ratio):
        # LIBLINEAR penalises the intercept, but hardly if its feature is large.
        given |= {"tol": 1e-5, "intercept_scaling": 10, "random_state": 0, "max_iter": 1000}
        given |= {"solver": "liblinear", "max_iter": 100} if ratio else {}
    return getattr(svm if name.startswith("LinearSV") else linear_model, name)(**given)


def _fit_peer(case: Case) -> tuple[float, bool]:
    X, y = data(case)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fitted = estimator(case, peer=True).fit(X, y)
    warned = any(each.category is ConvergenceWarning for each in caught)
    return objective(case, X, y, fitted), not warned


def peers_answer(case: Case, folder: Path) -> tuple[float, bool]:
    """Its objective, and whether it ended in time and without a warning."""
    saved = folder / "sweep.json"
    known = json.loads(saved.read_text()) if saved.exists() else {}
    if str(case) not in known:
        with multiprocessing.get_context("fork").Pool(1) as pool:
            try:
                known[str(case)] = pool.apply_async(_fit_peer, [case]).get(PEER_SECONDS)
            except multiprocessing.TimeoutError:
                known[str(case)] = np.inf, False
        saved.write_text(json.dumps(known))
    return tuple(known[str(case)])


class Outcome(NamedTuple):
    case: Case
    route: str
    passes: int
    gap: float
    seconds: float
    peer_solves: bool
    is_false: bool


def outcome(case: Case, folder: Path) -> Outcome:
    X, y = data(case)
    theirs, ended = peers_answer(case, folder)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        if case.limit != "auto":  # which has no room to compile kernels
            estimator(case).set_params(memory_limit="+250MB", max_iter=30).fit(X, y)
        fitted = estimator(case).fit(X, y)
    ours, report = objective(case, X, y, fitted), fitted.report_
    solves = ended and theirs <= ours * (1 + TOLERANCE)
    is_false = ours * (1 - report.gap) > theirs * (1 + 1e-10)  # which allows for NumPy's rounding
    result = Outcome(
        case, report.route, report.passes, report.gap, report.seconds, solves, is_false
    )
    print(*_row(result), sep=" | ", file=sys.stderr)
    return result


def _row(each: Outcome) -> list[str]:
    figures = (
        f"{each.passes}",
        f"{each.gap:.1e}" + ", false" * bool(each.is_false),
        f"{each.seconds:.1f}",
    )
    return [str(each.case), each.route, *figures, "solves" if each.peer_solves else "does not"]


def certified_share(folder: Path, _rows: int, _repeats: int) -> None:
    """BENCHMARK_SEEDS=3,14 runs only those."""
    seeds = os.environ.get("BENCHMARK_SEEDS")
    outcomes = [outcome(case(int(s)), folder) for s in (seeds.split(",") if seeds else range(FITS))]
    missed = [each for each in outcomes if each.gap > TOLERANCE or each.is_false]
    if missed:
        header = ["Fit", "Route", "Passes", "Gap", "Seconds", "scikit-learn"]
        print_table("Not certified", header, list(map(_row, missed)))
    groups = {
        "All": outcomes,
        "Past 2500 columns": [each for each in outcomes if each.case.columns > 2500],
        "That scikit-learn solves": [each for each in outcomes if each.peer_solves],
    }
    rows = [
        [
            name,
            f"{len(group)}",
            f"{np.mean([each.gap <= TOLERANCE for each in group]):.1%}",
            f"{sum(each.is_false for each in group)}",
            f"{np.median([each.passes for each in group]):.0f}",
        ]
        for name, group in groups.items()
        if group
    ]
    print_table("The sweep", ["Fits", "Count", "Certified", "False gaps", "Median passes"], rows)
    assert not any(each.is_false for each in outcomes)
