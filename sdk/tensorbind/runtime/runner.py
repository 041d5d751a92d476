"""Runner: one predictor's way from input regions to result regions."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, TypeAlias, TypeVar

from tensorbind.errors import OutOfMemoryError, RunError, ShapeError, TensorbindError
from tensorbind.memory.cuda.stream import Stream
from tensorbind.place import Place
from tensorbind.runtime import packing
from tensorbind.runtime.binding import bind, collect
from tensorbind.runtime.control import RunControl
from tensorbind.runtime.failures import run_failure
from tensorbind.runtime.options import run_options
from tensorbind.runtime.output_shapes import Growing, Guesses, OutputShapeCache
from tensorbind.runtime.session import Session
from tensorbind.tensor.buffer_pool import BufferPool
from tensorbind.tensor.copying import copy_region, read_array, write_array
from tensorbind.tensor.region import Region

MOST_BINDINGS = 64

Regions: TypeAlias = dict[str, Region]
# A Region, or for strings, sequences and maps a Python object.
Values: TypeAlias = dict[str, Any]
_Result = TypeVar("_Result")


class Runner:
    """Runs a session on the host. A result never changes while it is held, and is recycled afterwards."""

    def __init__(self, session: Session, growing: Growing) -> None:
        self.session = session
        self.stream: Stream | None = None
        self._options = run_options(session.config)
        self.control = RunControl(self._options)
        # The last run as one call, if repeating it on the same regions needs no other step.
        self.repeat: Callable[[], None] | None = None
        self._forecast = OutputShapeCache(session.inputs, session.outputs, growing)
        self._bindings: dict[Hashable, Any] = {}
        self._spares: dict[tuple[str, Place], BufferPool] = {}
        self._buffers = {
            spec.name: BufferPool(spec.dtype, session.output_places[spec.name])
            for spec in session.outputs
            if spec.is_bindable and spec.dtype is not None
        }
        self._narrow_outputs = [name for name, buffers in self._buffers.items() if buffers.dtype.bits < 8]
        self._only_regions = all(spec.is_bindable for spec in session.inputs)
        self._always_staged = {spec.name for spec in session.inputs if spec.dtype and spec.dtype.bits < 8}

    def run(self, feeds: Values, targets: Regions | None = None) -> Values:
        """The outputs by name. Those in `targets` are written there. On a GPU they may still be queued."""
        self.repeat = None
        only_regions = self._only_regions or all(type(value) is Region for value in feeds.values())
        if only_regions and self.session.outputs_bind:
            inputs = self._stage(feeds)
            results = self._run_bound(inputs, targets)
            for name in self._narrow_outputs:
                packing.unpack(results[name], self.stream)
            if self._narrow_outputs or inputs is not feeds:
                self.repeat = None
        else:
            results = self._run_copying(feeds)
        if targets:
            self.deliver(results, targets)
        return results

    def deliver(self, results: Values, targets: Regions) -> None:
        """Copy each result that is not yet in its target there, and put the target in its place."""
        for name, target in targets.items():
            result = results[name]
            if result is not None and result.shape != target.shape:
                raise ShapeError(
                    f"Output {name!r} has shape {list(result.shape)}, but the memory shared with it has "
                    f"{list(target.shape)}. Share memory of the result's shape, or call stop_sharing()."
                )
        for name, target in targets.items():
            if results[name] is not None and results[name] is not target:
                self.repeat = None
                copy_region(target, results[name], self.stream)
                results[name] = target

    def wait(self) -> None:
        """Block until the last run's results are there."""

    def shrink(self) -> int:
        """Drop idle buffers, and count their bytes."""
        return sum(buffers.shrink() for buffers in (*self._buffers.values(), *self._spares.values()))

    def _stage(self, feeds: Regions) -> Regions:
        """The inputs in the form and place in which the model reads them."""
        for name, region in feeds.items():
            if region.place.kind != "cpu" or name in self._always_staged:
                return {name: self._staged(name, region) for name, region in feeds.items()}
        return feeds

    def _staged(self, name: str, region: Region) -> Region:
        place = self.session.input_places[name]
        if name in self._always_staged:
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
            self._spares[name, place] = BufferPool(like.dtype, place)
        return self._spares[name, place].take(like.shape)

    def _signature(self, inputs: Regions) -> Hashable:
        return *inputs, *[region.shape for region in inputs.values()]

    def _run_bound(self, inputs: Regions, targets: Regions | None) -> Regions:
        signature = self._signature(inputs)
        learned = self._forecast.learned(signature)
        guesses = learned or self._forecast.guess(inputs)
        outputs: Regions | None = None
        try:
            outputs = self._take(guesses, targets)
            results = self._execute(signature, inputs, outputs)
        except (RunError, OutOfMemoryError):
            self.control.raise_if_stopped()
            if outputs == {}:
                raise
            # A wrong guess is reported in too many ways to tell from a real failure.
            del outputs
            results, learned = self._execute(signature, inputs, {}), None
        if learned is None:
            self._forecast.learn(signature, inputs, guesses, results)
        return results

    def _take(self, guesses: Guesses, targets: Regions | None) -> Regions:
        """Memory for the outputs whose shapes are expected."""
        outputs = {}
        for name, shape in guesses.items():
            if targets and name in targets and self._can_bind(name, targets[name], shape):
                outputs[name] = targets[name]
            elif shape is not None:
                outputs[name] = self._buffers[name].take(shape)
        return outputs

    def _can_bind(self, name: str, target: Region, guess: tuple[int, ...] | None) -> bool:
        if target.place != self._buffers[name].place or not self._forecast.is_foreseeable(name):
            return False
        return guess is None or guess == target.shape

    def _execute(self, signature: Hashable, inputs: Regions, outputs: Regions) -> Regions:
        if len(outputs) < len(self._buffers):
            return self._execute_loose(inputs, outputs)
        # See the note in binding.py. A target's shape need not follow from the signature.
        key = (
            signature,
            *[r.address for r in inputs.values()],
            *[(r.address, r.shape) for r in outputs.values()],
        )
        binding = self._bindings.get(key)
        if binding is None:
            binding = self._bind(inputs, outputs, {})
            if self._may_copy_at_bind(inputs):
                self._call(self._launcher(binding), inputs)
                return outputs
            if len(self._bindings) >= MOST_BINDINGS:
                del self._bindings[next(iter(self._bindings))]
            self._bindings[key] = binding
        launch = self._launcher(binding)
        self._call(launch, inputs)
        self.repeat = launch
        return outputs

    def _launcher(self, binding: Any) -> Callable[[], None]:
        return partial(self.session.model.run_bound, binding, self._options)

    def _may_copy_at_bind(self, inputs: Regions) -> bool:
        """Whether onnxruntime may copy an input when it is bound, and so miss later writes."""
        return self.session.has_other_providers

    def _execute_loose(self, inputs: Regions, outputs: Regions) -> Regions:
        """Let onnxruntime allocate the other outputs. It would reuse them, so the binding is used once."""
        loose = {name: buffers.place for name, buffers in self._buffers.items() if name not in outputs}
        binding = self._bind(inputs, outputs, loose)
        self._call(self._launcher(binding), inputs)
        results, values = dict(outputs), binding.get_outputs()
        for index, name in enumerate(loose):
            others = (*inputs.values(), *results.values())
            results[name] = collect(values[index], self._buffers[name], others, self.session.stream)
        return results

    def _bind(self, inputs: Regions, outputs: Regions, loose: Mapping[str, Place]) -> Any:
        try:
            return bind(self.session.model, inputs, outputs, loose)
        except Exception as error:
            raise self._failure(error, inputs) from None

    def _call(self, launch: Callable[[], _Result], feeds: Values) -> _Result:
        while True:
            try:
                return launch()
            except Exception as error:
                if not self.control.raise_if_stopped():
                    raise self._failure(error, feeds) from None

    def _failure(self, error: Exception, feeds: Values) -> TensorbindError:
        return run_failure(error, self.session.place, feeds)

    def _run_copying(self, feeds: Values) -> Values:
        """Strings, sequences, maps and optional outputs cannot be bound, so all goes through host objects."""
        arrays = {name: self._on_host(value) for name, value in feeds.items()}
        names = [spec.name for spec in self.session.outputs]
        values = self._run_plain(names, arrays)
        results = dict(zip(names, values, strict=True))
        for name, buffers in self._buffers.items():
            if (array := results[name]) is not None:
                results[name] = buffers.take(array.shape)
                # One of the float8 types comes back as its bit patterns.
                write_array(results[name], array.view(buffers.dtype.dtype), self.stream)
        return results

    def _run_plain(self, names: list[str], arrays: Values) -> list[Any]:
        return self._call(partial(self.session.model.run_plain, names, arrays, self._options), arrays)

    def _on_host(self, value: Any) -> Any:
        if type(value) is not Region:
            return value
        return read_array(value, self.stream) if value.place.is_cuda else value.view()
