"""Whether a batch may be split: a few rows are run whole and in parts, with chance taken out."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from snugfit.nn.batches import count_rows, take_rows
from snugfit.nn.machine import Machine
from snugfit.nn.techniques.loss_terms import form_of, terms_of
from snugfit.nn.techniques.micro_batches import Rule, UnevenError, Weigher
from snugfit.nn.techniques.saving import Unpack, saving_by
from snugfit.nn.tracing.operators import Call
from snugfit.nn.tracing.trace import Trace, held
from snugfit.nn.trees import tensors_in

_NOISE = 2e-6  # of a loss in float32, as a share of it
_FIXED_DRAWS = {"bernoulli": 1.0, "rand": 0.5, "uniform": 0.5, "randn": 0.5, "normal": 0.5}


def peak_bytes(trace: Trace, casts_weights: bool) -> int:
    """Of the proof. It takes no gradients, so only a cast has a weight's shape."""
    storages, forward = trace.storages, slice(trace.backward_start)
    sizes = storages["size"] * (casts_weights | ~storages["fixed"])
    live = held(storages["born"], storages["died"], sizes, trace.end + 1)
    return int((live[forward] + trace.operators["scratch"][forward]).max())


def seconds(trace: Trace, machine: Machine) -> float:
    return trace.operators["flops"][: trace.backward_start].sum() / machine.flops


def prove_split(
    loss_of: Callable[[Any], Tensor], batch: Any, rows: int, noise: float
) -> Rule | str:
    """The rule that holds on `rows` rows, or else what went wrong. `noise` is the dtype's."""
    picks = _unlike_rows(batch, rows)
    cut = max(1, (rows - 1) // 2)
    try:
        with _WithoutChance(), _Scalars() as scalars, saving_by(_only_numbers):
            whole, *parts = (
                loss_of(take_rows(batch, each)) for each in (picks, picks[:cut], picks[cut:])
            )
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        return f"the loss function fails on part of a batch ({type(error).__name__}: {error})"
    terms = terms_of(whole)
    if noise > _NOISE and terms[1:] and any(term.divisor is None for term in terms):
        return "half precision is too coarse to check each term of the loss"
    errors = {
        rule: _error(rule, [whole, *parts], scalars.values)
        for rule in (Rule(is_mean, form_of(terms)) for is_mean in (True, False))
    }
    rule = min(errors, key=errors.__getitem__)
    if errors[rule] <= max(_NOISE, noise):
        return rule
    by = f" (by {errors[rule]:.1e} of it)" if errors[rule] < math.inf else ""
    return f"the loss of {rows} rows, or a term of it, is 0 or changes when they are split{by}"


def _error(rule: Rule, losses: list[Tensor], values: dict[Any, float]) -> float:
    """Each term is checked by itself too, since its factor may be small or 0 for now."""
    try:
        total, *counts = map(Weigher(rule).weight, losses)
    except UnevenError:
        return math.inf
    if rule.is_mean and not math.isclose(total, sum(counts), rel_tol=1e-5):
        return math.inf
    is_known = [term.node in values for term in terms_of(losses[0])]
    whole, *parts = (
        np.array([float(loss.detach()), *(values.get(term.node, 1.0) for term in terms_of(loss))])
        for loss in losses
    )
    found = sum(count * part for count, part in zip(counts, parts, strict=True) if count)
    with np.errstate(all="ignore"):
        error = np.abs(found / (total * whole) - 1)[[True, *is_known]].max()
    return error if math.isfinite(error) else math.inf


def _unlike_rows(batch: Any, count: int) -> list[int]:
    """From the least padded to the most. Equal rows would hide a wrong weighting."""
    rows = count_rows(batch)
    padding = np.zeros(rows)
    for tensor in tensors_in(batch):
        if tensor.ndim and len(tensor) == rows and not tensor.is_floating_point():
            padding += (tensor.long() <= 0).reshape(rows, -1).sum(1).cpu().numpy()
    places = np.linspace(0, rows - 1, count).round().astype(int)
    return np.argsort(padding, kind="stable")[places].tolist()


def _only_numbers(tensor: Tensor) -> Unpack:
    """There is no backward pass, but `terms_of` reads the counts."""
    return (tensor.detach() if tensor.numel() == 1 else torch.empty(0)).detach


class _Scalars(TorchFunctionMode):
    """Notes the value of each single number in the graph."""

    def __init__(self) -> None:
        self.values: dict[Any, float] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **kwargs or {})
        if type(out) is Tensor and out.numel() == 1 and out.grad_fn:
            self.values[out.grad_fn] = float(out.detach())
        return out


class _WithoutChance(TorchDispatchMode):
    """Draws that pick rows, as mixup's do, stay random, and so fail the proof."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, args, kwargs or {})
        if not call.is_random:
            return func(*args, **call.kwargs)
        if call.name == "native_dropout":
            return func(args[0], 0.0, False)
        if "dropout_p" in call.named():
            return func(**call.named() | {"dropout_p": 0.0})
        name = call.name.removesuffix("_").removesuffix("_like")
        if name in _FIXED_DRAWS:
            out = args[0] if call.name.endswith("_") else func(*args, **call.kwargs)
            return out.fill_(_FIXED_DRAWS[name])
        return func(*args, **call.kwargs)
