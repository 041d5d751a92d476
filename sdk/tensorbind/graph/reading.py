"""The one reader of ONNX files."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError


def read_model(source: Path | bytes) -> onnx.ModelProto | None:
    """The model without its external data, or None if `source` is not a readable ONNX model."""
    try:
        if isinstance(source, Path):
            if not source.is_file() or source.stat().st_size >= onnx.checker.MAXIMUM_PROTOBUF:
                return None
            source = source.read_bytes()
        model = onnx.load_model_from_string(source)
    except (DecodeError, OSError):
        return None
    return model if model.graph.output and model.opset_import else None
