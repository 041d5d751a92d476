"""Facts that an ONNX graph states, read without its external weights."""

import math
import re

import onnx

from tensorbind.dtypes import DataType
from tensorbind.graph.specs import Dim, Kind, TensorSpec
from tensorbind.graph.walking import all_graphs, all_nodes

_KINDS: dict[str, Kind] = {"sequence_type": "sequence", "map_type": "map", "sparse_tensor_type": "sparse"}
_DTYPES = {dtype.value: dtype for dtype in DataType}


def count_parameters(model: onnx.ModelProto) -> int:
    """The elements of all initializers and Constant nodes, since exporters keep weights in either."""
    tensors = [tensor for graph in all_graphs(model) for tensor in graph.initializer]
    constants = [node for node in all_nodes(model) if node.op_type == "Constant"]
    tensors += [attribute.t for node in constants for attribute in node.attribute if attribute.HasField("t")]
    return sum(math.prod(tensor.dims) for tensor in tensors)


def declared_spec(value: onnx.ValueInfoProto) -> TensorSpec:
    optional = value.type.HasField("optional_type")
    declared = value.type.optional_type.elem_type if optional else value.type
    kind = _KINDS.get(declared.WhichOneof("value") or "", "tensor")
    tensor = (declared.sequence_type.elem_type if kind == "sequence" else declared).tensor_type
    shape = [_dim(dim) for dim in tensor.shape.dim] if kind == "tensor" and tensor.HasField("shape") else None
    return TensorSpec(value.name, _DTYPES.get(tensor.elem_type), shape, kind, optional)


def _dim(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if re.fullmatch(r"\??|-\d+", dim.dim_param) else dim.dim_param
