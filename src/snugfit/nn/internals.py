"""Every use of PyTorch's private API. A new release of PyTorch should break only this file."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.optim import Optimizer
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode_stack,
    _pop_mode,
    _push_mode,
)
from torch.utils._python_dispatch import _get_current_dispatch_mode as current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = [
    "TorchDispatchMode",
    "active_fake_mode",
    "current_dispatch_mode",
    "is_functorch_wrapped_tensor",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "unset_fake_temporarily",
]

# Tensors

ITEM = torch.ops.aten._local_scalar_dense.default  # the operator behind `Tensor.item`


def fake_mode() -> FakeTensorMode:
    """In which a size or a number that depends on the data is a symbol."""
    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())


def version(tensor: Tensor) -> int:
    """It rises with each change in place, but for those through `.data`."""
    return tensor._version


def storage_key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def local_shard(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def set_data(weight: Tensor, data: Tensor) -> None:
    """`weight.data = data`, also between devices whose tensors are of different types."""
    if torch._has_compatible_shallow_copy_type(weight, data):
        weight.data = data
        return
    new, hooks = nn.Parameter(data, weight.requires_grad), weight._backward_hooks
    vars(new).update(vars(weight))
    torch.utils.swap_tensors(weight, new)
    if hooks:
        weight._backward_hooks = hooks  # setting them attaches them to the new tensor


def without_data(kind: type, shape: tuple[int, ...], **options: Any) -> Any:
    """An instance of a subclass of `Tensor` that has no storage."""
    return Tensor._make_wrapper_subclass(kind, shape, **options)


def as_plain_tensors() -> AbstractContextManager[None]:
    """In this block, the `__torch_function__` of a subclass is not called."""
    return torch._C.DisableTorchFunctionSubclass()


def schema(operator: Any) -> Any:
    return operator._schema


@cache
def is_composite(operator: Any) -> bool:
    """Whether it is only other operators, which its `decompose` calls."""
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return operator.namespace == "aten" and has("CompositeImplicitAutograd") and not has("CPU")


def decomposed(mode: TorchDispatchMode, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """From within the mode, which then sees the parts."""
    _push_mode(mode)
    try:
        return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    finally:
        _pop_mode()


def allows_tf32() -> bool:
    """In products of matrices. The public getters fail once both of its two APIs have been used."""
    if hasattr(torch._C, "_get_fp32_precision_getter"):
        return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"
    return torch.backends.cuda.matmul.allow_tf32


def empty_pinned_cache() -> None:
    if torch.cuda.is_initialized():
        torch._C._host_emptyCache()


# Nodes of autograd's graph


def saved_by(node: Any, name: str) -> Any:
    return getattr(node, f"_saved_{name}", None)


def input_shape(node: Any) -> list[int]:
    source, place = next(each for each in node.next_functions if each[0])
    return source._input_metadata[place].shape


def custom_function(node: Any) -> type | None:
    """The subclass of `torch.autograd.Function` that made it, if one did."""
    return getattr(node, "_forward_cls", None)


def node_number(node: Any = None) -> int:
    """Nodes are numbered as they are made. Without a node, the number of the next."""
    return node._sequence_nr() if node else torch._C._autograd._get_sequence_nr()


def push_for_this_node(mode: TorchDispatchMode) -> None:
    """From a hook before a node. Autograd puts the thread's modes back when it has run that."""
    if mode not in _get_current_dispatch_mode_stack():
        _push_mode(mode)


def after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_node() -> Any:
    """None outside a backward pass."""
    return torch._C._current_autograd_node()


# Modules, hooks and optimizers


def call_of(module: nn.Module) -> Callable[..., Any]:
    """What calling it runs: its hooks and its forward, or what `set_call` gave it."""
    return module._compiled_call_impl or module._call_impl


def set_call(module: nn.Module, call: Callable[..., Any]) -> None:
    """As `Module.compile` does. A copy or a pickle of the module is without it."""
    vars(module)["_compiled_call_impl"] = call
    if call == module._call_impl:
        del vars(module)["_compiled_call_impl"]


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own table, which takes any tensor."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def forward_hooks(module: nn.Module) -> list[dict[int, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks]


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def gradient_hooks(weight: Tensor) -> dict[int, Any]:
    return weight._backward_hooks or {}


def post_accumulate_hooks(weight: Tensor) -> dict[int, Any]:
    hooks = weight._post_accumulate_grad_hooks
    return {} if hooks is None else hooks


def step_pre_hooks(optimizer: Optimizer) -> list[Any]:
    return list(optimizer._optimizer_step_pre_hooks.values())


# FSDP2 has no getters for what `fully_shard` was given.


def fsdp_groups(module: Any) -> Iterator[Any]:
    """Each has an `mp_policy`, an `offload_policy` and a `device`."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    return filter(None, [state._fsdp_param_group] if groups is None else groups)


def fsdp_policy(module: Any) -> Any:
    return module._get_fsdp_state()._mp_policy


def fsdp_reshards(module: Any) -> bool:
    return all(each._reshard_after_forward for each in fsdp_groups(module))


def start_fsdp(model: Any) -> None:
    """What its first forward pass would do."""
    model._get_fsdp_state()._lazy_init()
