"""The columns of `snugfit predict`: predictions, and if asked the reasons for them."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from snugfit.data.matrices import SparseRows
from snugfit.errors import InputError
from snugfit.linear.contributions import Explainer
from snugfit.linear.model import LinearModel
from snugfit.memory.arrays import Array


class ResultColumns:
    """Makes the named output columns of predictions, from scores or from rows.

    With several classes, the contributions are to the score of the one that is predicted.
    """

    def __init__(self, model: LinearModel, explains: bool, is_dense: bool) -> None:
        self._model, self.names, self._explainer = model, model.result_names, None
        self.cells = len(model.coef)  # that a row takes while it is worked on
        if not explains:
            return
        if not model.classes and len(model.coef) > 1:
            raise InputError("The model has several targets. Use its `explain` in Python.")
        self._adds_score = "score" not in self.names
        self.names += ["score"] * self._adds_score + ["intercept"]
        if model.encoding or is_dense:
            self._explainer = Explainer(model)
            self.names += [f"contribution_{name}" for name in self._explainer.columns[:-1]]
            self.cells *= len(self._explainer.columns)
        else:
            self.names.append("contributions")

    def of_scores(self, scores: Array) -> list[Any]:
        model, predictor = self._model, self._model.predictor
        if not model.classes:
            return list(predictor.predictions(scores).T)
        labels = pa.array(model.written_classes).take(predictor.class_places(scores))
        if model.has_probabilities:
            scores = predictor.probabilities(scores)[:, -len(model.coef) :]
        return [labels, *scores.T]

    def explained(self, rows: SparseRows) -> list[Any]:
        coef, intercept = self._model.coef, self._model.intercept
        scores = rows.times(coef) + intercept
        every, best = np.arange(rows.size), scores.argmax(axis=1)
        found = (
            self.of_scores(scores) + [scores[every, best]] * self._adds_score + [intercept[best]]
        )
        if self._explainer:
            return found + list(self._explainer.dense(rows, coef, intercept)[every, :-1, best].T)
        # Sparse rows get theirs as LIBSVM writes features: index:value, with spaces between.
        values = coef[best[rows.owners], rows.indices] * rows.values
        kept = rows._replace(values=values).only(np.ones(rows.size, bool), values != 0)
        parts = kept.indices + (self._model.first_index or 0), kept.values
        pairs = pc.binary_join_element_wise(*(pa.array(x).cast(pa.string()) for x in parts), ":")
        return [*found, pc.binary_join(pa.ListArray.from_arrays(kept.offsets, pairs), " ")]
