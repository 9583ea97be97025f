"""Places in the user's own code."""

import functools
import linecache
import site
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

_LIBRARIES = (
    "<frozen",
    sysconfig.get_path("stdlib"),
    site.getusersitepackages(),
    *site.getsitepackages(),
    str(Path(__file__).parents[2]),
)
_LONGEST_QUOTE = 100


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.line).strip()[:_LONGEST_QUOTE]
        return f"{Path(self.file).name}, line {self.line}" + f" (`{code}`)" * bool(code)


@functools.lru_cache(4096)
def is_users(file: str) -> bool:
    return not file.startswith(_LIBRARIES)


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
