"""What the user asked for, and the problem that this stands for."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from snugfit.data.labels import Label
from snugfit.errors import InputError
from snugfit.linear.objective.loss import LogLink, Loss
from snugfit.linear.objective.penalty import Penalty
from snugfit.linear.objective.problem import FAMILIES, Family, Problem
from snugfit.linear.objective.tweedie import loss_for

_POWERS = "a finite number, and none between 0 and 1, for which there is no distribution"


@dataclass(frozen=True)
class Settings:
    model: str  # of FAMILIES
    loss: str
    strength: float  # C or alpha
    l1_ratio: float = 0.0
    epsilon: float = 0.0
    positive: bool = False
    class_weight: str | list[tuple[Label, float]] | None = None
    fit_intercept: bool = True
    tol: float = 1e-4
    max_iter: int = 1000
    power: float = 0.0  # and the link, of a Tweedie model, whose loss follows from them
    link: str = "auto"
    quantile: float = 0.5

    @property
    def family(self) -> Family:
        return FAMILIES[self.model]

    @property
    def is_penalised(self) -> bool:
        return 0 < self.strength < math.inf

    @property
    def has_log_link(self) -> bool:
        return isinstance(self.loss_function(), LogLink) and self.loss != "tweedie_identity"

    @property
    def weakness(self) -> float:
        """Sorts a path from its strongest penalty."""
        return self.strength if self.family.strength == "C" else -self.strength

    def strength_at(self, C: float, total_weight: float) -> float:
        """The strength whose problem has this C."""
        if self.family.strength == "C":
            return C
        return 1 / (C * total_weight) if self.family.averages else 1 / C

    def loss_function(self, *, multi_class: bool = False) -> Loss:
        kind = self.family.losses[self.loss]
        if multi_class and kind.multi_class:
            kind = kind.multi_class
        return kind(*(getattr(self, name) for name in kind._fields))

    def problem(self, total_weight: float, scores: int) -> tuple[Problem, float]:
        """The problem, and what to multiply its objective by to get the stated one."""
        family, penalty = self.family, Penalty(self.l1_ratio, 1 - self.l1_ratio, self.positive)
        scale = 1 / total_weight if family.averages else 1.0
        if not self.is_penalised:
            C, unit, penalty = 1.0, scale, Penalty(0.0, 0.0, self.positive)
        elif family.strength == "C":
            C, unit = self.strength, 1.0
        else:
            C, unit = scale / self.strength, self.strength
        loss = self.loss_function(multi_class=scores > 1)
        return Problem(loss, C, self.fit_intercept, penalty, scores), unit * family.factor

    def describe(self) -> str:
        named = {
            "tweedie": f" (power {self.power:g}{f', {self.link} link' * (self.link != 'auto')})",
            "quantile": f" {self.quantile:g}",
        }.get(self.model, f" ({self.loss} loss)" * (len(self.family.losses) > 1))
        parts = [self.model + named, f"{self.family.strength}={self.strength:g}"]
        parts += [f"l1_ratio={self.l1_ratio:g}"] * (self.l1_ratio > 0 and self.model != "lasso")
        return ", ".join(parts + [f"epsilon={self.epsilon:g}"] * (self.epsilon > 0))


def checked(settings: Settings) -> Settings:
    """The same in plain Python types, or an error that names the parameter."""
    family, name = settings.family, settings.family.strength
    power = _number("power", settings.power, _POWERS, lambda x: math.isfinite(x) and not 0 < x < 1)
    if not (isinstance(settings.link, str) and settings.link in ("auto", "identity", "log")):
        raise InputError(f'link is {settings.link!r}, and must be "auto", "identity" or "log".')
    if settings.model == "tweedie":
        settings = dataclasses.replace(settings, loss=loss_for(power, settings.link))
    if settings.loss == "tweedie_identity" and not settings.fit_intercept:
        raise InputError(
            f"With the power {power:g} and the identity link, every score must be above 0, so "
            "the fit needs an intercept to start from. Fit one, or choose the log link."
        )
    if not (isinstance(settings.loss, str) and settings.loss in family.losses):
        choices = " or ".join(f'"{loss}"' for loss in family.losses)
        raise InputError(f"loss is {settings.loss!r}, and must be {choices}.")
    if name == "alpha":
        strength = _non_negative(name, settings.strength)
    elif family.takes_infinite_C:
        strength = _number(name, settings.strength, "a number above 0", lambda x: x > 0)
    else:
        strength = _number(
            name, settings.strength, "a finite number above 0", lambda x: 0 < x < math.inf
        )
    if not (isinstance(settings.max_iter, numbers.Integral) and settings.max_iter >= 1):
        raise InputError(
            f"max_iter is {settings.max_iter!r}, and must be a whole number of 1 or more."
        )
    return dataclasses.replace(
        settings,
        strength=strength,
        l1_ratio=_number("l1_ratio", settings.l1_ratio, "from 0 to 1", lambda x: 0 <= x <= 1),
        epsilon=_non_negative("epsilon", settings.epsilon),
        power=power,
        quantile=_number("quantile", settings.quantile, "above 0 and below 1", lambda x: 0 < x < 1),
        tol=_number(
            "tol", settings.tol, "a relative gap: at least 0 and below 1", lambda x: 0 <= x < 1
        ),
        positive=checked_flag("positive", settings.positive),
        fit_intercept=checked_flag("fit_intercept", settings.fit_intercept),
        class_weight=_class_weight(settings.class_weight),
        max_iter=int(settings.max_iter),
    )


def _number(name: str, value: Any, wanted: str, is_valid: Callable[[Any], bool]) -> float:
    if not (isinstance(value, numbers.Real) and is_valid(value)):
        raise InputError(f"{name} is {value!r}, and must be {wanted}.")
    return float(value)


def _non_negative(name: str, value: Any) -> float:
    return _number(name, value, "a finite number of 0 or more", lambda x: 0 <= x < math.inf)


def checked_flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise InputError(f"{name} is {value!r}, and must be True or False.")
    return bool(value)


def _class_weight(given: Any) -> str | list[tuple[Label, float]] | None:
    if given is None or given == "balanced":
        return given
    if not isinstance(given, dict | list):
        raise InputError(f'class_weight is {given!r}, and must be "balanced", a dict or None.')
    weights = []
    for label, weight in dict(given).items():
        plain = label.item() if hasattr(label, "item") else label
        weights.append((plain, _non_negative(f"class_weight[{label!r}]", weight)))
    return weights
