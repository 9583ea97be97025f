"""Finding the line that adds tensors to a list or a dict, by tracing the user's lines."""

import gc
import sys
from collections import deque
from types import FrameType
from typing import Any

import numpy as np
from torch import Tensor

from snugfit.nn.training.origins import is_users
from snugfit.nn.watching.account import Account
from snugfit.nn.watching.places import Place, frames_from, users_place

_CONTAINERS = (list, dict, deque)
_DEPTH = 2
_MOST_HUNTS, _LONGEST_HUNT = 3, 2000
_EXPLAINED = 0.05  # of the growth, by the tensors that a line keeps
_EXPLAINED_BESIDE_A_GRAPH = 0.5  # a joined graph is a leak already, of only a few kB a step


class Hunts:
    """A hunt lasts as long as the run has, since a leak may come once an epoch."""

    def __init__(self, account: Account) -> None:
        self._account = account
        self._hunt: Hunt | None = None
        self._begun = self._next_step = 0
        self._first_growth = 0.0

    def stepped(self) -> bool:
        """Note the keeper in the account once it is found. Returns whether a hunt begins."""
        account = self._account
        if self._hunt:
            share = _EXPLAINED_BESIDE_A_GRAPH if account.joins_graphs else _EXPLAINED
            # After a dip the growth reads 0, which any list would explain.
            account.keeper = self._hunt.keeper(share * max(self._first_growth, account.growth()))
            if account.keeper or account.joins_graphs or account.steps >= self._next_step:
                self.end()
        elif self._is_time():
            self._begun += 1
            self._next_step = account.steps + min(account.steps, _LONGEST_HUNT)
            self._hunt, self._first_growth = Hunt(), account.growth()
            return True
        return False

    def end(self) -> None:
        if self._hunt:
            self._hunt.stop()
        self._hunt = None

    def _is_time(self) -> bool:
        account = self._account
        if account.keeper or self._begun >= (1 if account.joins_graphs else _MOST_HUNTS):
            return False
        if account.steps < self._next_step:
            return False
        self._next_step = account.steps + 1 + account.steps // 8
        return account.growth() > 0


class Hunt:
    """It leaves a debugger's tracing alone, and then cannot tell lines."""

    def __init__(self) -> None:
        self._suspects = [
            each
            for each in gc.get_objects()
            if issubclass(type(each), _CONTAINERS) and _size(each) > 2 and _last_weight(each)
        ]
        self._first_sizes = self._sizes = list(map(_size, self._suspects))
        self._growers: dict[int, Place | None] = {}
        self._place = users_place(sys._getframe())
        if sys.gettrace() is None:
            for frame in frames_from(sys._getframe()):
                frame.f_trace = self._call(frame)
            sys.settrace(self._call)

    def stop(self) -> None:
        if sys.gettrace() == self._call:
            sys.settrace(None)
            for frame in frames_from(sys._getframe()):
                frame.f_trace = None

    def keeper(self, least: float) -> Place | None:
        """Where the container that has gained the most was added to, if it gained `least` bytes."""
        grown = [k for k in self._growers if self._sizes[k] > self._first_sizes[k]]
        gains = {
            k: (self._sizes[k] - self._first_sizes[k]) * _last_weight(self._suspects[k])
            for k in grown
        }
        most = max(gains, key=gains.__getitem__, default=None)
        return self._growers[most] if most is not None and gains[most] >= least else None

    def _call(self, frame: FrameType, *_: Any) -> Any:
        return self._trace if is_users(frame.f_code.co_filename) else None

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        self._look()
        self._place = users_place(frame.f_back if event == "return" else frame)
        return self._trace

    def _look(self) -> None:
        if (sizes := list(map(_size, self._suspects))) != self._sizes:
            pairs = enumerate(zip(self._sizes, sizes, strict=True))
            self._growers |= {k: self._place for k, (before, now) in pairs if now > before}
            self._sizes = sizes


def _base(container: Any) -> Any:
    """Its built-in type, whose methods run none of a subclass's code."""
    return next(kind for kind in (*_CONTAINERS, tuple) if issubclass(type(container), kind))


def _size(container: Any) -> int:
    return _base(container).__len__(container)


def _last(container: Any) -> Any:
    kind = _base(container)
    return next(
        reversed(dict.values(container)) if kind is dict else kind.__reversed__(container), None
    )


def _last_weight(container: Any) -> int:
    try:
        return _weight(_last(container), _DEPTH)
    except RuntimeError:  # another thread has changed it, or a stale view will not show its graph
        return 0


def _weight(item: Any, depth: int) -> int:
    """Of the tensors in it, where one with a graph counts for more than any without."""
    kind = type(item)
    if kind is Tensor:
        return item.numel() * item.element_size() + 2**40 * (item.grad_fn is not None)
    if kind is np.ndarray:
        return item.nbytes
    if not (depth and issubclass(kind, (*_CONTAINERS, tuple))) or _size(item) > 64:
        return 0
    parts = dict.values(item) if _base(item) is dict else _base(item).__iter__(item)
    return sum(_weight(each, depth - 1) for each in parts)
