"""The two questions that come before joining rows or padding them, answered from the graph."""

from collections.abc import Iterable, Mapping
from typing import Any

import onnx

from tensorbind.graph.analysis.padding import PaddingTracer
from tensorbind.graph.analysis.tracing import Along, AxisTracer, Level, Trace
from tensorbind.graph.facts import Dims
from tensorbind.graph.operators import SIZED_BY_DATA
from tensorbind.graph.reading import required_inputs
from tensorbind.graph.shapes import GraphShapes
from tensorbind.graph.walking import all_nodes

UNREADABLE = "its graph cannot be read, as the file is not in the ONNX format or has changed"


class Rows:
    """Where the rows of some inputs go. Other inputs are taken to be the same for every row.

    `inputs` gives the axis of each that holds the rows: by default axis 0 of all that have no stored value.
    """

    def __init__(self, model: onnx.ModelProto, inputs: Mapping[str, int] | None = None) -> None:
        self._model = model
        self._inputs = {spec.name: 0 for spec in required_inputs(model)} if inputs is None else inputs
        declared = {value.name: value.type.tensor_type.shape.dim for value in model.graph.input}
        sizes = [
            declared[name][axis].dim_value
            for name, axis in self._inputs.items()
            if axis < len(declared[name])
        ]
        fixed = max(sizes, default=0)
        self._shapes = shapes = GraphShapes(
            model, dict.fromkeys(self._inputs.items(), fixed or "rows"), trusting=True
        )
        self._size = fixed or shapes.derived("named", "rows")
        traces = {name: Trace(along=(Along(axis),)) for name, axis in self._inputs.items()}
        self._tracer = AxisTracer(shapes, self._size, traces)

    def obstacle(self, outputs: Mapping[str, int] | None = None) -> str | None:
        """Why a row of these outputs, on these axes, may differ from what it is alone. None if it cannot."""
        for name, axis in sorted(self._inputs.items()):
            if len(self._shapes.dims.get(name, ())) <= axis:
                return f"input {name!r} declares no axis for its rows"
        if outputs is None:
            outputs = {value.name: 0 for value in self._model.graph.output}
        for name, axis in outputs.items():
            if (trace := self._tracer[name]).level is not Level.PROVED:
                return f"its {trace.cause} node may mix rows"
            if not self.are_apart(name, axis):
                return f"output {name!r} does not have a row for each row of the inputs"
        return None

    def dims(self, name: str) -> Dims:
        """The shape of a value, or no axes if it is not known."""
        return self._shapes.dims.get(name, [])

    def are_apart(self, name: str, axis: int = 0) -> bool:
        """Whether each index of this axis of a value is one row's own."""
        return (
            self._tracer[name] == Trace(along=(Along(axis),)) and self._shapes.dims[name][axis] == self._size
        )

    def count_matches(self, name: str) -> bool:
        """Whether an output always has as many rows as the inputs, even if they are mixed."""
        if name in self._shapes.dims:
            return self._shapes.dims[name][:1] == [self._size]
        # Behind an operator that we do not know, the model's own word must do.
        graph = self._model.graph
        firsts = {
            v.name: dim.dim_param
            for v in (*graph.input, *graph.output)
            for dim in v.type.tensor_type.shape.dim[:1]
        }
        is_declared = firsts.get(name) in {firsts.get(each) for each in self._inputs} - {None, ""}
        return is_declared and SIZED_BY_DATA.isdisjoint(node.op_type for node in all_nodes(self._model))


class Padding:
    """Where the padding of one sequence goes.

    `padded` gives, for each input with the length axis, that axis and the number in its padding. `rows` gives
    the batch axes, and `lengths` names the inputs that hold the sequence's own length.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        padded: Mapping[str, tuple[int, Any]],
        rows: Mapping[str, int],
        lengths: Iterable[str] = (),
        *,
        left: bool = False,
    ) -> None:
        declared = {value.name: value.type.tensor_type.shape.dim for value in model.graph.input}
        self._undeclared = [name for name, (axis, _) in padded.items() if len(declared[name]) <= axis]
        named: dict[tuple[str, int], int | str] = {
            (name, axis): declared[name][axis].dim_value or 1
            for name, axis in rows.items()
            if axis < len(declared[name])
        }
        named |= {(name, axis): "length" for name, (axis, _) in padded.items()}
        shapes = GraphShapes(model, named, trusting=True)
        traces = {name: Trace(along=(Along(axis, 1, fill),)) for name, (axis, fill) in padded.items()}
        self._tracer = PaddingTracer(
            shapes, shapes.derived("named", "length"), traces, set(lengths), left=left
        )

    def verdict(self, outputs: Mapping[str, int | None]) -> tuple[Level, str]:
        """How far these outputs are as they would be with no padding, and why no further.

        For each, `outputs` gives the axis from which the padding is cut, if there is one.
        """
        found = [(Level.SPOILT, f"input {name!r} declares no shape") for name in self._undeclared]
        for name, axis in outputs.items():
            trace, tracer = self._tracer[name], self._tracer
            found.append((trace.level, f"its {trace.cause} node may read the padding"))
            axes = [(along.axis, tracer.shapes.dims[name][along.axis]) for along in trace.along]
            if trace.level < Level.UNKNOWN and axes != ([] if axis is None else [(axis, tracer.size)]):
                found.append(
                    (Level.SPOILT, f"the padding does not lie in output {name!r} where it is cut off")
                )
        return max(found, key=lambda each: each[0], default=(Level.PROVED, ""))


def row_obstacle(model: onnx.ModelProto) -> str | None:
    """Why any number of rows on axis 0 of the inputs may not give what each does alone. None if they do."""
    for spec in sorted(required_inputs(model), key=lambda spec: spec.name):
        if not spec.shape or isinstance(spec.shape[0], int):
            return f"input {spec.name!r} has no free first axis"
    return Rows(model).obstacle()
