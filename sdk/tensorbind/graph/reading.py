"""The one reader of ONNX files."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from tensorbind.dtypes import DataType
from tensorbind.errors import ModelError
from tensorbind.graph.specs import Kind, TensorSpec, declared_dim

_KINDS: dict[str, Kind] = {"sequence_type": "sequence", "map_type": "map", "sparse_tensor_type": "sparse"}
_DTYPES = {dtype.value: dtype for dtype in DataType}


def parse_model(source: Path | bytes, weights_folder: Path | None = None) -> onnx.ModelProto:
    """The model, with its external data only if their folder is given. Raises ModelError."""
    try:
        if isinstance(source, Path):
            if not source.is_file() or source.stat().st_size >= onnx.checker.MAXIMUM_PROTOBUF:
                raise ModelError(f"{str(source)!r} is not a file of under 2 GiB, as an ONNX model is.")
            source = source.read_bytes()
        model = onnx.load_model_from_string(source)
    except (DecodeError, OSError) as error:
        raise ModelError(f"The model cannot be read: {error}") from None
    if weights_folder is not None:
        try:
            onnx.load_external_data_for_model(model, str(weights_folder))
        except (onnx.checker.ValidationError, ValueError, OSError) as error:
            raise ModelError(f"The external weights cannot be read: {error}") from None
    return model


def read_model(source: Path | bytes) -> onnx.ModelProto | None:
    """The model without its external data, or None if `source` is not a readable ONNX model."""
    try:
        model = parse_model(source)
    except ModelError:
        return None
    return model if model.graph.output and model.opset_import else None


def declared_spec(value: onnx.ValueInfoProto) -> TensorSpec:
    optional = value.type.HasField("optional_type")
    declared = value.type.optional_type.elem_type if optional else value.type
    kind = _KINDS.get(declared.WhichOneof("value") or "", "tensor")
    tensor = (declared.sequence_type.elem_type if kind == "sequence" else declared).tensor_type
    shape = [declared_dim(d.dim_value if d.HasField("dim_value") else d.dim_param) for d in tensor.shape.dim]
    has_shape = kind == "tensor" and tensor.HasField("shape")
    return TensorSpec(value.name, _DTYPES.get(tensor.elem_type), shape if has_shape else None, kind, optional)


def required_inputs(model: onnx.ModelProto) -> list[TensorSpec]:
    """The inputs that have no stored value."""
    stored = {tensor.name for tensor in model.graph.initializer}
    return [declared_spec(value) for value in model.graph.input if value.name not in stored]
