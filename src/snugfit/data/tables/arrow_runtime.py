"""PyArrow, set up so that its memory can be held to a limit."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

_switching = threading.Lock()
_users = 0
_usual_pool: Any = None


@contextmanager
def plain_allocator() -> Iterator[None]:
    """Allocate with malloc for now. PyArrow's own pool keeps freed memory for each thread."""
    global _users, _usual_pool
    with _switching:
        if _users == 0:
            _usual_pool = pa.default_memory_pool()
            pa.set_memory_pool(pa.system_memory_pool())
        _users += 1
    try:
        yield
    finally:
        with _switching:
            _users -= 1
            if _users == 0:
                pa.set_memory_pool(_usual_pool)
