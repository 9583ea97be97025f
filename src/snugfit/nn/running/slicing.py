"""Running one operator a slice at a time, so that little of its operands is resident at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from snugfit.nn import internals
from snugfit.nn.devices.tier import SLICE_BYTES
from snugfit.nn.tracing.operators import OperatorCall, strided

_LEAST_ROWS = 64  # of a product, which reads its other operand for each slice
_ALONG_A_DIM = {"_softmax", "_log_softmax", "argmax", "argmin", "max", "min", "amax", "amin"}
_ALONG_A_DIM |= {"sum", "mean", "topk", "gather", "cumsum", "logsumexp", "linalg_vector_norm"}
# With the arguments that have the result's rows.
_BY_ROWS = {
    "mm": ["self"],
    "addmm": ["mat1", "self"],
    "bmm": ["self", "mat2"],
    "convolution": ["input"],
    "embedding": ["indices"],
    "native_batch_norm": ["input"],
    "avg_pool2d": ["self"],
    "upsample_bilinear2d": ["self"],
    "upsample_nearest2d": ["self"],
    "max_pool2d_with_indices": ["self"],
    "_scaled_dot_product_flash_attention_for_cpu": ["query", "key", "value", "attn_mask"],
}
_NO_REDUCTION, _MEAN, _SUM = range(3)

Release = Callable[[Tensor], None]


def can_slice(call: OperatorCall, results: list[Tensor]) -> bool:
    return call.name in ("cat", "nll_loss_forward") or bool(_axes(call, results[0]))


def fill(call: OperatorCall, results: list[Tensor], release: Release) -> None:
    """Write its results to `results`. Each slice of these and of its inputs is then released."""
    if call.name == "cat":
        _concatenate(call, results[0], release)
    elif call.name == "nll_loss_forward":
        _negative_log_likelihood(call, results[0], results[1], release)
    else:  # in evaluation, batch norm's other results are empty
        _fill(call, results[: 1 if call.name == "native_batch_norm" else None], release)


def _fill(call: OperatorCall, results: list[Tensor], release: Release) -> None:
    named, axes = call.named(), _axes(call, results[0])
    size = sum(each.nbytes for each in [*results, *(named[name] for name in axes if name)])
    rows = results[0].shape[axes[""]] if axes else 1
    step = max(
        SLICE_BYTES * rows // max(size, 1), _LEAST_ROWS if call.name in ("mm", "addmm") else 1
    )
    if step >= rows:
        found = call.operator(*call.args, **call.kwargs)
        for whole, part in zip(results, strided([found]), strict=False):
            whole.copy_(part)
        for each in strided([results, call.args]):
            release(each)
        return
    for start in range(0, rows, step):
        span = start, min(step, rows - start)
        own = {name: named[name].narrow(axis, *span) for name, axis in axes.items() if name}
        parts = [each.narrow(axes[""], *span) for each in results]
        _fill(_with(call, own), parts, release)


def _axes(call: OperatorCall, result: Tensor) -> dict[str, int]:
    """The axis along which each argument can be sliced, and under "" the result's. Or nothing."""
    tensors = {name: x for name, x in call.named().items() if isinstance(x, Tensor)}
    axis = next((k for k, size in enumerate(result.shape) if size > 1), None)
    if axis is None or not tensors or call.named().get("training") or call.is_random:
        return {}
    if torch.Tag.pointwise in call.operator.tags or call.name in ("clone", "_to_copy"):
        axes = {name: axis - result.ndim + each.ndim for name, each in tensors.items()}
    elif call.name in _ALONG_A_DIM:
        dims = internals.tree_leaves([call.named().get("dim", -(call.name == "topk") or None)])
        if not dims or any(each is None or each % tensors["self"].ndim <= axis for each in dims):
            return {}
        axes = dict.fromkeys(tensors, axis)
    elif call.name == "native_layer_norm":
        axes = {"input": axis} if axis < result.ndim - len(call.named()["normalized_shape"]) else {}
    elif call.name in _BY_ROWS and not axis:
        first, *others = _BY_ROWS[call.name]
        axes = {x: 0 for x in others if x in tensors and tensors[x].ndim == tensors[first].ndim}
        axes[first] = 0
    else:
        return {}
    axes = {name: k for name, k in axes.items() if k >= 0 and tensors[name].shape[k] > 1}
    is_aligned = all(tensors[name].shape[k] == result.shape[axis] for name, k in axes.items())
    return axes | {"": axis} if axes and is_aligned else {}


def _with(call: OperatorCall, changed: dict[str, Any]) -> OperatorCall:
    named = call.named() | changed
    args = tuple(named.values())[: len(call.args)]
    return OperatorCall(call.operator, args, {name: named[name] for name in call.kwargs})


def _concatenate(call: OperatorCall, result: Tensor, release: Release) -> None:
    axis, start = call.named().get("dim", 0), 0
    for each in (each for each in call.args[0] if each.numel()):
        place = result.narrow(axis, start, each.shape[axis])
        _fill(OperatorCall(torch.ops.aten.clone.default, (each,), {}), [place], release)
        start += each.shape[axis]


def _negative_log_likelihood(
    call: OperatorCall, loss: Tensor, total: Tensor, release: Release
) -> None:
    named, found = call.named(), []
    scores, reduction = torch.atleast_2d(named["self"]), named["reduction"]
    step = max(1, SLICE_BYTES * len(scores) // scores.nbytes)
    for rows, target in zip(scores.split(step), named["target"].view(-1).split(step), strict=True):
        own = {"self": rows, "target": target, "reduction": _SUM if reduction else _NO_REDUCTION}
        found.append(call.operator(*_with(call, own).args))
        release(rows)
    losses, totals = zip(*found, strict=True)
    total.copy_(torch.stack(totals).sum())
    summed = torch.stack(losses).sum() if reduction else torch.cat(losses).view(loss.shape)
    loss.copy_(summed / total if reduction == _MEAN else summed)
