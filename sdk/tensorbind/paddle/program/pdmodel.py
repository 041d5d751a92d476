"""The .pdmodel format of Paddle 1 and 2: a protobuf message."""

from collections.abc import Iterable, Sequence
from typing import Any

from tensorbind.paddle.program import schema
from tensorbind.paddle.program.model import (
    IF,
    MOST_DEPTH,
    WHILE,
    Operation,
    Program,
    TooDeepError,
    Variable,
    free_inputs,
)

_HOLDERS = {"feed": schema.FEEDS, "fetch": schema.FETCHES}


def read(data: bytes) -> Program:
    message = schema.ProgramMessage.FromString(data)
    variables, parameters = {}, {}
    for variable in (variable for block in message.blocks for variable in block.variables):
        if variable.type.kind in (schema.DENSE_TENSOR, schema.TENSOR_ARRAY):
            is_array = variable.type.kind == schema.TENSOR_ARRAY
            dense = variable.type.array if is_array else variable.type.dense
            element = schema.element_name(dense.tensor.element)
            variables[variable.name] = Variable(element, list(dense.tensor.sizes), dense.lod_levels, is_array)
            if variable.persistable and not is_array:
                parameters[variable.name] = variable.name
    operations = _block(dict(enumerate(message.blocks)), 0, 0)
    inputs = {each.attributes["col"]: each.writes[0] for each in operations if each.kind == "feed"}
    outputs = {each.attributes["col"]: each.reads[0] for each in operations if each.kind == "fetch"}
    return Program(
        ".pdmodel",
        {name: name for _, name in sorted(inputs.items())},
        {name: name for _, name in sorted(outputs.items())},
        parameters,
        variables,
        [each for each in operations if each.kind not in _HOLDERS],
        data,
    )


def _block(unread: dict[int, Any], index: int, depth: int) -> list[Operation]:
    if depth > MOST_DEPTH:
        raise TooDeepError
    operations = []
    for operator in unread.pop(index).operators:
        inputs, outputs = _slots(operator.inputs), _slots(operator.outputs)
        attributes = {}
        for attribute in operator.attributes:
            field = schema.ATTRIBUTE_FIELDS[attribute.kind]
            if field.startswith("variable"):  # Since Paddle 2.4 a tensor can stand for an attribute.
                inputs[attribute.name] = list(attribute.variables) or [attribute.variable]
            elif attribute.name != "op_callstack":
                attributes[attribute.name] = _value(getattr(attribute, field))
        if operator.type == "while":
            body = _block(unread, attributes["sub_block"], depth + 1)
            operations.append(Operation(WHILE, {"condition": inputs["Condition"]}, {}, {}, [body]))
        elif operator.type == "conditional_block" and attributes.get("is_scalar_condition"):
            body = _block(unread, attributes["sub_block"], depth + 1)
            operations.append(Operation(IF, {"condition": inputs["Cond"]}, {}, {}, [body, []]))
        else:
            operations.append(Operation(operator.type, inputs, outputs, attributes, stored=operator))
    return operations


def _slots(slots: Any) -> dict[str, list[str]]:
    return {slot.name: list(slot.values) for slot in slots if slot.values}


def _value(stored: Any) -> Any:
    if isinstance(stored, bytes):
        return stored.decode(errors="replace")
    if isinstance(stored, int | float):
        return stored
    if hasattr(stored, "kind"):
        return {1: stored.flag, 2: stored.long, 3: stored.double}.get(stored.kind, "complex")
    return list(map(_value, stored))


def with_more_outputs(program: Program, variables: Sequence[str]) -> bytes:
    """The program with these variables of its outer block after its own outputs."""
    message = schema.ProgramMessage.FromString(program.data)
    _add_ends(message.blocks[0], "fetch", variables)
    return bytes(message.SerializeToString())


def alone(program: Program, operations: Sequence[Operation], outputs: Sequence[str], *, sized: bool) -> bytes:
    """A program of only these operations. What else they read is an input, unless it is a parameter."""
    message = schema.ProgramMessage.FromString(program.data)
    used = {name for each in operations for name in (*each.reads, *each.writes)} | set(_HOLDERS)
    declared = {each.name: each for block in message.blocks for each in block.variables if each.name in used}
    del message.blocks[1:]
    block = message.blocks[0]
    del block.variables[:], block.operators[:]
    block.variables.extend(declared.values())
    for variable in block.variables:
        if not sized and not variable.persistable and variable.name in program.variables:
            variable.type.dense.tensor.sizes[:] = program.variables[variable.name].unsized
    _add_ends(block, "feed", free_inputs(program, operations))
    block.operators.extend(each.stored for each in operations)
    _add_ends(block, "fetch", outputs)
    return bytes(message.SerializeToString())


def _add_ends(block: Any, kind: str, variables: Iterable[str]) -> None:
    if all(each.name != kind for each in block.variables):
        block.variables.add(name=kind, persistable=True).type.kind = _HOLDERS[kind]
    for column, name in enumerate(variables, sum(each.type == kind for each in block.operators)):
        operator = block.operators.add(type=kind)
        operator.inputs.add(name="X", values=[kind if kind == "feed" else name])
        operator.outputs.add(name="Out", values=[name if kind == "feed" else kind])
        operator.attributes.add(name="col", kind=0, integer=column)
