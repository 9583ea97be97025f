"""A model's coefficients against base levels, with their standard errors."""

import itertools
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from snugfit.data.names import printable, quoted
from snugfit.data.opening import open_source
from snugfit.errors import InputError
from snugfit.linear.evaluation import check_labels
from snugfit.linear.information import Information, information
from snugfit.linear.model import LinearModel, encoded_labels
from snugfit.linear.objective.bounds import SUM_ROUNDING
from snugfit.linear.offsets import offset_for
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job

_COLLINEAR = 1e-10  # of a feature's square. The earlier features leave no more of a copy of theirs
_SAME_SCORES = 1e-8  # of their squares: the most by which the bases may change them
_LEAST_CURVATURE = 1e-100
_MATRICES = 9  # held at once, beside the sums
_MOST_FEATURES = 10_000  # as the work grows with their cube


@dataclass(frozen=True, repr=False)
class Summary:
    """A model's coefficients with their standard errors, as an estimator's `summary` gives them.

    It has a row for the intercept, if there is one, and for each feature that the rows have. The
    levels of a category are measured against its base, which is the level with the most weight. A
    base has a coefficient of 0 and errors of NaN, and so has any feature that those before it add
    up to. It prints as a table, and `pandas.DataFrame(vars(summary))` makes a frame of it.

    Attributes
    ----------
    feature : ndarray of str
        The name of each row.
    coef : ndarray
        The coefficients. They give the same predictions as the estimator's `coef_`.
    std_error : ndarray
        The usual standard errors, from Fisher's information.
    robust_std_error : ndarray
        The sandwich estimate (HC0), which does not assume that the model's variance is right.

    Examples
    --------
    >>> import snugfit
    >>> X, y = [[0], [1], [2], [3]], [1, 3, 4, 8]
    >>> print(snugfit.Ridge(alpha=0).fit(X, y).summary(X, y))
    feature            coef     std error        robust
    intercept           0.7      0.793725      0.278209
    x0                  2.2      0.424264      0.253772
    """

    feature: Array
    coef: Array
    std_error: Array
    robust_std_error: Array

    def to_json(self) -> dict[str, list[Any]]:
        """Give the summary in types that `json.dumps` accepts.

        Returns
        -------
        dict of lists
            A list for each attribute, with None in place of NaN.

        Examples
        --------
        >>> import snugfit
        >>> X, y = [[0], [1], [2], [3]], [1, 3, 4, 8]
        >>> snugfit.Ridge(alpha=0).fit(X, y).summary(X, y).to_json()["feature"]
        ['intercept', 'x0']
        """
        return {k: [x if x == x else None for x in each.tolist()] for k, each in vars(self).items()}

    def __repr__(self) -> str:
        names = list(map(printable, self.feature))
        width = max(map(len, ["feature", *names]))
        lines = [f"{'feature':{width}}{'coef':>14}{'std error':>14}{'robust':>14}"]
        for name, *numbers in zip(names, *list(vars(self).values())[1:], strict=True):
            cells = ["base"] if np.isnan(numbers[2]) else [f"{x:.6g}" for x in numbers]
            lines.append(f"{name:{width}}" + "".join(f"{cell:>14}" for cell in cells))
        return "\n".join(lines)


def summarise(
    model: LinearModel, X: Any, y: Any, weights: Any, job: Job, offsets: Array | None = None
) -> Summary:
    _check_model(model)
    for warning in model.offset_warnings(offsets):
        job.progress.warn(warning)
    encode = partial(encoded_labels, classes=model.classes)
    with open_source(X, y, job, weights=weights, trained=model.trained) as source:
        check_labels(model, source, job)
        source.offset = offset_for(source, model.settings, offsets)
        sums = information(model, source, encode, job)
    with job.budget.reserve(_MATRICES * sums.grams[0].nbytes, "the standard errors"):
        return _summary(model, sums)


def _check_model(model: LinearModel) -> None:
    if model.expansion:
        raise InputError(
            "Curves, pairs and TF-IDF are held in place by the penalty, so their coefficients have "
            "no standard errors. Fit without them, or see the curves in the report."
        )
    loss, features = model.predictor.loss, model.coef.shape[1]
    if len(model.coef) > 1 or not (
        model.has_probabilities or loss.is_quadratic or loss.has_deviance
    ):
        raise InputError(
            "Standard errors need the likelihood of one score: least squares, two logistic "
            "classes, or a Poisson, Gamma or Tweedie model. For this one, read coef_."
        )
    if model.settings.class_weight:
        raise InputError("Class weights leave no likelihood for standard errors. Fit without them.")
    if features > _MOST_FEATURES:
        raise InputError(
            f"The model has {features:,} features, and standard errors are made for up to "
            f"{_MOST_FEATURES:,}. Leave out its hashed columns, or those with the most levels."
        )


def _summary(model: LinearModel, sums: Information) -> Summary:
    (gram, fishers, curvatures, squares), (rows, pearson) = sums.grams, sums.totals
    if not rows:
        raise InputError("The weights are all zero. Give at least one row a weight above zero.")
    has_intercept, size = model.settings.fit_intercept, len(fishers)
    kept = _independent(gram, _order(model, sums.weights)[not has_intercept :])
    among = np.ix_(kept, kept)
    inverse, bread = _inverse(fishers[among]), _inverse(curvatures[among])
    coef = _rebased(model, sums, kept)
    # Each of its rows says what a kept weight adds to the weights in the user's units.
    units = np.eye(size)[kept]
    units[:, 0] -= units[:, 1:] @ sums.shifts
    if model.encoding:
        units[:, 1:], units[:, 0] = model.encoding.to_original_units(units[:, 1:], units[:, 0])
    is_fixed = model.classes or model.settings.model == "poisson"
    dispersion = 1.0 if is_fixed else pearson / (rows - kept.size) if rows > kept.size else np.inf
    covariances = dispersion * inverse, bread @ squares[among] @ bread
    plain, robust = (np.sqrt(np.abs((each @ units * units).sum(axis=0))) for each in covariances)
    is_estimated: Any = units.any(axis=0)
    plain[~is_estimated] = robust[~is_estimated] = np.nan
    shown = np.flatnonzero(np.append(is_estimated[0], gram.diagonal()[1:] + sums.shifts**2))
    names = [model.feature_name(k - 1) if k else "intercept" for k in shown.tolist()]
    return Summary(np.array(names, object), (coef @ units)[shown], plain[shown], robust[shown])


def _rebased(model: LinearModel, sums: Information, kept: Array) -> Array:
    """Weights of the kept features alone that give each row the same score."""
    gram, fitted, coef = sums.grams[0], sums.coef, model.coef[0]
    change = fitted * ~np.isin(np.arange(fitted.size), kept)
    sizes = change**2 * gram.diagonal()
    change[kept] = -_inverse(gram[np.ix_(kept, kept)]) @ (gram[kept] @ change)
    allowed = _SAME_SCORES * coef @ gram[1:, 1:] @ coef + SUM_ROUNDING * sizes.sum()
    if change @ gram @ change > allowed:
        raise InputError(
            f"{quoted(model.feature_name(int(sizes.argmax()) - 1))} is so nearly a sum of other "
            "features that rounding hides their standard errors. Leave it out or, if it is a "
            "power of a column, centre that first."
        )
    return (fitted - change)[kept]


def _order(model: LinearModel, weights: Array) -> Array:
    """The constant, and then the features. A column's heaviest level comes last, to be its base."""
    order = np.arange(weights.size)
    for start, end in itertools.pairwise(model.encoding.starts if model.encoding else ()):
        order[1 + start : 1 + end] = 1 + start + weights[1 + start : 1 + end].argsort(kind="stable")
    return order


def _independent(gram: Array, order: Array) -> Array:
    """Those of the features that the ones before them do not add up to, by Cholesky's method."""
    factor, kept = np.zeros(gram.shape), list[int]()
    for feature in order.tolist():
        known = factor[: len(kept)]
        rest = gram[feature] - known[:, feature] @ known
        if rest[feature] > _COLLINEAR * gram[feature, feature]:
            factor[len(kept)] = rest / np.sqrt(rest[feature])
            kept.append(feature)
    return np.array(kept, int)


def _inverse(gram: Array) -> Array:
    """Very large in a direction that has no curvature, as a level without events has none."""
    roots = np.sqrt(np.maximum(gram.diagonal(), _LEAST_CURVATURE))
    values, vectors = np.linalg.eigh(gram / np.outer(roots, roots))
    vectors /= np.outer(roots, np.sqrt(np.maximum(values, np.finfo(float).eps)))
    return vectors @ vectors.T
