"""Ctrl-C and SIGTERM, whose exceptions Numba may wrap and a finaliser may swallow."""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from snugfit.runtime.shared import shared_setting

_SECONDS_TO_RESEND = 0.05  # by then the finaliser has returned


def _signal_behind(error: BaseException | None) -> signal.Signals | None:
    if isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM:
        return signal.SIGTERM
    return signal.SIGINT if isinstance(error, KeyboardInterrupt) else None


@shared_setting
def _resending() -> Iterator[None]:
    """Python drops what is raised in a finaliser, and loading a kernel runs many of them."""
    usual = sys.unraisablehook

    def resend(dropped: "sys.UnraisableHookArgs") -> None:
        if number := _signal_behind(dropped.exc_value):
            threading.Timer(_SECONDS_TO_RESEND, _thread.interrupt_main, [number]).start()
        else:
            usual(dropped)

    sys.unraisablehook = resend
    yield
    sys.unraisablehook = usual


@contextmanager
def interruptible() -> Iterator[None]:
    try:
        with _resending():
            yield
    except SystemError as error:  # the signal was handled while Numba built a kernel's result
        cause: BaseException | None = error
        while isinstance(cause, SystemError):
            cause = cause.__cause__
        if cause and _signal_behind(cause):
            raise cause from None
        raise
