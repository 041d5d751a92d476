"""The one way to run: from a predictor's slots, through its runner, to one commit."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from tensorbind.errors import ConfigError
from tensorbind.graph.specs import has_hidden_offsets, lod_owner
from tensorbind.graph.state_plan import StatePlan
from tensorbind.memory.cuda.stream import Stream
from tensorbind.predictor.guard import Guard
from tensorbind.predictor.lod_sources import LoDSources
from tensorbind.predictor.outputs import copy_of_result
from tensorbind.predictor.slots import Slots
from tensorbind.predictor.state.auto import callers_inputs
from tensorbind.predictor.state.pairs import find_pairs
from tensorbind.predictor.state.stepper import Stepper
from tensorbind.predictor.unpadding import UnpadStep, regrouper_of
from tensorbind.predictor.workspace import Workspace
from tensorbind.ragged.step.regrouping import Regrouper
from tensorbind.runtime.control import watchdog
from tensorbind.runtime.cuda_runner import CudaRunner
from tensorbind.runtime.runner import Runner
from tensorbind.runtime.session import Session
from tensorbind.runtime.table import Outputs
from tensorbind.tensor.region import Region
from tensorbind.tensor.tensor import Tensor, tensor_over

# Turns a run's outputs into what its caller gets.
Read: TypeAlias = Callable[[Outputs], Any]


class Executor:
    """The caller is inside the guard, or has blocked it.

    A run first hides the old outputs, and changes nothing else that a user can see until its last line
    commits it. So an exception leaves the new run, or the old state and outputs that refuse to be read.
    """

    def __init__(self, session: Session, callers_stream: Stream | None) -> None:
        config, place = session.config, session.place
        if config.ragged is not None and config.state:
            raise ConfigError("ragged regroups the rows of each run, so state cannot follow them. Use one.")
        self._plan = plan = session.state_plan
        stated = config.state if isinstance(config.state, dict) else {}
        self.pairs = find_pairs(stated, session.inputs, session.outputs, session.may_grow)
        pieces = plan.pieces if plan else [pair.as_piece() for pair in self.pairs]
        self.fed_back = {piece.output: piece.input for piece in pieces if piece.output}
        growing = {
            piece.output: (piece.input, piece.length_axis)
            for piece in pieces
            if piece.output
            and piece.kind == "grows"
            and piece.length_axis is not None
            and not session.in_place
        }
        self._gpu = CudaRunner(session, growing, callers_stream) if place.is_cuda else None
        self.runner = runner = self._gpu or Runner(session, growing)
        # State that `outputs` does not name is fed back, and not shown.
        asked = config.outputs
        shown = [s for s in session.outputs if asked is None or s.name in asked or lod_owner(s.name) in asked]
        self._specs = session.inputs, shown
        if plan:
            hidden = plan.hidden([spec.name for spec in session.outputs], config.outputs)
            self._specs = callers_inputs(plan, session.inputs), [s for s in shown if s.name not in hidden]
        self._ragged: Any = None
        if config.ragged is not None:
            # A tenth of the import, which few models need.
            from tensorbind.ragged.step.ragged_step import RaggedStep

            self._ragged = RaggedStep(
                config.ragged,
                *self._specs,
                loaded=session,
                stream=runner.stream,
                run_model=runner.run_on,
                counts=runner.counts,
            )
        elif has_hidden_offsets(session.inputs) or has_hidden_offsets(shown):
            from tensorbind.ragged.step.hidden_offsets import HiddenOffsets

            if config.state:
                raise ConfigError(
                    "The model reads or gives a LoD, which state cannot follow. Leave state out."
                )
            self._ragged = HiddenOffsets(*self._specs, runner.stream, runner.counts)
        if self._ragged is not None:
            self._specs = self._ragged.input_specs, self._ragged.output_specs
        found = regrouper_of(session)
        self._unpad = UnpadStep(found, runner) if isinstance(found, Regrouper) else None
        self._lod_sources = LoDSources(config.output_lod, *self._specs)
        self.guard = Guard(runner.control)
        self.slots = self.new_slots()
        self._workspace, self._gather = self.slots.workspace, self.slots.gather

    def new_slots(self) -> Slots:
        runner, has_steps = self.runner, bool(self._gpu or self._ragged or self._unpad or self.fed_back)
        workspace = Workspace(self.guard, runner.session.place, runner.stream, runner.counts, has_steps)
        session = runner.session
        stepper = Stepper(session.state_plan, runner) if session.state_plan else None
        return Slots(
            *self._specs, self.pairs, session.input_places, workspace, session.config.inputs, stepper
        )

    def state_plan(self) -> StatePlan:
        """For pairs that a Config gives, the first call reads the graph."""
        if self._plan is None:
            self._plan = self.runner.session.plan_for([pair.as_piece() for pair in self.pairs])
        return self._plan

    def run(self, timeout: float | None, read: Read | None = None, outputs: Outputs | None = None) -> Any:
        """Run on the slots as they are, and give what `read` makes of the outputs, or else True. Blocks.

        With `outputs`, only finish the run that `begin` and `compute` have started.
        """
        workspace = self._workspace
        if outputs is None:
            guard = self.guard
            if not guard.owner_thread:
                self._note_turn()
            workspace.outputs = None
            guard.control.runs += 1
            if workspace.has_steps or timeout is not None or workspace.input_lods or workspace.output_places:
                outputs = self.compute(self.slots, timeout)
            else:  # All that `compute` comes to with no step to take before or after the runner.
                outputs = self.runner.run(tuple(workspace.keys), self._gather)
        if self._gpu:
            self.wait()
        # Before the commit, since it can run out of memory, and the caller would then repeat the step.
        results = True if read is None else read(outputs)
        workspace.outputs, workspace.state = outputs, outputs.next_state if self.fed_back else workspace.state
        return results

    def begin(self) -> None:
        """Start a run that another thread will finish."""
        if not self.guard.owner_thread:
            self._note_turn()
        self._workspace.outputs = None
        self.guard.control.runs += 1

    def compute(self, slots: Slots, timeout: float | None) -> Outputs:
        """The outputs for these slots, with the state that they leave. On a GPU the work is only queued."""
        workspace, gpu = slots.workspace, self._gpu
        try:
            if timeout is not None:
                watchdog.watch(self.guard.control, timeout)
            if workspace.input_lods:
                slots.check_lods()
            if workspace.abandoned:
                workspace.check_abandoned()
            if gpu:
                gpu.begin()
            if self._ragged:
                outputs = self._run_ragged(slots)
            elif slots.auto:
                feeds, targets = slots.gather()
                outputs = self.runner.deliver(stepped := slots.auto.step(feeds), targets)
                outputs.next_state = stepped.next_state
            elif self._unpad and (regrouped := self._unpad.run(slots.gather()[0])):
                outputs = self.runner.deliver(regrouped, workspace.targets)
            elif self.pairs:
                state = slots.loop.to_feed()
                outputs = self.runner.run((state.key, *workspace.keys), partial(slots.gather, state))
                slots.loop.after(state, outputs)
            else:
                outputs = self.runner.run(tuple(workspace.keys), slots.gather)
        finally:
            if timeout is not None:
                watchdog.forget(self.guard.control)
        if workspace.input_lods or workspace.output_places:
            outputs = self._as_asked(outputs, workspace)
        if gpu:
            gpu.end((*outputs.values(), *workspace.targets.values()))
        return outputs

    def begin_on_device(self) -> None:
        """For a caller that uses the runner itself, and waits by reading the results."""
        if self._gpu:
            self._gpu.begin()

    def wait(self) -> None:
        """Block until the work that `compute` queued is done."""
        if self._gpu:
            self._gpu.wait()

    def as_arrays(self, outputs: Outputs) -> dict[str, Any]:
        """Every output by name, copied to memory that the caller owns."""
        results, runs = {}, self.guard.control.runs
        for name, slot in self.slots.outputs.items():
            try:
                results[name] = slot.copy_of(outputs.get(name, slot.target))
                slot.used_at = runs
            except MemoryError as error:
                raise slot.out_of_memory(error) from None
        return results

    def as_tensors(self, outputs: Outputs) -> list[Tensor | None]:
        """Every output as a read-only Tensor that holds it. No copy."""
        results: list[Tensor | None] = []
        for name, slot in self.slots.outputs.items():
            value, slot.used_at = outputs.get(name, slot.target), self.guard.control.runs
            held = None if value is None else slot.snapshot_of(value, outputs.lods.get(name, ()))
            results.append(None if held is None else tensor_over(held, Tensor))
        return results

    def shrink(self) -> int:
        """Drop the buffers that nothing needs, and count their bytes."""
        for output in self.slots.outputs.values():
            output.shrink()
        _in_use = self.slots.pins()
        freed = sum(slot.shrink() for slot in self.slots.inputs.values()) + self.slots.state.shrink()
        if self._ragged is not None:
            self._ragged.shrink()
        return freed + self.runner.shrink() + (self._unpad.shrink() if self._unpad else 0)

    def close(self) -> None:
        """Let go of all memory, and of the model."""
        self.slots.reset()
        for slot in self.slots.inputs.values():
            slot.close()
        self.slots.state.close()
        self._gpu = self._ragged = self._unpad = None
        vars(self).pop("runner", None)

    def _note_turn(self) -> None:
        self.guard.note_run(self.slots.inputs.values(), self.slots.outputs.values())

    def _run_ragged(self, slots: Slots) -> Outputs:
        assert self._ragged is not None
        feeds, targets = slots.gather()
        results, lods = self._ragged.run(feeds, slots.workspace.input_lods, self.runner.run_on)
        unpinned = {name: each.unpinned() if type(each) is Region else each for name, each in results.items()}
        outputs = self.runner.deliver(Outputs(unpinned), targets)
        outputs.lods = lods
        return outputs

    def _as_asked(self, outputs: Outputs, workspace: Workspace) -> Outputs:
        """A copy of `outputs` with the LoDs that they carry, and each in the place that was set for it."""
        copy = Outputs(outputs)
        copy.next_state = outputs.next_state
        copy.lods = {
            **self._lod_sources.carry(workspace.input_lods, workspace.targets | outputs),
            **outputs.lods,
        }
        for name, place in workspace.output_places.items():
            if (result := outputs.get(name)) is not None and result.place != place:
                copy[name] = copy_of_result(result, place, workspace.stream)
        return copy
