"""Sizes and memory limits, as users write them."""

import math
import numbers
import os
from dataclasses import dataclass

import humanfriendly

from snugfit.errors import InputError
from snugfit.memory import meter

MB = 1_000_000
AUTO_SHARE = 0.7  # of free memory; the rest is left to the page cache and other programs

LimitSetting = int | float | str


@dataclass(frozen=True)
class Limit:
    """A ceiling on the process's resident memory, in bytes."""

    ceiling: int
    above: int | None = None  # what the process held, if the limit was stated relative to that
    is_auto: bool = False

    @property
    def setting(self) -> LimitSetting:
        """The limit as the user stated it, which another process can parse for itself."""
        if self.above is None:
            return self.ceiling
        return "auto" if self.is_auto else f"+{self.ceiling - self.above}"

    @classmethod
    def parse(cls, setting: LimitSetting) -> "Limit":
        text = str(setting).strip().lower()
        if text == "auto":
            extra = int(AUTO_SHARE * meter.available()) // _processes_on_this_host()
        elif text.startswith("+"):
            extra = parse_size(text[1:], "The memory limit")
        else:
            return cls(parse_size(setting, "The memory limit"))
        held = meter.resident()
        return cls(held + extra, held, text == "auto")


def _processes_on_this_host() -> int:
    """How many processes torchrun or MPI has started on this machine, which share its memory."""
    names = "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"
    return max(1, *(int(os.environ.get(name) or 1) for name in names))


def ceiling_of(setting: LimitSetting, held: int, spare: int) -> int:
    """A GPU's limit in bytes. "+1GB" counts from what is `held`, and "auto" is `spare` more."""
    text, what = str(setting).strip().lower(), "The device memory limit"
    if text == "auto":
        return held + spare
    return held + parse_size(text[1:], what) if text.startswith("+") else parse_size(setting, what)


def check_device_limit(setting: LimitSetting) -> None:
    """Raise `InputError` unless `ceiling_of` could parse it."""
    ceiling_of(setting, 0, 0)


def parse_size(size: LimitSetting, what: str) -> int:
    """Bytes from a number or a text. MB and GB are powers of 1000, MiB and GiB of 1024."""
    try:
        count = int(size) if isinstance(size, numbers.Real) else humanfriendly.parse_size(size)
    except (humanfriendly.InvalidSize, TypeError, ValueError, OverflowError):
        count = -1
    if count < 0:
        raise InputError(f'{what} is {size!r}, which is not a size such as "2GB" or "512MiB".')
    return count


def format_size(count: int) -> str:
    """A size that `parse_size` reads back, rounded up so that a suggested limit is enough."""
    if count < 10_000:
        return f"{count} bytes"
    if count < MB:
        return f"{math.ceil(count / 1000)}kB"
    if count < 10_000 * MB:
        return f"{math.ceil(count / MB)}MB"
    return f"{math.ceil(count / (100 * MB)) / 10}GB"
