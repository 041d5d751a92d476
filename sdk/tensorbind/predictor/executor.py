"""One predictor's run, from its input handles to its output handles."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from tensorbind.errors import ConfigError
from tensorbind.graph.specs import TensorSpec
from tensorbind.memory.cuda.stream import Stream
from tensorbind.place import CPU
from tensorbind.predictor.guard import Guard
from tensorbind.predictor.inputs import InputHandle
from tensorbind.predictor.lod_sources import LoDSources
from tensorbind.predictor.objects import ObjectInput, ObjectOutput
from tensorbind.predictor.outputs import OutputHandle
from tensorbind.predictor.state.loop import StateLoop
from tensorbind.predictor.state.pairs import find_pairs
from tensorbind.predictor.steady import BoundRun
from tensorbind.runtime.control import watchdog
from tensorbind.runtime.cuda.runner import CudaRunner
from tensorbind.runtime.runner import Regions, Runner, Values
from tensorbind.runtime.session import Session
from tensorbind.tensor.lod import LoD

LoDs: TypeAlias = dict[str, LoD]


class Executor:
    """A run is `begin`, `launch` and `finish`. The caller holds the guard, or has blocked it."""

    def __init__(
        self,
        session: Session,
        callers_stream: Stream | None,
        input_type: type[InputHandle],
        output_type: type[OutputHandle],
    ) -> None:
        config, place = session.config, session.place
        if config.ragged is not None and config.state:
            raise ConfigError("ragged regroups the rows of each run, so state cannot follow them. Use one.")
        self.session = session
        pairs = find_pairs(config.state or {}, session.inputs, session.outputs)
        growing = {pair.output: (pair.input, pair.grows) for pair in pairs if pair.grows is not None}
        self.runner = (
            CudaRunner(session, growing, callers_stream) if place.is_cuda else Runner(session, growing)
        )
        self.guard = Guard(self.runner.control)
        stream = self.runner.stream
        self.ragged = None
        if config.ragged is not None:
            from tensorbind.ragged.step.ragged_step import (
                RaggedStep,  # A tenth of the import, which few models need.
            )

            specs = session.inputs, session.outputs
            self.ragged = RaggedStep(
                config.ragged,
                *specs,
                place=place,
                threads=session.threads,
                stream=stream,
                trial=self.runner.run,
            )
        input_specs = self.ragged.input_specs if self.ragged else session.inputs
        output_specs = self.ragged.output_specs if self.ragged else session.outputs
        self._lod_sources = LoDSources(config.output_lod, input_specs, output_specs)
        self._input_type = input_type
        self.inputs = {spec.name: self.new_input(spec, self.guard) for spec in input_specs}
        self.outputs = {
            spec.name: (output_type if spec.is_bindable else ObjectOutput)(spec, self.guard, place, stream)
            for spec in output_specs
        }
        self.state = StateLoop(pairs, self.inputs, self.outputs)
        self._stateful = bool(pairs)
        self._repeatable = config.timeout is None and not growing
        # The run before this one, kept if the two may come to alternate.
        self._earlier: BoundRun | None = None

    def new_input(self, spec: TensorSpec, guard: Guard) -> InputHandle:
        on_host = spec.ragged or not spec.is_bindable
        home = CPU if on_host else self.session.input_places[spec.name]
        kind = self._input_type if spec.is_bindable else ObjectInput
        return kind(spec, guard, self.session.place, self.runner.stream, home)

    def begin(self) -> tuple[Values, LoDs]:
        """Count a run, drop the last results, and check and gather the inputs."""
        guard = self.guard
        guard.note_run(self.inputs.values(), self.outputs.values())
        last = guard.steady[0] if guard.steady else None
        self.drop_results()
        gathered = gather(self.inputs.values())
        self._earlier = last if last and (self._stateful or last.is_held()) else None
        guard.control.runs += 1
        return gathered

    def drop_results(self) -> None:
        self.guard.has_result, self.guard.steady, self._earlier = False, None, None
        for handle in self.outputs.values():
            handle._deliver(None)

    def launch(self, feeds: Values, lods: LoDs, timeout: float | None) -> tuple[Values, LoDs]:
        """Run the model. On a GPU the work is only queued."""
        targets = {name: handle._target for name, handle in self.outputs.items() if handle._target}
        return self.compute(feeds, lods, targets, timeout)

    def compute(
        self, feeds: Values, lods: LoDs, targets: Regions, timeout: float | None
    ) -> tuple[Values, LoDs]:
        if timeout is not None:
            watchdog.watch(self.guard.control, timeout)
            try:
                return self.compute(feeds, lods, targets, None)
            finally:
                watchdog.forget(self.guard.control)
        if self.ragged is None:
            results = self.runner.run(feeds, targets)
            return results, self._lod_sources.carry(lods, results) if lods else lods
        results, made = self.ragged.run(feeds, lods, self.runner.run)
        self.runner.deliver(results, targets)
        self.runner.repeat = None
        return results, self._lod_sources.carry(lods, results) | made

    def finish(self, results: Values, lods: LoDs) -> None:
        """Wait for the results, then advance the state and hand them to the output handles."""
        self.runner.wait()
        launch = self.runner.repeat if self._repeatable else None
        state_read = self.state.layout() if launch and self._stateful else []
        if self._stateful:
            self.state.advance(results)
        if launch is not None:
            self._arm(launch, results, state_read)
        self._earlier = None
        for name, handle in self.outputs.items():
            handle._deliver(results[name], lods.get(name, ()))
        self.guard.has_result = True

    def results(self, *, as_arrays: bool) -> Any:
        """Every output: copied to arrays by name, or as a list of read-only Tensors with no copy."""
        for handle in self.outputs.values():
            handle._used_at = self.guard.control.runs
        if as_arrays:
            return {name: handle._copy() for name, handle in self.outputs.items()}
        return [handle._snapshot() for handle in self.outputs.values()]

    def _arm(self, launch: Callable[[], None], results: Values, state_read: list[Any]) -> None:
        ours = [results[name].storage for name, handle in self.outputs.items() if handle._target is None]
        run, earlier = BoundRun(launch, ours, results, state_read), self._earlier
        self.guard.steady = run, earlier if earlier and earlier.state_read == self.state.layout() else None

    def repeat(self) -> bool:
        """Repeat the last run, or if its results are held or are state, the one before it."""
        guard = self.guard
        if guard.steady is None:
            return False
        run, other = guard.steady
        alternating = self._stateful or run.is_held()
        if alternating:
            if other is None or other.is_held():
                return False
            run, other = other, run
        guard.control.runs += 1
        try:
            run.launch()
        except BaseException as error:
            self.drop_results()
            if not isinstance(error, Exception):
                raise
            # The long way round either explains the failure or finds that an output has changed its shape.
            guard.control.raise_if_stopped()
            guard.control.runs -= 1
            return False
        if alternating:
            guard.steady = run, other
            for name, handle in self.outputs.items():
                handle._show(run.results[name])
            self.state.take(run.results)
        return True

    def reset_for_reuse(self) -> None:
        """Drop the inputs, results, shared memory and state. BufferPool and CUDA graphs stay."""
        self.drop_results()
        for output in self.outputs.values():
            output.stop_sharing()
            output._place = self.session.place
        for handle in self.inputs.values():
            handle.unset()
        self.guard.forget_turns()

    def shrink(self) -> int:
        """Drop the buffers that nothing needs, and count their bytes."""
        self.guard.steady = self._earlier = None
        for handle in self.outputs.values():
            handle._shrink()
        freed = sum(handle._shrink() for handle in self.inputs.values())
        if self.ragged is not None:
            self.ragged.shrink()
        return freed + self.runner.shrink()


def gather(inputs: Iterable[InputHandle]) -> tuple[Values, LoDs]:
    """The inputs' data and LoDs by name. No copy."""
    feeds, lods = {}, {}
    for handle in inputs:
        if (value := handle._feed()) is not None:
            feeds[handle._name] = value
            if handle._lod:
                lods[handle._name] = handle._lod
    return feeds, lods
