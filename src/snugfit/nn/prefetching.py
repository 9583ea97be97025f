"""Loading the next batch while the model works on this one."""

import itertools
import os
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from snugfit.errors import InputError
from snugfit.nn.internals import TorchDispatchMode
from snugfit.nn.training.trees import map_tensors, tensors_in

Batch = TypeVar("Batch")

_END = object()
_epochs = itertools.count()  # the global generator may not move between two


def prefetch(loader: Iterable[Batch], device: str | torch.device = "cpu") -> "Prefetcher[Batch]":
    """Load each batch in a thread, while the model works on the one before.

    From its second batch on, the loader draws PyTorch's random numbers from a generator of its
    own, so that it cannot disturb dropout. A loader that calls `torch.manual_seed`, or refills one
    buffer for every batch, needs a `DataLoader`'s workers instead.

    Parameters
    ----------
    loader : iterable
        It yields batches, which are tensors in any tuples, lists, dicts or dataclasses.
    device : str or torch.device, default "cpu"
        Where to put their tensors. For "cuda" they go through pinned memory, on another stream.

    Returns
    -------
    iterable
        The loader's batches in its order. It has the loader's length, and can be iterated again if
        the loader can. If you stop early, the batch that was loaded ahead is dropped.

    Raises
    ------
    InputError
        If `device` is "cuda" and PyTorch finds no GPU.

    Examples
    --------
    >>> import torch, snugfit.nn
    >>> loader = torch.utils.data.DataLoader(range(5), batch_size=2)
    >>> list(snugfit.nn.prefetch(loader))
    [tensor([0, 1]), tensor([2, 3]), tensor([4])]
    """
    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise InputError(f'The device is "{device}", but PyTorch finds no GPU. Use "cpu".')
    return Prefetcher(loader, torch.device(device))


class Prefetcher(Generic[Batch]):
    """The iterable that `prefetch` returns. A plan leaves room for the batch ahead."""

    def __init__(self, loader: Iterable[Batch], device: torch.device) -> None:
        self._loader, self._device = loader, device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Batch]:
        batches = iter(self._loader)
        stream, has_gradients = self._stream, torch.is_grad_enabled()
        # A sampler seeds itself with the first batch, so that is loaded here, in the plain order.
        batch, own_generator = self._load(batches, stream), _OwnGenerator()

        def load() -> Any:
            with own_generator, torch.set_grad_enabled(has_gradients):
                return self._load(batches, stream)

        with ThreadPoolExecutor(1, "snugfit-prefetch") as thread:
            while batch is not _END:
                coming = thread.submit(load)
                for tensor in tensors_in(batch) if stream else ():
                    # Or the allocator would give its memory to the next copy too early.
                    tensor.record_stream(torch.cuda.current_stream(self._device))
                yield batch
                batch = coming.result()

    def _load(self, batches: Iterator[Batch], stream: Any) -> Any:
        if (batch := next(batches, _END)) is _END:
            return batch
        if stream is None:
            return map_tensors(lambda each: each.to(self._device), batch)
        with torch.cuda.stream(stream):
            batch = map_tensors(self._sent, batch)
        stream.synchronize()
        return batch

    def _sent(self, tensor: Tensor) -> Tensor:
        """PyTorch's pool of pinned buffers reuses one only after its copy has ended."""
        may_pin = tensor.device.type == "cpu" and tensor.layout == torch.strided
        return (tensor.pin_memory() if may_pin else tensor).to(self._device, non_blocking=True)


class _OwnGenerator(TorchDispatchMode):
    """A loader that drew from the global generator during a step would change its dropout masks.

    A checkpointed block would then be computed again with other masks than it had.
    """

    def __init__(self) -> None:
        super().__init__()
        seed = zlib.crc32(torch.get_rng_state().numpy().data, next(_epochs))
        self._generator, self._process = torch.Generator().manual_seed(seed), os.getpid()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_random = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        # A worker that is forked from this thread has a generator of its own already.
        if is_random and kwargs.get("generator") is None and os.getpid() == self._process:
            places = [kwargs.get("device") or "cpu", *(each.device for each in tensors_in(args))]
            if all(torch.device(place).type == "cpu" for place in places):
                with suppress(RuntimeError):  # it has no form that takes a generator
                    return func.overloadpacket(*args, **kwargs | {"generator": self._generator})
        return func(*args, **kwargs)
