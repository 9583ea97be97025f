"""The cells of many columns in one array, so that one call can work on them all."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute

from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import exact_kernel

Cells = Any  # `Texts`, or a pyarrow.Array of any type: one column's cells after another's
Group = tuple[list[int], Cells]  # some columns of one type, by their places, and their cells


@dataclass
class Texts:
    """An array of strings, as spans of one UTF-8 buffer. It slices as a pyarrow.Array does."""

    data: Array
    starts: Array  # uint32
    ends: Array
    type = pa.string()

    def __len__(self) -> int:
        return self.starts.size

    def take(self, places: Array) -> "Texts":
        return Texts(self.data, self.starts[places], self.ends[places])

    def slice(self, start: int, count: int) -> "Texts":
        return Texts(self.data, self.starts[start:][:count], self.ends[start:][:count])

    @property
    def arrays(self) -> tuple[Array, Array, Array]:
        return read_only(self.data), read_only(self.starts), read_only(self.ends)


def read_only(array: Array) -> Array:
    """A read-only view, so that Numba does not compile a kernel for writable arrays too."""
    view = array.view()
    view.flags.writeable = False
    return view


def is_number_type(kind: Any) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    )


def is_date_type(kind: Any) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def as_texts(cells: Cells) -> Texts:
    """The cells as `Texts`, in which a null is an empty string."""
    if isinstance(cells, Texts):
        return cells
    strings = as_strings(cells)
    strings = strings.fill_null("") if strings.null_count else strings
    _, offsets, data = strings.buffers()
    offsets = np.frombuffer(offsets, np.uint32, len(strings) + 1, 4 * strings.offset)
    return Texts(np.frombuffer(data or b"", np.uint8), offsets[:-1], offsets[1:])


def as_strings(cells: Cells) -> Any:
    """The cells as a pyarrow.StringArray."""
    if isinstance(cells, Texts):
        offsets = np.zeros(len(cells) + 1, np.uint32)
        np.cumsum(cells.ends - cells.starts, out=offsets[1:])
        _gather(*cells.arrays, data := np.empty(offsets[-1], np.uint8))
        return strings_of(offsets, data)
    if pa.types.is_dictionary(cells.type):
        return as_strings(cells.dictionary).take(cells.indices)
    return cells if cells.type == pa.string() else cells.cast(pa.string())


def strings_of(offsets: Array, data: Array) -> Any:
    return pa.StringArray.from_buffers(offsets.size - 1, pa.py_buffer(offsets), pa.py_buffer(data))


def bytes_in(texts: Texts) -> Array:
    """The bytes of texts that lie end to end, as those of an Arrow array do."""
    return texts.data[texts.starts[0] : texts.ends[-1]] if len(texts) else texts.data[:0]


@exact_kernel
def _gather(data: Array, starts: Array, ends: Array, out: Array) -> None:
    filled = np.uint64(0)
    for cell in range(starts.size):
        for at in range(starts[cell], ends[cell]):
            out[filled] = data[np.uint64(at)]
            filled += np.uint64(1)


def places_by_type(types: list[Any]) -> list[list[int]]:
    places: dict[Any, list[int]] = {}
    for place, kind in enumerate(types):
        places.setdefault(kind, []).append(place)
    return list(places.values())


def joined(columns: list[Any]) -> Cells:
    """Arrow arrays of one type as one, which holds on to none of their memory."""
    kind = columns[0].type
    if not pa.types.is_dictionary(kind):
        cells = pa.concat_arrays(columns)
        return cells.cast(pa.string()) if pa.types.is_string_view(kind) else cells
    # Arrow would hash every entry to merge the dictionaries. Entries may as well repeat.
    entries, codes = zip(*map(_compact, columns), strict=True)
    sizes = np.array(list(map(len, entries)), np.int32)
    shifts = np.repeat(sizes.cumsum(dtype=np.int32) - sizes, len(columns[0]))
    shifted = pa.compute.add(pa.concat_arrays(codes).cast(pa.int32()), pa.array(shifts))
    return pa.DictionaryArray.from_arrays(shifted, pa.concat_arrays(entries), safe=False)


def _compact(cells: Any) -> tuple[Any, Any]:
    """A dictionary array's entries and codes, with no more entries than it has cells."""
    entries, codes = cells.dictionary, cells.indices
    if pa.types.is_string_view(entries.type):  # which Arrow cannot take from
        entries = entries.cast(pa.string())
    if len(entries) <= len(codes):
        return entries, codes
    used = codes.dictionary_encode()
    return entries.take(used.dictionary), used.indices.cast(codes.type)
