"""PyArrow, set up so that its memory can be held to a limit."""

from collections.abc import Iterator

import pyarrow as pa

from snugfit.runtime.shared import shared_setting


@shared_setting
def plain_allocator() -> Iterator[None]:
    """Allocate with malloc for now. PyArrow's own pool keeps freed memory for each thread."""
    usual = pa.default_memory_pool()
    pa.set_memory_pool(pa.system_memory_pool())
    yield
    pa.set_memory_pool(usual)
