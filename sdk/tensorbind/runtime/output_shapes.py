"""Output shapes, guessed so that results can be written straight into buffers of ours.

Declared shapes can be wrong or depend on data, so every source of a guess is dropped the first time that a
result contradicts it. onnxruntime rejects a wrong guess, so one costs a second run and never a wrong result.
A second run would draw other random numbers or repeat a custom operator's effects, so those graphs get none.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

from tensorbind.bounded import BoundedDict
from tensorbind.graph.specs import TensorSpec, named_axes
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import MAX_BYTES, Shape

MOST_SIGNATURES = 256

# For an output that is fed back: its input, and the axis that grows.
Growing: TypeAlias = Mapping[str, tuple[str, int]]
Guesses: TypeAlias = dict[str, Shape]
# Gives all that the outputs' shapes can depend on, unless they depend on the data.
Signature: TypeAlias = Callable[[Any], Hashable]
# A size that is fixed, or that is read from an axis of an input.
_Size: TypeAlias = int | tuple[str, int]


class OutputShapeCache:
    def __init__(
        self, inputs: list[TensorSpec], outputs: list[TensorSpec], growing: Growing, may_run_twice: bool
    ) -> None:
        names = [spec.name for spec in outputs]
        self._learned = BoundedDict[Hashable, Guesses](MOST_SIGNATURES)
        # An output that is also an input comes back as an alias, and a buffer given for it is not written.
        aliases = set(names) & {spec.name for spec in inputs}
        self._data_dependent = aliases if may_run_twice else set(names)
        self._growing = {name: how for name, how in growing.items() if name not in self._data_dependent}
        self._steps: list[_Size] | None = None
        axes = named_axes(inputs)
        self._declared: dict[str, list[_Size]] = {
            spec.name: [dim if isinstance(dim, int) else axes[dim] for dim in spec.shape if dim is not None]
            for spec in outputs
            if spec.name not in self._data_dependent and spec.name not in growing
            if spec.shape is not None and all(isinstance(dim, int) or dim in axes for dim in spec.shape)
        }

    def is_data_dependent(self, name: str) -> bool:
        """Whether this output's shape is never to be guessed."""
        return name in self._data_dependent

    def expect(self, signature_of: Signature, inputs: Mapping[str, Region]) -> Guesses:
        """The shapes that such inputs gave before, or will probably give."""
        if self._learned and (learned := self._learned.get(signature_of(inputs))) is not None:
            return learned
        guesses: Guesses = {}
        for name, declared in self._declared.items():
            sizes, count = [], 1
            try:
                for size in declared:
                    size = size if type(size) is int else inputs[size[0]].shape[size[1]]  # type: ignore[index]
                    sizes.append(size)
                    count *= size or 1
            except LookupError:  # That input is left out.
                continue
            if count < MAX_BYTES >> 4:
                guesses[name] = tuple(sizes)
        if self._growing:
            guesses |= self._grown(inputs)
        return guesses

    def _grown(self, inputs: Mapping[str, Region]) -> Guesses:
        steps = {_size(step, inputs) for step in self._steps or ()}
        if len(steps) != 1 or (step := steps.pop()) is None:
            return {}
        fed = {name: (inputs[source].shape, axis) for name, (source, axis) in self._growing.items()}
        return {name: (*s[:axis], s[axis] + step, *s[axis + 1 :]) for name, (s, axis) in fed.items()}

    def learn(
        self, signature_of: Signature, inputs: Mapping[str, Region], results: Mapping[str, Region]
    ) -> None:
        """Take note of a run in which onnxruntime chose some of the shapes."""
        signature, guesses = signature_of(inputs), self.expect(signature_of, inputs).copy()
        for name, result in results.items():
            if guesses.get(name) == result.shape:
                continue
            if name in guesses:
                self._declared.pop(name, None)
            if name in guesses and signature in self._learned:
                self._data_dependent.add(name)
                self._growing.pop(name, None)
                for learned in self._learned.values():
                    learned.pop(name, None)
            elif name in self._growing:
                self._learn_step(name, inputs, result.shape)
        shapes = {name: result.shape for name, result in results.items() if name not in self._data_dependent}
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
