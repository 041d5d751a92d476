"""Where the batch and the lengths lie in each of a padded model's tensors."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from tensorbind.dtypes import Array
from tensorbind.graph.specs import Dim, TensorSpec


@dataclass
class LengthAxis:
    """Packed inputs that share one length axis of the model, and so have the same lengths."""

    inputs: list[str]
    dim: Dim
    """How the model declares that axis."""
    pads: bool = False
    """Whether the model can be given padding, as an empty sequence or a fixed length needs."""
    widens: bool = False
    """Whether a sequence may be padded to suit its neighbours, since that changes nothing."""
    limit: int | None = None

    @property
    def fixed(self) -> int | None:
        return self.dim if isinstance(self.dim, int) else None


@dataclass(frozen=True)
class PaddedTensor:
    """A tensor of the padded model."""

    spec: TensorSpec
    role: Literal["packed", "per_sequence", "mask", "lengths", "positions", "fill", "own_lengths"]
    batch_axis: int | None
    length_axis: int | None = None
    seq_axis: int = 0
    value: Array = field(default_factory=lambda: np.zeros(()))
    """The pad value, the constant, or a mask's two values."""
    source: str = ""
    """For an output: the input whose LoD it takes, or the output that holds its lengths."""
    guessed: bool = False
    """For an output: whether only a run can show that its length axis follows the input's."""
    measured: bool = False
    """For an output: whether its sizes come from trial runs, so that every later run must agree."""

    @property
    def is_batch_major(self) -> bool:
        return self.batch_axis == 0 and self.length_axis in (1, None)

    def batch_major(self, array: Array) -> Array:
        """A view with the batch first and the length second."""
        if self.is_batch_major:
            return array
        axes = [axis for axis in (self.batch_axis, self.length_axis) if axis is not None]
        return np.moveaxis(array, axes, range(len(axes)))

    def model_shape(self, rows: int, width: int, element: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of `rows` sequences of `width` elements, each of shape `element`."""
        shape = list(element)
        sizes = [(self.batch_axis, rows), (self.length_axis, width)]
        for axis, size in sorted((axis, size) for axis, size in sizes if axis is not None):
            shape.insert(axis, size)
        return tuple(shape)

    def element_dims(self) -> list[Dim]:
        """The declared axes other than the batch and the length."""
        taken = (self.batch_axis, self.length_axis)
        return [dim for axis, dim in enumerate(self.spec.shape or ()) if axis not in taken]

    def user_spec(self) -> TensorSpec:
        """The tensor as the caller gives or gets it."""
        ragged = self.length_axis is not None
        shape = ["elements" if ragged else "sequences", *self.element_dims()]
        optional = self.spec.optional and self.role != "packed"
        return replace(self.spec, shape=self.spec.shape and shape, ragged=ragged, optional=optional)


@dataclass
class PaddedLayout:
    """A padded model, as the Ragged settings read it."""

    length_axes: list[LengthAxis]
    fixed_batch: int | None
    inputs: dict[str, PaddedTensor]
    """All but the shared inputs."""
    shared: list[str]
    outputs: dict[str, PaddedTensor]
    joins: bool = False
    """Whether rows are independent, so that sequences may share a run."""
    rests_on_trial: bool = False
    """Whether padding is known to be harmless only for such values as were tried."""

    def least_widths(self, lengths: Array) -> tuple[int, ...]:
        """The narrowest shape that holds one sequence."""
        pairs = zip(self.length_axes, lengths.tolist(), strict=True)
        return tuple(seq_axis.fixed or max(length, int(seq_axis.pads)) for seq_axis, length in pairs)
