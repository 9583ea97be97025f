"""Choices that a fit makes by the size of its data, and the one way to make them by hand.

Tests use this to send a few hundred rows down the paths that only large data takes. It holds for
the whole process, and is no part of the released interface.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class Overrides:
    """The defaults, and None, leave each choice to the fit."""

    # How rows stream.
    block_rows: int | None = None  # of arrays
    window_bytes: float = math.inf  # at most
    resident_bytes: int | None = None  # of stored rows that stay in memory
    spills: bool | None = None  # whether the rows' state lies on disk

    # Which solver runs.
    may_solve_in_memory: bool = True
    dual_ascent: bool | None = None  # False asks for a primal method
    patience: float | None = None  # passes that dual ascent may look like needing

    # Dual ascent.
    small_data_has_working_set: bool = True
    working_set_bytes: int | None = None
    rounds: int | None = None  # of a sweep

    # Newton's method.
    may_polish: bool = True  # go on past the tolerance, if that takes no time
    hessians_are_expensive: bool = False
    hessian_side: int | None = None  # at most
    first_columns: int | None = None  # of a working set


overrides = Overrides()


@contextmanager
def overridden(**choices: Any) -> Iterator[None]:
    """Set these fields of `overrides` inside the block."""
    before = {name: getattr(overrides, name) for name in choices}
    try:
        for name, value in choices.items():
            setattr(overrides, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(overrides, name, value)
