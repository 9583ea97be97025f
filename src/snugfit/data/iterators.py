"""A guard against iterators that were left half read, whose remainder would pass for the whole."""

import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from snugfit.errors import InputError

_begun: "weakref.WeakSet[Any]" = weakref.WeakSet()
_latest: deque[Any] = deque(maxlen=8)  # of those that allow no weak reference, such as a map
_READ_ANEW = "Make it anew, or pass a function that does."
USED_UP = f"The stream has been read, and cannot be read again. {_READ_ANEW}"


def read_once(items: Iterable[Any]) -> Iterator[Any]:
    """Yield all the items, unless an earlier call has taken some and not the rest."""
    if items in _begun or any(each is items for each in list(_latest)):
        raise InputError(
            f"The stream has been read in part, and cannot be read again. {_READ_ANEW}"
        )
    try:
        _begun.add(items)
    except TypeError:
        _latest.append(items)
    for item in items:  # noqa: UP028  # `yield from` would close the user's generator too
        yield item
    if items in _begun:
        _begun.remove(items)
    elif items in _latest:
        _latest.remove(items)
