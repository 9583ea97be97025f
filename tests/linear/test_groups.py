"""`groups` reaches the splitter of a cross-validated estimator, by scikit-learn's rules."""

import numpy as np
import pytest
import sklearn
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.model_selection import GroupKFold, KFold, LeaveOneGroupOut, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import snugfit

rng = np.random.default_rng(0)
X = rng.normal(size=(120, 4))
y, groups = 1 * (X[:, 0] + rng.normal(size=120) > 0), rng.integers(4, size=120)
weights = rng.uniform(0.1, 3, 120)
ESTIMATORS = {
    "LogisticRegressionCV": {"Cs": 2, "scoring": "neg_log_loss"},
    "RidgeCV": {},
    "LassoCV": {"alphas": 3},
    "ElasticNetCV": {"alphas": 3},
}


@pytest.fixture
def routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


def _scores(model):
    return np.array(model.report_.cross_validation["scores"])


@pytest.mark.parametrize("splitter", [GroupKFold(3), LeaveOneGroupOut()], ids=repr)
@pytest.mark.parametrize("name", ESTIMATORS)
def test_groups_give_the_folds_that_they_give_by_hand(routing, name, splitter):
    model = getattr(snugfit, name)(cv=splitter, random_state=0, **ESTIMATORS[name])
    routed = _scores(model.fit(X, y, weights, groups=groups))
    model.set_params(cv=list(splitter.split(X, y, groups)))
    np.testing.assert_array_equal(routed, _scores(model.fit(X, y, weights)))


def test_groups_and_weights_pass_through_a_pipeline_in_cross_validate(routing):
    def pipeline():
        model = snugfit.RidgeCV(cv=LeaveOneGroupOut(), random_state=0)
        scaler = StandardScaler().set_fit_request(sample_weight=False)
        model.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        return make_pipeline(scaler, model)

    params, outer = {"groups": groups, "sample_weight": weights}, GroupKFold(2)
    fitted = cross_validate(pipeline(), X, y, cv=outer, params=params, return_estimator=True)
    for each, (rows, _) in zip(fitted["estimator"], outer.split(X, y, groups), strict=True):
        alone = pipeline()[-1].fit(
            each[0].transform(X[rows]), y[rows], weights[rows], groups=groups[rows]
        )
        assert _scores(alone).shape[-1] == 2
        np.testing.assert_allclose(_scores(each[-1]), _scores(alone))


def test_weights_that_were_not_requested_are_refused_in_a_pipeline(routing):
    with pytest.raises(UnsetMetadataPassedError, match="sample_weight"):
        make_pipeline(snugfit.RidgeCV()).fit(X, y, sample_weight=weights)


@pytest.mark.parametrize("cv", [None, 3, KFold(3)], ids=repr)
def test_groups_that_no_splitter_takes_are_refused(routing, cv):
    with pytest.raises(TypeError, match="groups"):
        snugfit.RidgeCV(cv=cv).fit(X, y, groups=groups)


def test_groups_without_routing_are_refused_with_the_way_out():
    with pytest.raises(ValueError, match="enable_metadata_routing=True"):
        snugfit.LassoCV(cv=GroupKFold(3)).fit(X, y, groups=groups)
