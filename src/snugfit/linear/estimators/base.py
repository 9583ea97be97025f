"""What every estimator does: fit, predict, evaluate, save."""

import dataclasses
import inspect
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, dataclass_transform

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import (
    _check_feature_names_in,
    check_is_fitted,
    check_random_state,
    column_or_1d,
    validate_data,
)

from snugfit.data.dataset import client_of, is_dask, is_frame
from snugfit.data.records.small import as_records
from snugfit.data.tensors import off_the_gpu
from snugfit.data.unnamed import as_unnamed, is_dense_array
from snugfit.errors import InputError
from snugfit.linear.contributions import Contributions
from snugfit.linear.estimators.plain import fitted_attributes, plain_estimator
from snugfit.linear.model import LinearModel, Predictor
from snugfit.linear.model_file import save_model
from snugfit.linear.objective.problem import FAMILIES
from snugfit.linear.offsets import NAME_THE_COLUMN, require_one_each
from snugfit.linear.serving import ResultOf, SmallCall, squeezed
from snugfit.linear.settings import Settings
from snugfit.memory.arrays import Array
from snugfit.memory.limits import LimitSetting
from snugfit.runtime.files import PathLike
from snugfit.runtime.forks import loading_lock

if TYPE_CHECKING:
    from snugfit.linear.coefficients import Summary
    from snugfit.linear.fitting import TrainingData

Class = TypeVar("Class", bound=type)

_OF_ONE_STRENGTH = """
auto_features : bool, default=False
    Choose curves, pairs, the features of text and the penalty's strength on held-out rows. To
    choose the strength alone, give "auto" for it. Either way it is left in `C_` or `alpha_`.
    This raises the default of `max_iter` to 1000."""
_SHARED = """
tol : float, default=1e-4
    Stop once `gap_` is at most this.
fit_intercept : bool, default=True
    The intercept is never penalised.
max_iter : int
    The most passes over the data. The last one only certifies.
memory_limit : int or str, default="auto"
    A ceiling on the whole process's resident memory: bytes, "2GB", "512MiB", "+500MB"
    (above what it holds now) or "auto".
n_jobs : int or None, default=None
    Threads. None uses all cores.
random_state : int, RandomState or None, default=None
    Seeds the order and the samples of the rows.
verbose : int, default=0
    Print a line for each pass.
checkpoint : path or None, default=None
    A folder in which each pass is saved. The same fit, run again, goes on from there.
spill_dir : path or None, default=None
    Where per-row state goes when memory is short. None is the cache folder.
device : {"auto", "cpu", "cuda"}, default="auto"
    "auto" takes a GPU if there is one and the job repays it. `report_` says which, and why.
device_memory_limit : int or str, default="auto"
    A ceiling on what PyTorch reserves on the GPU, in the forms of `memory_limit`.

Attributes
----------
coef_, intercept_, n_features_in_, n_iter_
    As in scikit-learn. For a table, `coef_` is in the columns' own units.
gap_ : float
    A proven upper bound on (objective - optimum) / objective. Without a penalty, an estimate.
report_ : FitReport
    Passes, seconds, peak memory, bytes moved and the gap after each pass.
"""


@dataclass_transform(eq_default=False)
def parameters(estimator: Class) -> Class:
    """Write the `__init__` that scikit-learn asks for from the fields, and finish the doc."""
    if estimator.__doc__:
        own = _OF_ONE_STRENGTH * hasattr(estimator, "auto_features")
        estimator.__doc__ = inspect.cleandoc(estimator.__doc__) + own + _SHARED
    dataclasses.dataclass(eq=False, repr=False)(estimator)
    return estimator


@parameters
class LinearEstimator(TransformerMixin, BaseEstimator):
    _: dataclasses.KW_ONLY
    tol: float = 1e-4
    fit_intercept: bool = True
    max_iter: int | None = 1000
    memory_limit: LimitSetting = "auto"
    n_jobs: int | None = None
    random_state: Any = None
    verbose: int = 0
    checkpoint: PathLike | None = None
    spill_dir: PathLike | None = None
    device: str = "auto"
    device_memory_limit: LimitSetting = "auto"

    _family: ClassVar[str]  # of FAMILIES
    _several_targets: ClassVar[bool] = False

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit a `Dataset`, or a frame, array, memory map or sparse matrix `X` with labels `y`."""
        return self._finish(self._fit(self._training(X, y, sample_weight)), X)

    def predict(self, X: Any) -> Array:
        """The class or the number of each row. X may also be a dict, or a list of dicts."""
        return self._collect(X, Predictor.predictions)

    def explain(self, X: Any) -> Contributions:
        """What each column adds to each row's score: `values`, and the names of its `columns`.

        The last column is the intercept, so `values.sum(axis=1)` is the score, x·w + b.
        """
        if call := self._small_call(X):
            return call.contributions()
        with _jobs().new_data(self, model := self._current_model(), X) as (source, job):
            return _jobs().explaining.explain(model, source, job)

    def transform(self, X: Any) -> Any:
        """The features that `coef_` multiplies, as a sparse matrix with a row for each row."""
        if call := self._small_call(X):
            return call.features()
        with _jobs().new_data(self, model := self._current_model(), X) as (source, job):
            return _jobs().explaining.features(model, source, job)

    def transform_blocks(self, X: Any) -> Iterator[Any]:
        """As `transform`, some consecutive rows at a time, for data of any size."""
        if call := self._small_call(X):
            yield call.features()
            return
        with _jobs().new_data(self, model := self._current_model(), X) as (source, job):
            yield from _jobs().explaining.feature_blocks(model, source, job)

    def evaluate(self, X: Any, y: Any = None) -> dict[str, Any]:
        """What `snugfit evaluate` prints, holding nothing per row beyond the limit."""
        model = self._current_model()
        self._note_feature_names(X, reset=False)
        with _jobs().job_of(self, X) as job:
            return _jobs().evaluation.evaluate(model, X, off_the_gpu(y), job)

    def summary(self, X: Any, y: Any = None, sample_weight: Any = None) -> "Summary":
        """The coefficients against base levels, with standard errors. Pass what `fit` was given."""
        return self._summary(X, y, sample_weight, None)

    def _summary(self, X: Any, y: Any, weights: Any, offsets: Array | None) -> "Summary":
        model = self._current_model()
        self._note_feature_names(X, reset=False)
        for warning in model.summary_warnings("alpha=0 or C=np.inf"):
            warnings.warn(warning, UserWarning, stacklevel=3)
        with _jobs().job_of(self, X) as job:
            return _jobs().coefficients.summarise(
                model, X, off_the_gpu(y), off_the_gpu(weights), job, offsets
            )

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """What each of `coef_` stands for, such as "carrier=UA" or "date on Monday".

        `input_features`, which a pipeline passes, name the columns of an array.
        """
        if input_features is not None and not self._current_model().encoding:
            return _check_feature_names_in(self, input_features)
        model = self._current_model()
        return np.array(list(map(model.feature_name, range(model.coef.shape[1]))), object)

    def save(self, path: PathLike) -> None:
        """Write the model for `snugfit.load` and the `snugfit` command."""
        save_model(self._current_model(), path)

    def to_sklearn(self) -> Any:
        """scikit-learn's own estimator with these weights, which needs no snugfit to predict."""
        return plain_estimator(self._current_model())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.target_tags.multi_output = self._several_targets
        losses = FAMILIES[self._family].losses.values()
        tags.target_tags.positive_only = all(loss.least_target >= 0 for loss in losses)
        return tags

    def _fit(self, training: "TrainingData") -> LinearModel:
        return _jobs().fit(self, training, self._settings())

    def _settings(self) -> Settings:
        """From the parameters that have the names of its fields."""
        family, shared = FAMILIES[self._family], Settings.__dataclass_fields__
        given = {name: getattr(self, name) for name in self.__dataclass_fields__ if name in shared}
        given.setdefault("loss", next(iter(family.losses)))
        if self.max_iter is None:
            del given["max_iter"]
        return Settings(self._family, strength=getattr(self, family.strength, 1.0), **given)

    def _training(self, X: Any, y: Any, weights: Any) -> "TrainingData":
        y, weights = off_the_gpu(y), off_the_gpu(weights)
        on_workers = client_of(X) and is_dask(y) and y.ndim == 1
        if y is not None and not on_workers and not np.ma.is_masked(y):
            y = _checked_labels(np.asarray(y), self._several_targets)
        warm = getattr(self, "warm_start", False) and hasattr(self, "coef_")
        start = self._current_model() if warm else None
        seed = check_random_state(self.random_state).randint(2**31)
        return _jobs().training_of(self, X, y, weights, seed, start)

    def _finish(self, model: LinearModel, X: Any, *, on_a_path: bool = False) -> Self:
        self._note_feature_names(X, reset=True)
        if hasattr(self, "feature_names_in_"):
            model = dataclasses.replace(model, column_names=self.feature_names_in_.tolist())
        self._adopt(model)
        for warning in model.shortfalls("max_iter"):
            warnings.warn(warning, ConvergenceWarning, stacklevel=3)
        grid = "Cs" if hasattr(self, "Cs") else "alphas"
        for warning in () if on_a_path else model.penalty_warnings(grid):
            warnings.warn(warning, UserWarning, stacklevel=3)
        return self

    def _adopt(self, model: LinearModel) -> None:
        self._model = model
        for name, value in fitted_attributes(model).items():
            setattr(self, name, value)
        if model.encoding and (model.column_names or model.encoding.takes_arrays):
            self.n_features_in_ = len(model.column_names or model.encoding.fields)
        self.gap_, self.report_ = model.report.gap, model.report

    def _current_model(self) -> LinearModel:
        """As in scikit-learn, changes that the user makes to `coef_` and `intercept_` count."""
        check_is_fitted(self)
        coef = np.atleast_2d(np.asarray(self.coef_, float))
        intercept = np.broadcast_to(np.asarray(self.intercept_, float), len(coef))
        if self._model.encoding:
            coef, intercept = self._model.encoding.from_original_units(coef, intercept)
        return dataclasses.replace(self._model, coef=coef, intercept=intercept)

    def _note_feature_names(self, X: Any, *, reset: bool) -> None:
        if type(X) is np.ndarray and not hasattr(self, "feature_names_in_"):
            return  # there is nothing to note, and scikit-learn takes long to find that out
        # An encoding matches columns by name itself, unless they or its own have none.
        encoding = None if reset else self._model.encoding
        if not encoding or (encoding.takes_arrays and is_dense_array(as_unnamed(X, encoding))):
            X = X._meta if is_dask(X) and is_frame(X) else X
            validate_data(self, X, reset=reset, skip_check_array=True, ensure_2d=False)

    def _small_call(self, X: Any) -> SmallCall | None:
        if "_model" not in vars(self):
            check_is_fitted(self)
        coef = np.asarray(self.coef_, float)
        call = SmallCall.of(self._model, coef.reshape(-1, coef.shape[-1]), self.intercept_, X)
        if type(X) is np.ndarray or not as_records(X):
            self._note_feature_names(X, reset=False)
        return call

    def _collect(self, X: Any, result_of: ResultOf, offsets: Array | None = None) -> Array:
        if not (call := self._small_call(X)):
            return squeezed(_jobs().collect(self, self._current_model(), X, result_of, offsets))
        scores, encoding = call.scores(), self._model.encoding
        if offsets is not None:
            if encoding and encoding.target.field.name:
                raise InputError(NAME_THE_COLUMN)
            require_one_each(offsets, len(scores))
            scores += offsets[:, np.newaxis]
        return squeezed(result_of(self._model.predictor, scores))


def _jobs() -> Any:
    """A model that is loaded to answer small calls never imports this."""
    with loading_lock:
        from snugfit.linear.estimators import jobs
    return jobs


@parameters
class Searching(LinearEstimator):
    _: dataclasses.KW_ONLY
    auto_features: bool = False


class LinearClassifier(ClassifierMixin, LinearEstimator):
    def decision_function(self, X: Any) -> Array:
        """x·w + b for each row and class. With two, above 0 means the second of `classes_`."""
        return self._collect(X, Predictor.scores)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Accuracy. A `Dataset` or a table's frame brings its own labels."""
        if _brings_labels(y, sample_weight):
            return self.evaluate(X, y)["accuracy"]
        return super().score(X, off_the_gpu(y), off_the_gpu(sample_weight))


class LinearRegressor(RegressorMixin, LinearEstimator):
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """R². A `Dataset` or a table's frame brings its own labels."""
        if _brings_labels(y, sample_weight):
            return self.evaluate(X, y)["r2"]
        return super().score(X, off_the_gpu(y), off_the_gpu(sample_weight))


def _brings_labels(y: Any, sample_weight: Any) -> bool:
    if y is None and sample_weight is not None:
        raise InputError("sample_weight needs y. A Dataset names its own column of weights.")
    return y is None


def _checked_labels(y: Array, several: bool) -> Array:
    if y.dtype.kind == "c":
        raise InputError("Complex data not supported: y must hold classes or real numbers.")
    if y.shape[1:] == (1,):
        y = column_or_1d(y, warn=not several)
    if y.ndim == 2 and not several:
        raise InputError(f"y should be a 1d array, and has shape {y.shape}. Fit each column apart.")
    return y
