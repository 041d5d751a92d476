"""The steps of an ensemble, each tied to a loaded model, and checked against each other."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

from tensorbind.config.base import brief
from tensorbind.errors import ConfigError, suggestion
from tensorbind.serving.failures import RequestError
from tensorbind.serving.interface import Interface, Port
from tensorbind.serving.model import Neighbours, ServedModel
from tensorbind.serving.protocol.tensors import Shape
from tensorbind.serving.repository.model_config import PYTHON

MAX_STEPS = 1024


@dataclass(eq=False)
class Step:
    title: str
    model: ServedModel
    version: str
    """As it was asked for: empty is the highest."""
    inputs: Mapping[str, str]
    """For each input of the model, the ensemble's tensor."""
    outputs: Mapping[str, str]
    after: Sequence["Step"] = ()
    """The steps that make its inputs."""


class Pipeline:
    """Raises ConfigError, which names the step, unless all fits. It never changes once it is made."""

    def __init__(self, name: str, declared: Any, interface: Interface, neighbours: Neighbours) -> None:
        entries = declared.ensemble_scheduling.step
        if not 0 < len(entries) <= MAX_STEPS:
            raise ConfigError(f"An ensemble has 1 to {MAX_STEPS:,} steps, but this has {len(entries):,}.")
        steps = [_step(name, number, entry, neighbours) for number, entry in enumerate(entries, 1)]
        self._makers = _makers(steps, interface)
        for step in steps:
            self._connect(step, interface)
        self.steps = _in_order(steps)
        for tensor, port in interface.outputs.items():
            if tensor not in self._makers:
                raise ConfigError(f"No step makes the output {tensor!r}. Name it in an output_map.")
            maker, made = self._makers[tensor]
            _check_fit(
                made, f"{maker.title} gives {made.name!r}", port, f"the ensemble's output {tensor!r} is"
            )
        decoupled = [step for step in self.steps if step.model.is_decoupled]
        if len(decoupled) > 1:
            raise ConfigError(
                f"{decoupled[0].title} and {decoupled[1].title} are both decoupled, but only one step may be."
            )
        self.decoupled = decoupled[0] if decoupled else None
        self.stateful = [step for step in self.steps if step.model.interface.is_stateful]
        self.for_device = {
            tensor for step in steps if step.model.plan.backend != PYTHON for tensor in step.inputs.values()
        }
        """The tensors that a step may want on a GPU."""
        self._users = 0

    def _connect(self, step: Step, interface: Interface) -> None:
        ports, after = step.model.interface.inputs, []
        for name, tensor in step.inputs.items():
            if tensor in self._makers:
                maker, made = self._makers[tensor]
                after.append(maker)
                source = f"{maker.title} gives {made.name!r}"
            elif tensor in interface.inputs:
                made, source = interface.inputs[tensor], f"The ensemble takes {tensor!r}"
            else:
                raise ConfigError(
                    f"{step.title} reads {brief(tensor)}, which is no input and no step's output. "
                    + suggestion(tensor, [*interface.inputs, *self._makers])
                )
            _check_fit(made, source, ports[name], f"input {name!r} of {step.title} is")
        step.after = list(dict.fromkeys(after))

    def needed_for(self, outputs: Collection[str]) -> list[Step]:
        """In order, the steps that these outputs depend on. One that keeps state never misses a request."""
        needed = {self._makers[name][0] for name in outputs} | {
            *self.stateful,
            *filter(None, [self.decoupled]),
        }
        for step in reversed(self.steps):
            if step in needed:
                needed.update(step.after)
        return [step for step in self.steps if step in needed]

    def labels_of(self, output: str) -> tuple[str, ...]:
        """Those of the step that makes it."""
        maker, made = self._makers[output]
        return maker.model.labels_of(made.name)

    def hold(self) -> None:
        """Keep the steps' models loaded until `release`."""
        self._users += 1
        if self._users == 1:
            for step in self.steps:
                step.model.hold()

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            for step in self.steps:
                step.model.release()


def title_of(number: int, model_name: str) -> str:
    return f"Step {number} ({brief(model_name)})"


def check_no_cycle(declared: Any, chain: Sequence[str]) -> Iterator[str]:
    """The names of an ensemble's steps, none of which may be among the ensembles that lead to it."""
    for number, entry in enumerate(declared.ensemble_scheduling.step, 1):
        if entry.model_name in chain:
            path = " > ".join([*chain[chain.index(entry.model_name) :], entry.model_name])
            raise ConfigError(f"{title_of(number, entry.model_name)} closes a cycle of ensembles: {path}.")
        yield entry.model_name


def fitted(shape: Shape, port: Port) -> Shape:
    """`shape`, with a batch of one added or dropped if only then the port takes it, as in Triton."""
    if port.admits(shape):
        return shape
    if port.admits((1, *shape)):
        return (1, *shape)
    return shape[1:] if shape[:1] == (1,) and port.admits(shape[1:]) else shape


def _step(ensemble: str, number: int, entry: Any, neighbours: Neighbours) -> Step:
    title, version = title_of(number, entry.model_name), str(entry.model_version) * (entry.model_version > 0)
    try:
        model = neighbours.find(entry.model_name, version)
    except RequestError as error:
        raise ConfigError(f"{title} has no model to run. {error}") from None
    if _leads_to(entry.model_name, ensemble, neighbours):
        raise ConfigError(f"{title} closes a cycle of ensembles, as it leads back to {ensemble!r}.")
    interface = model.interface
    for role, mapped, ports in (
        ("input", entry.input_map, interface.inputs),
        ("output", entry.output_map, interface.outputs),
    ):
        for name in sorted(mapped):
            if name not in ports:
                raise ConfigError(
                    f"{title} maps the {role} {brief(name)}, which it lacks. {suggestion(name, ports)}"
                )
    if missing := sorted(interface.required - set(entry.input_map)):
        raise ConfigError(f"{title} needs the input {missing[0]!r}. Add it to the step's input_map.")
    if not entry.output_map:
        raise ConfigError(f"{title} has no output_map. Add one.")
    return Step(
        title, model, version, dict(sorted(entry.input_map.items())), dict(sorted(entry.output_map.items()))
    )


def _leads_to(start: str, goal: str, neighbours: Neighbours) -> bool:
    seen, unseen = set(), {start}
    while unseen:
        seen.add(name := unseen.pop())
        for model in neighbours.served(name):
            unseen |= model.plan.step_names - seen
    return goal in seen


def _makers(steps: list[Step], interface: Interface) -> dict[str, tuple[Step, Port]]:
    makers: dict[str, tuple[Step, Port]] = {}
    for step in steps:
        for name, tensor in step.outputs.items():
            if tensor in makers or tensor in interface.inputs:
                other = f"{makers[tensor][0].title} makes" if tensor in makers else "the ensemble takes"
                raise ConfigError(f"{step.title} makes {brief(tensor)}, which {other} too. Rename one.")
            makers[tensor] = step, step.model.interface.outputs[name]
    return makers


def _in_order(steps: list[Step]) -> list[Step]:
    try:
        return list(TopologicalSorter({step: step.after for step in steps}).static_order())
    except CycleError as error:
        path = " > ".join(step.title for step in error.args[1])
        raise ConfigError(f"The steps wait for each other in a cycle: {path}.") from None


def _check_fit(made: Port, source: str, taken: Port, target: str) -> None:
    if made.datatype != taken.datatype:
        raise ConfigError(
            f"{source} as {made.datatype}, but {target} {taken.datatype}. Make the types agree."
        )
    one, other = made.shape, taken.shape
    if one is None or other is None:
        return
    if not (_agree(one, other) or _agree((1, *one), other) or _agree(one, (1, *other))):
        raise ConfigError(
            f"{source} with shape {list(one)}, but {target} {list(other)}. "
            "Make the dims agree, or add a reshape."
        )


def _agree(one: Shape, other: Shape) -> bool:
    return len(one) == len(other) and all(a == b or min(a, b) < 0 for a, b in zip(one, other, strict=True))
