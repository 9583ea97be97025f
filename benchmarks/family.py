"""Every model beside its fastest peer, in memory, and then with 1/8 of the data resident."""

import functools
import json
import os
import statistics
import sys
import time
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import scipy.sparse
from sklearn.metrics import roc_auc_score

import snugfit
from benchmarks import clicks, fashion, process
from benchmarks.models import LOSSES, MODELS, Model, Peer, peers
from benchmarks.pursuit import Try, soonest
from benchmarks.table import print_table
from snugfit.data.store.reader import Store
from snugfit.linear.solvers.dual import solver

TOLERANCE = 1e-4
RESIDENT_SHARE = 1 / 8
PATIENCE = 1.1  # a peer is followed for this many times snugfit's time
CHOSEN = os.environ.get("BENCHMARK_MODELS", ",".join(MODELS)).split(",")


class Data:
    def __init__(self, name: str, X, y, folder: Path) -> None:
        self.name, self.X, self.y, self.folder = name, X, y, folder
        self.dense = not scipy.sparse.issparse(X)

    @functools.cached_property
    def store(self) -> snugfit.Dataset:
        return snugfit.convert(self.X, self.y, out=self.folder / f"{self.name}.store")

    @functools.cache  # noqa: B019  # there are only a few, and each is used to the end
    def laid_out(self, by_columns: bool, dtype: type):
        return _laid_out(self.X, by_columns, dtype), self.y.astype(dtype)

    def best_strength(self, name: str, guess: float) -> float:
        """Climb by half decades to the best score on the last fifth of the rows. Not timed."""
        saved = self.folder / f"{self.name}-{self.y.size}-{name}.strength"
        if not saved.exists():
            model, cut = MODELS[name], self.y.size * 4 // 5
            train, (X, y) = (self.X[:cut], self.y[:cut]), (self.X[cut:], self.y[cut:])

            @functools.cache
            def error(step: int) -> float:
                fitted = (
                    model.snugfit(guess * 10 ** (step / 2), cut).set_params(tol=3e-3).fit(*train)
                )
                scores = X @ np.ravel(fitted.coef_)
                if model.loss in ("hinge", "absolute"):  # 0 is nearly optimal for the loss itself
                    return -roc_auc_score(y, scores)
                return LOSSES[model.loss](y, scores).mean()

            step = 0
            while (better := min(step, step - 1, step + 1, key=error)) != step:
                step = better
            saved.write_text(json.dumps(guess * 10 ** (step / 2)))
        return json.loads(saved.read_text())


def _laid_out(X, by_columns: bool, dtype: type):
    if scipy.sparse.issparse(X):
        return (X.tocsc() if by_columns else X).astype(dtype, copy=False)
    return np.asarray(X, dtype, order="F" if by_columns else "C")


@contextmanager
def an_eighth_resident(data: Data):
    """Of the store's bytes: a working set of rows if there is one, or else part of the store."""
    share = int(RESIDENT_SHARE * Path(data.store.source[0]).stat().st_size)
    keep, usual, kept = Store.keep_resident, solver._plan, [share]

    def keep_less(store, size):
        keep(store, min(size, kept[0]))

    def smaller(*arguments):
        plan = usual(*arguments)
        kept[0] = 0 if plan.working_set else share
        return plan._replace(working_set=min(plan.working_set, share))

    process.run("wc", "-l", data.store.source[0])  # into the page cache
    with (
        mock.patch.object(Store, "keep_resident", keep_less),
        mock.patch.object(solver, "_plan", smaller),
    ):
        yield


def timed(fit, repeats: int):
    """The median seconds, and the last result. A fit of several seconds is timed once."""
    times = []
    while len(times) < repeats and sum(times) < 3:
        start = time.perf_counter()
        result = fit()
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


def warm_up(estimator, X, y) -> None:
    """Fit a few rows of the same types, so that compiling is not timed."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        estimator.fit(X, y)


def fastest_peer(
    data: Data, model: Model, C: float, goal: float, patience: float
) -> tuple[str, Try]:
    def pursue(name: str, peer: Peer) -> Try:
        X, y = data.laid_out(peer.by_columns, peer.dtype)
        if name == "skglm":
            few = _laid_out(data.X[:200], peer.by_columns, peer.dtype), y[:200]
            warm_up(peer.make(max_iter=2, alpha=1e-6), *few)
        outcome = soonest(
            lambda effort: peer.make(max_iter=effort).fit(X, y),
            lambda fitted: model.objective(C, data.X, data.y, fitted.coef_) <= goal,
            patience,
        )
        print(f"  {name}: {outcome}", file=sys.stderr)
        return outcome

    tries = {
        name: pursue(name, peer) for name, peer in peers(model, C, data.y.size, data.dense).items()
    }
    best = min(tries, key=lambda name: (not tries[name].arrived, tries[name].seconds))
    return best, tries[best]


def compare(data: Data, name: str, C: float, repeats: int) -> list[str]:
    model, estimator = MODELS[name], MODELS[name].snugfit(C, data.y.size)
    warm_up(model.snugfit(C, data.y.size).set_params(max_iter=1), data.X, data.y)
    seconds, fitted = timed(lambda: estimator.fit(data.X, data.y), repeats)
    if not fitted.report_.converged:
        stop = f"not certified: {fitted.gap_:.1e}"
        return [name, f"{C:.2g}", f"{seconds:.2f}", f"{fitted.report_.passes}", stop, ""]
    passes, reached = fitted.report_.passes, model.objective(C, data.X, data.y, fitted.coef_)
    with an_eighth_resident(data):
        streamed, fitted = timed(lambda: estimator.fit(data.store), repeats)
    assert fitted.report_.converged
    # The optimum is no higher than what snugfit reached, so this asks no more of a peer.
    peer, outcome = fastest_peer(data, model, C, reached * (1 + TOLERANCE), PATIENCE * seconds)
    verdict = (
        f"{outcome.seconds / seconds:.2f}×, {peer}" if outcome.arrived else "none in that time"
    )
    row = [name, f"{C:.2g}", f"{seconds:.2f}", f"{passes}", verdict, f"{streamed / seconds:.2f}×"]
    print(*row, sep=" | ", file=sys.stderr)
    return row


HEADER = ["Model", "C", "Seconds", "Passes", "Fastest peer", "1/8 resident"]


def _table(data: Data, guesses: list[float], title: str, repeats: int) -> None:
    best = {
        name: data.best_strength(name, guess)
        for name, guess in zip(MODELS, guesses, strict=True)
        if name in CHOSEN
    }
    rows = [
        compare(data, name, C * weaker, repeats) for name, C in best.items() for weaker in (1, 10)
    ]
    print_table(title, HEADER, rows)


def on_clicks(folder: Path, rows: int, repeats: int) -> None:
    X, y = clicks.matrix(rows)
    X = X.astype(np.float32)
    X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
    guesses = [0.1, 0.3, 0.03, 0.01, 0.01, 1, 0.3, 0.03, 0.1]
    _table(Data("clicks", X, y, folder), guesses, f"{rows:,} clicks", repeats)


def on_fashion(folder: Path, _rows: int, repeats: int) -> None:
    X, y = fashion.relu_features()
    guesses = [30, 30, 10, 3, 3, 30, 30, 1, 10]
    data = Data("fashion", X, (y > 0).astype(np.int8), folder)
    _table(data, guesses, "Fashion-MNIST, 60,000 × 1000", repeats)
