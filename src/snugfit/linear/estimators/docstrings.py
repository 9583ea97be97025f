"""The entries that estimators' docstrings share, and the decorator that adds them."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

Documented = TypeVar("Documented", bound=Callable[..., Any])

_IGNORED = "".join(
    f"{name} : object\n    Accepted so that code written for scikit-learn runs. It has no effect.\n"
    for name in (
        *("copy_X", "dual", "gcv_mode", "intercept_scaling"),
        *("precompute", "selection", "solver", "solver_options"),
    )
)
ESTIMATOR = f"""
Parameters
----------
C : float or "auto"
    The inverse of the penalty's strength, so that a smaller value gives smaller weights.
    "auto" chooses it by cross-validation on 5 folds.
alpha : float or "auto"
    The penalty's strength, so that a larger value gives smaller weights, and 0 is no penalty.
    "auto" chooses it by cross-validation on 5 folds.
l1_ratio : float
    The share of the penalty that is L1, from 0 to 1. The rest is L2. An L1 penalty sets the
    weights of some features to exactly 0.
class_weight : dict, "balanced" or None
    A factor for the rows of each class, by its label. "balanced" gives every class the same
    total weight.
positive : bool
    Whether to allow no negative weight.
cv : int, splitter or list of splits
    The number of folds, where None means 5. Arrays also take any of scikit-learn's splitters.
    A `Dataset` takes only a number, and is divided at random or by its `time` or `group`.
alphas : int or list of float
    The strengths of the penalty to try, or how many. Those then start where the first weight
    leaves 0, and fall on a logarithmic scale.
eps : float
    If `alphas` is a count, the weakest strength as a share of the strongest.
auto_features : bool
    Whether to choose curves, pairs of columns, the features of text and the penalty's strength
    on held-out rows. The strength that you gave is then disregarded. Unless you change
    `max_iter`, a fit may take up to 1000 passes.
warm_start : bool
    Whether to start from the weights of this estimator's last fit.
tol : float
    The fit stops once `gap_` is at most this.
fit_intercept : bool
    Whether the model has an intercept. It is never penalised.
max_iter : int or None
    The most passes over the data, where None means 1000. The last pass only measures the gap.
    A fit that stops before it reaches `tol` gives a `ConvergenceWarning`.
memory_limit : int or str
    A ceiling on the whole process's resident memory, your own arrays included. Give bytes, or a
    size such as "2GB" or "512MiB". "+500MB" is that much above what the process holds now.
    "auto" is what it holds now plus 70% of what the machine or container has free.
n_jobs : int or None
    The number of threads. None and -1 use all cores, and -2 uses all but one.
random_state : int, RandomState or None
    The seed for the order in which rows are visited, and for samples of them.
verbose : int
    If it is not 0, a line is printed for each pass.
checkpoint : path or None
    A folder in which the fit is saved after each pass. If the same fit is interrupted and run
    again, it goes on from there.
spill_dir : path or None
    The folder for the solver's temporary files, which it writes when memory is short. None is
    snugfit's cache folder.
device : "auto", "cpu" or "cuda"
    Where to fit. "auto" takes a GPU if there is one and the fit is long enough to gain from it.
    The code for GPUs has not been run on a real one.
device_memory_limit : int or str
    A ceiling on what PyTorch reserves on the GPU, in the same forms as `memory_limit`.
{_IGNORED}
Attributes
----------
coef_ : ndarray of shape (n_features,) or (n_scores, n_features)
    The weights, which `get_feature_names_out` names. A classifier has a row for each class, or
    one row for two classes. A regression of several targets has a row for each. For a table,
    the weights are in the columns' own units.
intercept_ : float or ndarray of shape (n_scores,)
    The constant that is added to each score.
classes_ : ndarray of shape (n_classes,)
    The labels, in the order that scores and probabilities follow.
C_ : float
    The value of C that was chosen. It is set only if C is "auto" or `auto_features` is on.
alpha_ : float
    The alpha that was chosen. It is set only if alpha is "auto" or `auto_features` is on.
gap_ : float
    A proven upper bound on (objective - optimum) / objective, where the objective is what the
    fit minimises. Without a penalty or a convex loss, it is an estimate.
dual_gap_ : float
    The same bound in the objective's own units, under scikit-learn's name for it.
report_ : FitReport
    How the fit went: see `FitReport` for its passes, seconds, peak memory and more.
n_iter_ : int or ndarray of shape (1,)
    The number of passes over the data. It is 1 for small data that was solved in memory.
n_features_in_ : int
    The number of columns of an array or a frame, or of features for a `Dataset`.
feature_names_in_ : ndarray of str
    The names of the columns. It is set only after a fit to a frame.
"""
# An estimator has each of these attributes only if it has that parameter.
_ONLY_WITH = {"classes_": "class_weight", "C_": "C", "alpha_": "alpha", "dual_gap_": "selection"}

_OFFSETS = """
offset : array-like of shape (n_rows,)
    A known number that is added to each row's score. A `Dataset` names a column instead.
exposure : array-like of shape (n_rows,)
    A known factor of each row's mean, such as the years for which a policy ran. It must be above
    0, and needs the log link. Give either this or `offset`.

Raises
------
InputError
    If the data or a parameter cannot be used. The message says where, and what to change.
MemoryLimitError
    If `memory_limit` is too small. The message names a limit that would do.
"""
LABELLED = f"""
Parameters
----------
X : Dataset, frame, array, memory map or sparse matrix
    The rows. A frame with text, category or date columns is encoded as a `Dataset` is. The
    numbers of an array, or of a frame that has only numbers, are used as they are.
y : array-like of shape (n_rows,)
    The labels. Leave it out for a `Dataset`, which brings its own.
sample_weight : array-like of shape (n_rows,)
    How much each row counts. A `Dataset` names a column of weights instead.{_OFFSETS}"""
UNLABELLED = f"""
Parameters
----------
X : Dataset, frame, array, sparse matrix, dict or list of dicts
    The rows, with the columns that the model was fitted on. A dict is one row, with a key for
    every column and None for a missing value.{_OFFSETS}"""

_SECTIONS = "Parameters", "Returns", "Yields", "Attributes", "Raises", "See Also", "Examples"
_HEADING = re.compile(r"\n+([A-Z][\w ]+)\n-+\n")
_ENTRY = re.compile(r"^\**(\w+).*(?:\n .*)*", re.MULTILINE)


def with_entries(shared: str) -> Callable[[Documented], Documented]:
    """Complete a NumPy-style docstring from `shared`. An entry that it has itself is kept.

    Only the parameters in its signature are listed, and they get their defaults from that.
    """

    def complete(target: Documented) -> Documented:
        if not target.__doc__:  # as under python -OO
            return target
        summary, *rest = _HEADING.split(inspect.cleandoc(target.__doc__))
        sections = dict(zip(rest[::2], rest[1::2], strict=True))
        taken = inspect.signature(target).parameters
        for title, entries in _entries(shared).items():
            own = {entry[1]: entry[0] for entry in _ENTRY.finditer(sections.get(title, ""))}
            if title == "Parameters":
                found = _parameters(own | entries | own, taken)
            else:
                apt = {k: x for k, x in entries.items() if _ONLY_WITH.get(k) in (None, *taken)}
                found = list((apt | own).values())
            sections[title] = "\n".join(found)
        ordered = sorted(sections, key=_SECTIONS.index)
        parts = (f"{title}\n{'-' * len(title)}\n{sections[title]}" for title in ordered)
        target.__doc__ = "\n\n".join([summary, *parts]) + "\n"
        return target

    return complete


@cache
def _entries(text: str) -> dict[str, dict[str, str]]:
    """By section and name."""
    parts = _HEADING.split(text)
    return {
        title: {entry[1]: entry[0] for entry in _ENTRY.finditer(body)}
        for title, body in zip(parts[1::2], parts[2::2], strict=True)
    }


def _parameters(entries: dict[str, str], taken: Mapping[str, inspect.Parameter]) -> list[str]:
    """Keyword-only ones keep the order of `entries`, which has the most useful first."""
    found = [x for x in taken.values() if x.kind != x.KEYWORD_ONLY and x.name in entries]
    found += [x for x in map(taken.get, entries) if x and x.kind == x.KEYWORD_ONLY]
    return [entries[x.name].replace("\n", f"{_default(x)}\n", 1) for x in found]


def _default(parameter: inspect.Parameter) -> str:
    is_required = parameter.default is parameter.empty
    return "" if is_required else f", default={parameter.default!r}".replace("'", '"')
