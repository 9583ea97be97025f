"""The blocks of a model, found from its module tree, and a way to wrap a module's forward."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

from torch import nn

_ENOUGH_BLOCKS = 8


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The members of its outermost stacks, and the composite modules beside them.

    Where those are few and are only stacks themselves, as a ResNet's stages are, it looks inside.
    """
    blocks = list(_outermost(model))
    if len(blocks) < _ENOUGH_BLOCKS:
        blocks = [inner for block in blocks for inner in _only_stack_in(block) or [block]]
    return {name: module for name, module in model.named_modules() if module in set(blocks)}


@contextmanager
def wrapped_forward(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls go to `wrapper(forward, *args, **kwargs)`, inside the module's hooks."""
    own = vars(module).get("forward")
    vars(module)["forward"] = update_wrapper(_Wrapper(wrapper, module.forward), module.forward)
    try:
        yield
    finally:
        vars(module).pop("forward", None)
        vars(module).update({"forward": own} if own else {})


class _Wrapper(partial[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module is a plain one."""
        return partial, self.args[-1:]


def _members(module: nn.Module) -> list[nn.Module]:
    """Those with weights, if the module is a stack of several."""
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        return []
    members = [child for child in module.children() if _count_weights(child)]
    return members if len(members) > 1 or isinstance(module, nn.ModuleList) else []


def _outermost(module: nn.Module) -> Iterator[nn.Module]:
    members = _members(module)
    for child in members or module.children():
        only_holds = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if only_holds or (not members and any(map(_members, child.modules()))):
            yield from _outermost(child)
        elif members or (_count_weights(child) and any(child.children())):
            yield child


def _only_stack_in(block: nn.Module) -> list[nn.Module]:
    for module in block.modules():
        members = _members(module)
        alike = len(set(map(type, members))) == 1 and any(members[0].children())
        if alike and _count_weights(module) == _count_weights(block):
            return members
    return []


def _count_weights(module: nn.Module) -> int:
    return sum(1 for _ in module.parameters())
