"""One text's features, as `encoding/ngrams.py` makes them for a batch."""

import re
import unicodedata
from collections import Counter

from snugfit.data.encoding.encoders import Hashed
from snugfit.data.encoding.schema import Field
from snugfit.data.records.cells import combined, key_of, lowered

_WORD = re.compile("[0-9a-z\x80-\U0010ffff]+")


def bucket_counts(text: str, field: Field, encoder: Hashed) -> Counter[int]:
    text = lowered(text)
    if not text.isascii():
        text = "".join(" " if unicodedata.category(each)[0] in "PZ" else each for each in text)
    words = _WORD.findall(text)
    keys, runs = list(map(key_of, words)), list[int]()
    for count in range(2, field.ngrams + 1):
        runs += (combined(keys[at : at + count]) for at in range(len(keys) - count + 1))
    buckets = encoder.buckets // 2 if encoder.characters else encoder.buckets
    found = Counter((key >> 32) * buckets >> 32 for key in keys + runs)
    for word in words if (count := field.char_ngrams) else ():
        padded = f"_{word}_"
        pieces = (padded[at : at + count] for at in range(max(1, len(padded) - count + 1)))
        found.update(buckets + ((key_of(each) >> 32) * buckets >> 32) for each in pieces)
    return found
