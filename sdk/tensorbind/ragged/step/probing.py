"""Learn from two small runs at load what the declared shapes leave open.

Exporters invent names such as "Divembedding_dim_1", which may stand for the length or for a constant.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np

from tensorbind.errors import RunError
from tensorbind.graph.inputs import zeros
from tensorbind.ragged.step import checks
from tensorbind.ragged.step.layout import PaddedLayout, PaddedTensor
from tensorbind.ragged.step.padding import Batch
from tensorbind.ragged.step.planning import Group
from tensorbind.ragged.step.unpadding import element_shape

_LENGTH = 47


def settle_guesses(
    layout: PaddedLayout,
    inputs: checks.Specs,
    attempt: Callable[[Batch, Group], Mapping[str, Any]],
) -> None:
    """Replace the guessed tensors of `layout`, if the model runs on sequences of zeros and nothing else."""
    guessed = [tensor for tensor in layout.outputs.values() if tensor.guessed]
    packed = {name: tensor for name, tensor in layout.inputs.items() if tensor.role == "packed"}
    given = [
        *layout.shared,
        *(name for name, tensor in layout.inputs.items() if tensor.role == "per_sequence"),
    ]
    sized = all(isinstance(dim, int) for tensor in packed.values() for dim in tensor.element_dims())
    longest = np.array([min(seq_axis.limit or _LENGTH, _LENGTH) for seq_axis in layout.length_axes])
    if not guessed or not sized or longest.min() < 3 or not all(inputs[name].optional for name in given):
        return
    arrays = {
        name: zeros(checks.element_type(tensor.spec), (_LENGTH, *cast(list[int], tensor.element_dims())))
        for name, tensor in packed.items()
    }
    runs = []
    for rows, lengths in (2, longest), (3, longest // 2):
        batch = Batch(arrays, {}, np.zeros_like(lengths)[None], lengths[None])
        group = Group(np.arange(1), layout.fixed_batch or rows, layout.least_widths(lengths))
        try:
            results = attempt(batch, group)
        except RunError:
            return  # The first call checks the guesses on real data instead.
        runs.append((group, {tensor.spec.name: results[tensor.spec.name].shape for tensor in guessed}))
    for tensor in guessed:
        name = tensor.spec.name
        first, second = (shapes[name] for _, shapes in runs)
        rows_axis = tensor.batch_axis if len(first) > 1 else 0
        constant = all(
            a == b for axis, (a, b) in enumerate(zip(first, second, strict=False)) if axis != rows_axis
        )
        settled = _constant(tensor, first, rows_axis) if constant else replace(tensor, guessed=False)
        for group, shapes in runs:
            element_shape(settled, shapes[name], group)
        layout.outputs[name] = settled


def _constant(tensor: PaddedTensor, shape: tuple[int, ...], batch: int | None) -> PaddedTensor:
    spec = replace(tensor.spec, shape=[None if axis == batch else size for axis, size in enumerate(shape)])
    return PaddedTensor(spec, "per_sequence", batch, source=tensor.source, measured=True)
