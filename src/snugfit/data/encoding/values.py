"""Reading a field of a batch: numbers, times or keys. A cell that does not fit is refused.

Arrow converts the plain spellings. Anything else is parsed in Python, each distinct text once.
"""

import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from snugfit.data.encoding import texts
from snugfit.data.encoding.encoders import Binned
from snugfit.data.encoding.keys import MISSING, Tokens, combined, scrambled
from snugfit.data.encoding.schema import CellRules, Field
from snugfit.data.names import printable, quoted
from snugfit.data.tables.dates import parse_date
from snugfit.data.tables.numbers import BARE_AMONG_PERCENTAGES, parse_number, quantity
from snugfit.data.tables.spelling import AmbiguousCellError, CellError
from snugfit.data.tables.table import Batch
from snugfit.errors import InputError
from snugfit.memory.arrays import Array

CODE = re.compile(r"0[0-9]+|[0-9]{16,}|\+[0-9]{10,}")  # digits that stand for no quantity
LARGEST_NUMBER = 1e150  # its square must stay finite
_HOURS = np.dtype("M8[h]")


def is_number_type(kind: Any) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    )


def is_time_type(kind: Any) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def cell_error(batch: Batch, column: str, row: int, complaint: str) -> InputError:
    value = quoted(_text_at(batch, column, row))
    return InputError(f"{batch.place(row)}: column {quoted(column)} holds {value}, {complaint}.")


def option(flag: str, value: str) -> str:
    """As it could be pasted into a shell."""
    return f"{flag} {shlex.quote(printable(value))}"


def _text_at(batch: Batch, column: str, row: int) -> str:
    value = batch.cells[column][row].as_py()
    return "" if value is None else str(value).strip()


class FieldReader:
    def __init__(self, rules: CellRules, *, learning: bool, labels: bool = False) -> None:
        self.rules = rules
        self._labels = labels
        self._learning = learning  # a fitted model's kinds can no longer be changed
        self._sentinels = [found.by_mark for found in map(quantity, rules.missing) if found]
        self._sentinels += [
            {".": float(m)} for m in rules.missing if re.fullmatch("-?inf(inity)?", m)
        ]

    def read(self, field: Field, batch: Batch) -> Any:
        if field.kind == "cross":
            return self._crossed(field, batch)
        cells = batch.cells[field.name]
        try:
            if field.kind == "date":
                return self._times(field, batch)
            if field.kind in ("numeric", "bin"):
                return self._numbers(field, batch)
            return (texts.words if field.kind == "text" else texts.categories)(cells, self.rules)
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
            raise unreadable_type(batch, field.name) from None

    def _numbers(self, field: Field, batch: Batch) -> Array:
        cells, spelling = batch.cells[field.name], batch.spelling
        typed = is_number_type(cells.type) or pa.types.is_boolean(cells.type)
        plain = _floats(cells) if typed else self._plain_numbers(cells, batch)
        parse = partial(parse_number, spelling=spelling, unit=field.unit)
        numbers = self._each_distinct(field, batch, parse, float) if plain is None else plain
        for by_mark in self._sentinels:
            sentinel = by_mark.get(spelling.decimal or ".", next(iter(by_mark.values())))
            numbers = np.where(numbers == sentinel, np.nan, numbers)
        if field.unit == "%" and plain is not None and (bare := np.abs(numbers) > 0).any():
            raise cell_error(batch, field.name, int(bare.argmax()), BARE_AMONG_PERCENTAGES)
        if (too_large := np.abs(numbers) > LARGEST_NUMBER).any():
            complaint = CellError("which is too large")
            raise self._refusal(field, batch, int(too_large.argmax()), complaint)
        return numbers

    def _plain_numbers(self, cells: Any, batch: Batch) -> Array | None:
        cells = texts.as_strings(cells)
        decimal, _, doubt_points = batch.spelling
        if (decimal == "," or (decimal is None and doubt_points)) and texts.holds(cells, "."):
            return None
        if decimal == ",":
            cells = pc.replace_substring(cells, ",", ".")
        with suppress(pa.ArrowInvalid):
            return _floats(cells)
        with suppress(pa.ArrowInvalid):
            return _floats(texts.with_nulls(cells, self.rules))
        return None

    def _times(self, field: Field, batch: Batch) -> Array:
        cells = batch.cells[field.name]
        if is_time_type(cells.type):
            if zone := getattr(cells.type, "tz", None):
                cells = pc.local_timestamp(
                    cells.cast(pa.timestamp(cells.type.unit, field.unit or zone))
                )
            return cells.to_numpy(zero_copy_only=False).astype(_HOURS)
        written = texts.with_nulls(cells, self.rules)
        for offset in (None, r"(:[0-9.]+)(Z|[-+][0-9:]+)$"):
            local = pc.replace_substring_regex(written, offset, r"\1") if offset else written
            with suppress(pa.ArrowInvalid):
                return local.cast(pa.timestamp("us")).to_numpy(zero_copy_only=False).astype(_HOURS)
        return self._each_distinct(
            field, batch, partial(parse_date, spelling=batch.spelling), _HOURS
        )

    def _each_distinct(
        self, field: Field, batch: Batch, parse: Callable[[str], Any], dtype: Any
    ) -> Array:
        coded = texts.with_nulls(batch.cells[field.name], self.rules).dictionary_encode()
        codes, parsed = coded.indices.fill_null(-1).to_numpy(), []
        for text in coded.dictionary.to_pylist():
            try:
                parsed.append(parse(text))
            except CellError as error:
                raise self._refusal(
                    field, batch, int((codes == len(parsed)).argmax()), error
                ) from None
        return np.array([*parsed, None], dtype)[codes]

    def _refusal(self, field: Field, batch: Batch, row: int, error: CellError) -> InputError:
        if isinstance(error, AmbiguousCellError):
            return cell_error(batch, field.name, row, str(error))
        if self._labels and not self._learning:
            return cell_error(batch, field.name, row, f"{error}. Label the rows as in training")
        advice = f"Pass {option('--missing', _text_at(batch, field.name, row))}"
        if self._learning:
            advice += f" or {option('--categorical', field.name)}"
        return cell_error(batch, field.name, row, f"{error}. {advice}")

    def _crossed(self, field: Field, batch: Batch) -> Tokens:
        parts = [self._as_tokens(part, self.read(part, batch)) for part in field.parts]

        def name(row: int) -> str:
            return ":".join(p.name(row) if p.keys[row] != MISSING else "missing" for p in parts)

        return Tokens(combined([part.keys for part in parts]), name)

    @staticmethod
    def _as_tokens(field: Field, read: Any) -> Tokens:
        if isinstance(read, Tokens):
            return read
        if field.kind == "bin":
            bins = Binned.bins(read)
            return Tokens(
                scrambled(bins.astype(np.uint64)), lambda row: Binned.label(int(bins[row]))
            )
        values = read.astype("M8[D]") if field.kind == "date" else read + 0.0
        keys = scrambled(values.view(np.uint64))
        keys[np.isnan(values)] = MISSING
        return Tokens(keys, lambda row: str(values[row]).removesuffix(".0"))


def refuse_codes(field: Field, batch: Batch, numbers: Array) -> None:
    """A column that was guessed to be numeric must not turn out to hold codes such as 00123."""
    cells, suspects = batch.cells[field.name], np.abs(numbers) >= 1e15
    if pa.types.is_floating(cells.type):
        return
    if not is_number_type(cells.type):
        offsets, data = texts.buffers(texts.trimmed(cells))
        if data.size:
            suspects |= (data.take(offsets[:-1], mode="clip") == ord("0")) & (numbers >= 1)
    for row in np.flatnonzero(suspects).tolist():
        if CODE.fullmatch(_text_at(batch, field.name, row)):
            advice = f"{option('--categorical', field.name)} or {option('--numeric', field.name)}"
            raise cell_error(
                batch, field.name, row, f"which looks like a code, among numbers. Pass {advice}"
            )


def unreadable_type(batch: Batch, column: str) -> InputError:
    return InputError(
        f"{batch.place(0)}: column {quoted(column)} is of the type {batch.cells[column].type}, "
        f"which snugfit cannot read. Pass {option('--ignore', column)}."
    )


def _floats(cells: Any) -> Array:
    return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
