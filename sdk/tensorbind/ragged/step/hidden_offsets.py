"""Runs a model that takes and gives LoDs as hidden inputs and outputs, as a converted Paddle model does."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count, takewhile
from typing import Any

from tensorbind.dtypes import DataType
from tensorbind.errors import LoDError
from tensorbind.graph.specs import TensorSpec, offsets_name
from tensorbind.memory.cuda.stream import Stream
from tensorbind.place import CPU, PINNED
from tensorbind.ragged.step.padded_model import RunModel
from tensorbind.tensor.buffer_pool import BufferPool
from tensorbind.tensor.copying import copy_region
from tensorbind.tensor.lod import LoD
from tensorbind.tensor.region import Region


class HiddenOffsets:
    """It has the interface of RaggedStep. The data is neither copied nor divided."""

    def __init__(
        self,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        stream: Stream | None,
        counts: Counter[str],
    ) -> None:
        self._inputs, self.input_specs = _levels(inputs)
        self._outputs, self.output_specs = _levels(outputs)
        self._stream = stream
        hidden = [name for levels in (*self._inputs.values(), *self._outputs.values()) for name in levels]
        self._buffers = {
            name: BufferPool(DataType.INT64, PINNED if stream else CPU, counts) for name in hidden
        }

    def run(
        self, feeds: Mapping[str, Any], lods: Mapping[str, LoD], run_model: RunModel
    ) -> tuple[dict[str, Any], dict[str, LoD]]:
        given = dict(feeds)
        for name, levels in self._inputs.items():
            if len(lods[name]) != len(levels):
                raise LoDError(
                    f"Input {name!r} takes a LoD of {len(levels)} level(s), but the one that is set has "
                    f"{len(lods[name])}. Call set_lod() with a list of offsets for each level."
                )
            for hidden, offsets in zip(levels, lods[name], strict=True):
                given[hidden] = self._buffers[hidden].take((len(offsets),))
                given[hidden].host()[...] = offsets
        results, carried = run_model(given), {}
        for name, levels in self._outputs.items():
            lod = tuple(self._read(hidden, results[hidden]) for hidden in levels)
            carried[name] = lod if lod[-1][-1:] == results[name].shape[:1] else ()
        return {spec.name: results[spec.name] for spec in self.output_specs}, carried

    def _read(self, name: str, offsets: Region) -> tuple[int, ...]:
        """Blocks."""
        if offsets.place.is_cuda:
            on_device, offsets = offsets, self._buffers[name].take(offsets.shape)
            copy_region(offsets, on_device, self._stream)
        return tuple(offsets.host().tolist())

    def shrink(self) -> int:
        return sum(buffers.shrink() for buffers in self._buffers.values())


def _levels(specs: Sequence[TensorSpec]) -> tuple[dict[str, list[str]], list[TensorSpec]]:
    """The hidden names of each tensor that has any, and the specs that a caller sees."""
    names = {spec.name for spec in specs}
    found = {
        name: list(takewhile(names.__contains__, (offsets_name(name, k) for k in count()))) for name in names
    }
    hidden = {each for levels in found.values() for each in levels}
    shown = [replace(spec, ragged=bool(found[spec.name])) for spec in specs if spec.name not in hidden]
    return {spec.name: found[spec.name] for spec in shown if spec.ragged}, shown
