"""Operators that have no lowering. paddle2onnx converts each alone, and its nodes are spliced in."""

from functools import cached_property
from typing import Any

import onnx
from onnx import compose, helper, numpy_helper, version_converter

from tensorbind.graph.reading import parse_model
from tensorbind.graph.walking import all_nodes, all_tensors
from tensorbind.paddle.conversion.converter import to_onnx
from tensorbind.paddle.forms.signatures import signature_of
from tensorbind.paddle.lowering.program import Scope
from tensorbind.paddle.lowering.writer import OPSET, CannotLowerError, Value, Writer
from tensorbind.paddle.program.excerpts import Excerpts
from tensorbind.paddle.program.model import Operation, Program, walk


class ForeignOperators:
    def __init__(self, program: Program, excerpts: Excerpts, origin: str) -> None:
        self._program, self._excerpts, self._origin = program, excerpts, origin
        self.has_sizes_built_in = False

    def __call__(self, g: Writer, operation: Operation, given: Scope) -> Scope:
        if "sub_block" in operation.attributes:
            raise CannotLowerError("with a block inside it")
        if not (results := self._excerpts.results(operation)):
            return {}
        converted, log = self._converted
        sized, unsized = converted[id(operation)]
        if not sized:
            raise CannotLowerError("at all", f"paddle2onnx said:{log}")
        self.has_sizes_built_in |= _outline(sized) != _outline(unsized)
        try:
            model = version_converter.convert_version(parse_model(sized), OPSET)
        except (RuntimeError, onnx.shape_inference.InferenceError, version_converter.ConvertError) as error:
            raise CannotLowerError("at all", f"paddle2onnx wrote a faulty graph for it: {error}") from None
        prefix = f"{g.new(bool).name}/"
        graph = compose.add_prefix(model, prefix).graph
        g.constants |= {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        for value in graph.input:
            g.add("Identity", [given[value.name.removeprefix(prefix)]], [_value(g, value)])
        g.nodes += graph.node
        # Most operators pass on the LoD of what they read. The check against Paddle finds those that do not.
        lod = next((each.lod for each in given.values() if each.lod), ())
        return {
            name: _value(g, value).with_lod(lod) for name, value in zip(results, graph.output, strict=True)
        }

    @cached_property
    def _converted(self) -> tuple[dict[int, tuple[bytes, bytes]], str]:
        """Each with its declared sizes and without them, all in one run of the converter."""
        suffix, excerpts = self._program.suffix, self._excerpts
        foreign = [
            each
            for each in walk(self._program.operations)
            if each.stored is not None and not signature_of(each.kind, suffix) and excerpts.results(each)
        ]
        models = [excerpts.of(each, sized=sized) for sized in (True, False) for each in foreign]
        kinds = ", ".join(sorted({each.kind for each in foreign}))
        files, log = to_onnx(models, suffix, f"the operator {kinds} of {self._origin}")
        return {id(each): (files[at], files[at + len(foreign)]) for at, each in enumerate(foreign)}, log


def _value(g: Writer, declared: onnx.ValueInfoProto) -> Value:
    return Value(g, declared.name, helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type))


def _outline(data: bytes) -> list[Any]:
    """A model's nodes and constants, without their names."""
    model = parse_model(data)
    for tensor in (tensors := list(all_tensors(model))):
        tensor.ClearField("name")
    return [*tensors, *((node.op_type, list(node.attribute)) for node in all_nodes(model))]
