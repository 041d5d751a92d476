"""Runner: one predictor's way from its inputs to onnxruntime, and back with the results."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeAlias

from tensorbind.errors import OutOfMemoryError, RunCancelledError, RunError, ShapeError
from tensorbind.memory.cuda.stream import Stream
from tensorbind.memory.storage import Storage, is_held
from tensorbind.place import Place
from tensorbind.runtime import packing
from tensorbind.runtime.binding import bind, collect
from tensorbind.runtime.control import RunControl
from tensorbind.runtime.copying_run import CopyingRun, PlainCall
from tensorbind.runtime.failures import run_failure
from tensorbind.runtime.options import run_options
from tensorbind.runtime.output_shapes import Growing, OutputShapeCache
from tensorbind.runtime.session import Session
from tensorbind.runtime.table import BoundRun, Outputs, RunTable
from tensorbind.tensor.buffer_pool import BufferPool
from tensorbind.tensor.copying import copy_region, zero_region
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import Shape

Run: TypeAlias = BoundRun | CopyingRun
Regions: TypeAlias = dict[str, Region]
# A Region, or for strings, sequences and maps a Python object.
Values: TypeAlias = dict[str, Any]
# Gives the inputs, and the caller's memory that some outputs are to be written to.
Gather: TypeAlias = Callable[[], tuple[Values, Regions]]


class Runner:
    """Runs a session on the host. A result never changes while it is held, and is recycled afterwards."""

    def __init__(self, session: Session, growing: Growing) -> None:
        self.session = session
        self.stream: Stream | None = None
        self.counts = Counter[str]()
        self._options = run_options(session.config)
        self.control = RunControl(self._options)
        self._table = RunTable()
        self._look_up = self._table.get
        self._shapes = OutputShapeCache(session.inputs, session.outputs, growing, session.may_run_twice)
        self._spares: dict[tuple[str, Place], BufferPool] = {}
        self._pools = {
            spec.name: BufferPool(
                spec.dtype, session.output_places[spec.name], self.counts, self._table.drop_writers
            )
            for spec in session.outputs
            if spec.is_bindable and spec.dtype is not None
        }
        self._plain = PlainCall(
            session.model.run_plain, [spec.name for spec in session.outputs], self._pools, None
        )
        self._object_inputs = {spec.name for spec in session.inputs if not spec.is_bindable}
        self._narrow_inputs = {spec.name for spec in session.inputs if spec.dtype and spec.dtype.bits < 8}
        self._narrow_outputs = [name for name, pool in self._pools.items() if pool.dtype.bits < 8]
        self._needs_finish = bool(self._narrow_outputs)

    def run(self, key: Hashable, gather: Gather) -> Outputs:
        """Run the model. On a GPU the work is only queued.

        `key` stands for the address, shape and place of all that `gather` would give, so that a run which
        is in the table needs no look at them. The next run may overwrite any result that is not pinned.
        """
        bound: Run
        look_up = self._look_up
        for bound in look_up(key, ()):  # `find_unheld`, in line: a call is a fiftieth of a small run.
            if not is_held(bound.storages):
                break
        else:
            bound = self._bind(key, gather)
        launch = bound.launch
        try:
            launch(self._options)
        except Exception as error:
            bound = self._recover(bound, gather, error)
        return self._finish(bound, gather()[1]) if bound.needs_finish else bound.outputs

    def run_on(self, feeds: Values) -> Values:
        """Like `run`, for inputs that are in hand. The results are holders."""
        outputs = self.run(key_of(feeds, {}), lambda: (feeds, {}))
        return {name: value.pinned() if type(value) is Region else value for name, value in outputs.items()}

    def deliver(self, outputs: Outputs, targets: Regions) -> Outputs:
        """Copy into `targets` the results that are not there yet, and give the other results."""
        copies = {name: outputs[name] for name in targets if outputs.get(name) is not None}
        for name, result in copies.items():
            if result.shape != targets[name].shape:
                raise ShapeError(
                    f"Output {name!r} has shape {list(result.shape)}, but the memory shared with it has "
                    f"{list(targets[name].shape)}. Share memory of the result's shape, or call "
                    "stop_sharing()."
                )
        for name, result in copies.items():
            copy_region(targets[name], result, self.stream)
        return Outputs({name: value for name, value in outputs.items() if name not in copies})

    def shrink(self) -> int:
        """Drop idle buffers, and count their bytes."""
        return sum(pool.shrink() for pool in (*self._pools.values(), *self._spares.values()))

    def _bind(self, key: Hashable | None, gather: Gather) -> Run:
        """The run for inputs that the table does not know. With no key, no output's shape is guessed."""
        feeds, targets = gather()
        if not self.session.may_run_twice:  # Such a model comes here for every run.
            self.control.raise_if_stopped()  # Clears a request to stop an earlier one.
        if self.session.outputs_bind and self._object_inputs.isdisjoint(feeds):
            return self._bind_tensors(key, feeds, targets)
        if (products := self.session.model.integer_products) is not None:
            products.check(feeds, zeroed=())
        return CopyingRun(self._plain, feeds, self._needs_finish or bool(targets))

    def _bind_tensors(self, key: Hashable | None, feeds: Regions, targets: Regions) -> BoundRun:
        for name, region in feeds.items():
            if region.place.kind != "cpu" or name in self._narrow_inputs:
                inputs = {name: self._staged(name, region) for name, region in feeds.items()}
                # The copies must be made again for each run, so the entry goes by their addresses.
                key = key and key_of(inputs, targets)
                return self._table.find_unheld(key) or self._new_run(key, inputs, targets)
        return self._new_run(key, feeds, targets)

    def _new_run(self, key: Hashable | None, inputs: Regions, targets: Regions) -> BoundRun:
        outputs, direct, storages = Outputs(), {}, []
        if key is not None:
            guesses = self._shapes.expect(self._signature, inputs)
            if targets:
                direct = {n: t for n, t in targets.items() if self._can_write_to(n, t, guesses.get(n))}
            try:
                for name, shape in guesses.items():
                    if name not in direct:
                        outputs[name] = region = self._pools[name].reserve(shape)
                        storages.append(region.storage)
            except OutOfMemoryError:  # The guess may be far too large.
                outputs = Outputs()
        written = outputs | direct if direct else outputs
        unknown = len(written) < len(self._pools)
        ort_allocated = {n: p.place for n, p in self._pools.items() if n not in written} if unknown else {}
        has_empty_input = False
        for region in inputs.values():
            has_empty_input |= not region.nbytes
        if has_empty_input and (products := self.session.model.integer_products) is not None:
            products.check(inputs, zeroed=written)
        self.counts["binds"] += 1
        try:
            binding = bind(self.session.model, inputs, written, ort_allocated, self.session.in_place)
        except Exception as error:
            raise run_failure(error, self.session.place, inputs) from None
        launch: Callable[[Any], object] = partial(self.session.model.run_bound, binding)
        if ort_allocated:
            launch = partial(self._run_and_collect, binding, list(ort_allocated), inputs, direct, outputs)
        if has_empty_input:
            launch = partial(_zero_first, launch, list(map(_unowned, written.values())), self.session.stream)
        needs_finish = self._needs_finish or len(direct) < len(targets)
        bound = BoundRun(launch, outputs, storages, bool(written), needs_finish)
        # onnxruntime would reuse what it allocated, so such a binding serves once.
        if not ort_allocated and not self._may_copy_at_bind(inputs):
            self._table.add(key, bound)
        return bound

    def _recover(self, bound: Run, gather: Gather, error: Exception) -> Run:
        """After a launch has failed, the run that succeeds in its place. Otherwise raises the right error."""
        while True:
            # A request to stop an earlier run also fails a launch. Then the same one is tried again.
            if not self.control.raise_if_stopped():
                failure = run_failure(error, self.session.place, gather()[0])
                # A wrong guess is reported in too many ways to tell from a real failure.
                if not bound.is_guess or not isinstance(failure, RunError | OutOfMemoryError):
                    raise failure from None
                self._table.drop(bound.outputs)
                bound = self._bind(None, gather)
            elif not self.session.may_run_twice:
                raise RunCancelledError(
                    "A request to stop the previous run came late, and stopped this one. A model with a "
                    "random or custom operator is never started twice for one call, so run it again."
                ) from None
            self.counts["reruns"] += 1
            try:
                bound.launch(self._options)
            except Exception as again:
                error = again.with_traceback(None)
            else:
                return bound

    def _finish(self, bound: Run, targets: Regions) -> Outputs:
        for name in self._narrow_outputs if type(bound) is BoundRun else ():
            packing.unpack(bound.outputs[name] if name in bound.outputs else targets[name], self.stream)
        return self.deliver(bound.outputs, targets)

    def _run_and_collect(
        self, binding: Any, names: list[str], inputs: Regions, direct: Regions, outputs: Outputs, options: Any
    ) -> None:
        """Run with some outputs left to onnxruntime to allocate, and learn their shapes."""
        self.session.model.run_bound(binding, options)
        pools = {name: self._pools[name] for name in names}
        others = *inputs.values(), *direct.values(), *outputs.values()
        outputs.update(collect(binding.get_outputs(), pools, others, self.session.stream))
        self._shapes.learn(self._signature, inputs, outputs | direct)

    def _staged(self, name: str, region: Region) -> Region:
        """An input in the form and place in which the model reads it."""
        place = self.session.input_places[name]
        if name in self._narrow_inputs:
            staged = self._spare(name, region, place)
            packing.pack(staged, region, self.stream)
            return staged
        return region if region.place == place else self._moved(name, region, place)

    def _moved(self, name: str, region: Region, place: Place) -> Region:
        moved = self._spare(name, region, place)
        copy_region(moved, region, self.stream)
        return moved

    def _spare(self, name: str, like: Region, place: Place) -> Region:
        if (name, place) not in self._spares:
            self._spares[name, place] = BufferPool(like.dtype, place, self.counts)
        return self._spares[name, place].take(like.shape)

    def _signature(self, inputs: Regions) -> Hashable:
        return *inputs, *[region.shape for region in inputs.values()]

    def _can_write_to(self, name: str, target: Region, guess: Shape | None) -> bool:
        if target.place != self._pools[name].place or self._shapes.is_data_dependent(name):
            return False
        return guess is None or guess == target.shape

    def _may_copy_at_bind(self, inputs: Regions) -> bool:
        """Whether onnxruntime may copy an input when it is bound, and so miss later writes."""
        return self.session.has_other_providers


def _zero_first(
    launch: Callable[[Any], object], outputs: list[Region], stream: Stream | None, options: Any
) -> None:
    """Given an empty input, some kernels write nothing, and would leave an earlier run's result."""
    for region in outputs:
        zero_region(region, stream)
    launch(options)


def _unowned(region: Region) -> Region:
    """The same address, for an entry of the table, which must keep none of the caller's memory alive."""
    return Region(Storage(region.address, region.nbytes, region.place, None), region.dtype, region.shape)


def key_of(feeds: Values, targets: Regions) -> Hashable:
    """A key for the table that differs from any that is made of slots' keys."""
    keys = [getattr(value, "key", None) for value in (*feeds.values(), *targets.values())]
    return len(feeds), *feeds, *targets, *keys
