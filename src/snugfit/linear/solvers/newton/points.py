"""What a task asks of a pass, and what it gets back."""

from enum import Enum, auto
from typing import NamedTuple, Protocol

from snugfit.linear.objective.certificate import Certified
from snugfit.linear.solvers.newton.curvature import Curvature, Wish
from snugfit.memory.arrays import Array


class Centres(Enum):
    """What a pass does with the duals on which kinks are rounded. See `objective/proximal.py`."""

    START = auto()  # at 0
    KEEP = auto()
    MOVE = auto()  # to this point's duals


class Request(NamedTuple):
    variables: Array
    width: float  # to round kinks by
    probe: float  # about twice the shrinkage that the certificate will need
    wish: Wish | None
    centres: Centres | None = None  # None: kinks are rounded by the loss's own rule


class Point(NamedTuple):
    variables: Array
    value: float  # the objective, with its kinks rounded
    gradient: Array  # of all but the penalty's corner
    certified: Certified
    intercept_hessian: Array  # in units of C
    heaviest: float  # the largest C × row weight
    curvature: Curvature | None
    is_recentred: bool = False  # then its value cannot be compared with that of earlier points

    @property
    def total_curvature(self) -> float:
        return float(self.intercept_hessian.trace())


class Stepper(Protocol):
    """A model of the objective near a point."""

    keeps_signs: bool  # whether a weight that a step takes across 0 must stop there

    def needs(self, here: Point | None) -> Wish | None:
        """The curvature that it must have at this point, or at the start, before it can step."""

    def renewal(self, here: Point) -> Wish | None:
        """The curvature that it would like at the next point."""

    def learn(self, here: Point, before: Point | None) -> None: ...

    def step(self, here: Point) -> Array: ...
