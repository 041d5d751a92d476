"""The scores behind a classifier's ZipMap, whose maps the protocol cannot carry."""

from typing import NamedTuple

import onnx

from tensorbind.graph.operators import ML
from tensorbind.graph.walking import attributes_of, operator_name


class ClassTable(NamedTuple):
    source: str
    """The value with a column for each class."""
    labels: tuple[str, ...]
    is_output: bool
    """Whether the model gives that value under its own name too."""


def find_class_tables(model: onnx.ModelProto) -> dict[str, ClassTable]:
    """By the name of each output that a ZipMap makes."""
    producers = {name: node for node in model.graph.node for name in node.output}
    outputs, tables = [value.name for value in model.graph.output], {}
    for name in outputs:
        node = producers.get(name)
        while node is not None and operator_name(node) == "Identity":
            node = producers.get(node.input[0])
        if node is not None and operator_name(node) == f"{ML}.ZipMap":
            given = attributes_of(node)
            labels = [label.decode(errors="replace") for label in given.get("classlabels_strings", ())]
            labels += map(str, given.get("classlabels_int64s", ()))
            tables[name] = ClassTable(node.input[0], tuple(labels), node.input[0] in outputs)
    return tables
