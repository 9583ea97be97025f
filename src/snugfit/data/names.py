"""Matching column names and labels as people retype them, and showing them safely."""

import difflib
import functools
import re
import unicodedata

from snugfit.errors import InputError

_NAMES_SHOWN = 12


def folded(name: str) -> str:
    """`name` without the differences of case, padding, and spaces against underscores."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


class Header:
    """The column names of a file or a frame. It finds a name as it is written, or else folded."""

    def __init__(self, names: list[str], place: str) -> None:
        self.names, self._place = names, place
        self._exact: dict[str, list[int]] = {}
        for position, name in enumerate(names):
            self._exact.setdefault(name, []).append(position)

    @functools.cached_property
    def _folded(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            positions.setdefault(folded(name), []).append(position)
        return positions

    def has_exactly(self, name: str) -> bool:
        return name in self._exact

    def find(self, name: str) -> int | None:
        positions = self._exact.get(name) or self._folded.get(folded(name), [])
        if positions[1:]:
            raise InputError(
                f"{self._place} has {len(positions)} columns named {quoted(name)}, at positions "
                f"{', '.join(map(str, positions))}. Give each its own name."
            )
        return positions[0] if positions else None

    def require(self, names: list[str], why_needed: str) -> list[int]:
        """The position of each. No two get the same, unless they are the same name."""
        taken, found = {self.find(name) for name in names if self.has_exactly(name)}, []
        for name in names:
            position = self.find(name)
            if position is None or (position in taken and not self.has_exactly(name)):
                raise self.absent(name, why_needed)
            taken.add(position)
            found.append(position)
        return found

    def absent(self, name: str, why_needed: str) -> InputError:
        near = difflib.get_close_matches(name, self.names, 1, 0.7)
        hint = (
            f"Did you mean {quoted(near[0])}?" if near else f"Its columns are {listed(self.names)}."
        )
        return InputError(f"{self._place} has no column {quoted(name)}, {why_needed}. {hint}")


def listed(names: list[str]) -> str:
    return ", ".join(map(quoted, names[:_NAMES_SHOWN])) + (", ..." if names[_NAMES_SHOWN:] else "")


def printable(text: str, longest: int = 60) -> str:
    """`text` cut short and with control characters escaped, so that it is safe for a terminal."""
    shown = text[:longest] + ("..." if text[longest:] else "")
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in shown)


def quoted(text: str) -> str:
    return f'"{printable(text)}"'
