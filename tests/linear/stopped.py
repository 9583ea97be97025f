"""The fits of `fixtures/version-1/routes`, each stopped on the route that it is named after.

Their data is whole numbers from a generator that NumPy never changes, so its digest stays.
"""

from functools import partial

import numpy as np
import scipy.sparse

from snugfit import LinearSVC, LogisticRegression


def table(rows, features, entries=None):
    """Dense and correlated, or else with so many heavy-tailed ones in a row."""
    rng = np.random.RandomState(0)
    if entries is None:
        X = rng.randint(-1, 2, (rows, 5)) @ rng.randint(-1, 2, (5, features))
        X += rng.randint(-1, 2, X.shape)
    else:
        columns = rng.randint(features, size=(rows, entries)) >> rng.randint(9, size=entries)
        X = np.zeros((rows, features), int)
        np.put_along_axis(X, columns, 1, axis=1)
    scores = X @ rng.randint(-3, 4, features) + rng.randint(-6, 7, rows)
    y, X = (scores > np.median(scores)).astype(int), X.astype(float)
    return (X if entries is None else scipy.sparse.csr_matrix(X)), y


_SPARSE = partial(table, 2700, 2600, 12)
FITS = {
    "dual": (_SPARSE, partial(LogisticRegression, C=0.3)),
    "dual-anchored": (_SPARSE, partial(LogisticRegression, C=10)),
    "dual-l1": (_SPARSE, partial(LogisticRegression, C=0.5, l1_ratio=1)),
    "dual-working-set": (partial(table, 1000, 20), partial(LinearSVC, loss="hinge", C=0.1)),
    "newton": (partial(table, 1000, 20), LogisticRegression),
    "columns": (partial(table, 200, 600), partial(LogisticRegression, l1_ratio=1)),
    "lbfgs": (partial(table, 150, 2600), LogisticRegression),
    "lbfgs-on-workers": (_SPARSE, partial(LogisticRegression, C=0.3)),
}
