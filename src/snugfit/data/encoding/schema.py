"""An encoding: which columns are read, as what, and the features that each becomes."""

import bisect
import dataclasses
import functools
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.encoding.encoders import ENCODERS, Binned, Encoder, Standardised
from snugfit.data.labels import Label
from snugfit.data.matrices import SparseRows
from snugfit.memory.arrays import Array

JSON_GROWTH = 6  # bytes of Python objects and text for each byte of a saved encoding
_BYTES_PER_LEVEL = 300  # its key and name as Python objects, in a lookup table and as JSON
_CHARACTERS_PER_WORD = 6
OFFSETS = ("offset", "exposure")


@dataclass(slots=True)
class Field:
    """A column, or a cross of several, and how its cells are read."""

    name: str
    kind: str  # numeric, bin, date, time, categorical, text, cross, offset or exposure
    unit: str = ""  # that follows or precedes every number; for dates, the zone of their clock
    parts: tuple["Field", ...] = ()
    utc_offsets: tuple[int, ...] = ()  # of dates as text, in minutes
    curve: bool = False  # whether the user asked for one
    trend: bool = False  # whether a date is a number too
    ngrams: int = 1  # these three are for text, as in `Dataset`
    char_ngrams: int = 0
    tfidf: bool = False

    @property
    def columns(self) -> list[str]:
        return [part.name for part in self.parts] or [self.name]

    @property
    def split_by(self) -> str:
        """Either "group" or "time", for a field that rows are split by."""
        return "group" if self.kind == "categorical" else "time"

    @property
    def tokens_per_word(self) -> int:
        """About how many features a word of its text gives."""
        return self.ngrams + _CHARACTERS_PER_WORD * bool(self.char_ngrams)

    def to_json(self) -> dict[str, Any]:
        return _parameters(self) | {"parts": tuple(part.to_json() for part in self.parts)}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Field":
        parts, offsets = map(cls.from_json, saved["parts"]), saved.get("utc_offsets", ())
        return dataclasses.replace(cls(**saved), parts=tuple(parts), utc_offsets=tuple(offsets))


@dataclass
class CellRules:
    """Which words mean a missing value, and whether letter case tells categories apart."""

    missing: list[str]  # in lower case
    keep_case: bool


@dataclass
class Target:
    """The column of labels. If they are words, their keys and what each is called."""

    field: Field
    keys: list[int]
    labels: list[Label]


class SavedDialect(NamedTuple):
    """How the training data's text was written. New text is tried that way too."""

    separator: str | None = None
    encoding: str = "utf-8"
    quotes: bool | None = None


class Baseline(NamedTuple):
    """What a field was like in training, for new data to be compared with."""

    rows: int  # 0 before version 6, whose shares are only upper bounds
    missing: float  # as a share of the rows
    unseen: float  # the share that new rows of the same kind are likely to have, at most
    range: tuple[float, float] | None = None  # of a number


class Units(NamedTuple):
    """The standardised features, which ascend, and what each was shifted and divided by."""

    features: Array = np.empty(0, int)
    means: Array = np.empty(0)
    scales: Array = np.empty(0)

    def unscaled(self, rows: SparseRows) -> SparseRows:
        """With each number as its distance from the mean, in the column's own unit."""
        if not self.features.size:
            return rows
        places = self.features[:-1].searchsorted(rows.indices)
        scales = np.where(self.features[places] == rows.indices, self.scales[places], 1.0)
        return SparseRows(rows.offsets, rows.indices, rows.values * scales)


@dataclass
class Encoding:
    """All that is needed to turn a table's rows into features. Models and stores save it."""

    fields: list[Field]
    encoders: list[Encoder]
    target: Target
    rules: CellRules
    # These two are for a new file that does not show its own spelling.
    decimal: str | None = dataclasses.field(compare=False)
    day_first: bool | None
    headerless_width: int | None
    dialect: SavedDialect = dataclasses.field(default=SavedDialect(), compare=False)
    weight: Field | None = dataclasses.field(default=None, compare=False)
    baselines: list[Baseline] = dataclasses.field(default_factory=list, compare=False)
    pairs: list[list[int]] = dataclasses.field(default_factory=list)  # of fields, the user's
    split: Field | None = dataclasses.field(default=None, compare=False)  # the time or the group

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "baselines" not in state:  # it was pickled before models had them
            self.baselines = []
            described = self.to_json() | {"is_filled": vars(self).pop("is_filled", None)}
            del described["baselines"]
            self.baselines = _baselines(described)

    @functools.cached_property
    def starts(self) -> list[int]:
        """Each field's first feature, then the number of features."""
        return [0, *itertools.accumulate(encoder.width for encoder in self.encoders)]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for field in self.fields for name in field.columns))

    @property
    def working_bytes(self) -> int:
        """What it takes to index the levels, and to write them as JSON or read them back."""
        return _BYTES_PER_LEVEL * sum(len(getattr(each, "levels", ())) for each in self.encoders)

    @property
    def takes_arrays(self) -> bool:
        """Whether it was learned from numbers alone, with the labels given apart."""
        return not self.target.field.name and all(x.kind == "numeric" for x in self.fields)

    @property
    def offset_feature(self) -> int | None:
        """The feature that holds each row's offset. Its weight is always 1."""
        has_one = self.fields and self.fields[-1].kind in OFFSETS
        return self.starts[-2] if has_one else None

    def feature_name(self, feature: int) -> str:
        place = bisect.bisect_right(self.starts, feature) - 1
        column = self.fields[place].name
        return self.encoders[place].feature_name(column, feature - self.starts[place])

    def to_original_units(self, coef: Array, intercept: Array) -> tuple[Array, Array]:
        """The same model for numbers as they are written, with the mean for a missing one."""
        coef, intercept = coef.copy(), intercept.copy()
        for feature, encoder in self._standardised():
            coef[:, feature] /= encoder.scale
            intercept -= coef[:, feature] * encoder.mean
        return coef, intercept

    def from_original_units(self, coef: Array, intercept: Array) -> tuple[Array, Array]:
        coef, intercept = coef.copy(), intercept.copy()
        for feature, encoder in self._standardised():
            intercept += coef[:, feature] * encoder.mean
            coef[:, feature] *= encoder.scale
        return coef, intercept

    def among_all_bins(self) -> Array:
        """Marks its features among those that it would have with a feature for every bin."""
        every_bin = np.arange(Binned.MISSING_BIN + 1)
        return np.concatenate(
            [
                np.isin(every_bin, [*x.seen, x.MISSING_BIN])
                if isinstance(x, Binned)
                else np.ones(x.width, bool)
                for x in self.encoders
            ]
        )

    def scales(self) -> dict[int, float]:
        """What each standardised feature was divided by."""
        return {feature: encoder.scale for feature, encoder in self._standardised()}

    def units(self) -> "Units":
        found = np.reshape([(k, x.mean, x.scale) for k, x in self._standardised()], (-1, 3))
        return Units(found[:, 0].astype(int), found[:, 1], found[:, 2])

    def _standardised(self) -> list[tuple[int, Standardised]]:
        pairs = zip(self.starts, self.encoders, strict=False)
        return [(start, encoder) for start, encoder in pairs if isinstance(encoder, Standardised)]

    def to_json(self) -> dict[str, Any]:
        names = {encoder: name for name, encoder in ENCODERS.items()}
        return _parameters(self) | {
            "fields": [field.to_json() for field in self.fields],
            "encoders": [[names[type(each)], _parameters(each)] for each in self.encoders],
            "target": dataclasses.asdict(self.target),
            "rules": dataclasses.asdict(self.rules),
            "weight": self.weight and self.weight.to_json(),
            "split": self.split and self.split.to_json(),
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Encoding":
        target = saved["target"]
        return cls(
            list(map(Field.from_json, saved["fields"])),
            [ENCODERS[name](**parameters) for name, parameters in saved["encoders"]],
            Target(Field.from_json(target["field"]), target["keys"], target["labels"]),
            CellRules(**saved["rules"]),
            saved["decimal"],
            saved["day_first"],
            saved["headerless_width"],
            SavedDialect(*saved.get("dialect", ())),
            Field.from_json(saved["weight"]) if saved.get("weight") else None,
            _baselines(saved),
            saved.get("pairs", []),
            Field.from_json(saved["split"]) if saved.get("split") else None,
        )


def _baselines(saved: dict[str, Any]) -> list[Baseline]:
    if "baselines" in saved:
        found = zip(saved["baselines"], saved["fields"], strict=True)
        return [Baseline(rows, a, b, span and tuple(span)) for (rows, a, b, span), _ in found]
    is_filled = saved.get("is_filled") or [False] * len(saved["fields"])
    return [
        Baseline(0, 0.5 if filled else 1.0, 0.5 if name == "one_hot" else 1.0)
        for filled, (name, _) in zip(is_filled, saved["encoders"], strict=True)
    ]


def _parameters(instance: Any) -> dict[str, Any]:
    return {name: getattr(instance, name) for name in instance.__dataclass_fields__}
