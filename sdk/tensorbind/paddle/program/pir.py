"""The .json format of Paddle 3, in which each value has a number and is written once."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from tensorbind.paddle.program import schema
from tensorbind.paddle.program.model import (
    COPY,
    IF,
    MOST_DEPTH,
    WHILE,
    Operation,
    Program,
    TooDeepError,
    Variable,
    free_inputs,
)

# A name that ends in "_" says that the first result is the first operand, changed in place. These differ.
_WRITTEN_OPERAND = {"assign_out_": 1} | dict.fromkeys(
    ("batch_norm_", "sync_batch_norm_", "rnn_", "quantize_linear_", "dequantize_linear_")
)


def read(data: bytes) -> Program:
    document = json.loads(data)
    reader = _Reader()
    operations = reader.block(_outer_block(document), [], 0)
    found = reader.inputs, reader.outputs, reader.parameters, reader.variables
    return Program(".json", *found, operations, json.dumps(document).encode())


class _Reader:
    def __init__(self) -> None:
        self.inputs: dict[str, str] = {}
        self.outputs: dict[str, str] = {}
        self.parameters: dict[str, str] = {}
        self.variables: dict[str, Variable] = {}
        # The variables behind each value: several for a list, and none for an operand that is left out.
        self._names: dict[int, list[str]] = {0: []}

    def block(self, block: Any, yielded: list[str], depth: int) -> list[Operation]:
        """The block's operations. Its last copies what it yields into the variables `yielded`."""
        if depth > MOST_DEPTH:
            raise TooDeepError
        return [operation for stored in block["ops"] for operation in self._read(stored, yielded, depth)]

    def _read(self, stored: Any, yielded: list[str], depth: int) -> Iterator[Operation]:
        dialect, _, kind = stored["#"].rpartition(".")
        if kind == "p":
            (variable,) = self._declare(stored["O"])
            # An LSTM's dropout state is listed as a parameter, and only some exports save it.
            if (name := stored["A"][3]).endswith("__non_persistable") and not stored["OA"][0]:
                self._names[stored["O"]["%"]] = []
            else:
                self.parameters[name] = variable
            return
        operands = [self._names[each["%"]] for each in stored["I"]]
        given = [name for names in operands for name in names]
        attributes = {entry["N"]: _value(entry["AT"]) for entry in stored["A"]}
        if dialect == "0" and kind in ("combine", "split", "slice"):
            parts = {"combine": [given], "split": [[name] for name in given]}.get(kind)
            for result, names in zip(stored["O"], parts or [[given[attributes["index"]]]], strict=True):
                self._names[result["%"]] = names
            return
        results = [self._declare(each) for each in stored["O"]]
        written = [name for names in results for name in names]
        if kind in ("data", "feed"):
            self.inputs[attributes["name"]] = written[0]
        elif kind == "fetch":
            self.outputs[attributes["name"]] = given[0]
        elif kind == "yield":
            yield _copy(given, yielded)
        elif kind == "if":
            blocks = [self.block(region["blocks"][0], written, depth + 1) for region in stored["regions"]]
            yield Operation(IF, {"condition": given}, {}, {}, blocks)
        elif kind == "while":
            body = stored["regions"][0]["blocks"][0]
            condition = f"{given[0]} of loop {body['#']}"
            self.variables[condition] = self.variables[given[0]]
            carried = [condition, *(name for each in body["args"] for name in self._declare(each, "#"))]
            yield _copy(given, carried)
            yield Operation(WHILE, {"condition": [condition]}, {}, {}, [self.block(body, carried, depth + 1)])
            yield _copy(carried[1:], written)
        else:
            yield Operation(kind, _numbered(operands), _numbered(results), attributes, stored=stored)
            position = _WRITTEN_OPERAND.get(kind, 0)
            if kind.endswith("_") and operands and results and position is not None:
                # Whoever reads the operand later sees the change too.
                target = self._names[stored["O"][0]["%"]] = operands[position]
                yield _copy(results[0], target)

    def _declare(self, value: Any, key: str = "%") -> list[str]:
        declared, number = value["TT"], value[key]
        if declared["#"] == "0.t_vec":
            types = {f"%{number}.{index}": each for index, each in enumerate(declared["D"])}
        else:
            types = {f"%{number}": declared} if "D" in declared else {}
        for name, each in types.items():
            element, shape, *rest = each["D"]
            is_array = each["#"] != "0.t_dtensor"
            levels = 0 if is_array else len(rest[1])
            self.variables[name] = Variable(schema.element_name(element["#"]), list(shape), levels, is_array)
        self._names[number] = list(types)
        return list(types)


def _copy(sources: list[str], targets: list[str]) -> Operation:
    if len(sources) != len(targets):
        raise ValueError
    return Operation(COPY, {"0": sources}, {"0": targets})


def _numbered(lists: list[list[str]]) -> dict[str, list[str]]:
    return {str(position): names for position, names in enumerate(lists)}


def _value(attribute: Any) -> Any:
    if "VD" in attribute:  # NaN or an infinity.
        return float(attribute["VD"])
    kind, value = attribute["#"], attribute.get("D")
    if kind == "0.a_array":
        return list(map(_value, value))
    return value[1] if kind == "1.a_scalar" else value


def _outer_block(document: Any) -> Any:
    return document["program"]["regions"][0]["blocks"][0]


def with_more_outputs(program: Program, variables: Sequence[str]) -> bytes:
    """The program with these variables of its outer block after its own outputs."""
    document = json.loads(program.data)
    block = _outer_block(document)
    block["ops"] += _Editor(program).fetches(block, variables)
    return json.dumps(document).encode()


def alone(program: Program, operations: Sequence[Operation], outputs: Sequence[str], *, sized: bool) -> bytes:
    """A program of only these operations. What else they read is an input, unless it is a parameter."""
    document = json.loads(program.data)
    block, editor = _outer_block(document), _Editor(program, sized=sized)
    read = {name for each in operations for name in each.reads}
    made = [each for each in block["ops"] if each["#"] == "p" and f"%{each['O']['%']}" in read]
    numbers = {f"%{each['O']['%']}": each["O"]["%"] for each in made}
    for name in free_inputs(program, operations):
        declared = program.variables[name]
        settings = {
            "name": ("0.a_str", name),
            "shape": ("1.a_intarray", editor.type_of(name)["D"][1]),
            "dtype": ("1.a_dtype", declared.element),
            "place": ("1.a_place", [0, 0, ""]),
        }
        made.append(editor.operator("1.data", [], [editor.type_of(name)], settings))
        numbers[name] = made[-1]["O"][0]["%"]
    for operation in operations:
        stored, operands = json.loads(json.dumps(operation.stored)), []
        for original, names in zip(stored["I"], operation.inputs.values(), strict=True):
            if original["%"] in editor.lists:
                vector = {"#": "0.t_vec", "D": list(map(editor.type_of, names))}
                made.append(editor.operator("0.combine", [numbers[name] for name in names], [vector]))
                operands.append(made[-1]["O"][0]["%"])
            else:
                operands.append(numbers[names[0]] if names else 0)
        stored["I"] = [{"%": number} for number in operands]
        for result, names in zip(stored["O"], operation.outputs.values(), strict=True):
            if result["TT"]["#"] == "0.t_dtensor":
                result["TT"], numbers[names[0]] = editor.type_of(names[0]), result["%"]
        made.append(stored)
    block["ops"] = made
    made += editor.fetches(block, outputs)
    return json.dumps(document).encode()


class _Editor:
    """Makes operators whose results have numbers that the program does not use."""

    def __init__(self, program: Program, *, sized: bool = True) -> None:
        self._program, self._sized = program, sized
        results = list(_results(_outer_block(json.loads(program.data))))
        self._numbers = itertools.count(max((each["%"] for each in results), default=0) + 1)
        self.lists = {each["%"] for each in results if each["TT"]["#"] == "0.t_vec"}

    def type_of(self, name: str) -> Any:
        declared = self._program.variables[name]
        element = next(in_json for known, in_json in schema.ELEMENTS.values() if known == declared.element)
        shape = declared.shape if self._sized else declared.unsized
        return {"#": "0.t_dtensor", "D": [{"#": element}, shape, "NCHW", [], 0]}

    def operator(self, kind: str, operands: list[int], types: list[Any], settings: Any = None) -> Any:
        return {
            "#": kind,
            "A": [
                {"AT": {"#": tag, "D": value}, "N": name} for name, (tag, value) in (settings or {}).items()
            ],
            "I": [{"%": number} for number in operands],
            "O": [{"%": next(self._numbers), "TT": each} for each in types],
            "OA": [],
        }

    def fetches(self, block: Any, variables: Sequence[str]) -> list[Any]:
        made, splits = [], {}
        types = {each["%"]: each["TT"] for each in _results(block)}
        for column, name in enumerate(variables, sum(each["#"] == "1.fetch" for each in block["ops"])):
            text, _, index = name[1:].partition(".")
            number = int(text)
            if index:
                if number not in splits:
                    made.append(self.operator("0.split", [number], types[number]["D"]))
                    splits[number] = made[-1]["O"]
                number = splits[number][int(index)]["%"]
            settings = {"name": ("0.a_str", f"fetch {column}"), "col": ("0.a_i32", column)}
            made.append(self.operator("1.fetch", [number], [self.type_of(name)], settings))
        return made


def _results(block: Any) -> Iterator[Any]:
    for stored in block["ops"]:
        yield from [stored["O"]] if stored["#"] == "p" else stored["O"]
        for region in stored.get("regions", ()):
            for inner in region["blocks"]:
                yield from _results(inner)
