"""The run of a model with strings, sequences, maps or optional outputs, which onnxruntime cannot bind."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tensorbind.memory.cuda.stream import Stream
from tensorbind.runtime.table import Outputs
from tensorbind.tensor.buffer_pool import BufferPool
from tensorbind.tensor.copying import read_array, write_array
from tensorbind.tensor.region import Region


@dataclass(slots=True)
class PlainCall:
    """What all of one predictor's copying runs share."""

    run: Callable[[list[str], dict[str, Any], Any], list[Any]]
    names: list[str]
    pools: Mapping[str, BufferPool]
    stream: Stream | None


class CopyingRun:
    """Like a BoundRun, for one launch, through `session.run` and host objects."""

    __slots__ = ("_call", "_feeds", "needs_finish", "outputs")
    is_guess = False
    storages = ()

    def __init__(self, call: PlainCall, feeds: Mapping[str, Any], needs_finish: bool) -> None:
        self._call, self._feeds, self.needs_finish = call, feeds, needs_finish
        self.outputs = Outputs()

    def launch(self, options: Any) -> None:
        call, outputs, arrays = self._call, self.outputs, {}
        for name, value in self._feeds.items():
            if type(value) is Region:
                value = read_array(value, call.stream) if value.place.is_cuda else value.host()
            arrays[name] = value
        values = call.run(call.names, arrays, options)
        for index, name in enumerate(call.names):
            outputs[name] = values[index]
        for name, pool in call.pools.items():
            if (array := outputs[name]) is not None:
                outputs[name] = region = pool.reserve(array.shape)
                if region.array is not None and not pool.dtype.is_extended:
                    region.array[...] = array
                elif array.dtype.kind == "f" and pool.dtype.is_extended:  # See `open_model`.
                    write_array(region, array.astype(pool.dtype.dtype), call.stream)
                else:  # One of the float8 types comes back as its bit patterns.
                    write_array(region, array.view(pool.dtype.dtype), call.stream)
