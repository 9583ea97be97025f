"""Gram matrices on the device's tensor cores, summed as their rows stream through the bus."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from snugfit.linear.backends.gpu.device import LAUNCH
from snugfit.linear.backends.gpu.steps import Equipment
from snugfit.linear.backends.gram import Chosen, DenseGrams, Variables
from snugfit.memory.arrays import Array

_TILE = 64


class GpuGrams(DenseGrams):
    def __init__(
        self,
        equipment: Equipment,
        chosen: Chosen,
        lists: list[Variables],
        features: int,
        dtype: Any,
    ) -> None:
        super().__init__(chosen, lists, features, dtype)
        self._device, arena, self._bus = equipment
        kind = torch.from_numpy(self._staged).dtype
        sizes = [each.places.size for each in lists]
        self._matrices = [arena.take(size, size, dtype=kind) for size in sizes]
        self._columns = [arena.take(2, size, dtype=torch.int32) for size in sizes]
        with self._device.on(self._device.kernels):
            for matrix in self._matrices:
                matrix.zero_()
        for each, columns in zip(lists, self._columns, strict=True):
            self._bus.write(columns.view(-1), np.append(each.places, each.scores))

    def _add_staged(self, staged: Array, factors: list[Array]) -> None:
        depth = self._device.tuning.depth
        # Three passes of TF32 give float32's digits.
        precision = "tf32x3" if staged.itemsize == 4 and not torch.version.hip else "ieee"
        stages = 3 if staged.itemsize == 4 else 1  # more outgrow most GPUs' shared memory
        size = sum(each[0].nbytes for each in (staged, *factors))
        for some in self._bus.pieces(len(staged), size):
            with self._bus.landed(*(each[some] for each in (staged, *factors))) as (X, *landed):
                for each, columns, out in zip(
                    self._lists, self._columns, self._matrices, strict=True
                ):
                    F, tiles = landed[each.factors], triton.cdiv(len(out), _TILE)
                    sizes = *X.shape, F.shape[1], len(out)
                    _add_products[tiles, tiles](
                        X,
                        F,
                        columns,
                        out,
                        *sizes,
                        _TILE,
                        depth,
                        precision,
                        num_stages=stages,
                        **LAUNCH,
                    )

    def finish(self) -> list[Array]:
        self._flush()
        for matrix, out in zip(self._matrices, self._sums, strict=True):
            self._bus.read(matrix.view(-1), out.reshape(-1))
        return super().finish()


@triton.jit
def _weighted(X, F, columns, rows, variables, count, width, scores, side):
    """The tile x[place]·F[score] of these rows and variables, padded with zeros."""
    there = (rows < count)[:, None] & (variables < side)[None, :]
    places = tl.load(columns + variables, variables < side, 0)[None, :]
    of_score = tl.load(columns + side + variables, variables < side, 0)[None, :]
    values = tl.load(X + rows[:, None] * width + places, there, 0.0)
    return values * tl.load(F + rows[:, None] * scores + of_score, there, 0.0)


@triton.jit(do_not_specialize=["count", "width", "scores", "side"])
def _add_products(
    X,
    F,
    columns,
    out,
    count,
    width,
    scores,
    side,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """out += WᵀW for the weighted rows W. Each program owns one tile, and both halves are made."""
    down = tl.program_id(0) * TILE + tl.arange(0, TILE)
    across = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.full((TILE, TILE), 0, out.dtype.element_ty)
    for first in range(0, count, DEPTH):
        rows = first + tl.arange(0, DEPTH)
        left = _weighted(X, F, columns, rows, down, count, width, scores, side)
        right = _weighted(X, F, columns, rows, across, count, width, scores, side)
        total = tl.dot(tl.trans(left), right, total, PRECISION, out_dtype=out.dtype.element_ty)
    at, there = (
        out + down[:, None] * side + across[None, :],
        (down < side)[:, None] & (across < side),
    )
    tl.store(at, tl.load(at, there) + total, there)
