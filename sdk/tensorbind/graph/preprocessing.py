"""Puts in front of a model the nodes that turn the caller's data into what it takes."""

import itertools
from collections.abc import Mapping
from typing import Any, NoReturn, Protocol

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import ConfigError, suggestion
from tensorbind.graph.building import Builder
from tensorbind.graph.reading import required_inputs
from tensorbind.graph.resizing import resized
from tensorbind.graph.specs import Dim, TensorSpec
from tensorbind.graph.walking import opset_of, rename

_PREFIX = "preprocess."
_OLDEST_OPSET = 7
_IMAGES = "NCHW"
_GREY = 114  # The border that YOLO's detectors are trained with.
# Up to this size of its terms, one multiplication and one addition are within 1e-5 of the three steps.
_LARGEST_FUSED = 16


class Format(Protocol):
    """`InputFormat`, which lies in a layer above."""

    dtype: str | None
    model_layout: str | None
    reverse_channels: bool
    resize: bool | tuple[int, int]
    letterbox: bool
    fill: float | None
    scale: tuple[float, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def layouts(self) -> tuple[str, str]: ...


def preprocess(model: onnx.ModelProto, formats: Mapping[str, Format], device: str = "any") -> None:
    """Change `model` in place, so that these inputs take the caller's format. Raises ConfigError."""
    graph, specs = model.graph, {spec.name: spec for spec in required_inputs(model)}
    for name, given in formats.items():
        if name not in specs:
            raise ConfigError(f"inputs: the model needs no input {name!r}. {suggestion(name, specs)}")
        step = _Input(model, specs[name], given)
        inner = step.new_name()
        rename(graph.node, name, inner)
        step.build(inner, device)
        for position, node in enumerate(step.add.nodes):
            node.name = node.output[0]
            graph.node.insert(position, node)
        for value in [value for value in graph.value_info if value.name == name]:
            graph.value_info.remove(value)
        graph.value_info.append(helper.make_tensor_value_info(inner, step.target.value, step.inner_shape()))
        declared = next(value for value in graph.input if value.name == name)
        declared.type.CopyFrom(helper.make_tensor_type_proto(step.source.value, step.outer_shape()))


class _Input:
    """One input: what the Config and the model say of it, checked against each other."""

    def __init__(self, model: onnx.ModelProto, spec: TensorSpec, given: Format) -> None:
        self._spec, self._given, self._opset = spec, given, opset_of(model)
        self._check_model(model)
        taken = {name for node in model.graph.node for name in (node.name, *node.output)}
        names = (f"{_PREFIX}{spec.name}.{number}" for number in itertools.count())
        self.new_name = (name for name in names if name not in taken).__next__
        self.add = Builder(self._opset, self.new_name, self._constant)

        self._scale, self._mean, self._std = map(np.array, (given.scale, given.mean, given.std))
        self._scales = bool((self._scale != 1).any() or self._mean.any() or (self._std != 1).any())
        self._count = max(map(len, (given.scale, given.mean, given.std)))
        self._resizes = bool(given.resize or given.letterbox)
        self.target = spec.dtype or DataType.FLOAT32
        self.source = DataType.of(given.dtype or self.target)
        self._check_types()

        self._outer, self._inner = given.layouts()
        self._sizes: dict[str, Dim] = {}
        if self._inner:
            self._read_axes()
            self._settle_channels()
        if self._resizes:
            self._settle_size()

    def inner_shape(self) -> list[Dim] | None:
        return [self._sizes[axis] for axis in self._inner] if self._inner else self._spec.shape

    def outer_shape(self) -> list[Dim] | None:
        # Under the model's own names, onnxruntime would take a frame to be as large as the resized one.
        free = {"H": f"{self._spec.name}_frame_height", "W": f"{self._spec.name}_frame_width"}
        sizes = self._sizes | free if self._resizes else self._sizes
        return [sizes[axis] for axis in self._outer] if self._outer else self._spec.shape

    def build(self, result: str, device: str) -> None:
        """Axes and channels move first, while the elements are narrow."""
        add, given, kind = self.add, self._given, self.source
        axes = _IMAGES if self._resizes else self._inner
        value = self._arranged(self._spec.name, self._outer, axes)
        if given.reverse_channels:
            order = np.arange(self._count)[::-1]
            value = add("Gather", value, order, axis=axes.index("C"))
        if self._resizes:
            fill = _GREY * (kind is DataType.UINT8) if given.fill is None else given.fill
            value, kind = self._cast(value, kind, DataType.FLOAT32), DataType.FLOAT32
            sizes = [self._sizes.get(axis, 1) for axis in _IMAGES]
            value = resized(add, self._opset, value, sizes, fill if given.letterbox else None)
            if self.target.kind == "int":
                value = add("Floor", add("Add", value, np.float32(0.5)))
        if self._scales:
            wide = DataType.FLOAT64 if DataType.FLOAT64 in (kind, self.target) else DataType.FLOAT32
            value, kind = self._normalized(self._cast(value, kind, wide), wide, axes, device), wide
        value = self._arranged(self._cast(value, kind, self.target), axes, self._inner)
        add("Identity", value, name=result)

    def _refuse(self, problem: str) -> NoReturn:
        raise ConfigError(f"inputs: {self._spec.name!r} {problem}")

    def _check_model(self, model: onnx.ModelProto) -> None:
        spec = self._spec
        if (
            spec.kind != "tensor"
            or spec.optional
            or not spec.dtype
            or spec.dtype.kind not in ("int", "float")
        ):
            self._refuse("is no required tensor of integers or floats. Leave it out.")
        if self._opset < _OLDEST_OPSET:
            self._refuse(f"cannot be converted below opset {_OLDEST_OPSET}. Export a newer model.")
        if any(value.name == spec.name for value in model.graph.output):
            self._refuse("is an output too, which cannot have both formats. Leave it out of `outputs`.")
        if any(node.name.startswith(_PREFIX) and spec.name in node.input for node in model.graph.node):
            self._refuse(
                "is already converted inside this file, which `tensorbind optimize` wrote, and would be "
                "converted twice. Leave it out, or use the original model."
            )

    def _check_types(self) -> None:
        source, target, fill = self.source, self.target, self._given.fill
        if target.kind != "int":
            return
        if self._scales:
            self._refuse(f"takes {target} in the model, which cannot hold scaled values. Remove the scaling.")
        if not np.can_cast(source.dtype, target.dtype):
            self._refuse(f"takes {target} in the model, which cannot hold every {source}. Change dtype.")
        if fill is not None and not np.iinfo(target.dtype).min <= fill <= np.iinfo(target.dtype).max:
            self._refuse(f"takes {target} in the model, which cannot hold the fill {fill:g}. Change that.")

    def _read_axes(self) -> None:
        spec, inner, outer = self._spec, self._inner, self._outer
        shape = [None] * len(inner) if spec.shape is None else spec.shape
        self._sizes = dict(zip(inner, shape, strict=False))
        is_last = len(shape) == 4 and shape[3] in (1, 3, 4) and shape[1] not in (1, 2, 3, 4)
        is_last = is_last and "channel" not in str(shape[1]).lower()
        if len(shape) != len(inner) or (is_last and not self._given.model_layout):
            example = "NHWC" if len(shape) == 4 else "NCT" if len(shape) == 3 else "NT"
            self._refuse(
                f"has shape {spec.shape_text} in the model, which does not look like {inner}. "
                f"Name its axes with model_layout, such as {example!r}."
            )
        for axis in sorted({*inner} ^ {*outer}):
            size = self._sizes.get(axis, 1)
            if (isinstance(size, int) and size != 1) or axis not in "NC":
                self._refuse(
                    f"has the axes {inner} in the model, shape {spec.shape_text}, and the layout {outer} "
                    f"differs by {axis}. Only an N or a C of size 1 can be added or left out."
                )
            self._sizes[axis] = 1

    def _settle_channels(self) -> None:
        if self._count == 1 and not self._given.reverse_channels:
            return
        if "C" not in self._inner:
            self._refuse(f"has no channels in the layout {self._inner}. Call that axis C in model_layout.")
        declared = self._sizes["C"]
        if isinstance(declared, int) and self._count not in (1, declared):
            self._refuse(
                f"has {declared} channel(s), but scale, mean or std has {self._count} numbers. Match them."
            )
        self._count = declared if isinstance(declared, int) else self._count if self._count > 1 else 3
        self._sizes["C"] = self._count

    def _settle_size(self) -> None:
        spec, wanted = self._spec, self._given.resize
        if not {*"HW"} <= {*self._inner} <= {*_IMAGES}:
            self._refuse(f"has the axes {self._inner}. Resizing needs H and W, with at most N and C.")
        declared = self._sizes["H"], self._sizes["W"]
        size = wanted if isinstance(wanted, tuple) else declared
        if not all(isinstance(side, int) for side in size):
            self._refuse(f"has no fixed size in the model, {spec.shape_text}. Write resize=(height, width).")
        if any(isinstance(own, int) and own != side for own, side in zip(declared, size, strict=True)):
            self._refuse(
                f"has shape {spec.shape_text} in the model, but resize is {list(size)}. "
                "It is (height, width), or True for the model's size."
            )
        self._sizes["H"], self._sizes["W"] = size

    def _constant(self, value: Any) -> str:
        """As a node, since an initializer would have to be an input too before IR 4."""
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def _cast(self, value: str, old: DataType, new: DataType) -> str:
        return value if old is new else self.add("Cast", value, to=new.value)

    def _arranged(self, value: str, old: str, new: str) -> str:
        kept = [axis for axis in old if axis in new]
        if len(kept) < len(old):
            value = self.add("Squeeze", value, axes=[at for at, axis in enumerate(old) if axis not in new])
        if (order := [kept.index(axis) for axis in new if axis in old]) != sorted(order):
            value = self.add("Transpose", value, perm=order)
        if len(kept) < len(new):
            value = self.add("Unsqueeze", value, axes=[at for at, axis in enumerate(new) if axis not in old])
        return value

    def _normalized(self, value: str, kind: DataType, axes: str, device: str) -> str:
        steps = [("Mul", self._scale, 1), ("Sub", self._mean, 0), ("Div", self._std, 1)]
        factor, shift = self._scale / self._std, -self._mean / self._std
        if self._largest() * np.abs(factor).max() <= _LARGEST_FUSED >= np.abs(shift).max():
            steps, channels = [("Mul", factor, 1), ("Add", shift, 0)], self._sizes.get("C")
            # On the CPU this is one pass over memory where those are two. On CUDA it would need cuDNN.
            if device != "cuda" and shift.any() and axes[1:2] == "C" and isinstance(channels, int):
                # The variance and epsilon add up to exactly one.
                operands = (np.full(channels, each, kind.dtype) for each in (factor, shift, 0, 0.75))
                return self.add("BatchNormalization", value, *operands, epsilon=0.25)
        for operator, numbers, neutral in steps:
            if (numbers != neutral).any():
                value = self.add(operator, value, self._along_channels(numbers, axes).astype(kind.dtype))
        return value

    def _largest(self) -> float:
        """The largest magnitude that a value can have before it is scaled."""
        if self.source.kind != "int":
            return float(np.finfo(np.float32).max)
        return max(float(np.iinfo(self.source.dtype).max) + 1, abs(self._given.fill or 0))

    def _along_channels(self, numbers: Array, axes: str) -> Array:
        if len(numbers) == 1:
            return numbers.reshape(())
        width = self._sizes.get(axes[-2:-1])
        if axes.endswith("WC") and isinstance(width, int):  # onnxruntime is slow over runs of three values.
            return np.tile(numbers, (width, 1))
        return numbers.reshape([-1] + [1] * (len(axes) - 1 - axes.index("C")))
