"""ONNX inference through named zero-copy tensors: the speed of IOBinding, with none of its traps."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from tensorbind.config import Config, CudaOptions, InputFormat, Provider, Ragged, State
from tensorbind.dtypes import DataType
from tensorbind.errors import (
    ArgumentError,
    ClosedError,
    ConcurrentUseError,
    ConfigError,
    DataTypeError,
    DeviceError,
    DeviceOutOfMemoryError,
    GraphCaptureError,
    IndexingError,
    LoDError,
    MissingDependencyError,
    ModelError,
    ModelNotFoundError,
    NotReadyError,
    OutOfMemoryError,
    QueueFullError,
    RunCancelledError,
    RunError,
    RunTimeoutError,
    ShapeError,
    SharingError,
    TensorbindError,
    UnknownNameError,
    UsageError,
)
from tensorbind.frames import boxes_to_frame
from tensorbind.graph.specs import TensorSpec
from tensorbind.place import Place
from tensorbind.pool import PredictorPool
from tensorbind.predictor import InputHandle, OutputHandle, Predictor, create_predictor
from tensorbind.runtime.cuda.graphs import GraphStatus
from tensorbind.runtime.metadata import ModelMetadata
from tensorbind.runtime.optimizing import AppliedPasses
from tensorbind.state.saved import SavedState
from tensorbind.streams import Stream, Streams
from tensorbind.tensor import (
    AddressOperation,
    CudaTensorData,
    HostTensorData,
    Layout,
    Requirements,
    Tensor,
    TensorData,
    calc_requirements,
    from_dlpack,
)

__version__ = "0.1.0"

__all__ = [
    "AddressOperation",
    "AppliedPasses",
    "ArgumentError",
    "ClosedError",
    "ConcurrentUseError",
    "Config",
    "ConfigError",
    "CudaOptions",
    "CudaTensorData",
    "DataType",
    "DataTypeError",
    "DeviceError",
    "DeviceOutOfMemoryError",
    "GraphCaptureError",
    "GraphStatus",
    "HostTensorData",
    "IndexingError",
    "InputFormat",
    "InputHandle",
    "Layout",
    "LoDError",
    "MissingDependencyError",
    "ModelError",
    "ModelMetadata",
    "ModelNotFoundError",
    "NotReadyError",
    "OutOfMemoryError",
    "OutputHandle",
    "Place",
    "Predictor",
    "PredictorPool",
    "Provider",
    "QueueFullError",
    "Ragged",
    "Requirements",
    "RunCancelledError",
    "RunError",
    "RunTimeoutError",
    "SavedState",
    "ShapeError",
    "SharingError",
    "State",
    "Stream",
    "Streams",
    "Tensor",
    "TensorData",
    "TensorSpec",
    "TensorbindError",
    "UnknownNameError",
    "UsageError",
    "boxes_to_frame",
    "calc_requirements",
    "create_predictor",
    "from_dlpack",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> ModuleType:
        """These load on first use, so that `import tensorbind` stays quick."""
        if name in ("arrow", "generation", "ort", "paddle", "ragged", "serving", "tools"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
