"""What was seen of one pass, and how that becomes the tables of a `Trace`."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from snugfit.nn.tracing import trace as tables
from snugfit.nn.tracing.lifetimes import Lifetimes, Storage
from snugfit.nn.tracing.operators import size_of
from snugfit.nn.tracing.regions import RegionLog
from snugfit.nn.tracing.trace import NEVER, OUTSIDE, Trace
from snugfit.nn.training.snapshot import COPIED_BYTES
from snugfit.nn.training.training import Training


@dataclass
class Span:
    start: int
    end: int = NEVER


@dataclass
class Save:
    storage: Storage
    call: int
    needed: int = NEVER
    released: int = NEVER
    time: int = NEVER


class Log:
    def __init__(self, training: Training, weights: list[Tensor], lifetimes: Lifetimes) -> None:
        self._training, self._weights, self._lifetimes = training, weights, lifetimes
        self._tensors = {
            name: (tensor, lifetimes.storage_of(tensor))
            for name, tensor in training.named_tensors().items()
        }
        self.places = {lifetimes.storage_of(each): k for k, each in enumerate(weights)}
        self.calls: list[tuple[int, Span, list[Storage]]] = []  # of blocks, with their inputs
        self.saves: list[Save] = []
        self.operators: list[tuple[float, float, float, float, bool, float]] = []
        self.products: list[tuple[int, Storage]] = []  # with their call
        self.squares: set[Storage] = set()
        self.regions = RegionLog(training, lifetimes)
        self.origins: dict[Storage, tuple[str, bool]] = {}  # its module, and whether it is fixed
        self.gradients: set[Storage] = set()
        self.ready: dict[int, list[int]] = defaultdict(list)  # when each weight got a gradient
        self.users: list[set[str | None]] = [set() for _ in weights]
        self.uses: list[tuple[int, Span]] = []  # of weights, in the forward pass
        self.sums: list[tuple[Storage, Storage]] = []  # of a shared weight's gradients
        self.head: str | None = None
        self.is_random = self.ranks_rows = self.branches = False
        self.sparse_bytes, self.eps = 0.0, 0.0
        self.backward_start = NEVER

    def as_trace(self, rows: int, *, is_real: bool) -> Trace:
        end, made = self._lifetimes.now, self._lifetimes.made
        for save in self.saves:
            save.released = end if save.released == NEVER else save.released
        for first, total in self.sums:  # autograd adds in place, except while it is watched
            if total.born is not None and first.died == total.born:
                first.died = total.born - 1
                self.operators[total.born] = (*self.operators[total.born][:-1], first.size)
        modules = {name: k for k, (name, _) in enumerate(self._training.model.named_modules())}
        storages = [
            (
                each.size,
                each.born,
                end if each.died is None else each.died,
                modules[self.origins[each][0]],
                self.origins[each][1] or each in self.gradients,
                each in self.gradients,
                1,
                each in self.squares,
            )
            for each in made
        ]
        saves, calls = self._saves_and_calls(end)
        ready = {place: times[-1] for place, times in self.ready.items()}
        saved_weights = [
            (self.places[save.storage], save.needed, save.released)
            for save in self.saves
            if save.storage in self.places and save.needed != NEVER
        ]
        uses = {(place, span.start, span.end) for place, span in self.uses}
        changed = self._changed()
        written = {self._tensors[name][0] for name in changed}
        weights = [
            (size_of(weight), weight.requires_grad, ready.get(place, NEVER), weight not in written)
            for place, weight in enumerate(self._weights)
        ]
        return Trace(
            rows=rows,
            storages=np.array(storages, tables.STORAGE),
            saves=np.array(saves, tables.SAVE),
            calls=np.array(calls, tables.CALL),
            operators=np.array(self.operators, tables.OPERATOR),
            backward_start=self.backward_start,
            weights=np.array(weights, tables.WEIGHT),
            weight_uses=np.array([*uses, *saved_weights], tables.WEIGHT_USE),
            users=self.users,
            modules=list(modules),
            regions=self.regions.found(rows, changed, self.head),
            unrepeatable=self._unrepeatable(changed),
            is_random=self.is_random,
            ranks_rows=self.ranks_rows,
            sparse_bytes_per_row=self.sparse_bytes / rows,
            branches=self.branches and is_real,  # a fake pass fails if the number decides anything
            changed=tuple(changed),
            head=self.head,
            eps=self.eps,
            is_real=is_real,
        )

    def _saves_and_calls(self, end: int) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
        numbers = {storage: k for k, storage in enumerate(self._lifetimes.made)}
        by_call: dict[int, dict[Storage, list[Save]]] = defaultdict(lambda: defaultdict(list))
        for save in self.saves:
            by_call[save.call][save.storage].append(save)

        def period(saves: list[Save], otherwise: int) -> tuple[int, int]:
            released = max((save.released for save in saves), default=otherwise)
            needed = (save.needed for save in saves if save.needed != NEVER)
            return min(needed, default=released + 1), released

        saves, calls = list[tuple[int, ...]](), list[tuple[int, ...]]()
        for place, (block, span, inputs) in enumerate([*self.calls, (OUTSIDE, Span(0, end), [])]):
            own = by_call[OUTSIDE if block == OUTSIDE else place]
            whole = period([save for each in own.values() for save in each], span.end)
            calls.append((block, span.start, span.end, *whole))
            saves += [(numbers[s], place, *period(own[s], 0), 0, 0) for s in own if s in numbers]
            saves += [(numbers[s], place, *whole, 1, 0) for s in set(inputs) if s in numbers]
            last = max((save.time for each in own.values() for save in each), default=0)
            saves += [
                (numbers[s], place, whole[0], whole[0], 0, 1)
                for call, s in self.products
                if call == place and s.written == NEVER and (s.born or 0) < last
            ]
        return saves, calls

    def _changed(self) -> dict[str, bool]:
        """The buffers and weights that the pass changed, and whether a snapshot has each."""
        now, storage_of = self._training.named_tensors(), self._lifetimes.storage_of
        return {
            name: storage.size <= COPIED_BYTES and not isinstance(tensor, nn.Parameter)
            for name, (tensor, storage) in self._tensors.items()
            if storage.written != NEVER
            or now.get(name) is not tensor
            or storage_of(tensor) is not storage
        }

    def _unrepeatable(self, changed: dict[str, bool]) -> frozenset[int]:
        names = list(self._training.blocks)
        lost = [name for name, is_restored in changed.items() if not is_restored]
        return frozenset(
            block
            for block, span, inputs in self.calls
            if any(each.written >= span.start for each in inputs)
            or any(name.startswith(f"{names[block]}.") for name in lost)
        )
