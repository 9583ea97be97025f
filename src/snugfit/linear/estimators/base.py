"""What every estimator does: fit, predict, evaluate, save."""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, dataclass_transform

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import (
    _check_feature_names_in,
    check_is_fitted,
    check_random_state,
    validate_data,
)

from snugfit.data.dataset import is_dask, is_frame
from snugfit.data.records.small import as_records
from snugfit.data.tensors import off_the_gpu
from snugfit.data.unnamed import as_unnamed, is_dense_array
from snugfit.errors import InputError
from snugfit.linear.contributions import Contributions
from snugfit.linear.estimators.docstrings import ESTIMATOR, LABELLED, UNLABELLED, with_entries
from snugfit.linear.estimators.labels import labels_to_fit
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


@dataclass_transform(eq_default=False)
def parameters(estimator: Class) -> Class:
    """Write the `__init__` that scikit-learn asks for from the fields, and finish the doc."""
    is_documented = bool(estimator.__doc__)
    dataclasses.dataclass(eq=False, repr=False)(estimator)
    return with_entries(ESTIMATOR)(estimator) if is_documented else estimator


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

    @with_entries(LABELLED)
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn the weights from labelled rows, within the memory limit.

        `Ridge`, `RidgeCV`, `Lasso` and `ElasticNet` also take a `y` with a column for each target.

        Returns
        -------
        self
            This estimator, now fitted.

        Examples
        --------
        >>> import numpy, snugfit
        >>> rows = [[0, 1], [1, 3], [2, 5]] * 10
        >>> numpy.savetxt("line.csv", rows, "%g", ",", header="x,y", comments="")
        >>> model = snugfit.Ridge(alpha=0).fit(snugfit.Dataset("line.csv", target="y"))
        >>> model.predict({"x": 10}).round(3)
        array([21.])
        """
        return self._finish(self._fit(self._training(X, y, sample_weight)), X)

    @with_entries(UNLABELLED)
    def predict(self, X: Any) -> Array:
        """Predict the class or the number of each row.

        The result counts towards the memory limit. For more rows than that allows, use
        `snugfit.write_predictions`.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_targets)
            A label from a classifier, or a number from a regression.

        Examples
        --------
        >>> import snugfit
        >>> model = snugfit.Ridge(alpha=0).fit([[0], [1], [2], [3]], [1, 3, 5, 7])
        >>> model.predict([[0.5], [2.5]]).round(3)
        array([2., 6.])
        """
        return self._collect(X, Predictor.predictions)

    @with_entries(UNLABELLED)
    def explain(self, X: Any) -> Contributions:
        """Say what each column adds to each row's score, x·w + b.

        In a table, a number adds 0 at its column's mean, and a category adds its level's weight.
        What a pair of columns adds is shared equally between them.

        Returns
        -------
        Contributions
            A `Contributions`, which is a pair of the `values` and the names of their `columns`.
            The last column is the intercept, so `values.sum(axis=1)` is the score.

        Examples
        --------
        >>> import snugfit
        >>> model = snugfit.Ridge(alpha=0).fit([[0], [1], [2], [3]], [1, 3, 5, 7])
        >>> values, columns = model.explain([[10]])
        >>> columns, values.round(3)
        (['x0', '(intercept)'], array([[20.,  1.]]))
        """
        if call := self._small_call(X):
            return call.contributions()
        with _jobs().new_data(self, model := self._current_model(), X) as (source, job):
            return _jobs().explaining.explain(model, source, job)

    @with_entries(UNLABELLED)
    def transform(self, X: Any) -> Any:
        """Turn rows into the features that `coef_` multiplies.

        `transform(X) @ coef_.T + intercept_` is the score. Numbers are in their own units, and a
        missing one is replaced by its column's mean.

        Returns
        -------
        scipy.sparse.csr_array of shape (n_rows, n_features)
            The features, which `get_feature_names_out` names.

        Examples
        --------
        >>> import pyarrow, snugfit
        >>> frame = pyarrow.table({"city": ["Oslo", "Rome"] * 20})
        >>> model = snugfit.Ridge().fit(frame, [5, 15] * 20)
        >>> features = model.transform({"city": "Rome"})
        >>> model.get_feature_names_out()[features.indices].tolist()
        ['city=Rome']
        """
        if call := self._small_call(X):
            return call.features()
        with _jobs().new_data(self, model := self._current_model(), X) as (source, job):
            return _jobs().explaining.features(model, source, job)

    @with_entries(UNLABELLED)
    def transform_blocks(self, X: Any) -> Iterator[Any]:
        """Yield the rows of `transform` a few at a time, for data of any size.

        Yields
        ------
        scipy.sparse.csr_array
            The features of some consecutive rows.

        Examples
        --------
        >>> import snugfit
        >>> model = snugfit.Ridge().fit([[0], [1], [2], [3]], [1, 3, 5, 7])
        >>> sum(block.shape[0] for block in model.transform_blocks([[4], [5]]))
        2
        """
        if call := self._small_call(X):
            yield call.features()
            return
        with _jobs().new_data(self, model := self._current_model(), X) as (source, job):
            yield from _jobs().explaining.feature_blocks(model, source, job)

    @with_entries(LABELLED)
    def evaluate(self, X: Any, y: Any = None) -> dict[str, Any]:
        """Measure the model on labelled rows of any number, as `snugfit evaluate` does.

        The model must have one target.

        Returns
        -------
        dict
            The number of `rows`, and the metrics. A classifier has `log_loss`, `auc` and
            `accuracy`. A regression has `rmse`, `mae` and `r2`, and may add `deviance` and `d2`,
            or `pinball_loss`. A metric that does not exist for this model or these rows is None.
            `skipped_rows` and `drift` are added if rows were left out, or if a column has moved
            from the training data.

        Examples
        --------
        >>> import snugfit
        >>> model = snugfit.Ridge(alpha=0).fit([[0], [1], [2], [3]], [1, 3, 5, 7])
        >>> round(model.evaluate([[4], [5]], [9, 12])["mae"], 3)
        0.5
        """
        model = self._current_model()
        self._note_feature_names(X, reset=False)
        with _jobs().job_of(self, X) as job:
            return _jobs().evaluation.evaluate(model, X, off_the_gpu(y), job)

    @with_entries(LABELLED)
    def summary(self, X: Any, y: Any = None, sample_weight: Any = None) -> "Summary":
        """Compute the coefficients' standard errors. Pass the same data that `fit` was given.

        This works for least squares, for a logistic regression of two classes and for the
        Poisson, Gamma and Tweedie models, with up to 10,000 features and without curves, pairs,
        TF-IDF or class weights. The errors leave out the penalty, so a model with one warns.

        Returns
        -------
        Summary
            A `Summary` of the coefficients and their errors, which prints as a table.

        Examples
        --------
        >>> import snugfit
        >>> X, y = [[0], [1], [2], [3]], [1, 3, 4, 8]
        >>> snugfit.Ridge(alpha=0).fit(X, y).summary(X, y).std_error.round(2)
        array([0.79, 0.42])
        """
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
        """Name the feature that each weight in `coef_` belongs to.

        Parameters
        ----------
        input_features : array-like of str, default=None
            The names of an array's columns, as a scikit-learn pipeline passes them.

        Returns
        -------
        ndarray of str
            Names such as "distance", "carrier=UA" or "date on Monday".

        Raises
        ------
        NotFittedError
            If the estimator has not been fitted.

        Examples
        --------
        >>> import snugfit
        >>> model = snugfit.Ridge().fit([[0, 1], [1, 0], [2, 2]], [1, 3, 5])
        >>> model.get_feature_names_out().tolist()
        ['x0', 'x1']
        """
        if input_features is not None and not self._current_model().encoding:
            return _check_feature_names_in(self, input_features)
        model = self._current_model()
        return np.array(list(map(model.feature_name, range(model.coef.shape[1]))), object)

    def save(self, path: PathLike) -> None:
        """Write the model to a file, for `snugfit.load` and the `snugfit` command.

        Parameters
        ----------
        path : str or path
            The file to write. One that exists is replaced only once the new one is complete.

        Raises
        ------
        NotFittedError
            If the estimator has not been fitted.
        OSError
            If the file cannot be written.

        Examples
        --------
        >>> import snugfit
        >>> snugfit.Ridge(alpha=2).fit([[0], [1], [2]], [1, 3, 5]).save("line.model")
        >>> snugfit.load("line.model").alpha
        2.0
        """
        save_model(self._current_model(), path)

    def to_sklearn(self) -> Any:
        """Make scikit-learn's own estimator with these weights, which predicts without snugfit.

        Returns
        -------
        estimator
            A fitted estimator of scikit-learn's. Unlike this one, it accepts no missing values.

        Raises
        ------
        InputError
            If the model has curves or pairs, or encodes a column that is not numeric.

        Examples
        --------
        >>> import snugfit
        >>> plain = snugfit.Ridge().fit([[0], [1], [2]], [1, 3, 5]).to_sklearn()
        >>> type(plain)
        <class 'sklearn.linear_model._ridge.Ridge'>
        """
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
        y = labels_to_fit(X, y, several_targets=self._several_targets)
        warm = getattr(self, "warm_start", False) and hasattr(self, "coef_")
        start = self._current_model() if warm else None
        seed = check_random_state(self.random_state).randint(2**31)
        return _jobs().training_of(self, X, y, off_the_gpu(weights), seed, start)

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
