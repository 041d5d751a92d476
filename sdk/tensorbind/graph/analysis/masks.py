"""Which outputs a mask keeps its padding out of, and how much work a padded position is."""

import math
from collections.abc import Collection, Mapping, Sequence

import onnx

from tensorbind.graph.analysis.rows import Padding, Rows
from tensorbind.graph.analysis.tracing import Level
from tensorbind.graph.flattening import flattened
from tensorbind.graph.inputs import is_mask
from tensorbind.graph.operators import COMPARISONS, FLOAT_TYPES
from tensorbind.graph.reading import required_inputs
from tensorbind.graph.walking import attributes_of, names

_LENGTH_AXES = (None, 1, 2, 3)
# Padding stays out of these only while some real position outweighs it.
_WEIGHING = names("ArgMax ArgMin LogSoftmax ReduceLogSumExp ReduceMax ReduceMin Softmax")
_LAYERS = names("Conv Einsum Gemm MatMul MatMulInteger MatMulNBits")


def unchanged_outputs(
    model: onnx.ModelProto,
    mask: str,
    padded: Mapping[str, int],
    rows: Sequence[str],
    picked: Collection[str],
    *,
    joins: bool,
) -> tuple[dict[str, int | None], dict[str, str]]:
    """The outputs that a row gives alike alone and without its padding, each with its length axis, if any.

    Then, for each other output, why not. `padded` gives the inputs' length axes, and `rows` names those that
    have the batch first. The padding holds 0 in `mask`, and anything elsewhere. Without `joins`, the model
    takes one row only. `picked` names the outputs that were reduced to their "first" or "last".
    """
    batch = dict.fromkeys(rows, 0)
    independent = Rows(model, batch) if joins else None
    fills = {name: (axis, 0 if name == mask else None) for name, axis in padded.items()}
    padding = Padding(model, fills, batch)
    gated = _behind_other_gates(model, mask)
    picks = {
        n.output[0]: n.input for n in model.graph.node if n.op_type == "GatherND" and n.output[0] in picked
    }
    kept, obstacles = dict[str, int | None](), dict[str, str]()
    verdicts: dict[int | None, tuple[Level, str]]
    for name in (value.name for value in model.graph.output):
        if name in picks:  # Its index is always that of a real position, or 0.
            whole, index = picks[name]
            (place,) = (node.input[1] for node in model.graph.node if index in node.output)
            parts, verdicts = [whole, place], {None: padding.verdict({whole: 1, place: None})}
        else:
            parts, verdicts = [name], {axis: padding.verdict({name: axis}) for axis in _LENGTH_AXES}
        axis = min(verdicts, key=lambda each: verdicts[each][0])
        level, reason = verdicts[axis]
        if obstacle := (independent and independent.obstacle(dict.fromkeys(parts, 0))):
            obstacles[name] = obstacle
        elif level > Level.IF_FINITE:
            obstacles[name] = reason
        elif name in gated:
            obstacles[name] = f"input {gated[name]!r} may mask every token, which would let the padding in"
        else:
            kept[name] = axis
    return kept, obstacles


def _behind_other_gates(model: onnx.ModelProto, mask: str) -> dict[str, str]:
    """The values after a softmax or a maximum that another input masks too, each with that input.

    Such a gate is a second mask, integers that are not looked up, or a comparison, as in `ids != 0`.
    """
    others = [spec for spec in required_inputs(model) if spec.name != mask]
    data = {spec.name: spec.name for spec in others}
    gates = {s.name: s.name for s in others if is_mask(s.name) or not s.dtype or s.dtype.kind != "float"}
    gated: dict[str, str] = {}
    nodes, stored = flattened(model)

    def carry(sources: Mapping[str, str], operands: Sequence[str], targets: dict[str, str]) -> None:
        if found := next((sources[name] for name in operands if name in sources), None):
            targets.update(dict.fromkeys(filter(None, node.output), found))

    for node in (node for node in nodes if node.op_type not in ("Shape", "Size")):
        op, operands = node.op_type, node.input[: 1 if node.op_type == "CastLike" else None]
        carry(data, operands, data)
        carry(gated, operands, gated)
        if op in _WEIGHING:
            carry(gates, operands, gated)
        elif op in COMPARISONS | {"Sign"} or (op == "Cast" and attributes_of(node)["to"] not in FLOAT_TYPES):
            carry(data, operands, gates)
        elif op not in _LAYERS:
            is_embedding = "Gather" in op and (operands[0] not in stored or len(stored[operands[0]].dims) > 1)
            carry(gates, operands[: 1 if is_embedding else None], gates)
    return gated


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
