"""Each tool's way to fit the click log: logistic loss, C = 0.1, no intercept.

python -m benchmarks.contenders NAME EFFORT DATA OUT

DATA is LIBSVM text or a saved matrix. OUT gets the weights; stdout, the seconds of the fit alone.
"""

import os
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

C = 0.1


def _snugfit(X, y, effort: int) -> Callable[[], np.ndarray]:
    import snugfit

    model = snugfit.LogisticRegression(C=C, fit_intercept=False, random_state=0)
    return lambda: model.fit(X, y).coef_


def _snapml(X, y, effort: int) -> Callable[[], np.ndarray]:
    import snapml

    threads = len(os.sched_getaffinity(0))
    model = snapml.LogisticRegression(regularizer=1 / C, max_iter=effort, tol=0.0, n_jobs=threads)
    return lambda: model.fit(X, y).coef_


def _sklearn(solver: str, X, y, effort: int) -> Callable[[], np.ndarray]:
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(
        C=C,
        fit_intercept=False,
        solver=solver,
        dual=solver == "liblinear",
        max_iter=effort,
        tol=1e-12,
        random_state=0,
    )
    return lambda: model.fit(X, y).coef_


# Each gets the matrix in the type that it computes in, so none pays for a conversion.
LIBRARIES = {
    "snugfit": (_snugfit, np.float32),
    "snapml": (_snapml, np.float32),
    "sklearn-liblinear": (lambda *args: _sklearn("liblinear", *args), np.float64),
    "sklearn-lbfgs": (lambda *args: _sklearn("lbfgs", *args), np.float64),
}


def load(data: Path, dtype: type = np.float64, name: str = ""):
    if data.suffix == ".npz":
        import scipy.sparse

        with np.load(data) as saved:
            parts = (np.ones(saved["indptr"][-1], dtype), saved["indices"], saved["indptr"])
            return scipy.sparse.csr_matrix(parts, shape=saved["shape"]), saved["y"]
    if name == "snapml":
        import snapml.io

        return snapml.io.load_svmlight_file(str(data))  # several times faster than scikit-learn's
    from sklearn.datasets import load_svmlight_file

    X, y = load_svmlight_file(data, dtype=dtype)
    X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)  # as it demands
    return X, y


if __name__ == "__main__":
    name, effort, data, out = sys.argv[1:]
    warnings.simplefilter("ignore")  # each peer is stopped early on purpose
    prepare, dtype = LIBRARIES[name]
    fit = prepare(*load(Path(data), dtype, name), int(effort))
    start = time.perf_counter()
    coef = fit()
    print(time.perf_counter() - start)
    np.save(out, np.ravel(coef))
