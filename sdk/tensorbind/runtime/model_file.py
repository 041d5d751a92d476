"""What only the model's own protobuf can tell or do. onnx is slow to import, so it is imported on demand."""

import warnings
from pathlib import Path

from tensorbind.config import Config
from tensorbind.errors import ConfigError
from tensorbind.runtime.weights import self_contained

# Parsing holds a second copy of the file, which is too dear for a hint about a large model.
_LARGEST_PARSED = 512 << 20


def scalar_names(model: Path | bytes) -> set[str]:
    """The inputs and outputs that are declared with rank 0."""
    from tensorbind.graph.reading import read_model

    size = len(model) if isinstance(model, bytes) else model.stat().st_size
    proto = read_model(model) if size <= _LARGEST_PARSED else None
    if proto is None:
        return set()
    return {
        value.name
        for value in (*proto.graph.input, *proto.graph.output)
        if value.type.tensor_type.HasField("shape") and not value.type.tensor_type.shape.dim
    }


def in_float16(config: Config) -> bytes:
    """A copy of the model that computes in float16 between inputs and outputs of the original types."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    from tensorbind.graph.reading import parse_model

    try:
        proto = parse_model(self_contained(config.model, config.external_data_dir))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # One for each weight that is rounded to float16's range.
            proto = convert_float_to_float16(proto, keep_io_types=True)
        OnnxModel.graph_topological_sort(proto.graph)
        return bytes(proto.SerializeToString())
    except Exception as error:
        raise ConfigError(
            f"cuda.float16: the model cannot be converted ({error}). Export it in float16, or turn this off."
        ) from None
