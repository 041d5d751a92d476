"""What `Tensor.export_data` gives."""

from dataclasses import dataclass, field

from tensorbind.dtypes import DataType
from tensorbind.place import Place
from tensorbind.tensor.region import Region


@dataclass(frozen=True)
class TensorData:
    """Where a tensor's stored elements lie, for native code. The address is valid while this is held."""

    address: int
    shape: list[int]
    strides: list[int]
    dtype: DataType
    labels: str
    place: Place
    readonly: bool
    _storage: Region = field(repr=False, compare=False)


class HostTensorData(TensorData):
    """Ordinary or pinned host memory."""


class CudaTensorData(TensorData):
    """Device memory."""
