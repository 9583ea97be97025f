"""Taking chance out of a pass, so that parts of a batch compute what they do within the whole."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from snugfit.nn.internals import TorchDispatchMode
from snugfit.nn.tracing.operators import OperatorCall

_VALUES = {"bernoulli": 1.0, "rand": 0.5, "uniform": 0.5, "randn": 0.5, "normal": 0.5}
_DROPOUT_PLACES = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}


@contextmanager
def fixed_draws(counts: Counter[str]) -> Iterator[None]:
    """Draws that pick rows, as mixup's do, stay random, and so fail a comparison.

    `counts` gets the number of "values" that would have been drawn.
    """
    with _WithoutAttentionDropout(), _WithoutDraws(counts):
        yield


class _WithoutAttentionDropout(TorchFunctionMode):
    """A fused kernel draws again in its backward pass, so autograd must not see the rate."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if place := _DROPOUT_PLACES.get(func):
            args = args[:place] + (0.0,) * bool(args[place:]) + args[place + 1 :]
            kwargs = kwargs | dict.fromkeys(kwargs.keys() & {"dropout_p"}, 0.0)
        return func(*args, **kwargs)


class _WithoutDraws(TorchDispatchMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = OperatorCall(func, args, kwargs or {})
        name = call.name.removesuffix("_").removesuffix("_like")
        if call.name == "native_dropout":
            return func(args[0], 0.0, False)
        if name in _VALUES:
            out = args[0] if call.name.endswith("_") else func(*args, **call.kwargs)
            self._counts["values"] += out.numel()
            return out.fill_(_VALUES[name])
        return func(*args, **call.kwargs)
