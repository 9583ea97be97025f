"""A `Dataset`'s options for curves, pairs and text, applied to the columns that it learns from."""

import dataclasses

from snugfit.data.dataset import Dataset, as_list, is_for_search
from snugfit.data.encoding.schema import Field
from snugfit.data.names import quoted
from snugfit.data.tables.table import Table
from snugfit.errors import InputError

# What `auto_features` tries. Runs of characters help with titles, and are costly in prose.
_SEARCHED_WORDS, _SEARCHED_CHARACTERS, _SHORT_TEXT = 2, 4, 150


class FeatureOptions:
    """The curves, pairs and text features that a `Dataset` asks for, resolved to columns."""

    def __init__(self, table: Table, data: Dataset, columns: list[str]) -> None:
        self._for_search, self._columns = is_for_search(data), columns
        self._text = data.ngrams, data.char_ngrams or 0, data.tfidf
        self._curves = {
            x for each in as_list(data.curve) for x in self._named(table, each, "--curve")
        }
        pairs = [pair for each in as_list(data.pair) for pair in self._paired(table, each)]
        self._in_pairs = {name for pair in pairs for name in pair}
        self.pairs = [list(map(columns.index, pair)) for pair in pairs]
        self._asks_for_text = self._text != (1, 0, False)
        self.has_ngrams = self._asks_for_text or self._for_search  # or TF-IDF, if there is text

    def applied(self, field: Field, mean_length: float) -> Field:
        """The field with its options set. `mean_length` is that of the column's values."""
        if field.name in self._curves:
            field = dataclasses.replace(field, curve=True)
        if field.kind == "date":
            has_trend = field.curve or field.name in self._in_pairs or self._for_search
            return dataclasses.replace(field, trend=has_trend)
        if field.kind != "text":
            return field
        words, characters, tfidf = self._text
        if self._for_search:
            words, tfidf = max(words, _SEARCHED_WORDS), True
            characters = characters or _SEARCHED_CHARACTERS * (mean_length < _SHORT_TEXT)
        return dataclasses.replace(
            field, ngrams=int(words), char_ngrams=int(characters), tfidf=bool(tfidf)
        )

    def check(self, fields: list[Field]) -> None:
        """Refuse an option for a column that has turned out to be of the wrong kind."""
        for field in fields:
            if field.curve and field.kind not in ("numeric", "date"):
                raise _wrong_kind(field, "--curve", "a number or a date")
            if field.name in self._in_pairs and field.kind == "text":
                raise _wrong_kind(field, "--pair", "a number, a date or a category")
        if self._asks_for_text and all(field.kind != "text" for field in fields):
            raise InputError(
                "N-grams and TF-IDF are for text, and no column is read as that. Name one with "
                "--text, or drop the option."
            )

    def _named(self, table: Table, given: str, option: str) -> list[str]:
        for name in (names := table.resolve(given, option)):
            if name not in self._columns:
                raise InputError(
                    f"{option} names {quoted(name)}, which is ignored or has another role. "
                    "Name a column that is learned from."
                )
        return names

    def _paired(self, table: Table, given: str) -> list[list[str]]:
        """The pairs that --pair names. A name may itself hold a colon or a comma."""
        splits = ((given[:at], given[at + 1 :]) for at, mark in enumerate(given) if mark == ":")
        parts = next((each for each in splits if all(map(table.has, each))), None)
        if not parts and "," in given:
            return [pair for each in given.split(",") for pair in self._paired(table, each)]
        names = [
            x for part in parts or given.split(":") for x in self._named(table, part, "--pair")
        ]
        if not len(names) == len(set(names)) == 2:
            raise InputError(f"--pair {given} must join two columns, as in a:b.")
        return [names]


def _wrong_kind(field: Field, option: str, wanted: str) -> InputError:
    return InputError(
        f"Column {quoted(field.name)} is read as {field.kind}, and {option} needs {wanted}. "
        "State its kind, such as with --numeric, or name another."
    )
