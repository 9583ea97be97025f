"""What a pass proves about the optimum."""

from typing import NamedTuple

SUM_ROUNDING = 1e-14  # the share of a sum over rows that may be lost
FLOAT32_ROUNDING = 2e-7  # the same, where the terms are computed in float32


class Bounds(NamedTuple):
    primal: float
    dual: float
    rounding: float = 0.0

    @property
    def gap(self) -> float:
        if self.primal == 0:  # no objective is lower
            return 0.0
        # A dual above the primal would mean lost precision, and must not read as success.
        return abs(self.primal - self.dual) / self.primal + self.rounding
