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
from snugfit.linear.estimators.base import LinearEstimator, parameters
from snugfit.linear.estimators.classifiers import LogisticClassifier
from snugfit.linear.estimators.docstrings import LABELLED, with_entries
from snugfit.linear.estimators.folds import folds_of, scoring_of
from snugfit.linear.estimators.jobs import job_of
from snugfit.linear.estimators.regressors import LinearRegressor, SparseRegressor
from snugfit.linear.fitting import TrainingData
from snugfit.linear.model import LinearModel
from snugfit.linear.settings import Settings
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job


class _Validated(LinearEstimator):
    cv: Any

    @with_entries(LABELLED)
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> Self:
        """Choose the penalty by cross-validation, and then fit all the rows with it.

        Parameters
        ----------
        **params : dict
            Passed to the splitter in `cv`, as `groups` is for `GroupKFold`. This needs
            `sklearn.set_config(enable_metadata_routing=True)`.

        Returns
        -------
        self
            This estimator, now fitted.

        Examples
        --------
        >>> import sklearn.datasets, sklearn.model_selection, snugfit
        >>> X, y = sklearn.datasets.load_diabetes(return_X_y=True)
        >>> model = snugfit.RidgeCV([0.001, 0.05, 10], cv=sklearn.model_selection.GroupKFold(3))
        >>> with sklearn.config_context(enable_metadata_routing=True):
        ...     model.fit(X, y, groups=[row // 2 for row in range(len(y))]).alpha_
        0.05
        """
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
    """`LogisticRegression` with its penalty chosen by cross-validation.

    Parameters
    ----------
    penalty : "l1", "l2", "elasticnet" or None
        The older way in scikit-learn to choose the kind of penalty. Prefer `l1_ratios`.
    Cs : int or list of float
        The values of C to try, or how many to spread from 1e-4 to 1e4 on a logarithmic scale.
    l1_ratios : list of float or None
        The shares of the penalty that are L1, each of which is tried with every C. None means 0.
    scoring : str, callable or None
        One of scikit-learn's scorers, where None means accuracy. Any but "accuracy" and
        "neg_log_loss" needs memory for the held-out rows' scores, and gets those as its X.
    refit : bool
        It must be True: the final model is always fitted to all the rows.
    use_legacy_attributes : bool
        Whether `C_`, `l1_ratio_` and `scores_` have the shapes of older scikit-learn releases,
        with an entry for each row of `coef_`.

    Attributes
    ----------
    C_ : ndarray or float
        The value of C that was chosen.
    l1_ratio_ : ndarray or float
        The L1 ratio that was chosen.
    Cs_ : ndarray
        The values of C that were tried.
    l1_ratios_ : ndarray
        The L1 ratios that were tried.
    scores_ : dict or ndarray
        The held-out scores. With legacy attributes, each class has an array by fold and C, and
        then by ratio if `l1_ratios` is given. Otherwise it is one array by fold, ratio and C.

    Examples
    --------
    >>> import snugfit
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> snugfit.LogisticRegressionCV(Cs=[0.001, 1, 1000], max_iter=500).fit(X, y).C_
    array([1., 1., 1.])
    """

    _: KW_ONLY
    Cs: Any = 10
    l1_ratios: Any = None
    cv: Any = None
    scoring: Any = None
    refit: bool = True
    use_legacy_attributes: bool = True

    @with_entries(LABELLED)
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Measure the model on labelled rows, by `scoring`.

        Returns
        -------
        float
            The score, of which more is better. For a `Dataset`, it is always the accuracy.

        Examples
        --------
        >>> import snugfit
        >>> X, y = [[0], [1], [2], [3]] * 5, [0, 0, 1, 1] * 5
        >>> snugfit.LogisticRegressionCV(Cs=[1], scoring="roc_auc").fit(X, y).score(X, y)
        1.0
        """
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
    """`Ridge` with its penalty chosen by cross-validation.

    Parameters
    ----------
    alphas : list of float
        The strengths of the penalty to try.
    cv : int, splitter or list of splits
        The number of folds or, for arrays, any of scikit-learn's splitters. None holds out each
        row in turn, by a formula that needs no further fits. From 2500 features on, and for a
        `Dataset` with a `time` or a `group`, None means 5 folds.
    scoring : str, callable or None
        One of scikit-learn's scorers. None means R² for arrays with a `cv`, and otherwise the
        negative mean squared error.

    Attributes
    ----------
    alpha_ : float
        The strength that was chosen.
    best_score_ : float
        Its mean score on held-out rows.

    Examples
    --------
    >>> import snugfit
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> snugfit.RidgeCV(alphas=[0.0001, 0.01, 1]).fit(X, y).alpha_
    0.01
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
    """`Lasso` with its penalty chosen by cross-validation.

    Attributes
    ----------
    alpha_ : float
        The strength that was chosen.
    alphas_ : ndarray of shape (n_alphas,)
        The strengths that were tried, from the strongest to the weakest.
    mse_path_ : ndarray of shape (n_alphas, n_folds)
        The mean squared error of each on each fold's held-out rows.

    Examples
    --------
    >>> import snugfit
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> snugfit.LassoCV(alphas=[1, 0.05, 0.02]).fit(X, y).alpha_
    0.05
    """

    _family = "lasso"


@parameters
class ElasticNetCV(_SparseCV):
    """`ElasticNet` with its penalty chosen by cross-validation.

    Parameters
    ----------
    l1_ratio : float or list of float
        The shares of the penalty that are L1, each of which is tried with every strength.

    Attributes
    ----------
    alpha_ : float
        The strength that was chosen.
    l1_ratio_ : float
        The L1 ratio that was chosen.
    alphas_ : ndarray of shape (n_alphas,) or (n_ratios, n_alphas)
        The strengths that were tried. If `alphas` is a count, each ratio has its own.
    mse_path_ : ndarray of shape (n_alphas, n_folds) or (n_ratios, n_alphas, n_folds)
        The mean squared error of each on each fold's held-out rows.

    Examples
    --------
    >>> import snugfit
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> snugfit.ElasticNetCV(l1_ratio=[0.5, 1], alphas=[1, 0.05, 0.02]).fit(X, y).l1_ratio_
    1.0
    """

    _: KW_ONLY
    l1_ratio: Any = 0.5

    _family = "elasticnet"

    def _adopt(self, model: LinearModel) -> None:
        super()._adopt(model)
        self.l1_ratio_ = model.settings.l1_ratio
