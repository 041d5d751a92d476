"""Gives a model the outputs that were asked for: fewer, inner values, or reduced along the length."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tensorbind.errors import ConfigError, suggestion
from tensorbind.graph.building import Builder
from tensorbind.graph.operators import FLOAT_TYPES
from tensorbind.graph.shapes import GraphShapes
from tensorbind.graph.sizes import Dim, symbols_of
from tensorbind.graph.specs import lod_owner
from tensorbind.graph.walking import ordered, rename, subgraphs

_OLDEST_OPSET = 11
_NAMES_A_CACHE = re.compile("past|cache|total", re.IGNORECASE)


def select_outputs(
    model: onnx.ModelProto, wanted: Mapping[str, str], masks: Mapping[str, Any] | None = None
) -> None:
    """Change `model` in place. `wanted` gives "all" or a reduction for each name. Raises ConfigError.

    `masks` gives for each mask its value at a real element, or None for an input of lengths. By default, an
    input of rank 2 with "mask" in its name is one, and is 0 at padding.
    """
    selection, graph = _Selection(model, masks), model.graph
    whole = {name for name, how in wanted.items() if how == "all"}
    wanted = {**wanted, **{value.name: "all" for value in graph.output if lod_owner(value.name) in whole}}
    outputs = [selection.output(name, how) for name, how in wanted.items()]
    nodes, needed = [], set(wanted)
    for node in reversed(ordered([*graph.node, *selection.add.nodes])):
        if not needed.isdisjoint(node.output):
            bodies = list(subgraphs([node]))
            needed.update(
                name for each in (node, *(n for b in bodies for n in b.node)) for name in each.input if name
            )
            needed.update(value.name for body in bodies for value in body.output)
            nodes.append(node)
    needed.update(value.name for value in graph.input)
    kept = {
        "node": nodes[::-1],
        "output": outputs,
        "initializer": [t for t in graph.initializer if t.name in needed],
    }
    kept["value_info"] = [value for value in graph.value_info if value.name in needed - wanted.keys()]
    for field, values in kept.items():
        graph.ClearField(field)
        getattr(graph, field).extend(values)


class _Selection:
    def __init__(self, model: onnx.ModelProto, masks: Mapping[str, Any] | None) -> None:
        self._model, self._graph, self._facts = model, model.graph, GraphShapes(model, trusting=True)
        self._made = {name for node in model.graph.node for name in node.output if name}
        self._declared = {value.name: value for value in (*model.graph.input, *model.graph.output)}
        self._inputs = [v.name for v in model.graph.input if v.name in self._facts.dims]
        is_mask = [n for n in self._inputs if "mask" in n.lower() and len(self._facts.dims[n]) == 2]
        self._masks = dict.fromkeys(is_mask, "not zero") if masks is None else masks
        taken = {*self._made, *self._facts.types}
        self._names = (name for number in itertools.count() if (name := f"selected.{number}") not in taken)
        self.add = Builder(self._facts.opset, self._names.__next__, self._constant)

    def output(self, name: str, how: str) -> onnx.ValueInfoProto:
        value = onnx.ValueInfoProto()
        if name in self._declared:
            value.CopyFrom(self._declared[name])
        elif name in self._made:
            value.name = name
            if name in self._facts.types:
                value.type.CopyFrom(helper.make_tensor_type_proto(self._facts.types[name], self._shown(name)))
        else:
            known = [*(each.name for each in self._graph.output), *sorted(self._made)]
            raise ConfigError(f"outputs: the model has no value {name!r}. {suggestion(name, known)}")
        if how != "all":
            self._reduce(value, how)
        return value

    def _constant(self, value: Any) -> str:
        """As a node, since an initializer would have to be an input too before IR 4."""
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def _shown(self, name: str) -> list[Any] | None:
        """The shape of an inner value, with the names that the inputs give its axes."""
        named = {
            size: dim.dim_param
            for each in self._inputs
            for size, dim in zip(self._facts.dims[each], self._dims_of(each), strict=True)
        }
        dims = self._facts.dims.get(name)
        return dims and [size if isinstance(size, int) else named.get(size) or None for size in dims]

    def _dims_of(self, name: str) -> Any:
        return self._declared[name].type.tensor_type.shape.dim

    def _reduce(self, value: onnx.ValueInfoProto, how: str) -> None:
        name, tensor = value.name, value.type.tensor_type
        subject, dims = f"outputs: {name!r} cannot be reduced to its {how!r}", self._facts.dims.get(name)
        rank = len(tensor.shape.dim) or len(dims or ())
        kind = tensor.elem_type or self._facts.types.get(name)
        if name not in self._made or rank < 2 or not kind or kind == TensorProto.STRING:
            raise ConfigError(
                f"{subject}: it is no computed tensor of numbers with a batch and a length. Use 'all'."
            )
        if self._facts.opset < _OLDEST_OPSET:
            raise ConfigError(f"{subject} below opset {_OLDEST_OPSET}. Export the model with a newer one.")
        if how in ("mean", "max") and kind not in FLOAT_TYPES:
            raise ConfigError(f"{subject}, as it does not hold floats. Use 'first', 'last' or 'all'.")
        axis = self._length_axis(value, dims if len(dims or ()) == rank else None, subject)
        mask = self._mask_for(value, axis, subject)
        whole = self._renamed(name)
        if axis != 1:
            whole = self.add("Transpose", whole, perm=[0, axis, *(a for a in range(1, rank) if a != axis)])
        real = mask and self._real(mask, whole)
        if how in ("first", "last"):
            self._pick(whole, real, how, name)
        else:
            self._pool(whole, real, how, name, rank, kind)
        if tensor.shape.dim:
            del tensor.shape.dim[axis]

    def _length_axis(self, value: onnx.ValueInfoProto, dims: list[Dim] | None, subject: str) -> int:
        """The one axis after the batch that is free, or else axis 1."""
        declared = value.type.tensor_type.shape.dim
        free = [
            axis
            for axis in range(1, len(dims or declared))
            if not (dims and isinstance(dims[axis], int)) and not (declared and declared[axis].dim_value > 0)
        ]
        lengths = {self._facts.dims[name][1] for name in self._inputs if len(self._facts.dims[name]) > 1}
        follow = [axis for axis in free if dims and dims[axis] in lengths] or free
        if len(follow) > 1 and (dims is not None or 1 not in follow):
            raise ConfigError(f"{subject}: any of its axes {follow} could be the length. Use 'all'.")
        return follow[0] if follow else 1

    def _mask_for(self, value: onnx.ValueInfoProto, axis: int, subject: str) -> str | None:
        """The mask whose last columns describe this axis."""
        facts, declared = self._facts, value.type.tensor_type.shape.dim
        length = facts.dims[value.name][axis] if value.name in facts.dims else None
        named = declared[axis].dim_param if declared else ""

        def describes(mask: str) -> bool:
            if self._masks[mask] is None:
                return True
            own, size = self._dims_of(mask)[-1].dim_param, facts.dims[mask][-1]
            return size == length or bool(named and own == named) or bool(_NAMES_A_CACHE.search(own))

        found = list(filter(describes, self._masks))
        # A mask of another input, such as the encoder's in a decoder, says nothing of this axis.
        others = (facts.dims[n][1:] for n in self._inputs if n not in self._masks)
        elsewhere = {size for dims in others for size in dims if not symbols_of(size) & facts.roots(length)}
        unsure = [mask for mask in self._masks if length is None or facts.dims[mask][-1] not in elsewhere]
        unsure = [mask for mask in unsure if not mask.startswith("encoder")]
        if len(found) > 1 or (not found and unsure):
            raise ConfigError(
                f"{subject}: the shapes do not tell whether {' or '.join(map(repr, found or unsure))} "
                "masks its length. Use 'all', and reduce it yourself."
            )
        return found[0] if found else None

    def _renamed(self, name: str) -> str:
        """Give a value a new name wherever it is made or read, so that its reduction can have the old one."""
        new = next(self._names)
        rename([*self._graph.node, *self.add.nodes], name, new)
        return new

    def _positions(self, whole: str) -> str:
        return self.add("Range", 0, self.add("Gather", self.add("Shape", whole), 1), 1)

    def _real(self, mask: str, whole: str) -> str:
        """Booleans of shape [batch, length]."""
        add, marks = self.add, self._masks[mask]
        if marks is None:
            ends = add("Reshape", add("Cast", mask, to=TensorProto.INT64), [-1, 1])
            return add("Less", self._positions(whole), ends)
        if len(self._facts.dims[mask]) > 2:
            mask = add("Flatten", mask, axis=1)
        if marks == "not zero":
            real = add("Cast", mask, to=TensorProto.BOOL)
        else:
            real = add("Equal", add("Cast", mask, to=TensorProto.FLOAT), np.float32(marks))
        # A decoder's mask also covers its cache, which comes first.
        start = add("Sub", add.sizes(real, [1]), add.sizes(whole, [1]))
        return add("Slice", real, start, add.sizes(real, [1]), [1])

    def _pick(self, whole: str, real: str | None, how: str, name: str) -> None:
        add, is_last = self.add, how == "last"
        if real is None:
            add("Gather", whole, -is_last, axis=1, name=name)
            return
        # Floats hold every position exactly, and every provider can reduce them.
        positions = add("Cast", self._positions(whole), to=TensorProto.FLOAT)
        marked = add("Where", real, positions if is_last else add("Neg", positions), np.float32("-inf"))
        found = add("Abs", add("ReduceMax", marked, axes=[1]))
        # A row with no real element gives its position 0.
        found = add(
            "Cast",
            add("Where", add("Less", found, np.float32("inf")), found, np.float32(0)),
            to=TensorProto.INT64,
        )
        rows = add("Unsqueeze", add("Range", 0, add("Gather", add("Shape", real), 0), 1), axes=[1])
        add("GatherND", whole, add("Concat", rows, found, axis=1), name=name)

    def _pool(self, whole: str, real: str | None, how: str, name: str, rank: int, kind: int) -> None:
        add, operator = self.add, "ReduceMax" if how == "max" else "ReduceSum" if real else "ReduceMean"
        is_narrow = kind not in (TensorProto.FLOAT, TensorProto.DOUBLE)  # Its sum could overflow.
        wide = np.float64 if kind == TensorProto.DOUBLE else np.float32
        values = add("Cast", whole, to=TensorProto.FLOAT) if is_narrow else whole
        if real:
            real = add("Unsqueeze", real, axes=list(range(2, rank))) if rank > 2 else real
            values = add("Where", real, values, wide("-inf" if how == "max" else 0))
        result = add(operator, values, axes=[1], keepdims=0)
        if real and how == "mean":
            count = add("ReduceSum", add("Where", real, wide(1), wide(0)), axes=[1], keepdims=0)
            result = add("Div", result, add("Max", count, wide(1)))
        add("Cast", result, to=kind, name=name)
