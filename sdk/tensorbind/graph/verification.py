"""Checks a rewrite on the nodes that it replaces. The caller supplies the means to run a model."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from tensorbind.dtypes import Array
from tensorbind.errors import TensorbindError
from tensorbind.graph.comparison import scaled_error
from tensorbind.graph.facts import Dims, Facts
from tensorbind.graph.sizes import Size
from tensorbind.graph.walking import ordered

Sample: TypeAlias = Mapping[str, Array]
Load: TypeAlias = Callable[[bytes], Callable[[Sample], dict[str, Any]]]
"""Loads a serialised model, and gives the function that runs it. Both raise TensorbindError."""

# By the bytes of a float, as a share of the largest value.
_TOLERANCES = {2: 1e-2, 4: 1e-4, 8: 1e-10}
# The least size of a free axis, and by how much sizes differ. Unequal ones show a mix-up of axes, but axes
# that the analysis cannot relate may have to be equal.
_SIZES = (2, 4), (5, 3), (3, 1), (8, 1), (32, 1), (64, 1)
_MOST_ELEMENTS = 1 << 26
# With rows of more elements than this, one row and two will do.
_LARGE_ROW = 1 << 16
# Larger weights are fed as inputs, which spares onnxruntime a copy of them.
_LARGEST_EMBEDDED = 1 << 18


class Rewrite:
    def __init__(
        self,
        model: onnx.ModelProto,
        old: Sequence[NodeProto],
        new: Sequence[NodeProto],
        stored: Callable[[str], TensorProto | None],
        values_of: Callable[[TensorProto], Array],
    ) -> None:
        self._model, self._stored, self._values_of = model, stored, values_of
        defined = {name for node in new for name in node.output}
        self._results = [name for node in old for name in node.output if name and name in defined]
        # The new nodes may read values of old ones that stay.
        self._sides = list(old), ordered([*(n for n in old if defined.isdisjoint(n.output)), *new])

    def fault(self, load: Load, facts: Facts, floats: Mapping[str, Dims]) -> str | None:
        """Why the new nodes cannot be taken for the old, or None if they can. Blocks."""
        sides = [_needed(nodes, self._results) for nodes in self._sides]
        read = {name for nodes in sides for name in free_operands(nodes)}
        weights = {
            name: self._values_of(tensor) for name in read if (tensor := self._stored(name)) is not None
        }
        embedded = {name: value for name, value in weights.items() if value.size <= _LARGEST_EMBEDDED}
        given = {name: value for name, value in weights.items() if name not in embedded}
        layouts = {}
        for name in sorted(read - weights.keys()):
            kind, dims = facts.types.get(name, TensorProto.FLOAT * (name in floats)), facts.dims.get(name)
            if not kind or kind == TensorProto.STRING or (dims is None and name not in floats):
                return f"the shape of {name!r} is not known, so it cannot be checked"
            layouts[name] = helper.tensor_dtype_to_np_dtype(kind), floats.get(name, dims or [])
        kinds = {name: value.dtype for name, value in given.items()} | {n: k for n, (k, _) in layouts.items()}
        try:
            before, after = (
                load(_model_of(self._model, each, embedded, kinds, self._results)) for each in sides
            )
            checked, is_free = 0, any(isinstance(size, Size) for _, dims in layouts.values() for size in dims)
            fixed = (
                math.prod(size for size in dims if isinstance(size, int)) for _, dims in layouts.values()
            )
            least = [(1, 1), (2, 1)] if max(fixed, default=0) > _LARGE_ROW else []
            for sizes in [*least, *_SIZES, None] if is_free else _SIZES[:1]:
                is_empty = sizes is None
                if (checked >= 2 and not is_empty) or (sample := _sample(facts, layouts, sizes)) is None:
                    continue
                try:
                    expected = before(given | sample)
                except TensorbindError:
                    continue
                if fault := mismatch(expected, after(given | sample)):
                    return fault
                checked += not is_empty
        except TensorbindError as error:
            return f"the check fails: {error}"
        return None if checked >= 1 + is_free else "no made-up input runs on it, so it cannot be checked"


def evaluate(
    load: Load, model: onnx.ModelProto, nodes: Sequence[NodeProto], values: Mapping[str, Array], name: str
) -> Array | None:
    """What some of a model's nodes give for `name`, from constants. None if they do not run."""
    try:
        result = load(_model_of(model, nodes, values, {}, [name]))({})[name]
    except TensorbindError:
        return None
    return result if isinstance(result, np.ndarray) else None


def run_nodes(
    load: Load,
    model: onnx.ModelProto,
    nodes: Sequence[NodeProto],
    constants: Mapping[str, Array],
    results: Sequence[str],
    samples: Sequence[Sample],
) -> list[dict[str, Any]]:
    """What some of a model's nodes give for each sample. Blocks, and raises TensorbindError."""
    nodes = _needed(nodes, results)
    kinds = {name: samples[0][name].dtype for name in sorted(free_operands(nodes) - constants.keys())}
    run = load(_model_of(model, nodes, constants, kinds, results))
    return [run({name: sample[name] for name in kinds}) for sample in samples]


def mismatch(
    expected: Mapping[str, Any], actual: Mapping[str, Any], tolerance: float | None = None, floor: float = 0.0
) -> str | None:
    """How the first output differs whose `scaled_error`, with `floor` as the least scale, is too large."""
    if list(expected) != list(actual):
        return f"the outputs are {list(actual)}, not {list(expected)}"
    for name in expected:
        sides = [side[name] if isinstance(side[name], list) else [side[name]] for side in (expected, actual)]
        if len(sides[0]) != len(sides[1]):
            return f"{name!r} has {len(sides[1])} elements, not {len(sides[0])}"
        for wanted, found in zip(*(map(_as_array, side) for side in sides), strict=True):
            if (wanted.shape, wanted.dtype) != (found.shape, found.dtype):
                return (
                    f"{name!r} is {found.dtype} {list(found.shape)}, not {wanted.dtype} {list(wanted.shape)}"
                )
            error = scaled_error(wanted, found, floor)
            most = _TOLERANCES.get(wanted.itemsize, 0) if tolerance is None else tolerance
            if error == math.inf:
                return f"{name!r} has other {'infinite or NaN ' * (wanted.dtype.kind == 'f')}values"
            if error > most:
                return f"{name!r} is off by {error:.3g} of its scale, and at most {most:.3g} is allowed"
    return None


def import_microsoft(model: onnx.ModelProto) -> None:
    """Let a model use onnxruntime's own operators."""
    if all(opset.domain != "com.microsoft" for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))


def _as_array(value: Any) -> Array:
    return np.asarray(list(value.values()) if isinstance(value, dict) else value)


def _needed(nodes: Sequence[NodeProto], results: Sequence[str]) -> list[NodeProto]:
    wanted, kept = set(results), []
    for node in reversed(ordered(list(nodes))):
        if not wanted.isdisjoint(node.output):
            wanted.update(filter(None, node.input))
            kept.append(node)
    return kept[::-1]


def free_operands(nodes: Sequence[NodeProto]) -> set[str]:
    return {name for node in nodes for name in node.input} - {"", *(n for node in nodes for n in node.output)}


def _model_of(
    like: onnx.ModelProto,
    nodes: Sequence[NodeProto],
    constants: Mapping[str, Array],
    inputs: Mapping[str, np.dtype[Any]],
    results: Sequence[str],
) -> bytes:
    read = free_operands(nodes)
    graph = helper.make_graph(
        nodes,
        "part",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(k), None)
            for n, k in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(value, name) for name, value in constants.items() if name in read],
    )
    model = helper.make_model(graph, opset_imports=like.opset_import, ir_version=max(like.ir_version, 4))
    import_microsoft(model)
    return bytes(model.SerializeToString())


def _sample(
    facts: Facts, layouts: Mapping[str, tuple[np.dtype[Any], Dims]], sizes: tuple[int, int] | None
) -> dict[str, Array] | None:
    """Seeded inputs, or None if they would be too large. With no `sizes`, the batch is empty."""
    random, sample = np.random.default_rng(0), {}
    rows = {symbol for _, dims in layouts.values() for symbol in facts.roots(dims[0] if dims else 0)}

    def free(symbol: int) -> int:
        return sizes[0] + symbol % sizes[1] if sizes else 0 if symbol in rows else 8

    for name, (kind, dims) in layouts.items():
        shape = [facts.evaluate(size, free) for size in dims]
        if math.prod(shape) > _MOST_ELEMENTS or min(shape, default=0) < 0:
            return None
        if name in facts.elements:
            values = np.array([facts.evaluate(item, free) for item in facts.elements[name]]).reshape(shape)
        elif kind.kind in "iub":
            values = random.integers(0, 2, shape)
        else:
            values = np.asarray(random.random(shape, np.float32))
            values -= 0.5
            values *= 8  # Wide enough to reach the flat parts of activations.
        sample[name] = values.astype(kind, copy=False)
    return sample
