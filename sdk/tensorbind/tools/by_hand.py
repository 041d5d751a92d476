"""Steps a model that has no `state` setting as a program would, beside a predictor that has one."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tensorbind.dtypes import Array
from tensorbind.place import CPU
from tensorbind.predictor import Predictor
from tensorbind.predictor.predictor import plan_of, session_of
from tensorbind.predictor.rows import resized
from tensorbind.predictor.state.making import InputMaker
from tensorbind.tensor.copying import read_array
from tensorbind.tensor.region import Region
from tensorbind.tools.inputs import Sample


class ByHand:
    """Gives those inputs in `names` that `leader` feeds back or makes. The state is the other model's own."""

    def __init__(self, leader: Predictor, names: Collection[str]) -> None:
        self._leader, self._names, self._plan = leader, names, plan_of(leader)
        specs = {spec.name: spec for spec in session_of(leader).inputs}
        plan = replace(self._plan, unread=[name for name in self._plan.made if name not in names])
        self._maker = InputMaker(plan, specs, dict.fromkeys(specs, CPU), None, Counter())
        self._specs, self._kept, self._length = specs, dict[str, Any](), 0

    def completed(self, sample: Sample) -> Sample:
        """`sample` with all that the model needs. The leader must have just run it. Blocks."""
        if not sample.follows:
            self._kept, self._length = self._first_values(sample), 0
        values = {name: value for name, value in self._kept.items() if name in self._names} | sample.values
        if self._plan.made:
            lengths, made = self._leader.state_lengths(), dict[str, Region]()
            total = max(lengths)
            self._maker.make(made, [self._length] * len(lengths), total - self._length, total)
            self._length = total
            for name, region in made.items():
                # The leader takes a mask of the new tokens alone, and the model does not.
                if name not in values or np.shape(values[name]) != region.shape:
                    values[name] = read_array(region, None).copy()
        return replace(sample, values=values)

    def feed_back(self, outputs: Mapping[str, Array]) -> None:
        for piece in self._plan.pieces:
            is_held = piece.kind == "held" and self._kept[piece.input].size
            if piece.output and piece.output in outputs and not is_held:
                self._kept[piece.input] = outputs[piece.output]

    def _first_values(self, sample: Sample) -> dict[str, Any]:
        """The leader's state after a step shows every size but the first lengths."""
        after, pieces, first = self._leader.get_state(), self._plan.pieces, dict[str, Any]()
        held = next((piece for piece in pieces if piece.kind == "held" and piece.output), None)
        for piece in pieces:
            if piece.output:
                length = piece.shape[piece.length_axis or 0] if piece.shape else 0
                shape = resized(after[piece.input].shape, (piece.length_axis, int(length or 0)))
            elif held:  # The mask of what an encoder gave.
                shape = tuple(
                    after[held.input].shape[axis or 0] for axis in (held.row_axis, held.length_axis)
                )
            dtype = self._specs[piece.input].dtype
            first[piece.input] = np.full(shape, piece.fill, dtype and dtype.dtype)
        once = {*self._plan.first_only, *(piece.input for piece in pieces if not piece.output)}
        return first | {name: value for name, value in sample.values.items() if name in once}
