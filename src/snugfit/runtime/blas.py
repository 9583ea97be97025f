"""BLAS on one thread while a fit runs: snugfit's own threads share out the work."""

import functools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import scipy.linalg  # noqa: F401  # its BLAS must be loaded to be found
from threadpoolctl import ThreadpoolController

from snugfit.runtime.shared import shared_setting

BUFFER_BYTES = 6 * 10**6  # that BLAS touches for each thread that calls it

_controller = functools.cache(ThreadpoolController)


@shared_setting
def serial_blas() -> Iterator[None]:
    # threadpoolctl lets only the thread that set a limit lift it, so one is kept for that.
    with ThreadPoolExecutor(1, "snugfit") as keeper:
        keeper.submit(_limit, limit := ExitStack()).result()
        process = os.getpid()
        yield
        if os.getpid() == process:
            keeper.submit(limit.close).result()
        else:  # a forked child has no keeper, so any thread may lift the limit
            limit.close()


def _limit(stack: ExitStack) -> None:
    # Lifting a limit resets all of its controller's libraries, and OpenMP's are set by thread.
    stack.enter_context(_controller().select(user_api="blas").limit(limits=1))
