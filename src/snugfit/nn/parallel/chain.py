"""Where a model can be cut: which blocks only pass one tensor on, and what each stretch needs.

It is read off one fake forward pass, in which each storage carries the set of what it came from.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit.errors import InputError
from snugfit.nn.tracing.lifetimes import Lifetimes, Storage
from snugfit.nn.tracing.operators import OperatorCall, strided
from snugfit.nn.tracing.substitutes import faked, other_generators
from snugfit.nn.training.blocks import wrapped_forward
from snugfit.nn.training.training import Training
from snugfit.nn.training.trees import tensors_in

Origin = str | int  # the name of a weight or a buffer, or a link's number for its input


class Link(NamedTuple):
    """A block that is called once, and returns one tensor like its first argument."""

    name: str
    beside: tuple[Any, ...] | None  # the rest of its output, if that is a tuple


class BlockChain(NamedTuple):
    links: list[Link]
    # What goes into the first link's input, from there into the next one's, ..., into the loss.
    needs: list[frozenset[Origin]]


def find_chain(training: Training, batch: Any) -> BlockChain:
    links = _find_links(training, batch)
    origins: dict[Storage, frozenset[Origin]] = {}
    needs: list[frozenset[Origin]] = []

    def of(tensors: list[Tensor]) -> frozenset[Origin]:
        return frozenset().union(*(origins.get(lifetimes.storage_of(each), ()) for each in tensors))

    def observe(call: OperatorCall, _: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        changed = [*outputs, *call.written()]
        drawn = {len(needs) - 1} if call.is_random else set()  # another stage would draw otherwise
        origins.update(dict.fromkeys(map(lifetimes.storage_of, changed), of(inputs) | drawn))

    def enter(_: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        needs.append(of([args[0]]))
        origins[lifetimes.storage_of(fresh := args[0].clone())] = frozenset([len(needs) - 1])
        return fresh, *args[1:]

    model, lifetimes = training.model, Lifetimes(observe)
    with faked(training, batch) as (_, batch), ExitStack() as stack:
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            origins[lifetimes.storage_of(tensor)] = frozenset([name])
        for link in links:
            stack.enter_context(model.get_submodule(link.name).register_forward_pre_hook(enter))
        before = other_generators()
        with lifetimes:
            loss = training.loss(batch)
        if other_generators() != before:
            raise InputError(
                "The step draws from Python's or NumPy's generator, and each stage of a pipeline "
                "would draw otherwise. Draw in the loader, and put the numbers into the batch."
            )
        return BlockChain(links, [*needs, of([loss])])


def _find_links(training: Training, batch: Any) -> list[Link]:
    links, calls = [], Counter[str]()

    def note(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        calls[name] += 1
        first, beside = (output[0], output[1:]) if type(output) is tuple else (output, None)
        ends = [each for each in (*args[:1], first) if isinstance(each, Tensor)]
        if len(list(strided(ends))) == 2 and first.is_floating_point() and not tensors_in(beside):
            alike = (first.shape, first.dtype) == (args[0].shape, args[0].dtype)
            links.extend([Link(name, beside)] * bool(alike))
        return output

    with faked(training, batch) as (_, batch), ExitStack() as stack, torch.enable_grad():
        for name, block in training.blocks.items():
            stack.enter_context(wrapped_forward(block, partial(note, name)))
        training.loss(batch)
    return [link for link in links if calls[link.name] == 1]
