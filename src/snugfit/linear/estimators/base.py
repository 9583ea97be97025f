"""What every estimator does: fit, score, save."""

import dataclasses
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data

from snugfit.data.formats import reader_bytes
from snugfit.data.opening import open_source
from snugfit.linear import evaluation, fitting
from snugfit.linear.model import LinearModel, Settings
from snugfit.linear.model_file import save_model
from snugfit.linear.prediction import score_windows
from snugfit.memory.arrays import Array
from snugfit.runtime.files import PathLike
from snugfit.runtime.job import Job, start_job
from snugfit.runtime.progress import PlainLines


class LinearClassifier(ClassifierMixin, BaseEstimator):
    def _loss_name(self) -> str:
        raise NotImplementedError

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit a `Dataset`, or an array, memory map or sparse matrix `X` with labels `y`."""
        fitting.check_device(self.device)
        settings = Settings(self._loss_name(), self.C, self.fit_intercept, self.tol, self.max_iter)
        seed = check_random_state(self.random_state).randint(2**31)
        with self._job(X) as job:
            model = fitting.fit(
                fitting.Training(X, y, sample_weight, seed, self.checkpoint), settings, job
            )
        self._note_feature_names(X, reset=True)
        if hasattr(self, "feature_names_in_"):
            model = dataclasses.replace(model, column_names=self.feature_names_in_.tolist())
        self._adopt(model)
        if not model.report.converged:
            warnings.warn(model.shortfall("max_iter"), ConvergenceWarning, stacklevel=2)
        return self

    def decision_function(self, X: Any) -> Array:
        """x·w + b for each row. Above 0 means the second of `classes_`."""
        return self._collect(X, lambda scores: scores)

    def predict(self, X: Any) -> Array:
        """The class of each row."""
        return self._collect(X, self._current_model().predictions)

    def evaluate(self, X: Any, y: Any = None) -> evaluation.Metrics:
        """`rows`, `log_loss`, `auc` and `accuracy`, holding nothing per row beyond the limit."""
        model = self._current_model()
        self._note_feature_names(X, reset=False)
        with self._job(X) as job:
            return evaluation.evaluate(model, X, y, job)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Accuracy. A `Dataset` or a table's frame brings its own labels."""
        if y is None and sample_weight is None:
            return self.evaluate(X, y)["accuracy"]
        return super().score(X, y, sample_weight)

    def get_feature_names_out(self) -> Array:
        """What each of `coef_` stands for, such as "carrier=UA" or "date on Monday"."""
        model = self._current_model()
        return np.array(list(map(model.feature_name, range(model.coef.shape[1]))), object)

    def save(self, path: PathLike) -> None:
        """Write the model for `snugfit.load` and the `snugfit` command."""
        save_model(self._current_model(), path)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.classifier_tags.multi_class = False
        return tags

    def _job(self, X: Any) -> AbstractContextManager[Job]:
        progress = PlainLines() if self.verbose else None
        return start_job(self.memory_limit, self.n_jobs, progress, self.spill_dir, reader_bytes(X))

    def _adopt(self, model: LinearModel) -> None:
        self._model = model
        self.coef_, self.intercept_ = model.in_original_units()
        self.classes_ = np.array(model.classes)
        self.n_features_in_ = model.report.features
        if model.column_names:
            self.feature_names_in_ = np.array(model.column_names, object)
        self.n_iter_ = np.array([model.report.passes])
        self.gap_, self.report_ = model.report.gap, model.report

    def _current_model(self) -> LinearModel:
        """As in scikit-learn, changes that the user makes to `coef_` and `intercept_` count."""
        check_is_fitted(self)
        coef, intercept = self.coef_, self.intercept_
        if self._model.encoding:
            coef, intercept = self._model.encoding.from_original_units(coef, intercept)
        return dataclasses.replace(self._model, coef=coef, intercept=intercept)

    def _note_feature_names(self, X: Any, *, reset: bool) -> None:
        if reset or not self._model.encoding:  # an encoding matches columns by name itself
            validate_data(self, X, reset=reset, skip_check_array=True, ensure_2d=False)

    def _collect(self, X: Any, result_of: Callable[[Array], Array]) -> Array:
        model = self._current_model()
        self._note_feature_names(X, reset=False)
        one_row = result_of(np.zeros(1))
        with (
            self._job(X) as job,
            open_source(X, None, job, labelled=False, trained=model.trained) as source,
        ):
            size = one_row.nbytes * source.used_rows
            with score_windows(model, source, job, spare=(size, size)) as (windows, _):
                results = np.empty((source.used_rows, *one_row.shape[1:]), one_row.dtype)
                done = 0
                for scores, _ in windows:
                    results[done : done + scores.size] = result_of(scores)
                    done += scores.size
        return results
