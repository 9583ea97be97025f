"""Compile the kernels that fits would launch, for GPUs that need not be present.

Run as a program, since the interpreter is chosen once for a process. Prints a line for each kernel.
"""

import itertools
from types import SimpleNamespace
from unittest import mock

import numpy as np
import triton
from triton.backends.compiler import GPUTarget

from snugfit.data.rows import Layout
from snugfit.linear.backends.ascent import Live
from snugfit.linear.backends.gpu import backend, device
from snugfit.linear.backends.gpu.steps import Start
from snugfit.linear.backends.gram import Chosen, Variables
from snugfit.linear.objective.penalty import Penalty
from snugfit.linear.objective.problem import LOSSES, Problem

# The shared memory that a program may take. From 80 on it is the most that sm_86 and sm_89 allow.
SHARED_KB = {70: 96, 75: 64, 80: 99, 90: 99}
ONE = np.ones(1)
VALUES = [(True, "f4", False), (False, None, False), (False, "f8", False), (True, "f4", True)]
VALUES += [(False, "f4", True), (True, "u1", False), (False, "u1", False)]


def launch_each_kernel():
    zones = itertools.cycle([None, (-1.0, 1.0)])
    losses = [loss for loss in LOSSES.values() if loss.gpu_step]
    for loss, (dense, kind, half), zone in zip(losses, itertools.cycle(VALUES), zones):
        layout = Layout(dense, kind and np.dtype(kind))
        source = SimpleNamespace(
            layout=layout, float16=half, rows=4000, features=1000, entries=160_000
        )
        gpu = backend.Gpu("30MB", source, 1, 1)
        solver = gpu.row_solver(Problem(loss(), 1.0, True), Live(ONE, zone), source, None, 2)
        launch_steps(solver._steps, loss())
    gpu.clear()
    launch_steps(gpu.device_columns(source, 1)._steps, Penalty())
    for dtype in (np.float32, np.float64):
        gpu.clear()
        nought = np.zeros(1, np.int64)
        grams = gpu.grams(Chosen(nought, ONE, ONE), [Variables(nought, nought, 0)], 1, dtype)
        grams._add_staged(np.ones((1, 2), dtype), [np.ones((1, 1), dtype)])


def launch_steps(steps, terms):
    steps.start(Start(ONE, ONE, ONE, ONE, terms))
    steps._launch_steps()


def compile_in_place_of_a_launch(kernel, grid):
    def launch(*arguments, **options):
        for architecture in SHARED_KB:
            triton.runtime.driver.set_active(
                SimpleNamespace(
                    get_current_target=lambda: GPUTarget("cuda", architecture, 32),  # noqa: B023
                    get_current_device=lambda: architecture,  # noqa: B023
                    get_current_stream=lambda _: 0,
                )
            )
            compiled = kernel.run(*arguments, grid=grid, warmup=True, **options)
            built = compiled.asm
            assert compiled.metadata.shared <= SHARED_KB[architecture] * 1024
            assert built["cubin"]
            print(kernel.__name__, architecture, "tensor-cores" * ("mma" in built["ptx"]))

    return launch


if __name__ == "__main__":
    with (
        mock.patch.object(device, "is_interpreted", lambda: True),  # for the CPU's tensors
        mock.patch.object(device, "INTERPRETED", device.Tuning.for_gpu(100)._replace(burst=1)),
        mock.patch.object(triton.JITFunction, "__getitem__", compile_in_place_of_a_launch),
    ):
        launch_each_kernel()
