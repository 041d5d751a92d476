"""Small models, each with the property that a test needs."""

import numpy as np
from onnx import TensorProto, helper

from models.graph import Graph

TABLE = np.arange(40, dtype=np.float32).reshape(20, 2)
RAGGED_CONFIG = 'model = "model.onnx"\n[ragged]\ninputs = ["ids"]\nmask = "mask"\n'
STATE_CONFIG = 'model = "model.onnx"\n[state]\ntotal = "before"\n'


def scale(factor=2.0, shape=("batch", 4)):
    graph = Graph("scale")
    graph.node("Mul", graph.input("x", np.float32, shape), np.float32(factor), name="y")
    graph.output("y", np.float32, shape)
    return graph.serialize()


def sum_and_difference():
    graph = Graph("two")
    a, b = (graph.input(name, np.int32, ["batch", "width"]) for name in "ab")
    for name, op in (("sum", "Add"), ("difference", "Sub")):
        graph.output(graph.node(op, a, b, name=name), np.int32, ["batch", "width"])
    return graph.serialize()


def echo(dtypes):
    """Input `in_NAME` comes back as `out_NAME`."""
    graph = Graph("echo")
    for name, dtype in dtypes.items():
        graph.node("Identity", graph.input(f"in_{name}", dtype, ["n"]), name=f"out_{name}")
        graph.output(f"out_{name}", dtype, ["n"])
    return graph.serialize()


def lookup():
    """Rows of TABLE. An index out of range fails inside the run."""
    graph = Graph("lookup")
    graph.node("Gather", TABLE, graph.input("ids", np.int64, ["batch"]), name="rows")
    graph.output("rows", np.float32, ["batch", 2])
    return graph.serialize()


def centre():
    """Subtracts the mean of the batch, so every row depends on the others."""
    graph = Graph("centre")
    x = graph.input("x", np.float32, ["batch", 4])
    graph.output(
        graph.node("Sub", x, graph.node("ReduceMean", x, axes=[0]), name="y"), np.float32, ["batch", 4]
    )
    return graph.serialize()


def column_sums():
    graph = Graph("sums")
    graph.node("ReduceSum", graph.input("x", np.float32, ["batch", 4]), np.array([0]), name="y")
    graph.output("y", np.float32, [1, 4])
    return graph.serialize()


def encoder(with_gain=False):
    """A padded model: `tokens` are rows of TABLE plus `pooled`, which is their masked sum."""
    graph = Graph("encoder")
    ids, mask = (graph.input(name, np.int64, ["batch", "length"]) for name in ("ids", "mask"))
    rows = graph.node("Gather", TABLE, ids)
    if with_gain:
        rows = graph.node("Mul", rows, graph.input("gain", np.float32, [2]))
    weights = graph.node("Unsqueeze", graph.node("Cast", mask, to=TensorProto.FLOAT), np.array([2]))
    pooled = graph.node(
        "ReduceSum", graph.node("Mul", rows, weights), np.array([1]), keepdims=0, name="pooled"
    )
    graph.node("Add", rows, graph.node("Unsqueeze", pooled, np.array([1])), name="tokens")
    graph.output("tokens", np.float32, ["batch", "length", 2])
    graph.output("pooled", np.float32, ["batch", 2])
    return graph.serialize()


def two_means():
    """`y` is the masked sum of `x` plus the plain mean of `w`, which has lengths of its own and no mask."""
    graph = Graph("two_means")
    x, mask = (graph.input(name, np.float32, ["batch", "length"]) for name in ("x", "mask"))
    mean = graph.node("ReduceMean", graph.input("w", np.float32, ["batch", "other"]), axes=[1])
    graph.node("Add", graph.node("ReduceSum", graph.node("Mul", x, mask), np.array([1])), mean, name="y")
    graph.output("y", np.float32, ["batch", 1])
    return graph.serialize()


def encoded(ids):
    """What `encoder` gives for one sequence."""
    pooled = TABLE[ids].sum(axis=0)
    return TABLE[ids] + pooled, pooled


def accumulator(factor=1.0):
    """Adds the first column of TABLE's row `id`, times `factor`, to a running total."""
    graph = Graph("accumulator")
    step = graph.node("Gather", TABLE[:, 0] * np.float32(factor), graph.input("id", np.int64, [1]))
    graph.node("Add", graph.input("before", np.float32, [1]), step, name="total")
    graph.output(graph.node("Identity", "total", name="y"), np.float32, [1])
    graph.output("total", np.float32, [1])
    return graph.serialize()


def with_default():
    """y = x + bias, where a request may override the weight `bias`."""
    graph = Graph("default")
    x = graph.input("x", np.float32, ["batch", 4])
    bias = graph.input(graph.constant(np.ones(4, np.float32)), np.float32, [4])
    graph.output(graph.node("Add", x, bias, name="y"), np.float32, ["batch", 4])
    return graph.serialize(), bias


def with_sequence_output():
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [2])
    outputs = [
        helper.make_tensor_value_info("y", TensorProto.FLOAT, [2]),
        helper.make_tensor_sequence_value_info("list", TensorProto.FLOAT, [2]),
    ]
    nodes = [helper.make_node("Neg", ["x"], ["y"]), helper.make_node("SequenceConstruct", ["x"], ["list"])]
    graph = helper.make_graph(nodes, "listing", [x], outputs)
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8
    ).SerializeToString()


def heavy(width=1024, layers=4, repeats=1):
    """Doubles x exactly, through `layers` identity matrices with weights of their own."""
    graph = Graph("heavy")
    value = graph.input("x", np.float32, ["batch", width])
    for layer in range(layers):
        weights = graph.constant(np.eye(width, dtype=np.float32) * np.float32(2.0**layer))
        for _ in range(repeats):
            value = graph.node("Relu", graph.node("MatMul", value, weights))
            value = graph.node("Mul", value, np.float32(2.0**-layer))
    graph.output(graph.node("Add", value, value, name="y"), np.float32, ["batch", width])
    return graph.serialize()


def write(root, files):
    """Write text or bytes at paths under `root`, each in one step as a deployment would."""
    for relative, content in files.items():
        path = root / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = path.with_name(f".{path.name}")
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)
        scratch.replace(path)
    return root


def ensemble(inputs, outputs, *steps, batch=0):
    """A config.pbtxt. Tensors are `name: "FP32 [4]"`, and steps `(model, input_map, output_map)`."""
    lines = ['platform: "ensemble"', f"max_batch_size: {batch}"]
    for role, tensors in ("input", inputs), ("output", outputs):
        for name, text in tensors.items():
            datatype, _, dims = text.partition(" ")
            lines.append(f'{role} {{ name: "{name}" data_type: TYPE_{datatype} dims: {dims} }}')
    lines.append("ensemble_scheduling {")
    for model, *maps in steps:
        name, _, version = model.partition("@")
        pairs = [
            f'{role}_map {{ key: "{key}" value: "{value}" }}'
            for role, mapping in zip(("input", "output"), maps, strict=True)
            for key, value in mapping.items()
        ]
        lines.append(f'step {{ model_name: "{name}" model_version: {version or -1} {" ".join(pairs)} }}')
    return "\n".join([*lines, "}"])
