"""All the slots of one predictor."""

from collections.abc import Mapping, Sequence

from tensorbind.config import InputFormat
from tensorbind.errors import ConfigError
from tensorbind.graph.specs import TensorSpec
from tensorbind.place import CPU, Place
from tensorbind.predictor.formatted import FormattedInputSlot
from tensorbind.predictor.inputs import InputSlot
from tensorbind.predictor.objects import ObjectInputSlot, ObjectOutputSlot
from tensorbind.predictor.outputs import OutputSlot
from tensorbind.predictor.state.auto import AutoState
from tensorbind.predictor.state.loop import StateLoop
from tensorbind.predictor.state.pairs import Pair
from tensorbind.predictor.state.sizes import InputSizes
from tensorbind.predictor.state.slot import StateSlot
from tensorbind.predictor.state.stepper import Stepper
from tensorbind.predictor.workspace import StateValues, Workspace
from tensorbind.runtime.runner import Regions, Values
from tensorbind.tensor.region import Region


class Slots:
    def __init__(
        self,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        pairs: Sequence[Pair],
        places: Mapping[str, Place],
        workspace: Workspace,
        formats: Mapping[str, InputFormat],
        stepper: Stepper | None,
    ) -> None:
        self.workspace = workspace
        fed, fed_back = {pair.input: pair for pair in pairs}, {pair.output for pair in pairs}
        self._given: dict[str, InputSlot] = {}
        for spec in inputs:
            if spec.name in formats:
                if spec.name in fed:
                    raise ConfigError(
                        f"inputs: {spec.name!r} is state, which is fed back as it is. Remove it."
                    )
                home = CPU if spec.ragged else places[spec.name]
                self._given[spec.name] = FormattedInputSlot(spec, workspace, home, formats[spec.name])
            elif not spec.is_bindable:
                self._given[spec.name] = ObjectInputSlot(spec, workspace, CPU)
            elif spec.name not in fed:
                self._given[spec.name] = InputSlot(spec, workspace, CPU if spec.ragged else places[spec.name])
        sizes = InputSizes(self._given.values())
        state = {
            spec.name: StateSlot(spec, workspace, places[spec.name], fed[spec.name], sizes)
            for spec in inputs
            if spec.name in fed
        }
        self.loop = StateLoop({name: state[name] for name in fed}, sizes, workspace)
        self.auto = AutoState(stepper, workspace) if stepper else None
        self.state = self.auto or self.loop
        self.inputs = {spec.name: state.get(spec.name) or self._given[spec.name] for spec in inputs}
        self.outputs = {
            spec.name: (OutputSlot if spec.is_bindable else ObjectOutputSlot)(
                spec, workspace, is_state=spec.name in fed_back
            )
            for spec in outputs
        }

    def gather(self, state: StateValues | None = None) -> tuple[Values, Regions]:
        """The inputs, and the caller's memory for outputs. No copy. Raises if an input is not ready."""
        feeds = {}
        for name, slot in self._given.items():
            if (value := slot.feed()) is not None:
                feeds[name] = value
        if state is not None:
            self.loop.check_batch(state)
            # Pinned, so that the run does not take their buffers for its results.
            feeds |= {name: region.pinned() for name, region in state.regions.items() if region}
        return feeds, self.workspace.targets

    def check_lods(self) -> None:
        for name in self.workspace.input_lods:
            self.inputs[name].check_lod()

    def pins(self) -> list[Region]:
        """While these are kept, the present results and the state count as held."""
        values = *(self.workspace.outputs or {}).values(), *self.workspace.state.regions.values()
        return [value.pinned() for value in values if type(value) is Region]

    def reset(self) -> None:
        """Forget the inputs, results, shared memory and state. The buffers stay."""
        self.workspace.outputs = None
        self.state.reset()
        for slot in (*self._given.values(), *self.outputs.values()):
            slot.reset()
        for slot in (*self.inputs.values(), *self.outputs.values()):
            slot.used_at = -1
        self.workspace.forget_abandoned()
        self.workspace.guard.forget_turns()
