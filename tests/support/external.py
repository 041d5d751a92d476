"""Models that add a constant to `x`, with that constant in an external file."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.graphs import model

SIZE = 4096
PLACES = ("main graph", "subgraph", "attribute", "function", "sparse")
_BRANCHES = """(float[n] x) => (float[m] y) {
    total = ReduceSum<keepdims = 0>(x)
    unsure = IsNaN(total)
    y = If(unsure) <
        then_branch = a () => (float[n] negated) { negated = Neg(x) },
        else_branch = b () => (float[m] added) { added = Add(x, w) }
    >
}"""


def save(folder, value, place="main graph", location="weights.bin", *, with_length=True, rows=False):
    """Write `folder/model.onnx`, whose bytes do not depend on `value`. Old files are written in place."""
    tensor = numpy_helper.from_array(np.full(SIZE, value, np.float32), "w")
    (folder / location).parent.mkdir(parents=True, exist_ok=True)
    (folder / location).write_bytes(bytes(4096) + tensor.raw_data + bytes(64))
    onnx.external_data_helper.set_external_data(tensor, location, 4096, 4 * SIZE if with_length else None)
    tensor.ClearField("raw_data")
    text = _BRANCHES if place == "subgraph" else "(float[n] x) => (float[m] y) { y = Add(x, w) }"
    proto = onnx.load_from_string(model(text.replace("float[", "float[rows, ") if rows else text))
    graph, constant = proto.graph, helper.make_node("Constant", [], ["w"], value=tensor)
    if place == "main graph":
        graph.initializer.append(tensor)
    elif place == "subgraph":
        graph.node[-1].attribute[1].g.initializer.append(tensor)
    elif place == "attribute":
        graph.node.insert(0, constant)
    elif place == "function":
        proto.functions.append(helper.make_function("own", "W", [], ["w"], [constant], proto.opset_import))
        proto.opset_import.append(helper.make_opsetid("own", 1))
        graph.node.insert(0, helper.make_node("W", [], ["w"], domain="own"))
    else:
        indices = numpy_helper.from_array(np.arange(SIZE), "indices")
        graph.sparse_initializer.append(helper.make_sparse_tensor(tensor, indices, [SIZE]))
    if not (path := folder / "model.onnx").exists() or path.read_bytes() != proto.SerializeToString():
        path.write_bytes(proto.SerializeToString())
    return path


def added(predictor):
    """The constant that a predictor adds."""
    [value] = np.unique(predictor.predict({"x": np.zeros(SIZE, np.float32)})["y"])
    return value
