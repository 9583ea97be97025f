"""Reading the fields of a batch, kind by kind: keys, numbers, dates and words."""

import shlex
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from snugfit.data.encoding import ngrams, quantities, texts
from snugfit.data.encoding.encoders import Binned
from snugfit.data.encoding.keys import MISSING, Names, Tokens, combined, scrambled
from snugfit.data.encoding.schema import OFFSETS, CellRules, Field
from snugfit.data.names import printable, quoted
from snugfit.data.tables.batch import Batch
from snugfit.data.tables.cell_format import AmbiguousCellError, CellError
from snugfit.data.tables.cells import Cells, as_strings
from snugfit.data.tables.dates import HOURS
from snugfit.errors import InputError
from snugfit.memory.arrays import Array

_KEYED = ("categorical", "bin", "time", "cross")


class FieldsByKind(NamedTuple):
    """The numbers of the fields that are parsed as keys, as numbers, as dates and as words."""

    keys: Array
    numbers: Array
    dates: Array
    words: Array

    @staticmethod
    def of(fields: list[Field]) -> "FieldsByKind":
        kinds = np.array([field.kind for field in fields], str)
        keyed = np.concatenate([np.flatnonzero(kinds == kind) for kind in _KEYED])
        others = ("numeric", *OFFSETS), "date", "text"
        return FieldsByKind(keyed, *(np.flatnonzero(np.isin(kinds, each)) for each in others))


class ParsedFields(NamedTuple):
    """A batch's fields, parsed but not yet encoded. Each matrix has a row for each field."""

    kinds: FieldsByKind
    keys: Array
    numbers: Array
    dates: Array
    words: list[Tokens]


class ReadingOptions(NamedTuple):
    """The columns that batches have, and the rules for parsing their cells."""

    columns: list[str]  # of the batches
    rules: CellRules
    learning: bool  # a fitted model's kinds can no longer be changed
    literal: frozenset[str] = frozenset()  # words for a null that may also be levels
    guessed: frozenset[str] = frozenset()  # the columns whose kind the user did not give
    labels: bool = False


class FieldGroup:
    """Some fields, each of which is one column, and all of which are read alike."""

    def __init__(self, fields: list[Field], reading: ReadingOptions) -> None:
        places = {name: place for place, name in enumerate(reading.columns)} if fields else {}
        self.fields, self._reading = fields, reading
        self.places = np.array([places[field.name] for field in fields], int)
        self._units = np.array([field.unit for field in fields], str)
        self._guessed = np.array([field.name in reading.guessed for field in fields], bool)

    def keys(self, batch: Batch) -> Array:
        _, rules, learning, literal, *_ = self._reading
        # A text file has no other way to write a null than such words.
        literal = literal if batch.is_typed or not learning else frozenset()
        return self.read(batch, np.uint64, lambda x, _: texts.categories(x, rules, literal))

    def numbers(self, batch: Batch) -> Array:
        def read(cells: Cells, which: Array) -> Array:
            own = self._units[which], self._guessed[which]
            return quantities.numbers(cells, batch.cell_format, self._reading.rules, *own)

        return self.read(batch, float, read)

    def dates(self, batch: Batch) -> Array:
        def read(cells: Cells, which: Array) -> Array:
            zones = self._units[which]
            return quantities.dates(cells, batch.cell_format, self._reading.rules, zones)

        return self.read(batch, HOURS, read)

    def hours(self, batch: Batch) -> Array:
        return self.read(batch, int, lambda cells, _: quantities.hours(cells, self._reading.rules))

    def read(self, batch: Batch, dtype: Any, read: Callable[[Cells, Array], Array]) -> Array:
        """A row for each field, from `read` of each type's cells and of which fields they are."""
        found = self.by_type(batch, read)
        if len(found) == 1:
            return found[0][1].reshape(-1, batch.size)
        matrix = np.empty((len(self.fields), batch.size), dtype)
        for which, values in found:
            matrix[which] = values.reshape(-1, batch.size)
        return matrix

    def by_type(self, batch: Batch, read: Callable[[Cells, Array], Any]) -> list[tuple[Array, Any]]:
        found = []
        for which, cells in batch.select(self.places) if self.fields else ():
            try:
                found.append((which, read(cells, which)))
            except CellError as error:
                place, row = divmod(error.cell, batch.size)
                raise self._refusal(batch, int(which[place]), row, error) from None
            except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
                raise self._unreadable(batch, which.tolist()) from None
        return found

    def names(self, batch: Batch, cells: Array, *, as_written: bool = False) -> Any:
        """The texts of some cells, by their places in a matrix."""
        fields, rows = np.divmod(cells, batch.size)
        groups, places = batch.slots[self.places[fields]].T
        at = places * batch.size + rows
        found = [
            texts.trimmed(texts.as_levels(each.take(at[groups == number])), as_written=as_written)
            for number, each in enumerate(batch.groups)
            if number in groups
        ]
        in_order = pa.concat_arrays([pa.array([], pa.string()), *found])
        return in_order.take(groups.argsort(kind="stable").argsort())

    def error(self, batch: Batch, field: int, row: int, complaint: str) -> InputError:
        name, value = self.fields[field].name, batch.text_at(self.places[field], row)
        return InputError(
            f"{batch.place(row)}: column {quoted(name)} holds {quoted(value)}, {complaint}."
        )

    def _refusal(self, batch: Batch, field: int, row: int, error: CellError) -> InputError:
        as_categories = option("--categorical", name := self.fields[field].name)
        if isinstance(error, AmbiguousCellError):
            return self.error(batch, field, row, str(error))
        if isinstance(error, quantities.CodeError):
            advice = f"Pass {as_categories} or {option('--numeric', name)}"
        elif self._reading.labels and not self._reading.learning:
            advice = "Label the rows as in training"
            if batch.text_at(self.places[field], row).lower() in ("true", "false"):
                advice = "The model's labels are numbers, so write 1 for True and 0 for False"
        else:
            advice = f"Pass {option('--missing', batch.text_at(self.places[field], row))}"
            advice += f" or {as_categories}" * self._reading.learning
        return self.error(batch, field, row, f"{error}. {advice}")

    def _unreadable(self, batch: Batch, fields: list[int]) -> InputError:
        for field in [*fields, fields[0]]:
            try:
                as_strings(cells := batch.column(self.places[field]))
            except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
                break
        name = self.fields[field].name
        return InputError(
            f"{batch.place(0)}: column {quoted(name)} is of the type {cells.type}, "
            f"which snugfit cannot read. Pass {option('--ignore', name)}."
        )


def option(flag: str, value: str) -> str:
    """A flag and its value, quoted so that they can be pasted into a shell."""
    return f"{flag} {shlex.quote(printable(value))}"


class FieldReader:
    """Parses all the features of a batch, with one `FieldGroup` for each kind."""

    def __init__(self, fields: list[Field], reading: ReadingOptions) -> None:
        def of_kind(kind: str) -> FieldGroup:
            return FieldGroup([field for field in fields if field.kind == kind], reading)

        self.kinds, self._rules = FieldsByKind.of(fields), reading.rules
        self._categories, self._bins, self._hours = map(of_kind, _KEYED[:3])
        self._numbers, self._dates, self._texts = map(of_kind, ("numeric", "date", "text"))
        in_a_cross = reading._replace(literal=frozenset(), guessed=frozenset())
        self._offsets = [FieldGroup([each], in_a_cross) for each in fields if each.kind in OFFSETS]
        self._crosses = [
            [FieldGroup([part], in_a_cross) for part in field.parts]
            for field in fields
            if field.parts
        ]

    def read(self, batch: Batch) -> tuple[ParsedFields, Names, list[Names]]:
        """The parsed fields, and functions that give the names of their keys and of their words."""
        keys = self._categories.keys(batch)
        crosses = [[_as_category(part, batch) for part in parts] for parts in self._crosses]
        if len(keys) < self.kinds.keys.size:
            bins, hours = Binned.bins(self._bins.numbers(batch)), self._hours.hours(batch)
            crossed = (combined([own for own, _ in parts]) for parts in crosses)
            binned = _number_keys(bins, bins == Binned.MISSING_BIN)
            keys = np.vstack([keys, binned, _number_keys(hours, hours < 0), *crossed])

        def names(cells: Array) -> Any:
            fields, rows = np.divmod(cells, batch.size)
            plain, first_cross = len(self._categories.fields), len(keys) - len(crosses)
            found = [self._categories.names(batch, cells[fields < plain], as_written=True)]
            nameless = np.count_nonzero((plain <= fields) & (fields < first_cross))
            found.append(pa.repeat("", nameless))
            for field, parts in enumerate(crosses, first_cross):
                named = (name(rows[fields == field]) for _, name in parts)
                found.append(pc.binary_join_element_wise(*named, ":"))
            return pa.concat_arrays(found)

        words, word_names = [], []
        for which, found in self._texts.by_type(batch, self._tokens):
            own, cells, spelled = found
            bounds = cells.searchsorted(np.arange(which.size + 1, dtype=np.uint32) * batch.size)
            words.append(Tokens(own, self.kinds.words[which], bounds, cells % batch.size))
            word_names.append(spelled)
        numbers = self._numbers.numbers(batch)
        for column in self._offsets:
            numbers = np.vstack([numbers, _offsets(column, batch)])
        parsed = ParsedFields(self.kinds, keys, numbers, self._dates.dates(batch), words)
        return parsed, names, word_names

    def _tokens(self, cells: Cells, which: Array) -> tuple[Array, Array, Names]:
        return ngrams.tokens(cells, self._rules, [self._texts.fields[k] for k in which])


def _offsets(column: FieldGroup, batch: Batch) -> Array:
    numbers, is_exposure = column.numbers(batch)[0], column.fields[0].kind == "exposure"
    if not (valid := numbers > 0 if is_exposure else ~np.isnan(numbers)).all():
        complaint = "which is no offset. Give every row a number"
        if is_exposure:
            complaint = "and an exposure must be above 0. Fix it, or drop the row"
        raise column.error(batch, 0, int(valid.argmin()), complaint)
    return np.log(numbers) if is_exposure else numbers


def _number_keys(numbers: Array, missing: Array) -> Array:
    keys = scrambled(numbers.astype(np.int64).view(np.uint64))
    return np.where(missing, np.uint64(MISSING), keys)


def _as_category(part: FieldGroup, batch: Batch) -> tuple[Array, Names]:
    """The keys of one column of a cross, and their names by row."""
    kind = part.fields[0].kind
    if kind == "categorical":
        keys = part.keys(batch)[0]
    elif kind == "bin":
        values = Binned.bins(part.numbers(batch)[0])
        keys = scrambled(values.astype(np.uint64))
    elif kind == "time":
        keys = _number_keys(values := part.hours(batch)[0], values < 0)
    else:
        values = (
            part.dates(batch)[0].astype("M8[D]") if kind == "date" else part.numbers(batch)[0] + 0.0
        )
        keys = _number_keys(values.view(np.int64), np.isnan(values))

    def names(rows: Array) -> Any:
        if kind == "categorical":
            found = part.names(batch, rows, as_written=True)
        else:
            show = Binned.label if kind == "bin" else lambda value: str(value).removesuffix(".0")
            found = pa.array(map(show, values[rows]), pa.string())
        return pc.if_else(pa.array(keys[rows] == MISSING), "missing", found)

    return keys, names
