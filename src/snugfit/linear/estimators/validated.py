"""The estimators that choose their own penalty by cross-validation."""

import numbers
from dataclasses import KW_ONLY, replace
from typing import Any, Self

import numpy as np
from sklearn.metrics import get_scorer
from sklearn.utils.metadata_routing import (
    MetadataRouter,
    MethodMapping,
    _raise_for_params,
    process_routing,
)

from snugfit.data.tensors import off_the_gpu
from snugfit.errors import InputError
from snugfit.linear.cross_validation import PenaltyGrid, cross_validate
from snugfit.linear.estimators.base import LinearEstimator, LinearRegressor, parameters
from snugfit.linear.estimators.classifiers import LogisticClassifier
from snugfit.linear.estimators.folds import folds_of, scoring_of
from snugfit.linear.estimators.jobs import job_of
from snugfit.linear.estimators.regressors import SparseRegressor
from snugfit.linear.fitting import TrainingData
from snugfit.linear.model import LinearModel
from snugfit.linear.settings import Settings
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job


class _Validated(LinearEstimator):
    cv: Any

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> Self:
        """As the plain estimator's. With metadata routing, `params` such as `groups` go to `cv`."""
        _raise_for_params(params, self, "fit")
        params = params and process_routing(self, "fit", **params).splitter.split
        settings = replace(self._settings(), l1_ratio=0.0)  # the search has the ratios
        training = self._training(X, y, sample_weight)
        with job_of(self, X) as job:
            model = cross_validate(training, settings, self._search(training, job, params), job)
        return self._finish(model, X)

    def get_metadata_routing(self) -> Any:
        to_split = MethodMapping().add(caller="fit", callee="split")
        router = MetadataRouter(type(self).__name__).add_self_request(self)
        return router.add(splitter=self.cv, method_mapping=to_split)

    def _search(self, training: TrainingData, job: Job, params: dict[str, Any]) -> PenaltyGrid:
        raise NotImplementedError

    def _tried(self) -> tuple[Array, Array]:
        """The strengths by ratio, and their scores by ratio, strength and fold."""
        account = self.report_.cross_validation
        assert account is not None
        return np.array(account["strengths"]), np.array(account["scores"])


@parameters
class LogisticRegressionCV(LogisticClassifier, _Validated):
    """`LogisticRegression` at the C and the L1 ratio that validate best.

    Parameters
    ----------
    Cs : int or list of floats, default=10
        A number of them runs from 1e-4 to 1e4.
    l1_ratios : list of floats, default=None
        None is L2.
    cv : int, splitter or list of splits, default=None
        None is 5 folds. A `Dataset` takes only their number.
    scoring : str or callable, default=None
        None is accuracy.
    use_legacy_attributes : bool, default=True
        Whether `C_`, `l1_ratio_` and `scores_` have scikit-learn's older shapes.
    refit : True
    penalty, class_weight, solver, dual, intercept_scaling
        As in `LogisticRegression`.
    """

    _: KW_ONLY
    Cs: Any = 10
    l1_ratios: Any = None
    cv: Any = None
    scoring: Any = None
    refit: bool = True
    use_legacy_attributes: bool = True

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """By `scoring`, as in scikit-learn. For a `Dataset`, accuracy."""
        if self.scoring is None or y is None:
            return super().score(X, y, sample_weight)
        return get_scorer(self.scoring)(
            self, X, off_the_gpu(y), sample_weight=off_the_gpu(sample_weight)
        )

    def _settings(self) -> Settings:
        if not self.refit:
            raise InputError(
                "refit=False would average the folds, which nothing certifies. Drop it."
            )
        return super()._settings()

    def _search(self, training: TrainingData, job: Job, params: dict[str, Any]) -> PenaltyGrid:
        count = isinstance(self.Cs, numbers.Integral)
        Cs = np.logspace(-4, 4, max(0, self.Cs)) if count else self.Cs
        ratios = dict.fromkeys(map(self._l1_ratio, np.ravel(self.l1_ratios).tolist()))
        folds = folds_of(self.cv, training, job, params, stratified=True)
        return PenaltyGrid(Cs, list(ratios), folds, scoring_of(self.scoring or "accuracy"))

    def _adopt(self, model: LinearModel) -> None:
        super()._adopt(model)
        (strengths, scores), settings = self._tried(), model.settings
        self.Cs_ = strengths[0]
        self.scores_: Any = scores.transpose(2, 0, 1)
        self.l1_ratios_ = np.array(model.report.cross_validation["l1_ratios"])  # type: ignore[index]
        self.C_: Any = settings.strength
        self.l1_ratio_: Any = settings.l1_ratio
        if self.use_legacy_attributes:
            named = self.classes_[-len(model.coef) :].tolist()
            self.C_, self.l1_ratio_ = (np.full(len(named), x) for x in (self.C_, self.l1_ratio_))
            self.scores_ = dict.fromkeys(
                named, scores.T[..., 0] if self.l1_ratios is None else scores.T
            )


@parameters
class RidgeCV(_Validated, LinearRegressor):
    """`Ridge` at the alpha that validates best.

    Parameters
    ----------
    alphas : list of floats, default=(0.1, 1.0, 10.0)
    cv : int, splitter or list of splits, default=None
        None leaves one row out, exactly. From 2500 features on it takes 5 random folds.
    scoring : str or callable, default=None
        None is the squared error when one row is left out, and otherwise R².
    gcv_mode
        Accepted for scikit-learn's sake. It has no effect.
    """

    alphas: Any = (0.1, 1.0, 10.0)
    _: KW_ONLY
    cv: Any = None
    scoring: Any = None
    gcv_mode: str | None = None

    _family, _several_targets = "ridge", True

    def _search(self, training: TrainingData, job: Job, params: dict[str, Any]) -> PenaltyGrid:
        folds = None if self.cv is None else folds_of(self.cv, training, job, params)
        usual = "neg_mean_squared_error" if folds is None or training.y is None else "r2"
        return PenaltyGrid(np.ravel(self.alphas), [0.0], folds, scoring_of(self.scoring or usual))

    def _adopt(self, model: LinearModel) -> None:
        super()._adopt(model)
        self.alpha_ = model.settings.strength
        self.best_score_ = np.nanmax(self._tried()[1].mean(axis=2))


@parameters
class _SparseCV(_Validated, SparseRegressor):
    _: KW_ONLY
    alphas: Any = 100
    eps: float = 1e-3
    cv: Any = None
    precompute: Any = "auto"

    def _search(self, training: TrainingData, job: Job, params: dict[str, Any]) -> PenaltyGrid:
        count = isinstance(self.alphas, numbers.Integral)
        alphas = self.alphas if count else np.sort(np.ravel(self.alphas))[::-1]
        ratios = np.ravel(getattr(self, "l1_ratio", 1.0)).tolist()
        return PenaltyGrid(alphas, ratios, folds_of(self.cv, training, job, params), eps=self.eps)

    def _adopt(self, model: LinearModel) -> None:
        super()._adopt(model)
        alphas, scores = self._tried()
        one_grid = len(alphas) == 1 or not isinstance(self.alphas, numbers.Integral)
        self.alphas_, self.mse_path_ = alphas[0] if one_grid else alphas, -scores.squeeze()
        self.alpha_ = model.settings.strength


@parameters
class LassoCV(_SparseCV):
    """`Lasso` at the alpha that validates best.

    Parameters
    ----------
    alphas : int or list of floats, default=100
        A number of them starts where the first weight leaves 0.
    eps : float, default=1e-3
        The last of those as a share of the first.
    cv : int, splitter or list of splits, default=None
        None is 5 folds. A `Dataset` takes only their number.
    positive, precompute, selection, copy_X
        As in `Lasso`.
    """

    _family = "lasso"


@parameters
class ElasticNetCV(_SparseCV):
    """`ElasticNet` at the alpha and the L1 ratio that validate best.

    Parameters
    ----------
    l1_ratio : float or list of floats, default=0.5
    alphas, eps, cv, positive, precompute, selection, copy_X
        As in `LassoCV`.
    """

    _: KW_ONLY
    l1_ratio: Any = 0.5

    _family = "elasticnet"

    def _adopt(self, model: LinearModel) -> None:
        super()._adopt(model)
        self.l1_ratio_ = model.settings.l1_ratio
