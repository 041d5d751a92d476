"""Output shapes, guessed so that results can be written straight into buffers of ours.

Declared shapes can be wrong or depend on data, so every source of a guess is dropped the first time that a
result contradicts it. onnxruntime rejects a wrong guess, so one costs a second run and never a wrong result.
A second run would draw other random numbers or repeat a custom operator's effects, so those graphs get none.
"""

from collections.abc import Hashable, Mapping
from typing import TypeAlias

from tensorbind.bounded import BoundedDict
from tensorbind.graph.specs import TensorSpec, named_axes
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import MAX_BYTES, Shape

MOST_SIGNATURES = 256

# For an output that is fed back: its input, and the axis that grows.
Growing: TypeAlias = Mapping[str, tuple[str, int]]
Guesses: TypeAlias = dict[str, Shape | None]
# A size that is fixed, or that is read from an axis of an input.
_Size: TypeAlias = int | tuple[str, int]


class OutputShapeCache:
    def __init__(
        self, inputs: list[TensorSpec], outputs: list[TensorSpec], growing: Growing, may_run_twice: bool
    ) -> None:
        self._names = [spec.name for spec in outputs]
        self._learned = BoundedDict[Hashable, Guesses](MOST_SIGNATURES)
        # An output that is also an input comes back as an alias, and a buffer given for it is not written.
        aliases = set(self._names) & {spec.name for spec in inputs}
        self._data_dependent = aliases if may_run_twice else set(self._names)
        self._growing = dict(growing)
        self._steps: list[_Size] | None = None
        axes = named_axes(inputs)
        self._declared: dict[str, list[_Size]] = {
            spec.name: [dim if isinstance(dim, int) else axes[dim] for dim in spec.shape if dim is not None]
            for spec in outputs
            if spec.shape is not None and all(isinstance(dim, int) or dim in axes for dim in spec.shape)
        }

    def is_data_dependent(self, name: str) -> bool:
        """Whether this output's shape is never to be guessed."""
        return name in self._data_dependent

    def expect(self, signature: Hashable, inputs: Mapping[str, Region]) -> Guesses:
        """The shapes that this signature gave before, or will probably give. None where there is no guess."""
        if learned := self._learned.get(signature):
            return learned
        step = None
        if self._steps:
            steps = {_size(step, inputs) for step in self._steps}
            step = steps.pop() if len(steps) == 1 else None
        return {name: self._guess(name, inputs, step) for name in self._names}

    def _guess(self, name: str, inputs: Mapping[str, Region], step: int | None) -> Shape | None:
        if name in self._data_dependent:
            return None
        if name in self._growing:
            source, axis = self._growing[name]
            shape = inputs[source].shape
            return None if step is None else (*shape[:axis], shape[axis] + step, *shape[axis + 1 :])
        if name not in self._declared:
            return None
        sizes, count = [], 1
        for declared in self._declared[name]:
            if (size := _size(declared, inputs)) is None:
                return None
            sizes.append(size)
            count *= size or 1
        return tuple(sizes) if count < MAX_BYTES >> 4 else None

    def learn(self, signature: Hashable, inputs: Mapping[str, Region], results: Mapping[str, Region]) -> None:
        """Take note of a run in which onnxruntime chose some of the shapes."""
        repeated = signature in self._learned
        for name, guess in list(self.expect(signature, inputs).items()):
            if guess is None:
                if name in self._growing:
                    self._learn_step(name, inputs, results[name].shape)
            elif guess != results[name].shape:
                self._declared.pop(name, None)
                if repeated:
                    self._data_dependent.add(name)
                    for learned in self._learned.values():
                        learned[name] = None
                elif name in self._growing:
                    self._learn_step(name, inputs, results[name].shape)
        shapes = {name: None if name in self._data_dependent else results[name].shape for name in self._names}
        self._learned.put(signature, shapes)

    def _learn_step(self, name: str, inputs: Mapping[str, Region], result: Shape) -> None:
        """Infer the growth per step: a constant, or an input's size. Drop what this run contradicts."""
        source, axis = self._growing[name]
        before = inputs[source].shape
        if (
            len(before) != len(result)
            or before[:axis] + before[axis + 1 :] != result[:axis] + result[axis + 1 :]
        ):
            del self._growing[name]
            return
        step = result[axis] - before[axis]
        if self._steps is None:
            state = {source for source, _ in self._growing.values()}
            others = [(n, a) for n in inputs if n not in state for a in range(len(inputs[n].shape))]
            self._steps = [*([step] if step >= 0 else []), *others]
        self._steps = [candidate for candidate in self._steps if _size(candidate, inputs) == step]


def _size(size: _Size, inputs: Mapping[str, Region]) -> int | None:
    if isinstance(size, int):
        return size
    region = inputs.get(size[0])
    return region.shape[size[1]] if region is not None and size[1] < len(region.shape) else None
