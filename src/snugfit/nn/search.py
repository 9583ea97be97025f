"""The fastest mix that fits, and the smallest of all."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from snugfit.nn.forecast import Forecast, forecast
from snugfit.nn.freedom import Freedom
from snugfit.nn.mix import OUTSIDE, Mix, Streamed, Update
from snugfit.nn.techniques import activation_offload, allocator, checkpointing
from snugfit.nn.traces import Traces

_MOST_DOUBT = 0.07  # of the peak: a looser heap is faster, but its size is less certain
_ALL_COUNTS_UP_TO = 6  # of micro-batches. Beyond, they grow by half


class Search:
    def __init__(self, traces: Traces, freedom: Freedom) -> None:
        self._traces, self._freedom = traces, freedom

    def fastest(self, room: float, base: float) -> Forecast | None:
        """`base` is what the process holds beside the tensors."""

        def fits(mix: Mix) -> bool:
            return self._forecast(mix).worst <= room

        best, seconds = None, math.inf
        for frame in self._frames(allocator.thresholds(self._traces.setting.machine)):
            bare = self._forecast(frame)
            is_wild_guess = bare.ledger.trace.is_scaled and not self._freedom.guesses
            if bare.seconds >= seconds or is_wild_guess:
                continue
            for ladder in [[frame]] if bare.worst <= room else self._ladders(bare):
                if fits(ladder[-1]):
                    found = self._forecast(ladder[bisect.bisect(ladder, False, key=fits)])
                    is_certain = frame.heap_below in (None, allocator.TIGHTEST) or (
                        found.worst - found.likely <= _MOST_DOUBT * (base + found.likely)
                    )
                    if found.seconds < seconds and is_certain and self._spills_within_room(found):
                        best, seconds = found, found.seconds
        return best

    def smallest(self) -> Forecast:
        tightest = allocator.thresholds(self._traces.setting.machine)[:1]
        bare = list(map(self._forecast, self._frames(tightest)))
        fewest = min(each.mix.rows for each in bare)
        bare = [each for each in bare if each.mix.rows in (fewest, self._traces.setting.rows)]
        tops = [self._forecast(ladder[-1]) for each in bare for ladder in self._ladders(each)]
        possible = list(filter(self._spills_within_room, bare + tops)) or bare
        return min(possible, key=lambda each: (each.worst, each.seconds))

    def _ladders(self, bare: Forecast) -> Iterator[list[Mix]]:
        return itertools.islice(_ladders(bare), None if self._freedom.offloads else 1)

    def _spills_within_room(self, found: Forecast) -> bool:
        return found.ledger.spilled <= self._freedom.slow_bytes

    def _forecast(self, mix: Mix) -> Forecast:
        trace = self._traces.at(mix.rows, chunked=mix.chunked_loss)
        assert trace is not None
        return forecast(self._traces.setting, trace, mix)

    def _frames(self, thresholds: list[int | None]) -> Iterator[Mix]:
        """Mixes that leave the activations alone, roughly the fastest first."""
        freedom, whole = self._freedom, self._traces.setting.rows
        for streamed, away, rows, chunked, update, threshold in itertools.product(
            freedom.streams,
            [True] if freedom.state_is_away else [False, True],
            _sizes(whole) if freedom.splits else [whole],
            [False, True],
            freedom.updates,
            thresholds,
        ):
            trace = self._traces.at(rows, chunked=chunked)
            if not trace or (update == Update.WHOLE and (away or streamed == Streamed.ALL)):
                continue
            if update != Update.IN_BACKWARD or (rows == whole and trace.may_update_early):
                frame = Mix(
                    rows,
                    chunked,
                    update=update,
                    state_offloaded=away,
                    streamed=streamed,
                    heap_below=threshold,
                )
                yield frame.joined(freedom.floor)


@functools.cache
def _sizes(rows: int) -> list[int]:
    counts = list(range(1, _ALL_COUNTS_UP_TO + 1))
    while counts[-1] < rows:
        counts.append(counts[-1] * 3 // 2)
    return sorted({-(-rows // count) for count in counts}, reverse=True)


def _ladders(bare: Forecast) -> Iterator[list[Mix]]:
    """Mixes that each take one more block's activations, the cheapest for its size first.

    The first ladder offloads nothing.
    """
    ledger, frame = bare.ledger, bare.mix
    trace, blocks = ledger.trace, ledger.trace.calls["block"]
    sizes = trace.storages["size"][trace.saves["storage"]] * trace.is_inner
    gains = np.bincount(trace.saves["call"], sizes, blocks.size)
    seconds = checkpointing.forward_seconds(ledger)
    order = list(dict.fromkeys(blocks[:-1].tolist()))
    prices = {
        block: seconds[blocks == block].sum() / gains[blocks == block].sum()
        for block in order
        if gains[blocks == block].any() and block not in trace.unrepeatable
    }
    # The last block is needed again at once, so it gains the least.
    again = sorted(prices, key=lambda block: (block == order[-1], float(f"{prices[block]:.0e}")))
    cheap = [block for block in again if prices[block] < activation_offload.seconds_for(ledger, 1)]
    others = [block for block in order if block not in cheap]
    yield _ladder(frame, again, [])
    yield _ladder(frame, again, [OUTSIDE, *order])
    yield _ladder(frame, cheap, [*others, OUTSIDE, *cheap])
    if cheap:
        yield _ladder(frame, [], [*order, OUTSIDE])


def _ladder(frame: Mix, checkpointed: list[int], offloaded: list[int]) -> list[Mix]:
    ladder = [frame]
    for block in checkpointed:
        ladder.append(ladder[-1]._replace(checkpointed=ladder[-1].checkpointed | {block}))
    for block in offloaded:
        ladder.append(ladder[-1]._replace(offloaded=ladder[-1].offloaded | {block}))
    return ladder
