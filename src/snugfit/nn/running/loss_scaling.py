"""Loss scaling for float16, whose small gradients would be 0. It is as in `GradScaler`."""

from typing import NamedTuple

_STEPS_TO_GROW = 2000


class LossScale(NamedTuple):
    factor: float = 2.0**16
    good_steps: int = 0

    def after(self, *, overflowed: bool) -> "LossScale":
        if overflowed:
            return LossScale(self.factor / 2)
        if self.good_steps + 1 == _STEPS_TO_GROW:
            return LossScale(self.factor * 2)
        return LossScale(self.factor, self.good_steps + 1)
