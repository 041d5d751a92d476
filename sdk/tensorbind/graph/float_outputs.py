"""Outputs given a second time, as float32."""

from collections.abc import Mapping

import onnx
from onnx import helper


def with_float_outputs(model: bytes, names: Mapping[str, str]) -> bytes:
    """The model with a cast of each of these outputs, under its new name, after its own outputs."""
    extra = onnx.ModelProto()
    for name, cast in names.items():
        extra.graph.node.append(helper.make_node("Cast", [name], [cast], to=onnx.TensorProto.FLOAT))
        extra.graph.output.append(helper.make_tensor_value_info(cast, onnx.TensorProto.FLOAT, None))
    return model + extra.SerializeToString()  # Protobuf merges messages that follow one another.
