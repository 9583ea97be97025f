"""The options of `train` that say which model to fit."""

import dataclasses
from enum import StrEnum
from typing import TYPE_CHECKING, Any

from snugfit.cli.options import Group, option
from snugfit.errors import InputError

if TYPE_CHECKING:
    from snugfit.linear.cross_validation import PenaltyGrid
    from snugfit.linear.settings import Settings


class ModelName(StrEnum):
    logistic = "logistic"
    svm = "svm"
    svr = "svr"
    ridge = "ridge"
    lasso = "lasso"
    elasticnet = "elasticnet"
    poisson = "poisson"
    gamma = "gamma"
    tweedie = "tweedie"
    quantile = "quantile"


_L1_RATIOS = {ModelName.lasso: 1.0, ModelName.elasticnet: 0.5, ModelName.quantile: 1.0}
_ONLY_FOR = {
    "C": "logistic svm svr",
    "alpha": "ridge lasso elasticnet poisson gamma tweedie quantile",
    "l1_ratio": "logistic svm svr elasticnet poisson gamma tweedie quantile",
    "loss": "svm svr",
    "epsilon": "svr",
    "power": "tweedie",
    "link": "tweedie",
    "quantile": "quantile",
    "class_weight": "logistic svm",
}


def _of_model(kind: Any, *flags: str, default: Any = None, **details: Any) -> tuple[Any, Any]:
    return option("The model", kind, default, *flags, **details)


MODEL: Group = {
    "model": _of_model(
        ModelName, default=ModelName.logistic, help="The kind of model to fit. Default: logistic."
    ),
    "C": _of_model(
        float | None,
        "-C",
        metavar="X",
        help="The inverse strength of the penalty, for logistic, svm and svr. Default: 1.",
    ),
    "alpha": _of_model(
        float | None,
        metavar="X",
        help="The strength of the penalty, for the models that do not take -C. Default: 1.",
    ),
    "l1_ratio": _of_model(
        float | None,
        metavar="X",
        help="The share of the penalty that is L1, from 0 to 1. The rest is L2. L1 sets some"
        " weights to exactly 0. Default: 0.5 for elasticnet, 1 for quantile, otherwise "
        "0.",
    ),
    "loss": _of_model(
        str | None,
        metavar="NAME",
        help="The loss to minimise: hinge or squared_hinge for svm, and epsilon_insensitive "
        "or squared_epsilon_insensitive for svr.",
    ),
    "epsilon": _of_model(
        float | None,
        metavar="X",
        help="With --model svr, errors up to this size cost nothing. Default: 0.",
    ),
    "power": _of_model(
        float | None,
        metavar="X",
        help="With --model tweedie, the variance grows as this power of the mean. Default: 1.5.",
    ),
    "link": _of_model(
        str | None,
        metavar="log|identity",
        help="With --model tweedie, whether the weighted sum of the features is the "
        "logarithm of the predicted mean (log) or the mean itself (identity).",
    ),
    "quantile": _of_model(
        float | None, metavar="X", help="The quantile that --model quantile predicts. Default: 0.5."
    ),
    "class_weight": _of_model(
        str | None,
        metavar="balanced|A=X,...",
        help="How much the rows of each class count, as in yes=5,no=1. With balanced, every "
        "class has the same total weight.",
    ),
    "no_intercept": _of_model(
        bool, "--no-intercept", default=False, help="Fit the model without a constant term."
    ),
    "auto_features": _of_model(
        bool,
        "--auto-features",
        default=False,
        help="Choose curves, pairs, text features and the penalty on held-out rows.",
    ),
    "cv": _of_model(
        int | None,
        metavar="FOLDS",
        min=2,
        help="Choose C or alpha by cross-validation with this many folds.",
    ),
    "strengths": _of_model(
        str | None, metavar="X,Y,...", help="The values of C or alpha that --cv tries."
    ),
}


def check_model_options(given: dict[str, Any]) -> None:
    for name, models in _ONLY_FOR.items():
        if given[name] is not None and given["model"] not in models.split():
            flag = "-C" if name == "C" else "--" + name.replace("_", "-")
            raise InputError(
                f"{flag} does not apply to --model {given['model']}. "
                f"It is for {', '.join(models.split())}. Drop it, or choose another model."
            )
    if given["model"] == "svm" and given["l1_ratio"] not in (None, 0, 1):
        raise InputError("--model svm has one penalty or the other. Pass --l1-ratio 0 or 1.")
    if given["cv"] and (given["C"], given["alpha"]) != (None, None):
        raise InputError("--cv chooses the strength. List the values to try with --strengths.")
    if given["auto_features"] and any(given[name] is not None for name in ("C", "alpha", "cv")):
        raise InputError("--auto-features chooses the strength. Drop -C, --alpha and --cv.")
    if given["strengths"] and not given["cv"]:
        raise InputError("--strengths lists what --cv tries. Add --cv 5, or drop it.")


def settings_of(given: dict[str, Any], tol: float, max_passes: int) -> "Settings":
    from snugfit.linear.objective.problem import FAMILIES
    from snugfit.linear.settings import Settings

    model = given["model"]
    family = FAMILIES[model]
    chosen = {
        name: given[name] for name in ("loss", "l1_ratio", "epsilon", "power", "link", "quantile")
    }
    usual = Settings(
        model.value,
        next(iter(family.losses)),
        1.0 if given[family.strength] is None else given[family.strength],
        _L1_RATIOS.get(model, 0.0),
        class_weight=_class_weight(given["class_weight"]),
        fit_intercept=not given["no_intercept"],
        tol=tol,
        max_iter=max_passes,
        power=1.5 if model == "tweedie" else 0.0,
    )
    return dataclasses.replace(usual, **{k: v for k, v in chosen.items() if v is not None})


def search_of(given: dict[str, Any], settings: "Settings") -> "PenaltyGrid":
    from snugfit.linear.cross_validation import PenaltyGrid

    if not given["strengths"]:
        return PenaltyGrid.of_strength(settings, given["cv"])
    strengths = [_number(each, "--strengths 0.01,0.1,1") for each in given["strengths"].split(",")]
    return PenaltyGrid(strengths, [settings.l1_ratio], given["cv"])


def _class_weight(text: str | None) -> Any:
    if text is None or text.strip().lower() == "balanced":
        return text and "balanced"
    pairs = (each.rpartition("=") for each in text.split(","))
    return [(label, _number(weight, "--class-weight yes=5,no=1")) for label, _, weight in pairs]


def _number(text: str, example: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{text!r} is not a number. Write it as in {example}.") from None
