"""The Python state that a pass may read or change, so that it can be put back."""

import functools
import io
import logging
import operator
import queue
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import zip_longest
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from snugfit.nn import internals
from snugfit.nn.training.origins import is_frameworks, is_quantised, is_users

COPIED_BYTES = 2**18  # the values of a tensor are noted up to this size
_MOST_ENTERED, _MOST_NOTED = 128, 2**14  # items: a longer list is data, such as a data set
_SUMMED_DEPTH = 4  # of containers within containers
_ATOMS = frozenset([bool, int, float, str, bytes, type(None), torch.dtype, torch.device])
_UNTOUCHED = ModuleType, Optimizer, DataLoader, Dataset, Iterator, logging.Logger, logging.Handler
# An object that holds one of these is shared with other threads, or with the system.
_SHARED = (
    *(type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Event),
    *(threading.Thread, queue.Queue, queue.SimpleQueue, io.IOBase),
)
_GENERATORS = torch.Generator, random.Random, np.random.RandomState, np.random.BitGenerator


class _Global(NamedTuple):
    """Of a Python module, or of a class."""

    owner: Any
    name: str


class Snapshot:
    """Of the global random generators, and of all that can be reached from `roots`.

    That is attributes, containers, closures, generators, small tensors, and the global variables
    that the user's own functions name. The values of `tensors` are noted whatever their size.
    """

    def __init__(
        self, device: torch.device, roots: Iterable[object], tensors: Iterable[Tensor] = ()
    ) -> None:
        self._copies = {each: each.detach().clone() for each in tensors}
        self._contents: list[tuple[Any, list[Any]]] = [(device, _read(device))]
        waiting, seen = list(roots), dict[int, object]()  # which keeps them, and so their ids
        while waiting:
            node = waiting.pop()
            if type(node) not in _ATOMS and id(node) not in seen:
                seen[id(node)] = node
                waiting += self._enter(node)
        self._versions = {each: internals.version(each) for each in self._copies}

    def restore(self, *, only_tensors: bool = False) -> None:
        """With `only_tensors`, their values and the global generators."""
        _write_all(self._contents[: 1 if only_tensors else None])
        for tensor, copy in self._copies.items():
            if tensor.shape != copy.shape:
                tensor.data = copy.clone()
            elif ((tensor != copy) & ((tensor == tensor) | (copy == copy))).any():
                tensor.data.copy_(copy)  # only then, since its memory may be read-only

    @contextmanager
    def reinstated(self) -> Iterator[None]:
        """The block sees the state as it was, and its changes are lost. This works once."""
        now, copies = [(each, _read(each)) for each, _ in self._contents], self._copies
        try:
            _write_all(
                (each, [copies.get(x, x) if type(x) is Tensor else x for x in contents])
                for each, contents in self._contents
            )
            yield
        finally:
            _write_all(now)

    def changes(self) -> list[float]:
        """The numbers in all that has changed since: values, lengths, and the sums of tensors."""
        changed = (x for x, version in self._versions.items() if internals.version(x) != version)
        return [
            x for each in (*self._new_values(), *changed) for x in _numbers(each, _SUMMED_DEPTH)
        ]

    def has_new_tensors(self) -> bool:
        """Of real numbers, which may have needed a gradient."""
        leaves = internals.tree_leaves(list(self._new_values()))
        return any(isinstance(each, Tensor) and each.is_floating_point() for each in leaves)

    def _new_values(self) -> Iterator[object]:
        for node, contents in self._contents[1:]:
            if isinstance(node, (*_GENERATORS, Tensor)) or not _differ(
                now := _read(node), contents
            ):
                continue
            if isinstance(node, dict):
                before = dict(zip(contents, contents[len(contents) // 2 :], strict=False))
                yield from (each for key, each in node.items() if before.get(key) is not each)
            else:
                yield from (each for each, old in zip_longest(now, contents) if each is not old)

    def _enter(self, node: Any) -> Iterable[object]:
        """Note its contents, and return what it refers to."""
        if isinstance(node, dict | list | set | deque | CellType | _Global):
            if (size := len(node) if isinstance(node, Collection) else 1) > _MOST_NOTED:
                return ()
            self._contents.append((node, contents := _read(node)))
            return contents if size <= _MOST_ENTERED * (8 if isinstance(node, dict) else 1) else ()
        if isinstance(node, nn.Module):
            return vars(node), type(node)
        if isinstance(node, Tensor):
            is_plain = type(node) is Tensor and node.layout == torch.strided and not node.is_nested
            if is_plain and not node.requires_grad and node.nbytes <= COPIED_BYTES:
                self._note_values(node)
            hooks = internals.gradient_hooks(node), internals.post_accumulate_hooks(node)
            if is_quantised(node):  # a layer may repack it, or move its scales, at its first call
                self._contents.append((node, _read(node)))
            own = [vars(node)] * is_quantised(node)
            return [*own, *(hook for each in hooks for hook in each.values())]
        if isinstance(node, _GENERATORS):
            self._contents.append((node, _read(node)))
            return ()
        return _referents(node)

    def _note_values(self, tensor: Tensor) -> None:
        if not (
            tensor in self._copies
            or tensor.is_inference()
            or tensor.is_meta
            or 0 in tensor.stride()
        ):
            self._copies[tensor] = tensor.clone()


@contextmanager
def preserved(
    device: torch.device, roots: Iterable[object] = (), tensors: Iterable[Tensor] = ()
) -> Iterator[Snapshot]:
    before = Snapshot(device, roots, tensors)
    try:
        yield before
    finally:
        before.restore()


def autocast_as_now(kind: str) -> Callable[[], torch.autocast]:
    """For work that is put off. It has no cache, which would keep a copy of each weight."""
    now = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    return functools.partial(torch.autocast, kind, *now, cache_enabled=False)


def are_same_changes(ours: list[float], theirs: list[float]) -> bool:
    """Of two results of `Snapshot.changes`, to rounding."""
    return len(ours) == len(theirs) and np.allclose(ours, theirs, 1e-5, 0, equal_nan=True)


def _referents(node: Any) -> Iterable[object]:
    if isinstance(node, tuple):
        return node[:_MOST_ENTERED]
    if isinstance(node, MethodType):
        return node.__self__, node.__func__
    if isinstance(node, functools.partial):
        return node.func, node.args, node.keywords
    if isinstance(node, staticmethod | classmethod):
        return [node.__func__]
    if isinstance(node, np.random.Generator):
        return [node.bit_generator]
    if isinstance(node, type):
        return _class_variables(node)
    if isinstance(node, FunctionType):
        if str(node.__module__).startswith("snugfit."):
            return ()
        names = _global_names(node.__code__) & node.__globals__.keys()
        variables = (_Global(node.__globals__, name) for name in names)
        return *(node.__closure__ or ()), node.__defaults__, *variables
    own = getattr(node, "__dict__", None)
    if type(own) is not dict or isinstance(node, _UNTOUCHED):
        return ()
    is_shared = any(isinstance(each, _SHARED) for each in own.values())
    return () if is_shared or is_frameworks(type(node)) else (own, type(node))


@functools.lru_cache(4096)
def _global_names(code: CodeType) -> frozenset[str]:
    """None of a library's function, whose global variables are its caches."""
    if not is_users(code.co_filename):
        return frozenset()
    inner = (_global_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union(*inner)


@functools.lru_cache(4096)
def _class_variables(kind: type) -> list[_Global]:
    """Of the user's own classes among its bases."""
    found = []
    for base in kind.__mro__:
        file = getattr(sys.modules.get(base.__module__), "__file__", None) or ""
        is_library = not is_users(file) or base.__module__ in sys.builtin_module_names
        if not (is_library or is_frameworks(base)):
            names = (n for n in vars(base) if n in ("__call__", "__init__") or n[:2] != "__")
            found += [_Global(base, name) for name in names]
    return found


def _read(node: Any) -> list[Any]:
    if isinstance(node, dict):
        return [*node, *node.values()]
    if isinstance(node, _Global):
        table = node.owner if isinstance(node.owner, dict) else vars(node.owner)
        return [table[node.name]] if node.name in table else []
    if isinstance(node, list | set | deque):
        return list(node)
    if isinstance(node, CellType):
        with suppress(ValueError):
            return [node.cell_contents]
        return []
    if isinstance(node, Tensor):
        return [node.data]
    if isinstance(node, torch.device):
        state = [random.getstate(), np.random.get_state(), torch.get_rng_state()]
        is_host = node.type in ("cpu", "meta")
        return state if is_host else [*state, torch.get_device_module(node).get_rng_state(node)]
    if isinstance(node, np.random.BitGenerator):
        return [node.state]
    return [node.getstate() if isinstance(node, random.Random) else node.get_state()]


def _write_all(pairs: Iterable[tuple[Any, list[Any]]]) -> None:
    for node, contents in pairs:
        if _differ(_read(node), contents):
            _write(node, contents)


def _differ(now: list[Any], before: list[Any]) -> bool:
    return len(now) != len(before) or any(map(operator.is_not, now, before))


def _numbers(node: Any, depth: int) -> list[float]:
    if isinstance(node, Tensor):
        is_read = type(node) is Tensor and not (node.is_complex() or node.is_meta)
        return [node.numel(), float(node.detach().sum()) if is_read else 0]
    if isinstance(node, int | float | np.number | np.ndarray):
        return [np.size(node), float(np.sum(node))] if np.asarray(node).dtype.kind in "biuf" else []
    if isinstance(node, dict | list | tuple | set | deque) and depth:
        items = node.values() if isinstance(node, dict) else node
        return [len(node), *(x for each in items for x in _numbers(each, depth - 1))]
    return [] if callable(node) else [0]


def _write(node: Any, contents: list[Any]) -> None:
    if isinstance(node, dict):
        node.clear()
        for key, value in zip(contents, contents[len(contents) // 2 :], strict=False):
            node[key] = value
    elif isinstance(node, list | set | deque):
        node.clear()
        (node.update if isinstance(node, set) else node.extend)(contents)
    elif isinstance(node, Tensor):
        node.data = contents[0]
    elif isinstance(node, torch.device):
        random.setstate(contents[0])
        np.random.set_state(contents[1])
        torch.set_rng_state(contents[2])
        if contents[3:]:
            torch.get_device_module(node).set_rng_state(contents[3], node)
    elif not contents:  # a variable that was not yet set
        return
    elif isinstance(node, _Global):
        assign = operator.setitem if isinstance(node.owner, dict) else setattr
        assign(node.owner, node.name, contents[0])
    elif isinstance(node, CellType):
        node.cell_contents = contents[0]
    elif isinstance(node, np.random.BitGenerator):
        node.state = contents[0]
    else:
        (node.setstate if isinstance(node, random.Random) else node.set_state)(contents[0])
