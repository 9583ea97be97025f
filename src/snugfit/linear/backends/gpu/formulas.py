"""Each loss's step and gap on the device, and the penalty's for a column. None of them branches.

A formula takes a variable v, where momentum has carried it, and returns the z that maximises
dual_value(z) - score·z - ½ curvature (z - v)², or a step towards it, and the gap at v. `given` has
the fields of the loss's or the penalty's named tuple.

A loss's formula is its `gpu_step`, written in NumPy so that its file needs no Triton. It may use
literals, `np.clip`, `np.take` on `given`, and the functions of `np` that Triton has by that name.
"""

from types import FunctionType, ModuleType

import triton
import triton.language as tl

from snugfit.linear.objective.penalty import Penalty
from snugfit.linear.objective.problem import LOSSES

TINY = tl.constexpr(1e-30)  # stands for a curvature of 0


@triton.jit
def clip(value, low, high):
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def take(given, place):
    return tl.load(given + place)


@triton.jit
def penalised_weight(penalised, slope, ahead, curvature, given):
    """Its gap may be infinite. In its place is the square of the slope that the step removes."""
    l1, l2, positive = tl.load(given), tl.load(given + 1), tl.load(given + 2)
    correlation, bound = curvature * ahead - slope, l1 * penalised
    new = (correlation - clip(correlation, -bound, bound)) / (curvature + l2 * penalised)
    new = tl.where(positive * penalised > 0, tl.maximum(new, 0.0), new)
    new = tl.where(curvature > TINY, new, ahead)
    removed = curvature * (new - ahead)
    return new, removed * removed


def _compiled(formula):
    """The same code, in which `np` and the annotations stand for Triton's."""
    numpy = ModuleType("numpy")
    # Looked up at each use, since Triton's interpreter replaces the functions of `tl` as it runs.
    vars(numpy).update(clip=clip, take=take, __getattr__=lambda name: getattr(tl, name))
    names = {"__name__": __name__, "np": numpy, "tl": tl, "Array": tl.tensor, "Pair": tuple}
    return triton.jit(FunctionType(formula.__code__, names))


FORMULAS = {kind: _compiled(kind.gpu_step) for kind in LOSSES.values() if kind.gpu_step}
FORMULAS[Penalty] = penalised_weight
