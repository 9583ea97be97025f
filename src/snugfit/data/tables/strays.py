"""Rows of a text table that are not data: the header again, and a last row of totals."""

import codecs
import re

from snugfit.data.names import folded
from snugfit.data.tables.dialect import Dialect
from snugfit.data.tables.numbers import quantity
from snugfit.data.tables.row_scanner import Syntax, row_table

_TOTAL = re.compile(
    r"((grand|sub)[ _-]?)?(totals?|totale|totaal|sum|summe|gesamt|average|mean)\s*:?", re.IGNORECASE
)


class Strays:
    def __init__(self, head: bytes, dialect: Dialect, syntax: Syntax) -> None:
        self._syntax = syntax
        self._blank = bytes([syntax.separator]) + b' \t\r\n"'
        firsts = (next(filter(str.strip, row)) for row in dialect.sample[:-1])
        self._categories = {folded(cell) for cell in firsts if _TOTAL.fullmatch(cell.strip())}
        self._header = b""
        # A row of data may well equal a header of one word, or of numbers.
        if dialect.names and dialect.width > 1 and not all(map(quantity, dialect.names)):
            self._header = head.splitlines()[dialect.lines_before_data - 1]

    def without_headers(self, text: bytes) -> bytes:
        """`cat` leaves one for each file. A blank line takes its place."""
        if not self._header or self._header not in text:
            return text
        starts = set(row_table(text + b"\n", self._syntax)[0].tolist())
        line = b"(?:" + codecs.BOM_UTF8 + b")?" + re.escape(self._header) + rb"(?=[\r\n])"
        return re.sub(line, lambda found: b" " if found.start() in starts else found[0], text)

    def total_in(self, text: bytes) -> tuple[int, str] | None:
        """Where the last row starts and its first word, if that names a total and no category."""
        text = text.rstrip(self._blank)
        start = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        cell = text[start:].lstrip(self._blank).partition(self._blank[:1])[0]
        word = cell.strip(self._blank).decode(errors="replace")
        if not _TOTAL.fullmatch(word) or folded(word) in self._categories:
            return None
        return (start, word) if start in row_table(text + b"\n", self._syntax)[0] else None
