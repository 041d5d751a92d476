"""The Runner for a GPU.

Kernels go on the session's stream, which clones share. Large copies to and from the host go on each
predictor's own stream, so they overlap another clone's kernels. Fences join the two: see Note [Ordering].
"""

from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

from tensorbind.errors import DeviceOutOfMemoryError
from tensorbind.memory.cuda.stream import Fence, Stream
from tensorbind.memory.transfer import SMALL_UPLOAD
from tensorbind.runtime.control import RunControl
from tensorbind.runtime.cuda.graphs import ASYNCHRONOUS, CudaGraph, copy_on
from tensorbind.runtime.options import run_options
from tensorbind.runtime.output_shapes import Growing
from tensorbind.runtime.runner import Gather, Regions, Run, Runner, Values, key_of
from tensorbind.runtime.session import Session
from tensorbind.runtime.table import BoundRun, Outputs
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import Shape

# The values of inputs that are read on the host join a graph's signature, up to this many bytes in all.
MOST_HOST_BYTES = 1024
RUNS_BETWEEN_BLOCKS = 256
# Kernels move up to four doubles at a time, and one misaligned access ends the process's use of the GPU.
KERNEL_ALIGNMENT = 32


class CudaRunner(Runner):
    """The caller goes through `begin`, any number of runs, `end` and `wait`."""

    def __init__(self, session: Session, growing: Growing, callers_stream: Stream | None) -> None:
        super().__init__(session, growing)
        assert session.stream is not None
        self._kernels = session.stream
        self._copies = self.stream = Stream.create(session.place.device_id)
        self._callers = callers_stream
        self._queueing_options = run_options(session.config, ASYNCHRONOUS)
        self.control = RunControl(self._options, self._queueing_options)
        self._plain.run, self._plain.stream = partial(_run_plain, session), self._copies
        self._fences: set[Fence] = set()
        self._host_outputs = [name for name, pool in self._pools.items() if not pool.place.is_cuda]
        self._needs_finish |= bool(self._host_outputs)

    def begin(self) -> None:
        """Order what follows after the work on the caller's stream."""
        self._fences = set()
        if self._callers is not None:
            queued_by_caller = Fence(self._callers)
            self._copies.wait_for(queued_by_caller)
            with self.session.launch_lock:
                self._kernels.wait_for(queued_by_caller)

    def run(self, key: Hashable, gather: Gather) -> Outputs:
        try:
            return super().run(key, gather)
        except DeviceOutOfMemoryError:
            # The arena may hold enough, but in pieces that were cut for other shapes.
            self.session.free_device_memory()
            if not self.session.may_run_twice:
                raise
        self.counts["reruns"] += 1
        return super().run(key, gather)

    def end(self, results: Iterable[Any]) -> None:
        """Order the caller's stream after the work that gives `results`."""
        self._fences.update(*[result.storage.fences for result in results if type(result) is Region])
        if self._callers is not None:
            for fence in self._fences:
                self._callers.wait_for(fence)

    def wait(self) -> None:
        """Block until the results are there."""
        for fence in self._fences:
            fence.wait()

    def _bind_tensors(self, key: Hashable | None, feeds: Regions, targets: Regions) -> BoundRun:
        """Each launch needs its fences, so every run comes this way, and finds its entry by another key."""
        inputs, uploads = {}, {}
        for name, region in feeds.items():
            if self._uploads_with_launch(name, region):
                inputs[name], uploads[name] = self._spare(name, region, self.session.place), region
            else:
                staged = self._staged(name, region)
                inputs[name] = staged if _is_aligned(staged) else self._moved(name, staged, staged.place)
        signature = self._signature(inputs)
        key = key and (key_of(inputs, targets), signature)
        bound = self._table.find_unheld(key) or self._new_run(key, inputs, targets)
        direct = {
            n: t for n, t in targets.items() if n not in bound.outputs and t.place == self._pools[n].place
        }
        launch = partial(self._launch, bound, signature, inputs, uploads, direct)
        return BoundRun(launch, bound.outputs, bound.storages, bound.is_guess, bound.needs_finish)

    def _uploads_with_launch(self, name: str, region: Region) -> bool:
        """A small input is not worth a second stream and its events, and goes straight to a graph."""
        is_small = region.place.kind == "pinned" and region.nbytes <= SMALL_UPLOAD
        return is_small and self.session.input_places[name].is_cuda and name not in self._narrow_inputs

    def _launch(
        self, bound: BoundRun, signature: Hashable, inputs: Regions, uploads: Regions, direct: Regions, _: Any
    ) -> None:
        session, graphs, stream = self.session, self.session.graphs, self._kernels
        written = direct | bound.outputs
        regions = *inputs.values(), *written.values()
        storages = [region.storage for region in regions if region.place.is_cuda]
        storages += [region.storage for region in uploads.values()]
        with session.launch_lock, session.on_device():
            graph = graphs.find(signature)
            if graph is not None and graph.verified and _same_shapes(graph, written):
                self.control.raise_if_stopped()
                self._fences.add(stream.submit(partial(graph.replay, inputs | uploads, written), *storages))
                graphs.replays += 1
                return

            def run_plainly() -> None:
                for name, source in uploads.items():
                    copy_on(stream, inputs[name], source)
                # Kernels borrow pinned memory that onnxruntime takes back only after a run that blocks.
                blocks = next(session.launches) % RUNS_BETWEEN_BLOCKS == 0
                bound.launch(self._options if blocks else self._queueing_options)
                if graph is not None and not graph.verified:
                    graph.replay(inputs, {})
                    graphs.replays += 1

            self._fences.add(stream.submit(run_plainly, *storages))
            if graph is None and graphs.enabled:
                self._consider_capture(signature, inputs, direct | bound.outputs)
            elif graph is not None and not graph.verified:
                graphs.verify(graph, direct | bound.outputs)

    def _finish(self, bound: Run, targets: Regions) -> Outputs:
        outputs = super()._finish(bound, targets)
        for name in self._host_outputs:
            if type(result := outputs.get(name)) is Region:
                outputs[name] = self._moved(name, result, self.session.place)
        return outputs

    def _can_write_to(self, name: str, target: Region, guess: Shape | None) -> bool:
        return _is_aligned(target) and super()._can_write_to(name, target, guess)

    def _host_values(self, inputs: Regions) -> tuple[bytes, ...] | None:
        """The values that kernels read on the host, or None if there are too many to join a signature."""
        unread = self.session.unread_inputs
        read = [region for name, region in inputs.items() if not region.place.is_cuda and name not in unread]
        if sum(region.nbytes for region in read) > MOST_HOST_BYTES:
            return None
        return tuple(region.host().tobytes() for region in read)

    def _signature(self, inputs: Regions) -> Hashable:
        caches = [inputs[name].address for name in self.session.in_place.values()]
        return super()._signature(inputs), self._host_values(inputs), *caches

    def _may_copy_at_bind(self, inputs: Regions) -> bool:
        # Host inputs that are in the signature get a new binding whenever their values change.
        return super()._may_copy_at_bind(inputs) or self._host_values(inputs) is None

    def _consider_capture(self, signature: Hashable, inputs: Regions, results: Regions) -> None:
        session, graphs = self.session, self.session.graphs
        if unknown := [name for name in results if self._shapes.is_data_dependent(name)]:
            graphs.disable(f"Output {unknown[0]!r} is an input too, or has a shape that depends on the data.")
        elif not session.overridable.isdisjoint(inputs):
            graphs.decline("An initializer is overridden, and onnxruntime moves those when they are bound.")
        elif self._host_values(inputs) is None:
            graphs.decline(f"More than {MOST_HOST_BYTES} bytes of input are read on the host.")
        elif graphs.wants(signature):
            graphs.capture(signature, session.model, inputs, results, session.in_place)

    def __del__(self) -> None:
        # Its bindings hold the model, which must go with the Session, under its lock.
        self._table.clear()


def _run_plain(session: Session, names: list[str], arrays: Values, options: Any) -> list[Any]:
    with session.launch_lock, session.on_device():
        return session.model.run_plain(names, arrays, options)


def _is_aligned(region: Region) -> bool:
    return not (region.place.is_cuda and region.address % KERNEL_ALIGNMENT)


def _same_shapes(graph: CudaGraph, outputs: Regions) -> bool:
    return all(name in outputs and outputs[name].shape == own.shape for name, own in graph.outputs.items())
