"""A linear layer and the cross entropy, a chunk of rows at a time.

Each chunk's gradients are taken at once, so nothing is computed twice.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK_BYTES = 16 * 2**20
_LEAST_ROWS = 256  # fewer would spend the time on reading the layer's weights


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class ClassTargets(NamedTuple):
    classes: Tensor
    class_weights: Tensor | None
    ignored: int
    smoothing: float


def chunked_cross_entropy(
    hidden: Tensor, layer: Layer, targets: ClassTargets
) -> tuple[Tensor, Tensor]:
    """The sum of the losses, and the count that their mean divides by."""
    counted = targets.classes != targets.ignored
    classes = torch.where(counted, targets.classes, 0)
    row_weights = counted.to(torch.promote_types(hidden.dtype, torch.float32))
    own = (
        row_weights
        if targets.class_weights is None
        else row_weights * targets.class_weights[classes]
    )
    spread = None
    if targets.smoothing:
        spread = own.new_full((len(layer.weight),), targets.smoothing / len(layer.weight))
        spread *= 1 if targets.class_weights is None else targets.class_weights
    labels = _SoftLabels(
        classes[:, None], (1 - targets.smoothing) * own[:, None], row_weights, spread
    )
    total = _Chunked.apply(hidden, *layer, labels)
    return total, own.sum()


class _SoftLabels(NamedTuple):
    """Row i wants the distribution q = own[i] at classes[i], plus counted[i] × spread."""

    classes: Tensor
    own: Tensor
    counted: Tensor
    spread: Tensor | None

    def loss(self, rows: slice, log_p: Tensor) -> Tensor:
        """-Σ q log p."""
        loss = -(self.own[rows] * log_p.gather(1, self.classes[rows])).sum()
        return loss if self.spread is None else loss - self.counted[rows] @ (log_p @ self.spread)

    def loss_and_slopes(self, rows: slice, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The slopes are p Σ q - q."""
        classes, own, counted = self.classes[rows], self.own[rows], self.counted[rows]
        loss = self.loss(rows, log_p := logits.log_softmax(1, dtype=own.dtype))
        mass = own if self.spread is None else own + counted[:, None] * self.spread.sum()
        slopes = log_p.exp_().mul_(mass).scatter_add_(1, classes, -own)
        return loss, slopes if self.spread is None else slopes.addr_(counted, self.spread, alpha=-1)


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: _SoftLabels,
    ) -> Tensor:
        kind, exact = hidden.device.type, labels.own.dtype
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
        context.inputs, context.labels, context.dtype = (hidden, weight, bias), labels, dtype
        of_hidden, of_weight, of_bias = context.gradients = [
            torch.zeros_like(each, dtype=exact) if each is not None and wanted else None
            for each, wanted in zip((hidden, weight, bias), context.needs_input_grad, strict=False)
        ]
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        total, step = labels.own.new_zeros(()), max(_LEAST_ROWS, _CHUNK_BYTES // (4 * len(weight)))
        with torch.autocast(kind, enabled=False):
            for start in range(0, len(hidden), step):
                rows = slice(start, start + step)
                inputs = hidden[rows].to(dtype)
                loss, slopes = labels.loss_and_slopes(rows, F.linear(inputs, weight, bias))
                total += loss
                if of_bias is not None:
                    of_bias += slopes.sum(0)
                slopes = slopes.to(dtype)
                if of_hidden is not None:
                    of_hidden[rows] = slopes @ weight
                if of_weight is not None and dtype == exact:
                    of_weight.addmm_(slopes.T, inputs)
                elif of_weight is not None:
                    of_weight += slopes.T @ inputs
                del slopes
        return total

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        if context.gradients is None or torch.is_grad_enabled():  # a second pass, or a second order
            return *_by_autograd(context, scale), None
        gradients, context.gradients = context.gradients, None
        scale = scale.nan_to_num(torch.nan, 0, 0)  # a mean of no rows has zero gradients
        return *(each if each is None else each.mul_(scale) for each in gradients), None


def _by_autograd(context: Any, scale: Tensor) -> list[Tensor | None]:
    """With the whole logits."""
    inputs, labels, is_higher = context.inputs, context.labels, torch.is_grad_enabled()
    wanted = [
        x for x, is_wanted in zip(inputs, context.needs_input_grad, strict=False) if is_wanted
    ]
    with torch.enable_grad():
        # Views, so that a tied weight gets only this layer's part.
        own = {each: each.view_as(each) for each in wanted}
        cast: Any = [x if x is None else own.get(x, x).to(context.dtype) for x in inputs]
        total = labels.loss(slice(None), F.linear(*cast).log_softmax(1, dtype=labels.own.dtype))
    found = torch.autograd.grad(total, list(own.values()), scale, create_graph=is_higher)
    return list(map(dict(zip(own, found, strict=True)).get, inputs))
