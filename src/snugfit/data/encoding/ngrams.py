"""A text's tokens: its words, runs of those, and runs of its characters."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from snugfit.data.encoding import texts
from snugfit.data.encoding.keys import MISSING, OF_CHARACTERS, Names, combined
from snugfit.data.encoding.schema import CellRules, Field
from snugfit.data.tables.cells import Cells, Texts, as_strings, as_texts
from snugfit.memory.arrays import Array

_BETWEEN_WORDS = r"[^0-9a-z_\x{80}-\x{10FFFF}]+"

Spans = tuple[Array, Array, Texts]  # the keys of some tokens, their cells, and their texts


def growth_of(fields: list[Field]) -> int:
    """How many tokens these fields make for each word, at most."""
    return max(field.tokens_per_word for field in fields)


def tokens(cells: Cells, rules: CellRules, fields: list[Field]) -> tuple[Array, Array, Names]:
    """The keys, cells and names of the tokens of some fields, one field's after another's."""
    keys, owners, spelled = texts.words(cells, rules)
    if growth_of(fields) == 1:
        return keys, owners, lambda places: as_strings(spelled.take(places))
    rows, found = len(cells) // len(fields), list[Spans]()
    bounds = owners.searchsorted(np.arange(len(fields) + 1) * rows).tolist()
    for field, start, end in zip(fields, bounds, bounds[1:], strict=False):
        words = keys[start:end], owners[start:end], spelled.slice(start, end - start)
        own = [words, *(_runs_of_words(words, n) for n in range(2, field.ngrams + 1))]
        if field.char_ngrams:
            own = [(each & ~OF_CHARACTERS, *rest) for each, *rest in own]  # type: ignore[misc]
            own.append(_runs_of_characters(words, field.char_ngrams))
        found += own
    ends = np.cumsum([each.size for each, _, _ in found])
    spans = [each for _, _, each in found]
    keys, owners = (np.concatenate([each[k] for each in found]) for k in (0, 1))
    # Within a field they go row by row, so that those which come first do not depend on the batch.
    order = owners.argsort(kind="stable").astype(np.uint32)

    def names(places: Array) -> Any:
        places = order[places]
        groups = ends.searchsorted(places, "right")
        parts = [
            as_strings(each.take(places[groups == k] - (ends[k] - len(each))))
            for k, each in enumerate(spans)
        ]
        joined = pa.concat_arrays(parts).take(groups.argsort(kind="stable").argsort())
        return pc.replace_substring_regex(joined, _BETWEEN_WORDS, " ")

    return keys[order], owners[order], names


def _runs_of_words(words: Spans, count: int) -> Spans:
    keys, cells, spelled = words
    firsts = np.flatnonzero(cells[count - 1 :] == cells[: max(0, cells.size - count + 1)])
    spans = Texts(spelled.data, spelled.starts[firsts], spelled.ends[firsts + count - 1])
    return combined([keys[firsts + k] for k in range(count)]), cells[firsts], spans


def _runs_of_characters(words: Spans, count: int) -> Spans:
    """The character n-grams of each word, padded with _. A shorter word is taken whole."""
    keys, cells, spelled = words
    present = np.flatnonzero(keys != MISSING)
    padded = as_texts(pc.binary_join_element_wise("_", as_strings(spelled.take(present)), "_", ""))
    # Where each of UTF-8's characters begins, and then where the last ends.
    size = int(padded.ends[-1]) if present.size else 0
    places = np.append(np.flatnonzero(padded.data[:size] & 0xC0 != 0x80), size).astype(np.uint32)
    firsts, ends = places.searchsorted(padded.starts), places.searchsorted(padded.ends)
    runs = np.maximum(ends - firsts - count + 1, 1)
    starts = np.arange(runs.sum()) + (firsts - runs.cumsum() + runs).repeat(runs)
    spans = Texts(
        padded.data, places[starts], places[np.minimum(starts + count, ends.repeat(runs))]
    )
    return texts.exact_keys(spans) | OF_CHARACTERS, cells[present].repeat(runs), spans
