"""The levels of many fields, each numbered as it is first seen."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from snugfit.data.encoding.hashing import high_bits, salted, slot_of, table_for
from snugfit.data.encoding.keys import GOLDEN, Names, Tokens
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import exact_kernel, inlined

_ONE = np.uint64(1)
_LONGEST_NAME = 200
_GROWTH_BYTES = 48  # for each level: its copy, and its share of a table of twice the size


class _LevelArrays(NamedTuple):
    """The key, the field and the row counts of each level, by its code, with room for more."""

    keys: Array  # salted
    fields: Array
    rows: Array  # of each of two classes


class Levels:
    """A dictionary encoder for many categorical fields: it gives each new level the next code.

    A field's levels are listed until it has over `most`, not counting missing values. It has then
    overflowed, and its further keys are only hashed.
    """

    def __init__(self, fields: int, most: int) -> None:
        self.size, self._most = 0, most
        self.counts = np.zeros(fields, np.int64)  # of levels, up to one over the most
        self.late_missing = np.zeros(fields, np.int64)  # that came after the list was full
        self._listed = _LevelArrays(
            np.empty(0, np.uint64), np.empty(0, np.int32), np.empty((0, 2), int)
        )
        self._table = table_for(self._listed.keys, 0)
        self._latest = 0  # twice the new levels of the last batch: a bound for the next, as a rule
        self._names = [pa.array([], pa.string())]

    @property
    def overflowed(self) -> Array:
        return self.counts > self._most

    @property
    def rows(self) -> Array:
        """How many of each class each level has."""
        return self._listed.rows[: self.size]

    @property
    def fields(self) -> Array:
        return self._listed.fields[: self.size]

    @property
    def keys(self) -> Array:
        return self._listed.keys[: self.size] - self.fields.astype(np.uint64) * GOLDEN

    def add(self, tokens: Tokens, names: Names, classes: Array | None = None) -> Array:
        """Each key's code or, for a field that has now overflowed, its `high_bits`.

        With one key a row, `classes` has 0 or 1 for each row.
        """
        codes, found = np.empty(tokens.keys.size, np.uint32), []
        classes, done = np.empty(0, np.uint8) if classes is None else classes, (0, 0)
        while done[0] < tokens.fields.size:
            if (before := self.size) == self._listed.keys.size:
                self._grow()
            firsts = np.empty(min(codes.size, self._listed.keys.size - before), int)
            state = self._table, self._listed, self.counts, self.late_missing
            self.size, done = _code(
                tokens[:3], classes, state, self._most, before, done, codes, firsts
            )
            found.append(firsts[: self.size - before])
        self._latest = 2 * sum(each.size for each in found)
        if found and (firsts := np.concatenate(found)).size:
            self._names.append(pc.utf8_slice_codeunits(names(firsts), 0, _LONGEST_NAME))
        return codes

    def growth_bytes(self, keys: int) -> int:
        """What adding so many keys may allocate at once, beyond what each new level takes."""
        room = self._listed.keys.size
        return _GROWTH_BYTES * room if self.size + min(keys, self._latest) >= room else 0

    def _grow(self) -> None:
        room = max(1023, 2 * self.size + 1)
        grown = _LevelArrays(*(np.zeros((room, *x.shape[1:]), x.dtype) for x in self._listed))
        for new, old in zip(grown, self._listed, strict=True):
            new[: self.size] = old[: self.size]
        self._listed, self._table = grown, table_for(grown.keys[: self.size], room)

    def keys_of(self, fields: Array) -> Tokens:
        """The listed keys of some fields, whose numbers ascend."""
        codes = np.flatnonzero(np.isin(self.fields, fields))
        codes = codes[self.fields[codes].argsort(kind="stable")]
        owners = self.fields[codes]
        keys = self._listed.keys[codes] - owners.astype(np.uint64) * GOLDEN
        return Tokens(keys, fields, np.append(owners.searchsorted(fields), codes.size))

    def by_field(self) -> tuple[Tokens, Array, Any]:
        """The keys of every field, in the order that they were seen; their codes; their names."""
        codes = self.fields.argsort(kind="stable")
        fields = np.arange(self.counts.size)
        bounds = np.append(0, np.bincount(self.fields, minlength=fields.size).cumsum())
        return (
            Tokens(self.keys[codes], fields, bounds),
            codes,
            pa.concat_arrays(self._names).take(codes),
        )

    def merge(self, later: "Levels", *, swapped: bool) -> None:
        """Add the levels of later rows. `swapped`: those have the two classes in reverse."""
        tokens, theirs, names = later.by_field()
        ours = self.add(tokens, names.take)
        self.counts[later.overflowed] = self._most + 1
        is_listed = ~self.overflowed[fields := later.fields[theirs]]
        self.rows[ours[is_listed]] += later.rows[theirs[is_listed], :: -1 if swapped else 1]
        missing = later.rows[theirs].sum(axis=1) * (~is_listed & (tokens.keys & _ONE == 0))
        self.late_missing += later.late_missing + np.bincount(
            fields, missing, self.counts.size
        ).astype(int)

    def __getstate__(self) -> dict[str, Any]:
        """Without the spare room, and so without the table, which `_grow` makes anew."""
        listed = _LevelArrays(*(each[: self.size] for each in self._listed))
        return vars(self) | {"_listed": listed, "_table": self._table[:0]}


@exact_kernel
def _code(
    tokens: tuple[Array, Array, Array],
    classes: Array,
    state: tuple[Array, _LevelArrays, Array, Array],
    most: int,
    size: int,
    done: tuple[int, int],
    codes: Array,
    firsts: Array,
) -> tuple[int, tuple[int, Any]]:
    """Go on after the `done` fields and keys, until the end or until the lists are full.

    `firsts` gets the place of each new level's first key. Returns the new `size` and `done`.
    """
    (keys, fields, bounds), (table, (known, owners, rows), counts, late_missing) = tokens, state
    first_new = size
    for place in range(done[0], fields.size):
        field, start, end = fields[place], np.uint64(bounds[place]), np.uint64(bounds[place + 1])
        resumed = at = max(start, np.uint64(done[1]))
        while counts[field] <= most:
            at = _known(keys, at, end, field, table, known, codes)
            if at == end:
                break
            if size == known.size:
                _count_classes(codes[resumed:at], classes[resumed - start :], rows)
                return size, (place, np.int64(at))
            counts[field] += np.int64(keys[at] & _ONE)
            if counts[field] <= most:
                known[size], owners[size], firsts[size - first_new] = (
                    salted(keys[at], field),
                    field,
                    at,
                )
                table[slot_of(table, known, known[size])] = size
                size += 1
        _count_classes(codes[resumed:at], classes[resumed - start :], rows)
        if counts[field] > most:
            _hash(keys[start:end], codes[start:end])
            late_missing[field] += _zeros(codes[at:end]) if classes.size else 0
    return size, (fields.size, 0)


@inlined
def _known(
    keys: Array, at: Any, end: Any, field: Any, table: Array, known: Array, codes: Array
) -> Any:
    """Look keys up until one is new. Returns its place, or the end."""
    while at < end:
        code = table[slot_of(table, known, salted(keys[at], field))]
        if code < 0:
            break
        codes[at] = code
        at += _ONE
    return at


@inlined
def _count_classes(codes: Array, classes: Array, rows: Array) -> None:
    for at in range(min(codes.size, classes.size)):
        rows[codes[at], classes[at]] += 1


@inlined
def _hash(keys: Array, codes: Array) -> None:
    for at in range(keys.size):
        codes[at] = high_bits(keys[at])


@inlined
def _zeros(codes: Array) -> int:
    count = 0
    for at in range(codes.size):
        count += codes[at] == 0
    return count
