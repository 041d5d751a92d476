"""Output shapes, foretold so that results can be written straight into buffers of ours.

Declared shapes can be wrong or depend on data, so every source of a guess is dropped the first time that a
result contradicts it. onnxruntime rejects a wrong guess, so one costs a second run and never a wrong result.
"""

from collections.abc import Hashable, Mapping
from typing import TypeAlias

from tensorbind.graph.specs import TensorSpec
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import MAX_BYTES, Shape

MOST_SIGNATURES = 256

# For an output that is fed back: its input, and the axis that grows.
Growing: TypeAlias = Mapping[str, tuple[str, int]]
Guesses: TypeAlias = dict[str, Shape | None]
# A size that is fixed, or that is read from an axis of an input.
_Size: TypeAlias = int | tuple[str, int]


class OutputShapeCache:
    def __init__(self, inputs: list[TensorSpec], outputs: list[TensorSpec], growing: Growing) -> None:
        self._names = [spec.name for spec in outputs]
        self._learned: dict[Hashable, Guesses] = {}
        # An output that is also an input comes back as an alias, and a buffer given for it is not written.
        self._data_dependent = set(self._names) & {spec.name for spec in inputs}
        self._growing = dict(growing)
        self._steps: list[_Size] | None = None
        axes = {
            dim: (spec.name, axis)
            for spec in reversed(inputs)
            for axis, dim in enumerate(spec.shape or ())
            if isinstance(dim, str)
        }
        self._declared: dict[str, list[_Size]] = {
            spec.name: [dim if isinstance(dim, int) else axes[dim] for dim in spec.shape if dim is not None]
            for spec in outputs
            if spec.shape is not None and all(isinstance(dim, int) or dim in axes for dim in spec.shape)
        }

    def is_foreseeable(self, name: str) -> bool:
        return name not in self._data_dependent

    def learned(self, signature: Hashable) -> Guesses | None:
        """The shapes that this signature gave before. None stands for one that is not to be guessed."""
        return self._learned.get(signature)

    def guess(self, inputs: Mapping[str, Region]) -> Guesses:
        """The shapes that a new signature will probably give."""
        steps = {_size(step, inputs) for step in self._steps or ()}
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

    def learn(
        self,
        signature: Hashable,
        inputs: Mapping[str, Region],
        guesses: Guesses,
        results: Mapping[str, Region],
    ) -> None:
        repeated = signature in self._learned
        for name, guess in guesses.items():
            if guess is None:
                if name in self._growing:
                    self._learn_step(name, inputs, results[name].shape)
            elif guess != results[name].shape:
                self._declared.pop(name, None)
                if repeated:
                    self._data_dependent.add(name)
                    for shapes in self._learned.values():
                        shapes[name] = None
                elif name in self._growing:
                    self._learn_step(name, inputs, results[name].shape)
        if not repeated and len(self._learned) >= MOST_SIGNATURES:
            del self._learned[next(iter(self._learned))]
        self._learned[signature] = {
            name: None if name in self._data_dependent else results[name].shape for name in self._names
        }

    def _learn_step(self, name: str, inputs: Mapping[str, Region], result: Shape) -> None:
        """Keep the explanations of the growth that every run so far agrees with."""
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
