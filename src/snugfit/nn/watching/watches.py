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
    """Find out where the memory and the time of a training loop go.

    Run the loop inside a `with` block on the result. When the block ends or fails, a summary is
    printed on stderr, with any problems that were found, such as a leak or a slow loader.

    Parameters
    ----------
    model : torch.nn.Module, optional
        The model to follow. By default it follows those that are called in the block.
    optimizer : torch.optim.Optimizer, optional
        The optimizer whose `step` ends a step. By default it is the first one that steps.
    memory_limit : str or int, default "auto"
        A size, such as "2GB", to draw and to compare the process's memory with. It is not enforced.
    device_memory_limit : str or int, default "auto"
        The same for a model on a GPU, for which all the memory figures are the GPU's.
    report : str or path, optional
        A self-contained HTML page to write when the block ends.
    tensorboard : str or path, optional
        A folder in which to log time and memory for TensorBoard, for up to ten steps a second. It
        needs the `tensorboard` package.
    ranges : bool, default False
        Name each phase and block for PyTorch's profiler, and on a GPU for Nsight.

    Returns
    -------
    Watch
        A context manager, which also holds the findings.

    Raises
    ------
    InputError
        If `model` or `optimizer` is of another type.
    OSError
        If `report` cannot be written.

    Examples
    --------
    >>> import pathlib
    >>> import torch, snugfit.nn
    >>> model = torch.nn.Linear(100, 10)
    >>> optimizer = torch.optim.AdamW(model.parameters())
    >>> with snugfit.nn.watch(model, optimizer, report="watch.html"):
    ...     for batch in torch.randn(3, 32, 100):
    ...         model(batch).square().mean().backward()
    ...         optimizer.step()
    ...         optimizer.zero_grad()
    >>> pathlib.Path("watch.html").exists()
    True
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
    """The `with` block in which a training loop is watched.

    `snugfit.nn.watch` makes one, and it can be entered once. Print it for the summary, during the
    block or after it.

    Attributes
    ----------
    findings : list of named tuples
        The problems found so far, each with a `kind`, its `evidence` and its `remedy`.

    Examples
    --------
    >>> import torch, snugfit.nn
    >>> model = torch.nn.Linear(100, 10)
    >>> optimizer = torch.optim.AdamW(model.parameters())
    >>> with snugfit.nn.watch(model, optimizer) as watch:
    ...     for batch in torch.randn(3, 32, 100):
    ...         model(batch).square().mean().backward()
    ...         optimizer.step()
    ...         optimizer.zero_grad()
    >>> print(watch)
    3 steps in ...
    >>> [finding.kind for finding in watch.findings]
    ['odd sizes']
    """

    def __init__(self, observer: Observer, report: PathLike | None) -> None:
        self._observer, self._report = observer, report
        self._stack: ExitStack | None = None
        self._final: Account | None = None

    @property
    def findings(self) -> list[Finding]:
        """The problems found so far, each a named tuple of `kind`, `evidence` and `remedy`.

        The kind is "out of memory", "leak", "fragmentation", "slow loader", "slow copies",
        "odd sizes" or "small operators". The other two are sentences for a person to read.
        """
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
