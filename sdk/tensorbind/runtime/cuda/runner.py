"""The Runner for a GPU.

Kernels go on the session's stream, which clones share. Copies to and from the host go on each predictor's
own stream, so they overlap another clone's kernels. Fences join the two: see Note [Ordering].
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from tensorbind.errors import DeviceOutOfMemoryError
from tensorbind.memory.cuda.stream import Fence, Stream
from tensorbind.runtime.control import RunControl
from tensorbind.runtime.cuda.graphs import ASYNCHRONOUS, CudaGraph
from tensorbind.runtime.options import run_options
from tensorbind.runtime.output_shapes import Growing
from tensorbind.runtime.runner import Regions, Runner, Values
from tensorbind.runtime.session import Session
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import Shape

# The values of inputs that are read on the host join a graph's signature, up to this many bytes in all.
MOST_HOST_BYTES = 1024
RUNS_BETWEEN_BLOCKS = 256
# Kernels move up to four doubles at a time, and one misaligned access ends the process's use of the GPU.
KERNEL_ALIGNMENT = 32


class CudaRunner(Runner):
    def __init__(self, session: Session, growing: Growing, callers_stream: Stream | None) -> None:
        super().__init__(session, growing)
        assert session.stream is not None
        self._kernels = session.stream
        self._copies = self.stream = Stream.create(session.place.device_id)
        self._callers = callers_stream
        self._queueing_options = run_options(session.config, ASYNCHRONOUS)
        self.control = RunControl(self._options, self._queueing_options)
        self._finish: list[Fence] = []

    def run(self, feeds: Values, targets: Regions | None = None) -> Values:
        if self._callers is not None:
            queued_by_caller = Fence(self._callers)
            self._copies.wait_for(queued_by_caller)
            with self.session.launch_lock:
                self._kernels.wait_for(queued_by_caller)
        self._finish = []
        results = self._run_within_memory(feeds, targets)
        for name, result in results.items():
            if type(result) is Region:
                if not result.place.is_cuda and name not in (targets or ()):
                    result = results[name] = self._moved(name, result, self.session.place)
                self._finish += result.storage.fences
        if self._callers is not None:
            for fence in set(self._finish):
                self._callers.wait_for(fence)
        return results

    def _run_within_memory(self, feeds: Values, targets: Regions | None) -> Values:
        try:
            return super().run(feeds, targets)
        except DeviceOutOfMemoryError:
            # The arena may hold enough, but in pieces that were cut for other shapes.
            self.session.free_device_memory()
        return super().run(feeds, targets)

    def wait(self) -> None:
        for fence in self._finish:
            fence.wait()

    def _stage(self, feeds: Regions) -> Regions:
        return {name: self._staged(name, region) for name, region in feeds.items()}

    def _staged(self, name: str, region: Region) -> Region:
        staged = super()._staged(name, region)
        return staged if _is_aligned(staged) else self._moved(name, staged, staged.place)

    def _can_bind(self, name: str, target: Region, guess: Shape | None) -> bool:
        return _is_aligned(target) and super()._can_bind(name, target, guess)

    def _host_values(self, inputs: Regions) -> tuple[bytes, ...] | None:
        """The values that kernels read on the host, or None if there are too many to join a signature."""
        unread = self.session.unread_inputs
        read = [region for name, region in inputs.items() if not region.place.is_cuda and name not in unread]
        if sum(region.nbytes for region in read) > MOST_HOST_BYTES:
            return None
        return tuple(region.host().tobytes() for region in read)

    def _signature(self, inputs: Regions) -> Hashable:
        return super()._signature(inputs), self._host_values(inputs)

    def _execute(self, signature: Hashable, inputs: Regions, outputs: Regions) -> Regions:
        graphs, stream = self.session.graphs, self._kernels
        storages = [
            region.storage for region in (*inputs.values(), *outputs.values()) if region.place.is_cuda
        ]
        with self.session.launch_lock, self.session.on_device():
            graph = graphs.find(signature)
            awaited = stream.claim(*storages)
            try:
                if graph is not None and graph.verified and _same_shapes(graph, outputs):
                    self.control.raise_if_stopped()
                    graph.launch(inputs)
                    graph.deliver(outputs)
                    graphs.replays += 1
                    return outputs
                results = super()._execute(signature, inputs, outputs)
                if graph is not None and not graph.verified:
                    graph.launch(inputs)
                    graphs.replays += 1
            finally:
                self._finish.append(stream.mark(awaited, *storages))
            if graph is None and graphs.enabled:
                self._consider_capture(signature, inputs, results)
            elif graph is not None and not graph.verified:
                graphs.verify(graph, results)
        return results

    def _may_copy_at_bind(self, inputs: Regions) -> bool:
        # Host inputs that are in the signature get a new binding whenever their values change.
        return super()._may_copy_at_bind(inputs) or self._host_values(inputs) is None

    def _consider_capture(self, signature: Hashable, inputs: Regions, results: Regions) -> None:
        session, graphs = self.session, self.session.graphs
        if unknown := [name for name in results if not self._forecast.is_foreseeable(name)]:
            graphs.disable(f"Output {unknown[0]!r} is an input too, or has a shape that depends on the data.")
        elif not session.overridable.isdisjoint(inputs):
            graphs.decline("An initializer is overridden, and onnxruntime moves those when they are bound.")
        elif self._host_values(inputs) is None:
            graphs.decline(f"More than {MOST_HOST_BYTES} bytes of input are read on the host.")
        elif graphs.wants(signature):
            graphs.capture(signature, session.model, inputs, results)

    def _launcher(self, binding: Any) -> Callable[[], None]:
        # Kernels borrow pinned memory that onnxruntime takes back only at the end of a run that blocks.
        session = self.session
        blocks = next(session.launches) % RUNS_BETWEEN_BLOCKS == 0
        return partial(session.model.run_bound, binding, self._options if blocks else self._queueing_options)

    def _run_plain(self, names: list[str], arrays: Values) -> list[Any]:
        with self.session.launch_lock, self.session.on_device():
            return super()._run_plain(names, arrays)

    def __del__(self) -> None:
        # They hold the model, which must go with the Session, under its lock.
        self._bindings = {}


def _is_aligned(region: Region) -> bool:
    return not (region.place.is_cuda and region.address % KERNEL_ALIGNMENT)


def _same_shapes(graph: CudaGraph, outputs: Regions) -> bool:
    return all(name in outputs and outputs[name].shape == own.shape for name, own in graph.outputs.items())
