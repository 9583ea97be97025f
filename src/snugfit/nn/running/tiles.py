"""A module's call, a tile of rows at a time: without a graph at first, and then again with one."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit.nn import internals
from snugfit.nn.running.accumulation import CallCounter, NewCallsError, UnevenError
from snugfit.nn.running.execution import Execution, SharedError
from snugfit.nn.running.replay import Fingerprint, Replay, match
from snugfit.nn.running.saved_tensors import first_of, saving_by
from snugfit.nn.training.graph import custom_nodes, leaves_of
from snugfit.nn.training.snapshot import are_same_changes
from snugfit.nn.training.trees import map_tensors, tensors_in


class TilingError(SharedError):
    """The tiles of a call do not give its result. The message says why."""


class TileLayout(NamedTuple):
    """What a trial has seen. In a step, a size may equal the number of rows by chance."""

    sliced: set[tuple[int, torch.dtype]]  # the axes and the type of each argument that had rows
    whole: set[tuple[int, torch.dtype]]  # and of each that had none
    calls: Counter[str]  # the most of each function, in a tile
    is_proven: bool


def by_tokens(
    execution: Execution,
    layout: TileLayout,
    parts: int,
    name: str,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """For a module that maps each vector along the last axis by itself."""
    if len(tensors_in((args, kwargs))) != 1 or not (args and isinstance(args[0], Tensor)):
        return forward(*args, **kwargs)
    leading = args[0].shape[:-1]

    def on_rows(rows: Tensor) -> Tensor:
        tile = rows.view(*[1] * (len(leading) - 1), *rows.shape)
        return forward(tile, *args[1:], **kwargs).flatten(0, -2)

    result = by_rows(execution, layout, parts, name, on_rows, args[0].flatten(0, -2))
    return result.unflatten(0, leading)


def by_rows(
    execution: Execution,
    layout: TileLayout,
    parts: int,
    name: str,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    inputs = list(dict.fromkeys(tensors_in((args, kwargs))))
    if not (inputs and inputs[0].ndim) or len(inputs[0]) < 2:
        return forward(*args, **kwargs)
    tiles = _Tiles(execution, layout, parts, name, forward, (args, kwargs), inputs)
    weights = [each for each in tiles.module.parameters() if each.requires_grad]
    marker = _Saving.apply(len(inputs), *inputs, *weights)
    outputs = iter(_Tiled.apply(tiles, marker, *inputs, *weights))
    output = map_tensors(lambda _: next(outputs), tiles.outline, _Slot)
    if tiles.returned is None:
        return output
    (returned := [*args, *kwargs.values()][tiles.returned]).update(output)
    return returned


class _Slot(NamedTuple):
    """In place of a tensor."""

    number: int = 0


class _Saving(torch.autograd.Function):
    """It saves the inputs before the tiles run, so a checkpointed block can stop there."""

    @staticmethod
    def forward(context: Any, count: int, *tensors: Tensor) -> Tensor:
        context.save_for_backward(*tensors[:count])
        context.set_materialize_grads(False)
        return torch.empty(0, device=tensors[0].device)

    @staticmethod
    def backward(context: Any, _: None) -> tuple[None, ...]:
        return (None,) * len(context.needs_input_grad)


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tiles: "_Tiles", marker: Tensor, *tensors: Tensor) -> Any:
        context.tiles, context.saving = tiles, marker.grad_fn
        context.weights = tensors[len(tiles.has_rows) :]
        context.set_materialize_grads(False)
        outputs = tiles.forward(tensors[: len(tiles.has_rows)])
        context.mark_non_differentiable(*(x for x in outputs if not x.is_floating_point()))
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            context.tiles.fail("is asked for a gradient of a gradient, which tiles do not give")
        inputs = zip(context.saving.saved_tensors, context.needs_input_grad[2:], strict=False)
        leaves = [each.detach().requires_grad_(is_wanted) for each, is_wanted in inputs]
        return None, None, *context.tiles.backward(leaves, context.weights, gradients)


class _Tiles:
    def __init__(
        self,
        execution: Execution,
        layout: TileLayout,
        parts: int,
        name: str,
        forward: Callable[..., Any],
        arguments: Any,
        inputs: list[Tensor],
    ) -> None:
        self._execution, self._layout, self._name, self._forward = execution, layout, name, forward
        self.module, self._rows = execution.training.model.get_submodule(name), len(inputs[0])
        step = -(-self._rows // parts)
        self._tiles = [slice(start, start + step) for start in range(0, self._rows, step)]
        slots = {each: _Slot(number) for number, each in enumerate(inputs)}
        self._arguments = map_tensors(slots.__getitem__, arguments)
        self._count = len(tensors_in(arguments))
        self.has_rows = list(map(self._has_rows, inputs))
        self._replay, self._samples = Replay(execution, self.module), list[Fingerprint]()
        self.outline: Any = None  # of the output
        self.returned: int | None = None  # the argument that the module fills in and returns

    def forward(self, inputs: tuple[Tensor, ...]) -> list[Tensor]:
        outputs: list[Tensor] = []
        for tile in self._tiles:
            args, kwargs = self._filled(self._sliced(inputs, tile))
            with self._replay.autocast(), nullcontext() if outputs else CallCounter() as counter:
                output = self._forward(*args, **kwargs)
            results, outline = tensors_in(output), map_tensors(lambda _: _Slot(), output)
            if counter:
                self._check_calls(counter.calls)
                self.outline, changes = outline, self._replay.state.changes()
                given = enumerate([*args, *kwargs.values()])
                self.returned = next((k for k, x in given if x is output and type(x) is dict), None)
                outputs = [each.new_empty(self._rows, *each.shape[1:]) for each in results]
            is_filled = self.returned is None and len(tensors_in((args, kwargs))) > self._count
            shapes = [each.shape for each in results]
            if is_filled or outline != self.outline or shapes != [x[tile].shape for x in outputs]:
                raise self._error("returns or changes something that does not have its rows")
            for whole, each in zip(outputs, results, strict=True):
                whole[tile] = each
            self._samples += map(Fingerprint.of, results)
            del output, results
        state = self._replay.state
        if state.has_new_tensors() or not are_same_changes(changes, state.changes()):
            raise self._error("counts its calls, or keeps a result of each")
        return outputs

    def backward(
        self,
        inputs: list[Tensor],
        weights: tuple[Tensor, ...],
        gradients: tuple[Tensor | None, ...],
    ) -> list[Tensor | None]:
        sums, samples = dict[Tensor, Tensor](), list[Fingerprint]()
        with ExitStack() as stack:
            call = stack.enter_context(self._replay.reinstated())
            for tile in self._tiles:
                own = [
                    x.detach().requires_grad_(x.requires_grad) for x in self._sliced(inputs, tile)
                ]
                results = call(self._with_a_graph, own, weights, is_first=not tile.start)
                samples += map(Fingerprint.of, results)
                pairs = zip(results, gradients, strict=True)
                given = [(x, g[tile]) for x, g in pairs if g is not None and x.requires_grad]
                del results, pairs
                places = [tile if each else ... for each in self.has_rows]
                targets = dict(zip(own, zip(inputs, places, strict=True), strict=True))
                _add_gradients(given, targets | {x: (x, ...) for x in weights}, sums)
        if not match(self._samples, samples, self._execution.workload.trace.eps):
            self.fail("computed something else when run again")
        return [sums.get(each) for each in (*inputs, *weights)]

    def fail(self, words: str) -> None:
        self._execution.fail(self._error(words))

    def _with_a_graph(
        self, inputs: list[Tensor], weights: tuple[Tensor, ...], *, is_first: bool
    ) -> list[Tensor]:
        args, kwargs = self._filled(inputs)
        with (
            saving_by(first_of(self._execution.claims)),
            CallCounter() if is_first else nullcontext(),
        ):
            try:
                results = tensors_in(self._forward(*args, **kwargs))
            except UnevenError:
                self.fail("puts a hook on a gradient")
                raise
        if is_first and (custom_nodes(*results) or leaves_of(*results) - {*inputs, *weights}):
            self.fail("has a backward pass of its own, or uses a weight of another's")
        return results

    def _has_rows(self, tensor: Tensor) -> bool:
        kind, layout = (tensor.ndim, tensor.dtype), self._layout
        has_rows = tensor.shape[:1] == (self._rows,)
        if not layout.is_proven and tensor.shape[:1] != (1,):
            (layout.sliced if has_rows else layout.whole).add(kind)
        return has_rows and kind not in layout.whole

    def _sliced(self, inputs: Any, tile: slice) -> list[Tensor]:
        return [x[tile] if has else x for x, has in zip(inputs, self.has_rows, strict=True)]

    def _filled(self, inputs: list[Tensor]) -> Any:
        return map_tensors(lambda slot: inputs[slot.number], self._arguments, _Slot)

    def _check_calls(self, calls: Counter[str]) -> None:
        layout, known = self._layout, self._execution.known_calls
        if calls["random"]:
            raise self._error("draws from Python's or NumPy's generator")
        if not layout.is_proven:
            layout.calls.update(calls - layout.calls)
        elif known is not None and calls - (layout.calls | known):
            raise NewCallsError(calls)

    def _error(self, words: str) -> TilingError:
        return TilingError(f"{self._name or 'the model'} {words}")


def _add_gradients(
    given: list[tuple[Tensor, Tensor]],
    targets: dict[Tensor, tuple[Tensor, Any]],
    sums: dict[Tensor, Tensor],
) -> None:
    """Each leaf's goes to a place in a sum as soon as it is made, and is freed."""

    def add(whole: Tensor, place: Any, gradient: Tensor) -> Tensor:
        if whole not in sums:
            sums[whole] = gradient.new_zeros(whole.shape)
        sums[whole][place] += gradient
        return gradient.new_zeros(()).expand_as(gradient)

    with ExitStack() as hooks, internals.as_plain_tensors():
        leaves = [each for each in targets if each.requires_grad]
        for each in leaves:
            hooks.enter_context(each.register_hook(partial(add, *targets[each])))
        if given and leaves:
            results, gradients = zip(*given, strict=True)
            given.clear()
            torch.autograd.grad(results, leaves, gradients, allow_unused=True)
