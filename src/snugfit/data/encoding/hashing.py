"""The kernels that turn texts into keys, and that find keys in a hash table."""

from typing import Any

import numpy as np

from snugfit.data.encoding.keys import FNV_PRIME, FNV_START, GOLDEN, MISSING, scrambled
from snugfit.memory.arrays import Array
from snugfit.runtime.interpreter import in_python
from snugfit.runtime.kernels import eight_bytes, exact_kernel, inlined

NOT_ASCII = 2  # in place of a key, until the text has been normalised

_NONE, _ONE, _HALF = np.uint64(0), np.uint64(1), np.uint64(32)
_EACH_BYTE, _TOP_BITS = np.uint64(0x0101010101010101), np.uint64(0x8080808080808080)
_LANES, _LONGEST_IN_A_LANE = 256, 40
_ZERO, _NINE, _A, _Z, _SPACE, _POINT, _MINUS = b"09az .-"


@inlined
def _is_space(byte: Any) -> Any:
    return byte == _SPACE or 9 <= byte <= 13


@inlined
def _without_point_zero(data: Array, start: Any, end: Any) -> Any:
    """A column of integers with missing values is often saved as 3.0, and elsewhere as 3."""
    point = end - _ONE
    while point > start and data[point] == _ZERO:
        point -= _ONE
    first = start + np.uint64(data[start] == _MINUS)
    if data[point] != _POINT or point <= first:
        return end
    for at in range(first, point):
        if not _ZERO <= data[np.uint64(at)] <= _NINE:
            return end
    return point


@inlined
def _key_of(data: Array, start: Any, end: Any, folding: Array) -> tuple[Any, Any]:
    """The key of a text and its length, once it is trimmed."""
    while start < end and _is_space(data[start]):
        start += _ONE
    while start < end and _is_space(data[end - _ONE]):
        end -= _ONE
    if start + _ONE < end and (data[end - _ONE] == _ZERO) & (data[end - _ONE - _ONE] <= _ZERO):
        end = _without_point_zero(data, start, end)
    state, seen, at = FNV_START, np.uint64(0), start
    while at < end:
        byte = folding[data[at]]
        state, seen, at = (state ^ byte) * FNV_PRIME, seen | byte, at + _ONE
    return np.uint64(NOT_ASCII) if seen > 255 else scrambled(state), end - start


@inlined
def _at_least(eight: Any, byte: int) -> Any:
    """The top bit of each of eight ASCII bytes that is no less than `byte`."""
    return (eight + _EACH_BYTE * np.uint64(128 - byte)) & _TOP_BITS


@inlined
def _hash_side_by_side(texts: Any, to_lower: Any, lanes: Array, out: Array) -> None:
    """As `_key_of`, in loops that vectorise. A text that needs more than lower case gets MISSING.

    `to_lower` is _TOP_BITS or 0, and `lanes` is scratch space.
    """
    (data, starts, ends), eights, doubts = texts, lanes[0], lanes[1]
    longest: Any = np.uint32(0)
    for cell in range(out.size):
        length = np.uint32(ends[cell] - starts[cell])
        out[cell], longest = FNV_START, max(longest, length)
        doubts[cell] = (length > _LONGEST_IN_A_LANE) | (np.int64(ends[cell]) + 8 > data.size)
    for done in range(0, min(longest, _LONGEST_IN_A_LANE, data.size - 8), 8):
        for cell in range(out.size):
            eights[cell] = eight_bytes(data, np.uint64(min(starts[cell] + done, data.size - 8)))
        for cell in range(out.size):
            eight, state = eights[cell], out[cell]
            left: Any = np.int64(ends[cell] - starts[cell]) - done
            # Padding and a point, as in 3.0, may have to go, and other scripts must be normalised.
            is_point = _at_least(eight, _POINT) ^ _at_least(eight, _POINT + 1)
            doubted = (eight | ~_at_least(eight, _SPACE + 1) | is_point) & _TOP_BITS
            doubts[cell] |= doubted << np.uint64(64 - 8 * min(left, 8)) if left > 0 else _NONE
            is_upper = _at_least(eight, _A - 32) ^ _at_least(eight, _Z - 31)
            eight |= (is_upper & to_lower) >> np.uint64(2)
            for place in range(8):
                byte = eight >> np.uint64(8 * place) & np.uint64(255)
                state = (state ^ byte) * FNV_PRIME if place < left else state
            out[cell] = state
    for cell in range(out.size):
        out[cell] = _NONE if doubts[cell] else scrambled(out[cell])


in_python(_hash_side_by_side, lambda texts, to_lower, lanes, out: out.fill(MISSING))


@exact_kernel
def hash_texts(
    texts: tuple[Array, Array, Array], folding: Array, markers: Array, longest: int, out: Array
) -> bool:
    """out[i] = the key of text i, trimmed, and with `folding[byte]` for each byte.

    `folding` may put ASCII in lower case. A text with a byte that folds past 255 gives NOT_ASCII.
    Returns whether any does. `markers` has keys of up to `longest` bytes, and below each what
    takes its place.
    """
    (data, starts, ends), lanes, has_others = texts, np.empty((2, _LANES), np.uint64), False
    to_lower = _TOP_BITS if folding[_A - 32] == _A else _NONE
    for first in range(0, out.size, _LANES):
        some = slice(first, first + _LANES)
        keys, own_starts, own_ends = out[some], starts[some], ends[some]
        _hash_side_by_side((data, own_starts, own_ends), to_lower, lanes, keys)
        for cell in range(keys.size):
            start, end = np.uint64(own_starts[cell]), np.uint64(own_ends[cell])
            key, length = keys[cell], end - start
            if key == MISSING:
                key, length = _key_of(data, start, end, folding)
                keys[cell], has_others = key, has_others or key == NOT_ASCII
            for marker in range(markers.shape[1] if np.int64(length) <= longest else 0):
                if key == markers[0, marker]:
                    keys[cell] = markers[1, marker]
    return has_others


@inlined
def _is_in_a_word(byte: Any) -> Any:
    return _A <= byte <= _Z or _ZERO <= byte <= _NINE or byte >= 128


@exact_kernel
def hash_words(texts: tuple[Array, Array, Array], keys: Array, spans: Array) -> int:
    """Note the key of each run of letters and digits, and its cell, start and end.

    An empty text gets the one key MISSING. Returns how many there are, whatever the room for them.
    """
    data, starts, ends = texts
    count: Any = 0
    for cell in range(starts.size):
        at = start = np.uint64(starts[cell])
        state, end = FNV_START, np.uint64(ends[cell])
        is_empty = at == end
        while at <= end:
            if at < end and _is_in_a_word(data[at]):
                state = (state ^ np.uint64(data[at])) * FNV_PRIME
            else:
                if (at > start or is_empty) and count < keys.size:
                    keys[count] = np.uint64(MISSING) if is_empty else scrambled(state)
                    spans[0, count], spans[1, count], spans[2, count] = cell, start, at
                count += at > start or is_empty
                state, start = FNV_START, at + _ONE
            at += _ONE
    return count


@inlined
def salted(key: Any, field: Any) -> Any:
    """One table holds the keys of all fields, so each field shifts its own."""
    return key + np.uint64(field) * GOLDEN


@inlined
def slot_of(table: Array, keys: Array, key: Any) -> Any:
    """Open addressing. `table` has places in `keys`, and -1 in its free slots."""
    mask = np.uint64(table.size - 1)
    slot = (key >> _HALF) & mask
    while table[slot] >= 0 and keys[np.uint64(table[slot])] != key:
        slot = (slot + _ONE) & mask
    return slot


@exact_kernel
def _fill(table: Array, keys: Array) -> None:
    for place in range(keys.size):
        table[slot_of(table, keys, keys[place])] = place


def table_for(keys: Array, room: int) -> Array:
    """A hash table of `keys`, which stays fast until it has `room` of them."""
    _fill(table := np.full(1 << (2 * room).bit_length(), -1, np.int32), keys)
    return table


@inlined
def high_bits(key: Any) -> Any:
    """All of a key that its bucket depends on, or 0 for a missing value."""
    return max(np.uint32(key >> _HALF), np.uint32(1)) if key & _ONE else np.uint32(0)
