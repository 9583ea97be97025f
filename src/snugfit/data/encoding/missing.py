"""Which words stand for a missing value."""

from typing import Any

from snugfit.data.dataset import Dataset, as_list
from snugfit.data.encoding.schema import CellRules

DEFAULT_MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n"]


def rules_for(missing: list[str], data: Dataset, keep_case: bool) -> CellRules:
    """`missing`, as the user's options change it."""
    every = dict.fromkeys([*missing, *_words(data.missing)])
    return CellRules([x for x in every if not x or x not in _words(data.not_missing)], keep_case)


def literal_words(rules: CellRules, data: Dataset) -> frozenset[str]:
    """The words for a missing value that may also be a level, as the user did not name them."""
    return frozenset(rules.missing) & (frozenset(DEFAULT_MISSING) - {"", *_words(data.missing)})


def _words(given: Any) -> list[str]:
    return [each.strip().lower() for each in as_list(given)]


def rules_to_learn(data: Dataset) -> CellRules:
    return rules_for(DEFAULT_MISSING, data, bool(data.keep_case))
