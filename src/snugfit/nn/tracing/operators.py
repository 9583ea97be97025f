"""What one operator costs, in arithmetic, in traffic and in memory that it hides."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry, sdpa_backward_flop_count, sdpa_flop_count

from snugfit.nn import internals

BERNOULLI = torch.ops.aten.bernoulli_.float
_ORDERING = ("gt", "ge", "lt", "le")
_INDEXING = {
    "embedding",
    "nll_loss_forward",
    "nll_loss2d_forward",
    "gather",
    "index",
    "index_select",
}
_INDEXING |= {f"index_{name}{end}" for name in ("put", "add", "copy", "fill") for end in ("", "_")}
_INDEXING |= {f"scatter{name}{end}" for name in ("", "_add", "_reduce") for end in ("", "_")}
_RANKING = ("topk", "sort", "kthvalue", "median", "nanmedian")
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution")
_LEAST_FLOPS_PER_BYTE = 64  # of a result that is cheaper to keep than to compute again
# With the pointwise operators and views, these make a module that treats each token by itself.
_TOKEN_WISE = {"mm", "addmm", "native_layer_norm", "_fused_rms_norm", "mean", "_to_copy"}
_TOKEN_WISE |= {"_unsafe_view", "empty_like", "bernoulli_", "native_dropout"}
_UNPACKED_BYTES = 24  # for each quantised byte, in the kernels that bitsandbytes has for a CPU
_FLOPS_PER_DRAW = 300  # a CPU draws random numbers on one thread
# These first copy an input that is not laid out as they want it.
_COPY_IF_STRIDED = ("softmax", "layer_norm", "group_norm", "embedding_dense", "nll_loss")


class OperatorCall(NamedTuple):
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.operator.overloadpacket.__name__)

    def named(self) -> dict[str, Any]:
        names = (each.name for each in internals.schema(self.operator).arguments)
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    @property
    def is_random(self) -> bool:
        if torch.Tag.nondeterministic_seeded not in self.operator.tags:
            return False
        return bool(self.named().get("dropout_p", "scaled_dot_product" not in self.name))

    @property
    def ranks_rows(self) -> bool:
        """Whether it orders real numbers along the first axis, as hard-example mining does."""
        if self.name not in _RANKING or not self.args[0].is_floating_point():
            return False
        return self.named().get("dim", -1 if self.name in _RANKING[:3] else 0) in (
            0,
            -self.args[0].ndim,
        )

    @property
    def is_token_wise(self) -> bool:
        is_pointwise = torch.Tag.pointwise in self.operator.tags
        return is_pointwise or self.operator.is_view or self.name in _TOKEN_WISE

    @property
    def draws_a_mask(self) -> bool:
        """On a CPU, where that takes longer than all else in dropout."""
        is_usual = self.operator is BERNOULLI and not any(self.kwargs.values())
        return is_usual and self.args[0].is_cpu and torch.is_grad_enabled()

    def is_product(self, out: Any) -> bool:
        """Whether selective checkpointing keeps its result."""
        if not may_be_a_product(self.operator) or self.is_random:
            return False
        least = _LEAST_FLOPS_PER_BYTE * sum(map(size_of, strided([out])))
        return torch.is_grad_enabled() and self.flops(out) >= least

    @property
    def compares(self) -> bool:
        return self.name in _ORDERING

    @property
    def reads_a_number(self) -> bool:
        return self.name in ("_local_scalar_dense", "item", "is_nonzero")

    def sparse_gradient_bytes(self) -> float:
        """Read from the lookup, since a fake one's gradient is dense."""
        if self.name not in ("embedding", "_embedding_bag") or not self.named().get("sparse"):
            return 0.0
        table, indices = self.args[:2]
        return number(indices.numel()) * table.shape[1] * table.element_size()

    def written(self) -> list[Tensor]:
        """The arguments that it changes."""
        schema = internals.schema(self.operator)
        if "batch_norm" in self.name and "backward" not in self.name:  # its schema does not say
            named = self.named()
            statistics = [named.get("running_mean"), named.get("running_var")]
            return (
                list(strided(statistics))
                if named.get("training", "with_update" in self.name)
                else []
            )
        if not schema.is_mutable:
            return []
        names = [
            each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write
        ]
        return list(strided(list(map(self.named().get, names))))

    def check_indices(self) -> None:
        """A few rows may point at others, and on a GPU an index out of range ends the process."""
        if self.name not in _INDEXING:
            return
        (table, *_), named = self.args, self.named()
        if self.name.startswith("nll_loss"):
            target = named["target"]
            checks = [(target.where(target != named["ignore_index"], 0), min(1, table.ndim - 1))]
        elif "dim" in named or self.name == "embedding":
            checks = [(named.get("index", named.get("indices")), named.get("dim", 0))]
        else:  # a mask takes as many axes as it has
            is_mask = [x is not None and x.dtype == torch.bool for x in named["indices"]]
            widths = (
                x.ndim if mask else 1 for x, mask in zip(named["indices"], is_mask, strict=True)
            )
            checks = list(
                zip(named["indices"], itertools.accumulate(widths, initial=0), strict=False)
            )
        for index, axis in checks:
            is_checked = index is not None and index.dtype != torch.bool and table.ndim
            if is_checked and (index >= table.shape[axis]).any():
                raise IndexError(f"{self.name} got an index past the size of {table.shape[axis]}")

    def flops(self, out: Any) -> float:
        if "flash_attention_for_cpu" in self.name:
            count = sdpa_backward_flop_count if "backward" in self.name else sdpa_flop_count
            # As if every query head had keys of its own.
            *queries, keys, _ = (each.shape for each in self.args[: 3 + ("backward" in self.name)])
            return number(count(*queries, *[(*queries[0][:2], *keys[2:])] * 2))
        if formula := flop_registry.get(self.operator.overloadpacket):
            return number(formula(*self.args, **self.kwargs, out_val=out))
        return _FLOPS_PER_DRAW * number(next(strided([out])).numel()) if self.is_random else 0.0

    def eps(self, output: Tensor) -> float:
        """Of a product. A GPU may round float32 to TF32, which has float16's digits."""
        rounds = "convolution" in self.name or "rnn" in self.name or internals.allows_tf32()
        is_tf32 = rounds and output.is_cuda and output.dtype == torch.float32
        return torch.finfo(torch.float16 if is_tf32 else output.dtype).eps

    def scratch(self, inputs: list[Tensor], outputs: list[Tensor]) -> float:
        if self.operator.namespace == "bitsandbytes":
            packed = (each.numel() for each in inputs if each.element_size() == 1)
            return _UNPACKED_BYTES * number(max(packed, default=0)) * inputs[0].is_cpu
        if "convolution" in self.name:  # oneDNN works on copies in its own layout
            return sum(map(size_of, inputs + outputs)) - (size_of(outputs[0]) if outputs[1:] else 0)
        if any(part in self.name for part in _COPY_IF_STRIDED):
            return sum(
                size_of(each) for each in inputs if 0 in each.stride() or each.stride()[-1:] > (1,)
            )
        return 0.0


@functools.cache
def may_be_a_product(operator: Any) -> bool:
    name = operator.overloadpacket.__name__
    is_product = name in _PRODUCTS or name.startswith("_scaled_dot_product")
    return is_product and not internals.schema(operator).is_mutable


def strided(values: Any) -> Iterator[Tensor]:
    """The ordinary tensors among an operator's arguments or results."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from strided(value)
        elif isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta:
            yield value


def size_of(tensor: Tensor) -> float:
    return number(tensor.numel()) * tensor.element_size()


def number(size: Any) -> float:
    """A size, or the most that it can be if it depends on the data."""
    if not isinstance(size, torch.SymInt):
        return float(size)
    most = size.node.shape_env.bound_sympy(size.node.expr).upper
    if not most.is_Integer:
        raise NotImplementedError("a tensor's size depends on the data, without a bound")
    return float(most)
