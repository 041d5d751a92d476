"""A tiny model with another's names, on which session options show what they would do to that model."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tensorbind.graph.reading import required_inputs
from tensorbind.graph.walking import all_graphs, all_nodes

FIRST, RESULT = "tensorbind.probe.first", "tensorbind.probe.result"
_LAST = "tensorbind.probe.last"


def probe_of(model: onnx.ModelProto, location: str | None) -> tuple[bytes, int]:
    """The probe, and the length of its RESULT, which counts up to 0 unless a weight is overridden.

    It has a number for each of the model's weights, and the model's inputs, which it does not read. FIRST is
    the first number, and keeps the others from being folded. With a `location`, the last is in that file.
    """
    names = {tensor.name for graph in all_graphs(model) for tensor in graph.initializer}
    names |= {tensor.values.name for graph in all_graphs(model) for tensor in graph.sparse_initializer}
    names |= {node.output[0] for node in all_nodes(model) if node.op_type == "Constant"}
    required = {spec.name for spec in required_inputs(model)}
    marks = [
        numpy_helper.from_array(np.array([-number], np.float32), name)
        for number, name in enumerate([_LAST, *sorted(names - required)])
    ][::-1]
    if location:
        onnx.external_data_helper.set_external_data(marks[-1], location)
        marks[-1].ClearField("raw_data")
    first, result = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in (FIRST, RESULT))
    node = helper.make_node("Concat", [FIRST, *(mark.name for mark in marks)], [RESULT], axis=0)
    inputs = [first, *(value for value in model.graph.input if value.name in required)]
    graph = helper.make_graph([node], "probe", inputs, [result], marks)
    probe = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    return bytes(probe.SerializeToString()), len(marks) + 1
