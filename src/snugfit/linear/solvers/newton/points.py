"""What a task asks of a pass, and what it gets back."""

from typing import NamedTuple, Protocol

from snugfit.linear.objective.certificate import Certified
from snugfit.linear.solvers.newton.hessian import Hessian, HessianRequest
from snugfit.memory.arrays import Array


class PointRequest(NamedTuple):
    variables: Array
    width: float  # to smooth a loss by, if it needs that
    probe: float  # about twice the shrinkage that the certificate will need
    hessian: HessianRequest | None
    updates: int  # of the rows' multipliers for that, up to and with this pass
    is_proximal: bool  # whether they are an augmented Lagrangian's, or an interior-point method's
    is_exact: bool  # whether the point's bounds must be a proof


class Point(NamedTuple):
    variables: Array
    value: float  # the smoothed objective
    gradient: Array  # of all but the penalty's non-smooth part
    certified: Certified
    total_curvature: float  # of the rows' losses in their scores, in units of C
    hessian: Hessian | None = None


class LocalModel(Protocol):
    """A model of the objective near a point."""

    keeps_signs: bool  # whether a weight that a step takes across 0 must stop there

    def needs(self, here: Point | None) -> HessianRequest | None:
        """What it must have at this point, or at the start, before it can step."""

    def renewal(self, here: Point) -> HessianRequest | None:
        """What it would like at the next point."""

    def learn(self, here: Point, before: Point | None) -> None: ...

    def step(self, here: Point) -> Array: ...
