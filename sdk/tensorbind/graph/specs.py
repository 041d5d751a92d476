"""What a model says about its inputs and outputs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from tensorbind.dtypes import DataType
from tensorbind.errors import ShapeError
from tensorbind.tensor.shapes import Shape

Dim: TypeAlias = int | str | None
Kind: TypeAlias = Literal["tensor", "sequence", "map", "sparse"]


@dataclass(frozen=True)
class TensorSpec:
    """One input or output, as declared. An output's real shape can differ: read it from the result."""

    name: str
    dtype: DataType | None
    """The element type; for a sequence, that of its tensors. None for maps."""
    shape: list[Dim] | None
    """A size, a name or None for each axis. None if the rank is not known."""
    kind: Kind = "tensor"
    optional: bool = False
    """Whether a run may leave this input unset, or give no value for this output."""
    ragged: bool = False
    """Whether the rows are packed sequences, divided by a LoD."""

    @property
    def is_bindable(self) -> bool:
        """Whether it is a block of numbers. Anything else is copied to and from Python objects."""
        return self.kind == "tensor" and self.dtype not in (None, DataType.STRING)

    def check_shape(self, shape: Shape, subject: str) -> None:
        """Refuse a rank or a size that the model rules out. A size of -1 is yet to be known."""
        if self.shape is None:
            return
        if len(shape) != len(self.shape):
            cure = "Add the missing axes, as in data[None]" if len(shape) < len(self.shape) else "Drop axes"
            if self.ragged and len(shape) == len(self.shape) + 1:
                cure = "Give its sequences as a list, or to copy_from_sequences()"
            raise ShapeError(
                f"{subject} takes rank {len(self.shape)}, shape {self.shape_text}, but the shape given is "
                f"{list(shape)}, rank {len(shape)}. {cure}, or reshape the data."
            )
        for axis, (size, declared) in enumerate(zip(shape, self.shape, strict=True)):
            if type(declared) is int and size not in (declared, -1):
                raise ShapeError(
                    f"{subject} takes shape {self.shape_text}, but the shape given is {list(shape)}. "
                    f"Resize or transpose the data so that axis {axis} has size {declared}, not {size}."
                )

    @property
    def shape_text(self) -> str:
        if self.shape is None:
            return "any"
        return f"[{', '.join('?' if dim is None else str(dim) for dim in self.shape)}]"


_TYPE = re.compile(r"(?P<optional>optional\()?(?P<kind>\w+)\((?:tensor\()?(?P<element>\w+)\)*")
_KINDS: dict[str, Kind] = {"tensor": "tensor", "seq": "sequence", "sparse_tensor": "sparse"}
_ELEMENTS = {str(dtype).replace("_", ""): dtype for dtype in DataType} | {
    "float": DataType.FLOAT32,
    "double": DataType.FLOAT64,
    "float4e2m1": DataType.FLOAT4_E2M1FN,
    "float8e8m0": DataType.FLOAT8_E8M0FNU,
}


def spec_of(argument: Any, *, is_scalar: bool, optional: bool = False) -> TensorSpec:
    """The spec of an onnxruntime NodeArg, which shows a scalar and an unknown rank alike as `[]`."""
    parts = _TYPE.fullmatch(argument.type)
    optional = optional or argument.type.startswith("optional(")
    if parts is None:
        kind: Kind = "sequence" if "seq(" in argument.type.split("map(")[0] else "map"
        return TensorSpec(argument.name, None, None, kind, optional)
    kind = _KINDS.get(parts["kind"], "map")
    shape = [declared_dim(dim) for dim in argument.shape]
    known = kind == "tensor" and (shape or is_scalar)
    return TensorSpec(
        argument.name, _ELEMENTS.get(parts["element"]), shape if known else None, kind, optional
    )


def declared_dim(declared: Dim) -> Dim:
    if isinstance(declared, int):
        return declared if declared >= 0 else None
    return None if declared in ("", "?") or re.fullmatch(r"-\d+", declared or "") else declared


def named_axes(specs: Iterable[TensorSpec]) -> dict[str, tuple[str, int]]:
    """For each name of an axis, the first tensor that has it, and which axis that is."""
    found: dict[str, tuple[str, int]] = {}
    for spec in specs:
        for axis, dim in enumerate(spec.shape or ()):
            if isinstance(dim, str):
                found.setdefault(dim, (spec.name, axis))
    return found


def named_sizes(specs: Iterable[TensorSpec], shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """The size of each named axis, where a tensor that has it is among `shapes`."""
    given = [spec for spec in specs if len(shapes.get(spec.name, ())) == len(spec.shape or ())]
    return {dim: shapes[name][axis] for dim, (name, axis) in named_axes(given).items()}


def resolve_axes(dims: Sequence[Dim], named: Mapping[str, int], free: Sequence[int]) -> Shape:
    """Sizes for declared axes. One that is neither fixed nor in `named` takes its size from `free`."""
    pairs = zip(dims, free, strict=True)
    return tuple(dim if isinstance(dim, int) else named.get(dim or "", size) for dim, size in pairs)


def offsets_name(name: str, level: int) -> str:
    """The hidden input or output that holds one level of the LoD of `name`, counted from the outermost."""
    return f"{name}@lod{level}"


def lod_owner(name: str) -> str | None:
    """The reverse of `offsets_name`."""
    return name.rpartition("@lod")[0] or None


def has_hidden_offsets(specs: Iterable[TensorSpec]) -> bool:
    names = {spec.name for spec in specs}
    return any(offsets_name(name, 0) in names for name in names)
