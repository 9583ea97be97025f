"""The block that a loop is watched in."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from torch import nn
from torch.optim import Optimizer

from snugfit.errors import InputError
from snugfit.memory.limits import LimitSetting
from snugfit.nn.watching.account import Account
from snugfit.nn.watching.findings import Finding, find
from snugfit.nn.watching.gauge import Gauge
from snugfit.nn.watching.observer import Observer
from snugfit.nn.watching.outlets import Ranges, Scalars
from snugfit.nn.watching.telling import summary, write_page
from snugfit.runtime.files import PathLike, check_writable
from snugfit.runtime.messages import say


def watch(
    model: nn.Module | None = None,
    optimizer: Optimizer | None = None,
    memory_limit: LimitSetting = "auto",
    *,
    device_memory_limit: LimitSetting = "auto",
    report: PathLike | None = None,
    tensorboard: PathLike | None = None,
    ranges: bool = False,
) -> "Watch":
    """A `with` block that says on stderr, as it ends, where its loop's memory and time went.

    The limits are compared with, not enforced. `report` is an HTML page to write, and `tensorboard`
    a folder for scalars. `ranges` names phases and blocks for PyTorch's profiler and Nsight.
    """
    if not isinstance(model, nn.Module | None) or not isinstance(optimizer, Optimizer | None):
        raise InputError(
            "Give a torch.nn.Module and then its optimizer, or neither, not "
            f"{type(model).__name__} and {type(optimizer).__name__}."
        )
    if report is not None:
        check_writable(report)
    gauge = Gauge(memory_limit, device_memory_limit)
    observer = Observer(model, getattr(optimizer, "optimizer", optimizer), gauge)
    observer.ranges = Ranges() if ranges else None
    observer.scalars = None if tensorboard is None else Scalars(tensorboard, gauge)
    return Watch(observer, None if report is None else Path(report).absolute())


class Watch:
    """Made by `watch`. Print it for the summary, during the block or after it."""

    def __init__(self, observer: Observer, report: PathLike | None) -> None:
        self._observer, self._report = observer, report
        self._stack: ExitStack | None = None
        self._final: Account | None = None

    @property
    def findings(self) -> list[Finding]:
        """Each has a `kind`, its `evidence` and its `remedy`."""
        return find(self._account())

    def __enter__(self) -> Self:
        if self._stack:
            raise InputError("This watch has been used. Make a new one with snugfit.nn.watch.")
        self._stack = ExitStack()
        for outlet in (self._observer.ranges, self._observer.scalars):
            if outlet:
                self._stack.callback(outlet.close)
        self._observer.start(self._stack)
        return self

    def __exit__(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        assert self._stack is not None
        with self._stack:
            if error:
                self._observer.failed(error)
        self._final = self._observer.account()
        say(self)
        if self._report is not None and (self._final.probe or self._final.failure):
            write_page(self._final, self.findings, self._report)
            say(f"The timeline is in {self._report}.")

    def __str__(self) -> str:
        return summary(self._account(), self.findings)

    def _account(self) -> Account:
        return self._final or (self._observer.account() if self._stack else Account())
