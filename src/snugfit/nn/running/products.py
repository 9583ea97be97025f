"""A block's matrix products and dropout masks, kept from its first run for its second."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from snugfit.nn import internals
from snugfit.nn.running.saved_tensors import Pack
from snugfit.nn.tracing.operators import BERNOULLI, OperatorCall, may_be_a_product, strided


class Products(internals.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._results: dict[int, Any] = {}  # by the number of their operator, among its like
        self._generators: dict[int, Tensor] = {}  # the state after each mask
        self._count = self._needed = 0
        self._is_second = False

    @contextmanager
    def noted(self, pack: Pack) -> Iterator[None]:
        with self:
            yield
        self._results = {
            number: internals.tree_map_only(Tensor, pack, result)
            for number, result in self._results.items()
            if number <= self._needed
        }

    def need_all_so_far(self) -> None:
        """The second run stops at the last tensor that is saved."""
        self._needed = self._count

    @contextmanager
    def reused(self) -> Iterator[None]:
        self._count, self._is_second = 0, True
        with self:
            yield
        self._results.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is BERNOULLI and OperatorCall(func, args, kwargs or {}).draws_a_mask:
            return self._mask(*args)
        if not self._is_second and (written := OperatorCall(func, args, kwargs or {}).written()):
            keys = set(map(internals.storage_key, written))  # not every alias shares a version
            self._results = {
                number: result
                for number, result in self._results.items()
                if keys.isdisjoint(map(internals.storage_key, strided([result])))
            }
        if not may_be_a_product(func):
            return func(*args, **kwargs or {})
        self._count += 1
        if self._is_second and (packed := self._results.pop(self._count, None)):
            return internals.tree_map(lambda x: x().detach() if callable(x) else x, packed)
        result = func(*args, **kwargs or {})
        if not self._is_second and OperatorCall(func, args, kwargs or {}).is_product(result):
            self._results[self._count] = result
        return result

    def _mask(self, empty: Tensor, *probability: float) -> Tensor:
        self._count += 1
        if self._is_second and (packed := self._results.pop(self._count, None)):
            torch.set_rng_state(self._generators[self._count])
            return empty.copy_(packed().view(torch.uint8))
        BERNOULLI(empty, *probability)
        if not self._is_second:
            self._results[self._count] = empty.bool()
            self._generators[self._count] = torch.get_rng_state()
        return empty
