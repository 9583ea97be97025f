"""A formula as an ONNX model. A text is a vector with one for each row, and all else a matrix."""

import functools
import itertools
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from snugfit.data.names import quoted
from snugfit.errors import InputError
from snugfit.exporting.expressions import ABSENT, Formula, LookupTable, Node
from snugfit.linear.model import LinearModel

_OPSETS, _IR_VERSION = {"": 20, "ai.onnx.ml": 4}, 9  # the first that split and match texts
_OPERATORS = {
    "-": "Sub",
    "*": "Mul",
    "/": "Div",
    "<": "Less",
    "not": "Not",
    "floor": "Floor",
    "abs": "Abs",
    "log": "Log",
}
_JOINED_BY = {"sum": "Add", "all": "And", "any": "Or"}
_PREFIX = "snugfit/"  # of the names inside the graph


def serialised(model: LinearModel, formula: Formula) -> bytes:
    graph = _Graph()
    scores = graph.checked(graph.write(formula.scores), formula.checks)
    outputs = _outputs(graph, model, scores)
    for name in graph.inputs:
        if name in [each.name for each in outputs] or name.startswith(_PREFIX):
            raise InputError(
                f"Column {quoted(name)} has a name that the ONNX model uses too. "
                "Rename it, and train again."
            )
    whole = helper.make_graph(
        graph.nodes, "snugfit", [*graph.inputs.values()], outputs, graph.constants
    )
    made = helper.make_model(
        whole,
        opset_imports=[helper.make_opsetid(*each) for each in _OPSETS.items()],
        ir_version=_IR_VERSION,
        producer_name="snugfit",
    )
    return made.SerializeToString()


def _outputs(graph: "_Graph", model: LinearModel, scores: str) -> list[onnx.ValueInfoProto]:
    def output(name: str, value: str, kind: int, width: int | None) -> onnx.ValueInfoProto:
        graph.nodes.append(helper.make_node("Identity", [value], [name]))
        return helper.make_tensor_value_info(name, kind, ["rows", width] if width else ["rows"])

    def numbers(name: str, value: str, width: int) -> onnx.ValueInfoProto:
        value = value if width > 1 else graph.add("Squeeze", value, np.array([1]))
        return output(name, value, TensorProto.DOUBLE, width if width > 1 else None)

    width = len(model.coef)
    if not model.classes:
        means = graph.add("Exp", scores) if model.settings.has_log_link else scores
        return [numbers("prediction", means, width)]
    every = scores if width > 1 else graph.add("Mul", scores, np.array([0.0, 1.0]))
    classes, places = (
        np.array(model.written_classes),
        graph.add("ArgMax", every, axis=1, keepdims=0),
    )
    kind = _tensor(classes).data_type
    label = output("prediction", graph.add("Gather", classes, places), kind, None)
    if not model.has_probabilities:
        return [label, numbers("scores", scores, width)]
    return [label, numbers("probabilities", graph.add("Softmax", every, axis=1), classes.size)]


def _tensor(values: Any, name: str | None = None) -> TensorProto:
    array = np.asarray(values)
    return numpy_helper.from_array(array.astype(object) if array.dtype.kind == "U" else array, name)


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.inputs: dict[str, onnx.ValueInfoProto] = {}
        self._names = (f"{_PREFIX}{k}" for k in itertools.count())
        self._texts: set[str] = set()  # the names of values that are
        self.write, self._split = functools.cache(self._write), functools.cache(self._pieces)

    def add(self, operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> str:
        """An input is a name, or else a constant. Returns the name of the first output."""
        given = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        made = list(itertools.islice(self._names, outputs))
        self.nodes.append(helper.make_node(operator, given, made, **attributes))
        return made[0]

    def checked(self, scores: str, checks: list[tuple[Node, str]]) -> str:
        """ONNX cannot raise, but an index out of range fails with the name of its node."""
        if self.inputs:  # a model of nothing but its intercept must still have a row for each row
            zeros = np.zeros(1)
            rows = self.add("Shape", next(iter(self.inputs)), end=1)
            shape = self.add("Concat", rows, np.array([1]), axis=0)
            scores = self.add("Add", scores, self.add("Expand", zeros, shape))
        for number, (condition, complaint) in enumerate(checks):
            faults = self.add("Cast", self.add("Not", self.write(condition)), to=TensorProto.INT64)
            zero = self.add("Gather", np.zeros(1), faults, name=f"{complaint} (check {number})")
            scores = self.add("Add", scores, zero)
        return scores

    def _constant(self, value: Any) -> str:
        self.constants.append(_tensor(value, name := next(self._names)))
        return name

    def _input(self, name: str, kind: int, *more_axes: int) -> str:
        self.inputs[name] = helper.make_tensor_value_info(name, kind, ["rows", *more_axes])
        return name

    def _column(self, vector: str) -> str:
        return self.add("Unsqueeze", vector, np.array([1]))

    def _vector(self, value: str) -> str:
        return value if value in self._texts else self.add("Squeeze", value, np.array([1]))

    def _text(self, name: str) -> str:
        self._texts.add(name)
        return name

    def _write(self, node: Node) -> str:
        operator, data = node.operator, node.data
        parts = list(map(self.write, node.arguments))
        if operator in _OPERATORS:
            return self.add(_OPERATORS[operator], *parts)
        if operator in _JOINED_BY:
            return functools.reduce(functools.partial(self.add, _JOINED_BY[operator]), parts)
        match operator:
            case "constant":
                is_text = isinstance(data, str)
                return self._text(self._constant([data])) if is_text else self._constant(data * 1.0)
            case "text":
                return self._piece(self._input(data, TensorProto.STRING), "", 0, most=0)
            case "number":
                number = self._column(self._input(data[0], TensorProto.DOUBLE))
                return self.add("Where", self.add("IsNaN", number), ABSENT, number)
            case "product":
                return self.add(
                    "MatMul", self._input("X", TensorProto.DOUBLE, data.shape[1]), data.T
                )
            case "lower":  # no other locale is sure to be installed
                how: Any = {"case_change_action": "LOWER", "is_case_sensitive": 1, "locale": "C"}
                return self._text(self.add("StringNormalizer", *parts, **how))
            case "like":
                pattern = "(?s)" + data.replace("_", ".").replace("%", ".*")
                return self._column(self.add("RegexFullMatch", *parts, pattern=pattern))
            case "among":
                return self.add("Less", self._places(parts[0], data), np.array(len(data)))
            case "where" if parts[1] in self._texts:
                return self._text(self.add("Where", self._vector(parts[0]), *parts[1:]))
            case "where":
                return self.add("Where", *parts)
            case "position":
                shares = self.add("Div", self.add("Sub", parts[0], data[:-1]), np.diff(data))
                return self.add(
                    "ReduceSum", self.add("Min", self.add("Max", shares, 0.0), 1.0), np.array([1])
                )
            case "lookup":
                return self._lookup(parts[0], data)
        return self._part_of_a_time(operator, parts[0])

    def _part_of_a_time(self, part: str, text: str) -> str:
        if part in ("day", "hour"):  # ONNX cannot slice a text, and these two have no one separator
            found = {f"{day:02}": (day, 0) for day in range(1, 32)}
            for day, between, hour in itertools.product(range(1, 32), " t", range(24)):
                found[f"{day:02}{between}{hour:02}"] = day, hour
            rows = np.array(list(found.values()), float)[:, [int(part == "hour")]]
            key = self._piece(self._piece(text, "-", 2, most=2), ":", 0, most=1)
            return self._lookup(key, LookupTable(list(found), rows, np.array([99.0])))
        piece = self._piece(text, ":" if part == "clock" else "-", int(part == "month"), most=2)
        return self._column(self.add("Cast", piece, to=TensorProto.DOUBLE))

    def _piece(self, text: str, separator: str, place: int, *, most: int) -> str:
        """After at `most` so many cuts. Without a separator, the spaces round a piece go."""
        return self._text(
            self.add("Gather", self._split(text, separator, most), np.array(place), axis=1)
        )

    def _pieces(self, text: str, separator: str, most: int) -> str:
        pieces = self.add("StringSplit", text, outputs=2, delimiter=separator, maxsplit=most)
        shape = self.add("Concat", self.add("Shape", text), np.array([most + 1]), axis=0)
        return self.add("Concat", pieces, self.add("Expand", [""], shape), axis=1)

    def _places(self, key: str, keys: list[Any]) -> str:
        """Of each row's key among the `keys`, or else their number."""
        is_text = key in self._texts
        return self.add(
            "LabelEncoder",
            self._column(key) if is_text else key,
            domain="ai.onnx.ml",
            keys_tensor=_tensor(np.array(keys, object if is_text else float)),
            values_tensor=_tensor(np.arange(len(keys))),
            default_tensor=_tensor([len(keys)]),
        )

    def _lookup(self, key: str, table: LookupTable) -> str:
        if not table.keys:
            return self._constant(table.default)
        rows = self._constant(np.vstack([table.rows, table.default]))
        return self.add("Gather", rows, self._vector(self._places(key, table.keys)))
