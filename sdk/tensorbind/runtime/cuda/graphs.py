"""CUDA graphs: which runs are captured, and how they are replayed.

We record the provider's stream ourselves. In its own graph mode onnxruntime keeps a graph, a cuBLAS handle
and a cuDNN handle for each thread that ever calls it, and frees none. Ours serve any thread, and can go.

A replay uses the addresses of its capture. So each graph has buffers of its own, which no user ever sees:
inputs are copied in and results copied out, on the device, around each replay. A cache that is appended to in
place is the exception: it is bound itself, and its address is part of the graph's signature.
"""

import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from tensorbind.bounded import BoundedDict
from tensorbind.config import Config
from tensorbind.dtypes import Array
from tensorbind.errors import GraphCaptureError
from tensorbind.graph.comparison import scaled_error
from tensorbind.memory.cuda.stream import Stream
from tensorbind.runtime.binding import bind
from tensorbind.runtime.engine import LoadedModel
from tensorbind.runtime.failures import is_out_of_memory, tidy
from tensorbind.runtime.options import run_options
from tensorbind.runtime.packing import packed_bytes
from tensorbind.tensor.copying import copy_of, copy_region, read_array
from tensorbind.tensor.region import Region

ASYNCHRONOUS = {"disable_synchronize_execution_providers": "1"}
_MOST_CANDIDATES = 1024
# By the bytes of a float: how far two runs of one model may differ, as a share of the largest value.
# Kernels that add with atomics sum in another order each time.
_NOISE = {2: 2e-2, 4: 1e-5, 8: 1e-12}


@dataclass(frozen=True)
class GraphStatus:
    """What CUDA graphs have done for a predictor and its clones."""

    enabled: bool
    """Whether new input shapes can be captured."""
    captured: int
    replays: int
    reason: str | None
    """Why runs go without a graph, if any do."""


class CudaGraph:
    """One run, recorded on buffers of its own. Only `stream` touches them, so its own order is enough."""

    def __init__(
        self,
        model: LoadedModel,
        config: Config,
        stream: Stream,
        inputs: Mapping[str, Region],
        results: Mapping[str, Region],
        in_place: Mapping[str, str],
    ) -> None:
        self.verified = False
        caches = {name: inputs[name] for name in in_place.values()}
        self._caches = [weakref.ref(region.storage) for region in caches.values()]
        self.inputs = {
            name: Region.allocate(region.dtype, region.shape, region.place)
            if region.place.is_cuda
            else copy_of(region, region.place, None)
            for name, region in inputs.items()
            if name not in caches
        }
        self.outputs = {name: Region.allocate(r.dtype, r.shape, r.place) for name, r in results.items()}
        self._stream = stream
        storages = [region.storage for region in (*self.inputs.values(), *self.outputs.values())]
        stream.claim(*storages)
        run = partial(model.run_bound, bind(model, self.inputs | caches, self.outputs, {}, in_place))
        driver, device = stream.driver, stream.device
        self._handle = driver.capture(device, stream.handle, partial(run, run_options(config, ASYNCHRONOUS)))
        weakref.finalize(self, driver.destroy_graph, device, self._handle).atexit = False

    def replay(self, inputs: Mapping[str, Region], outputs: Mapping[str, Region]) -> None:
        """Queue the copies in, the graph and the copies out. Call it through `Stream.submit`."""
        for name, own in self.inputs.items():
            if own.place.is_cuda:  # Those that are read on the host are part of the signature.
                copy_on(self._stream, own, inputs[name])
        self._stream.driver.launch_graph(self._stream.device, self._stream.handle, self._handle)
        for name, region in outputs.items():
            if region.place.is_cuda:
                copy_on(self._stream, region, self.outputs[name])
            else:
                copy_region(region, self.outputs[name], None)

    def has_lost_its_cache(self) -> bool:
        return any(reference() is None for reference in self._caches)

    def disagreement(self, results: Mapping[str, Region]) -> str | None:
        """The first output on which the last replay and a plain run differ. Downloads both, and blocks."""
        for name, expected in results.items():
            replayed = self.outputs[name]
            if replayed.shape != expected.shape or not _agree(self._values(replayed), self._values(expected)):
                return name
        return None

    def _values(self, region: Region) -> Array:
        return read_array(packed_bytes(region) if region.dtype.bits < 8 else region, self._stream)


def copy_on(stream: Stream, target: Region, source: Region) -> None:
    """Queue a copy of packed device or pinned memory. Call it through `Stream.submit`."""
    if source.nbytes:
        stream.driver.copy(stream.device, stream.handle, target.address, source.address, source.nbytes)


def _agree(replayed: Array, expected: Array) -> bool:
    if replayed.tobytes() == expected.tobytes():
        return True
    if "float" not in expected.dtype.name or expected.itemsize not in _NOISE:
        return False
    return scaled_error(expected.astype(np.float64), replayed.astype(np.float64)) <= _NOISE[expected.itemsize]


class CudaGraphCache:
    """One session's graphs. Use it under the session's launch lock.

    None is evicted for another: a program with more shapes than room would capture for ever.
    """

    def __init__(self, config: Config, stream: Stream | None, obstacle: str | None) -> None:
        self.enabled = True
        self.replays = 0
        self._config = config
        self._stream = stream
        self._reason: str | None = None
        self._graphs: dict[Hashable, CudaGraph] = {}
        self._seen = BoundedDict[Hashable, None](_MOST_CANDIDATES)
        if obstacle is not None:
            self.disable(obstacle)

    def __len__(self) -> int:
        return len(self._graphs)

    def status(self) -> GraphStatus:
        return GraphStatus(self.enabled, len(self._graphs), self.replays, self._reason)

    def disable(self, reason: str) -> None:
        """Capture no more, or with `cuda_graphs=True` raise."""
        self.decline(reason)
        self.enabled = False

    def decline(self, reason: str) -> None:
        """Let this run go without a graph, or with `cuda_graphs=True` raise."""
        if self._reason is None or self.enabled:
            self._reason = reason
        if self._config.cuda_graphs is True:
            raise GraphCaptureError(
                f"The model cannot run as a CUDA graph. {reason} Use cuda_graphs='auto' to run without one."
            ) from None

    def find(self, signature: Hashable) -> CudaGraph | None:
        return self._graphs.get(signature)

    def wants(self, signature: Hashable) -> bool:
        """Whether to capture after an ordinary run. "auto" waits until a signature comes a second time."""
        if lost := [each for each, graph in self._graphs.items() if graph.has_lost_its_cache()]:
            self._drop(lost)
        if len(self._graphs) >= self._config.cuda.max_graphs:
            self._reason = f"All {len(self._graphs)} graphs are in use. Raise cuda.max_graphs for more."
            return False
        if self._config.cuda_graphs is True or signature in self._seen:
            return True
        self._seen.put(signature, None)
        return False

    def capture(
        self,
        signature: Hashable,
        model: LoadedModel,
        inputs: Mapping[str, Region],
        results: Mapping[str, Region],
        in_place: Mapping[str, str],
    ) -> None:
        """Capture a run like the one that gave `results`."""
        assert self._stream is not None
        try:
            self._graphs[signature] = CudaGraph(model, self._config, self._stream, inputs, results, in_place)
        except Exception as error:
            if isinstance(error, MemoryError) or is_out_of_memory(str(error)):
                self.decline(f"There was no memory for a graph: {tidy(str(error))}")
            else:
                self.disable(f"Capture failed: {tidy(str(error))}")

    def verify(self, graph: CudaGraph, results: Mapping[str, Region]) -> None:
        """Compare a graph's first replay with the plain run that gave `results`. Blocks."""
        name = graph.disagreement(results)
        graph.verified = name is None
        if name is not None:  # The model has something that the checks missed, so trust none of its graphs.
            self.clear()
            self.disable(f"A replay gave another value of {name!r} than a plain run did.")

    def clear(self) -> None:
        """Drop every graph. Blocks until their queued replays are done."""
        if self._graphs:
            self._drop(list(self._graphs))
            self._seen.clear()

    def _drop(self, signatures: list[Hashable]) -> None:
        assert self._stream is not None
        self._stream.synchronize()  # Their buffers have no fences.
        for signature in signatures:
            del self._graphs[signature]
