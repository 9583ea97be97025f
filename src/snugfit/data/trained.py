"""The columns and features that a fitted model expects of new data."""

from typing import NamedTuple

from snugfit.data.encoding.schema import Encoding
from snugfit.data.expansion.terms import Expansion


class TrainingSchema(NamedTuple):
    """How a model's training data was read. New data is read the same way."""

    encoding: Encoding | None
    first_index: int | None
    features: int
    expansion: Expansion | None = None
    name: str = "the model"
