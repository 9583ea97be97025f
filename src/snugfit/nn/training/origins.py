"""Whose code something is: the user's, a library's, or PyTorch's and snugfit's own."""

import functools
import site
import sysconfig
from pathlib import Path
from typing import Any

_LIBRARIES = (
    "<frozen",
    sysconfig.get_path("stdlib"),
    site.getusersitepackages(),
    *site.getsitepackages(),
    str(Path(__file__).parents[2]),
)


@functools.lru_cache(4096)
def is_users(file: str) -> bool:
    return not file.startswith(_LIBRARIES)


def is_frameworks(thing: Any) -> bool:
    """Whether a function or a class is PyTorch's or snugfit's."""
    while isinstance(thing, functools.partial):
        thing = thing.func
    return str(getattr(thing, "__module__", "")).startswith(("torch.", "snugfit."))


def is_quantised(weight: object) -> bool:
    """Whether it is one of bitsandbytes' weights, whose attributes hold its scales."""
    return type(weight).__module__.startswith("bitsandbytes.")
