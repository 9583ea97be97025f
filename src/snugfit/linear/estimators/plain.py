"""A fitted model in scikit-learn's terms: its attributes, its parameters, its own estimator."""

import inspect
from typing import Any

import numpy as np

from snugfit.data.names import quoted
from snugfit.errors import InputError
from snugfit.linear.model import LinearModel, Predictor
from snugfit.linear.settings import Settings
from snugfit.memory.arrays import Array


def fitted_attributes(model: LinearModel) -> dict[str, Any]:
    found, report = _weights(model.predictor, *model.in_original_units()), model.report
    found["n_iter_"] = np.array([report.passes]) if model.has_probabilities else report.passes
    if model.settings.model in ("lasso", "elasticnet"):
        found["dual_gap_"] = report.gap * report.objective
    if model.report.feature_search or model.report.cross_validation:
        found[f"{model.settings.family.strength}_"] = model.settings.strength
    if model.column_names:
        found["feature_names_in_"] = np.array(model.column_names, object)
    return found


def construct(estimator_type: Any, settings: Settings, **others: Any) -> Any:
    """The estimator, with those of the settings that it has parameters for."""
    known = vars(settings) | {settings.family.strength: settings.strength}
    if isinstance(settings.class_weight, list):
        known["class_weight"] = dict(settings.class_weight)
    if settings.model == "svm" and settings.l1_ratio:
        known["penalty"] = "l1"
    known |= others
    accepted = inspect.signature(estimator_type).parameters
    return estimator_type(**{name: value for name, value in known.items() if name in accepted})


def plain_estimator(model: LinearModel) -> Any:
    (coef, intercept), names = model.in_original_units(), model.column_names
    if model.expansion:
        raise InputError(
            "The model has curves, pairs or TF-IDF, which only snugfit can repeat. Serve it with "
            "snugfit, or fit it without them."
        )
    if encoding := model.encoding:
        if others := [field for field in encoding.fields if field.kind != "numeric"]:
            raise InputError(
                f"The model encodes column {quoted(others[0].name)} as {others[0].kind}, which "
                "only snugfit can repeat. Serve it with snugfit, or fit it on numbers."
            )
        coef, names = coef[:, list(encoding.scales())], encoding.columns
    plain = plain_with(model.predictor, coef.copy(), intercept.copy())
    plain.n_iter_ = fitted_attributes(model)["n_iter_"]
    if names:
        plain.feature_names_in_ = np.array(names, object)
    return plain


def plain_with(predictor: Predictor, coef: Array, intercept: Array) -> Any:
    from sklearn import linear_model, svm

    settings = predictor.settings
    name = settings.family.estimator
    plain = construct(getattr(linear_model, name, None) or getattr(svm, name), settings)
    vars(plain).update(_weights(predictor, coef, intercept))
    if hasattr(plain, "_get_loss"):  # a generalised linear model
        plain._base_loss = plain._get_loss()  # which its own `fit` would have set
    if settings.model == "logistic" and settings.l1_ratio:
        plain.solver = "saga"  # so that its parameters are ones that it could fit
    return plain


def _weights(predictor: Predictor, coef: Array, intercept: Array) -> dict[str, Any]:
    found = {"coef_": coef, "intercept_": intercept, "n_features_in_": coef.shape[1]}
    if predictor.classes:
        found["classes_"] = np.array(predictor.classes)
    elif len(coef) == 1:
        found["coef_"] = coef[0]
        found["intercept_"] = intercept if predictor.settings.model == "svr" else intercept[0]
    return found
