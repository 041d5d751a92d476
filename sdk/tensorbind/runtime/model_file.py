"""What only the model's own protobuf can tell or do. onnx is slow to import, so it is imported on demand."""

import warnings
from pathlib import Path

from tensorbind.config import Config
from tensorbind.errors import ConfigError
from tensorbind.graph.outline import declared_scalars
from tensorbind.runtime.diagnose.source import skeleton
from tensorbind.runtime.weights import self_contained


def scalar_names(model: Path | bytes) -> set[str]:
    """The inputs and outputs that are declared with rank 0."""
    return declared_scalars(skeleton(model))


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
