"""Which outputs a mask keeps its padding out of, and how much work a padded position is."""

import math
from collections.abc import Mapping, Sequence

import onnx

from tensorbind.graph.analysis.rows import Padding, Rows
from tensorbind.graph.analysis.tracing import Level
from tensorbind.graph.flattening import flattened

_LENGTH_AXES = (None, 1, 2, 3)


def unchanged_outputs(
    model: onnx.ModelProto, mask: str, padded: Mapping[str, int], rows: Sequence[str], *, joins: bool
) -> tuple[dict[str, int | None], dict[str, str]]:
    """The outputs that a row gives alike alone and without its padding, each with its length axis, if any.

    Then, for each other output, why not. `padded` gives the inputs' length axes, and `rows` names those that
    have the batch first. The padding holds 0 in `mask`, and anything elsewhere. Without `joins`, the model
    takes one row only.
    """
    batch = dict.fromkeys(rows, 0)
    independent = Rows(model, batch) if joins else None
    fills = {name: (axis, 0 if name == mask else None) for name, axis in padded.items()}
    padding = Padding(model, fills, batch)
    kept, obstacles = {}, {}
    for name in (value.name for value in model.graph.output):
        verdicts = {axis: padding.verdict({name: axis}) for axis in _LENGTH_AXES}
        axis = min(verdicts, key=lambda each: verdicts[each][0])
        level, reason = verdicts[axis]
        if obstacle := (independent and independent.obstacle({name: 0})):
            obstacles[name] = obstacle
        elif level > Level.IF_FINITE:
            obstacles[name] = reason
        else:
            kept[name] = axis
    return kept, obstacles


def size_of_work(model: onnx.ModelProto) -> tuple[int, int]:
    """The number of nodes, and roughly the multiplications for one position: one for each weight it meets."""
    nodes, stored = flattened(model)
    sizes = {name: math.prod(tensor.dims) for name, tensor in stored.items()}
    computing, weights = 0, 0
    for node in nodes:
        if node.op_type == "Constant":
            sizes[node.output[0]] = math.prod(node.attribute[0].t.dims)
        elif node.op_type in ("Cast", "DequantizeLinear", "Identity", "Transpose") and node.input[0] in sizes:
            sizes[node.output[0]] = sizes[node.input[0]]
        else:
            computing += 1
            is_table = "Gather" in node.op_type or node.op_type in ("EmbedLayerNormalization", "Slice")
            weights += 0 if is_table else sum(sizes.get(name, 0) for name in node.input)
    return computing, weights
