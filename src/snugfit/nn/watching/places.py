"""Places in the user's own code."""

import linecache
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from snugfit.nn.training.origins import is_users

_LONGEST_QUOTE = 100


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.line).strip()[:_LONGEST_QUOTE]
        return f"{Path(self.file).name}, line {self.line}" + f" (`{code}`)" * bool(code)


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """Outwards."""
    while frame:
        yield frame
        frame = frame.f_back


def users_place(frame: FrameType | None) -> Place | None:
    """The innermost."""
    for each in frames_from(frame):
        if is_users(each.f_code.co_filename):
            return Place(each.f_code.co_filename, each.f_lineno or 0)
    return None
