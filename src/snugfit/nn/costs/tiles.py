"""The trace of a pass in which some calls run a tile at a time, worked out from the plain one."""

import dataclasses
import math

import numpy as np

from snugfit.nn.tracing.trace import NEVER, Region, Trace, held


def tiled(trace: Trace, regions: list[tuple[Region, float]], parts: int) -> Trace:
    """Each region comes with its rows or tokens.

    It saves only its inputs. In the backward pass each tile is computed again, and its gradients
    are added up.
    """
    storages, operators = trace.storages.copy(), trace.operators.copy()
    weights, saves, calls = trace.weights.copy(), trace.saves, trace.calls
    born, died, sizes = (storages[name] for name in ("born", "died", "size"))
    released = np.full(storages.size, NEVER)
    own = saves[~(saves["is_input"] | saves["is_product"])]
    np.maximum.at(released, own["storage"], own["released"])
    new_storages, new_saves, new_uses = [], [], []
    is_gone = np.zeros(storages.size, bool)
    for region, length in regions:
        length = max(1, round(length))
        share = math.ceil(length / parts) / length
        tiles, (start, end) = math.ceil(1 / share), region.forward
        spans = [slice(start, end + 1)]
        is_made = (start <= born) & (born <= end)
        is_inner = is_made & (died <= end)
        born[is_made & ~is_inner] = start  # an output is filled in tile by tile
        is_gone |= is_inner
        is_tiled = is_inner.copy()
        if region.backward:
            first, last = region.backward
            spans.append(slice(first, last + 1))
            is_later = (first <= born) & (born <= last)
            is_summed = is_later & (storages["is_gradient"] | (died > last))
            is_tiled |= is_later & ~is_summed
            died[is_summed | ((born < first) & (first <= died))] = np.maximum(
                died[is_summed | ((born < first) & (first <= died))], last
            )
            born[is_summed] = first
            weights["ready"][(first <= weights["ready"]) & (weights["ready"] <= last)] = last
        sizes[is_tiled & ~storages["fixed"]] *= share
        storages["count"][is_tiled] *= tiles
        for span in spans:
            operators["scratch"][span] *= share
            operators["fixed_traffic"][span] *= tiles
            operators["is_product"][span] = False
        if not region.backward:
            continue
        remade = storages[is_inner]
        is_saved = released[is_inner] != NEVER
        ends = np.where(is_saved, end, remade["died"]) - start
        live = held(remade["born"] - start, ends, remade["size"], end - start + 1)
        passing = (live + operators["scratch"][spans[0]]).max(initial=0)
        operators["scratch"][first] += max(0, passing - remade["size"][is_saved].sum())
        remade["born"], remade["died"] = first, released[is_inner].clip(first - 1, last)
        # A tile's own part of the largest sum.
        part = np.sort(storages[is_summed & storages["fixed"]], order="size")[-1:]
        part["died"], part["count"] = last, tiles
        new_storages += [remade, part]
        for name in ("flops", "traffic", "fixed_traffic"):
            operators[name][first] += operators[name][spans[0]].sum()
        operators["fixed_traffic"][first] += 3 * tiles * sizes[is_summed & storages["fixed"]].sum()
        call = np.flatnonzero((calls["start"] <= start) & (end <= calls["end"]))[0]
        new_saves += [(each, call, first, last, False, False) for each in region.inputs]
        uses = trace.weight_uses
        used = uses["weight"][(start <= uses["start"]) & (uses["end"] <= end)]
        new_uses += [(x, first, first) for x in used[np.argsort(weights["size"][used])][-1:]]
    return dataclasses.replace(
        trace,
        storages=np.concatenate([storages, *new_storages]),
        saves=np.append(saves[~is_gone[saves["storage"]]], np.array(new_saves, saves.dtype)),
        operators=operators,
        weights=weights,
        weight_uses=np.append(trace.weight_uses, np.array(new_uses, trace.weight_uses.dtype)),
    )
