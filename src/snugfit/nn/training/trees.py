"""Tensors inside containers and plain objects: batches, and the arguments of a block."""

import copy
import dataclasses
import enum
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor


def map_tensors(change: Callable[[Any], Any], tree: Any, leaf: type = Tensor) -> Any:
    """A copy of `tree` that shares no container with it. Modules and functions are not entered."""
    return _mapped(tree, change, leaf, ())


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(lambda tensor: found.append(tensor) or tensor, tree)  # type: ignore[func-returns-value]
    return found


def _mapped(node: Any, change: Callable[[Any], Any], leaf: type, parents: tuple[int, ...]) -> Any:
    if isinstance(node, leaf):
        return change(node)
    if id(node) in parents or callable(node) or isinstance(node, enum.Enum | types.ModuleType):
        return node
    rest = change, leaf, (*parents, id(node))
    if isinstance(node, list | tuple):
        items = [_mapped(item, *rest) for item in node]
        return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)
    if isinstance(node, dict):
        twin = copy.copy(node)
        for key, value in node.items():
            twin[key] = _mapped(value, *rest)
        return twin
    names = list(getattr(node, "__dict__", ()))
    if not names and dataclasses.is_dataclass(node):  # one with slots
        names = [field.name for field in dataclasses.fields(node)]
    twin = copy.copy(node) if names else node
    for name in names:
        object.__setattr__(twin, name, _mapped(getattr(node, name), *rest))
    return twin
