"""What a running job tells whoever is watching."""

import sys

from snugfit.errors import python_hint
from snugfit.memory import meter
from snugfit.memory.limits import format_size
from snugfit.runtime.messages import say, warn

WARNING = "warning: "
_COMPILING = "Compiling kernels. Later runs load them from a cache."


class Progress:
    """Hears of a job's progress and shows only its warnings, as Python's."""

    def begin(self, limit: int) -> None:
        """The job starts under this memory limit."""

    def note(self, text: str) -> None:
        """Something that the user should know, such as why the job pauses."""

    def warn(self, text: str) -> None:
        """A likely mistake of the user's."""
        warn(f"{text} {python_hint(text)}".rstrip())

    def compiling(self, number: int) -> None:
        """The job pauses to compile a kernel, its first or a later one."""
        if number == 1:
            self.note(_COMPILING)

    def stage(self, name: str) -> None:
        """A stage begins: reading a file, or one pass."""

    def advance(self, share: float) -> None:
        """The share of the stage that is done."""

    def passed(self, number: int, gap: float) -> None:
        """A pass has ended with this certified gap."""


class Quiet(Progress):
    """On a terminal or in a notebook it tells of compiling, or a first fit would seem to hang."""

    def compiling(self, number: int) -> None:
        if number == 1 and ("ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())):
            say(_COMPILING)


class PlainLines(Progress):
    """One line on stderr for each note and each pass."""

    def begin(self, limit: int) -> None:
        self._limit = limit

    def note(self, text: str) -> None:
        say(text)

    def warn(self, text: str) -> None:
        self.note(WARNING + text)

    def passed(self, number: int, gap: float) -> None:
        memory = f"{format_size(meter.resident())} of {format_size(self._limit)}"
        self.note(f"pass {number:<3} gap {gap:.2e}  memory {memory}")
