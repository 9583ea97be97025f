"""Each loss's step and gap on the device, and the penalty's for a column. None of them branches.

A formula takes a variable at `ahead`, where momentum has carried it, and returns the z that
maximises dual_value(z) - score·z - ½ stiffness (z - ahead)², or a step towards it, and the gap at
`ahead`. `given` points at the fields of the loss's or the penalty's named tuple.
"""

import triton
import triton.language as tl

from snugfit.linear.objective.penalty import Penalty
from snugfit.linear.objective.problem import LOSSES

TINY = tl.constexpr(1e-30)  # stands for a stiffness or a probability of 0


@triton.jit
def clip(value, low, high):
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def hinge(target, score, ahead, stiffness, given):
    p, short = target * ahead, 1 - target * score
    gap = tl.maximum(short, 0.0) - clip(p, 0.0, 1.0) * short
    return target * clip(p + short / stiffness, 0.0, 1.0), gap


@triton.jit
def squared_hinge(target, score, ahead, stiffness, given):
    p, short = target * ahead, 1 - target * score
    valid = tl.maximum(p, 0.0)
    off = tl.maximum(short, 0.0) - valid / 2
    gap = off * off - valid * tl.minimum(short, 0.0)
    return target * tl.maximum(p + (short - p / 2) / (stiffness + 0.5), 0.0), gap


@triton.jit
def squared(target, score, ahead, stiffness, given):
    off = target - score - ahead
    return ahead + off / (1 + stiffness), off * off / 2


@triton.jit
def epsilon_insensitive(target, score, ahead, stiffness, given):
    epsilon, error, valid = tl.load(given), target - score, clip(ahead, -1.0, 1.0)
    gap = tl.maximum(tl.abs(error) - epsilon, 0.0) + epsilon * tl.abs(valid) - valid * error
    pull = stiffness * ahead + error
    new = ahead + (error - clip(pull, -epsilon, epsilon)) / stiffness
    return tl.where(tl.abs(pull) > epsilon, clip(new, -1.0, 1.0), 0.0), gap


@triton.jit
def squared_epsilon_insensitive(target, score, ahead, stiffness, given):
    epsilon, error = tl.load(given), target - score
    inside = clip(error, -epsilon, epsilon)
    off = error - inside - ahead / 2
    gap = off * off + epsilon * tl.abs(ahead) - ahead * inside
    pull = stiffness * ahead + error
    return (pull - clip(pull, -epsilon, epsilon)) / (stiffness + 0.5), gap


@triton.jit
def logistic(target, score, ahead, stiffness, given):
    p = clip(target * ahead, 0.0, 1.0)
    margin = clip(target * score + stiffness * (p - target * ahead), -60.0, 60.0)
    wanted, rest = 1 / (1 + tl.exp(margin)), 1 / (1 + tl.exp(-margin))
    flattest = clip(0.5, tl.minimum(p, wanted), tl.maximum(p, wanted))
    gap = p * tl.log(tl.maximum(p, TINY) / wanted)
    gap += (1 - p) * tl.log(tl.maximum(1 - p, TINY) / rest)
    p += (wanted - p) / (1 + stiffness * flattest * (1 - flattest))
    return target * clip(p, 0.0, 1.0), gap


@triton.jit
def poisson(target, score, ahead, stiffness, given):
    valid = tl.minimum(ahead, target)
    score = clip(score + stiffness * (valid - ahead), -60.0, 60.0)
    mean, wanted = target - valid, tl.exp(score)
    gap = wanted - mean + mean * (tl.log(tl.maximum(mean, TINY)) - score)
    new = valid + (mean - wanted) / (1 + stiffness * tl.maximum(mean, wanted))
    return tl.minimum(new, target), gap


@triton.jit
def penalised_weight(penalised, slope, ahead, stiffness, given):
    """Its gap may be infinite. In its place is the square of the slope that the step removes."""
    l1, l2, positive = tl.load(given), tl.load(given + 1), tl.load(given + 2)
    pull = stiffness * ahead - slope
    new = (pull - clip(pull, -l1 * penalised, l1 * penalised)) / (stiffness + l2 * penalised)
    new = tl.where(positive * penalised > 0, tl.maximum(new, 0.0), new)
    new = tl.where(stiffness > TINY, new, ahead)
    removed = stiffness * (new - ahead)
    return new, removed * removed


FORMULAS = {Penalty: penalised_weight} | {kind: globals()[name] for name, kind in LOSSES.items()}
