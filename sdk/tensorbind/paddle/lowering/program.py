"""Lowers a whole program, and notes each operation whose form is not in the table."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper

from tensorbind.dtypes import Array
from tensorbind.graph.specs import offsets_name
from tensorbind.graph.walking import subgraphs
from tensorbind.paddle.errors import ConversionError
from tensorbind.paddle.forms import table
from tensorbind.paddle.forms.binding import Bound, bind
from tensorbind.paddle.forms.signatures import Signature, signature_of
from tensorbind.paddle.lowering import (  # noqa: F401  # Each adds to LOWERINGS.
    activations,
    arrays,
    creation,
    detection,
    elementwise,
    indexing,
    layers,
    pictures,
    pooling,
    recurrent,
    reductions,
    sequences,
    shapes,
)
from tensorbind.paddle.lowering.call import LOWERINGS, Call
from tensorbind.paddle.lowering.writer import OPSET, CannotLowerError, Value, Writer
from tensorbind.paddle.program.model import COPY, IF, WHILE, Operation, Program, Variable, walk

_IR_VERSION = 8
# What a lowering raises on a damaged operation.
_MISFITS = ArithmeticError, AssertionError, AttributeError, LookupError, StopIteration, TypeError, ValueError

Scope: TypeAlias = dict[str, Value]
# Writes an operation that has no lowering, and gives the variables that it sets.
Foreign: TypeAlias = Callable[[Writer, Operation, Scope], Scope]


@dataclass(frozen=True)
class Doubt:
    """An operation whose form has not been compared with Paddle."""

    operation: Operation
    form: str

    def __str__(self) -> str:
        return f"{self.operation.kind} {self.form}".strip()


class Lowered:
    """Raises ConversionError for a form that cannot be lowered."""

    def __init__(
        self, program: Program, parameters: Mapping[str, Array], origin: str, foreign: Foreign
    ) -> None:
        self.program, self._origin, self._foreign = program, origin, foreign
        self.doubts: list[Doubt] = []
        self.writer = g = Writer()
        self._variables = _with_array_types(program)
        self._reads = _reads(program.operations) + Counter(program.outputs.values())
        self._readers: defaultdict[str, set[str]] = defaultdict(set)
        for each in [*walk(program.operations), Operation("fetch", {"X": [*program.outputs.values()]}, {})]:
            for name in each.reads:
                self._readers[name].add(each.kind)
        self.scope: Scope = {}
        for name, variable in program.inputs.items():
            g.lod_levels[name] = self._variables[variable].lod_levels
            self.scope[variable] = Value(g, name, self._dtype(variable), lod=name)
        for name, variable in program.parameters.items():
            g.label = name
            self.scope[variable] = g.constant(parameters[variable])
        self._block(program.operations, self.scope)

    def model(self, probes: Iterable[str] = ()) -> onnx.ModelProto:
        """With the sizes that the program declares on its inputs. The variables `probes` are outputs too."""
        g, program = self.writer, self.program
        outputs = {name: self._read(variable, self.scope) for name, variable in program.outputs.items()}
        outputs |= {probe_name(variable): self._read(variable, self.scope) for variable in probes}
        for name, value in list(outputs.items()):
            lod = g.levels(value.lod) if g.is_known(value.lod) else ()
            outputs |= {offsets_name(name, level): offsets for level, offsets in enumerate(lod)}
        ends = [
            helper.make_node("Identity", [v.name], [name]) for name, v in outputs.items() if v.name != name
        ]
        nodes, used = _needed([*g.nodes, *ends], set(outputs))
        inputs = [
            Value(g, name, self._dtype(variable)).describe(
                [s if s > 0 else None for s in self._variables[variable].shape]
            )
            for name, variable in program.inputs.items()
        ]
        inputs += [offsets.describe([None]) for levels in g.offsets.values() for offsets in levels]
        results = [replace(value, name=name).describe() for name, value in outputs.items()]
        graph = helper.make_graph(nodes, "paddle", inputs, results, g.initializers(used))
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="tensorbind"
        )

    def _dtype(self, variable: str) -> np.dtype[Any]:
        try:
            return np.dtype(self._variables[variable].element)
        except TypeError:
            raise ConversionError(
                f"{self._origin} has a value of an unknown type, {variable!r}. Run it on Paddle."
            ) from None

    def _read(self, variable: str, scope: Scope) -> Value:
        declared = self._variables.get(variable)
        if declared is not None and variable in scope:
            value = scope[variable]
            return replace(value, declared=declared.shape if value.constant is None else value.constant.shape)
        if declared is not None and declared.is_array:
            return arrays.empty_array(self.writer, declared.element)
        makers = [each.kind for each in walk(self.program.operations) if variable in each.writes]
        cause = (
            f"a side output of its operator {makers[0]}, which is not lowered" if makers else "never computed"
        )
        raise ConversionError(
            f"{self._origin} cannot run here: it reads {variable!r}, {cause}. "
            "Export the model without that, or run it on Paddle."
        )

    def _block(self, operations: Sequence[Operation], scope: Scope) -> None:
        for operation in operations:
            self.writer.label = operation.kind
            try:
                if operation.kind == COPY:
                    values = [self._read(name, scope) for name in operation.reads]
                    scope.update(zip(operation.writes, values, strict=True))
                elif operation.kind in (IF, WHILE):
                    self._control(operation, scope)
                elif signature := signature_of(operation.kind, self.program.suffix):
                    self._operation(operation, signature, scope)
                else:
                    self.doubts.append(Doubt(operation, ""))
                    given = {name: self._read(name, scope) for name in operation.reads}
                    scope.update(self._foreign(self.writer, operation, given))
            except CannotLowerError as error:
                form, *details = error.args
                raise ConversionError(
                    f"{self._origin} cannot run here: tensorbind cannot convert its operator "
                    f"{operation.kind} {form}. Export the model without that, or run it on Paddle."
                    + "".join(f" {each}" for each in details)
                ) from None
            except _MISFITS as error:
                raise ConversionError(
                    f"{self._origin} cannot run here: its operator {operation.kind} has inputs or "
                    f"attributes that do not fit it ({type(error).__name__}: {error!s:.200}). "
                    "Export it again, or run it on Paddle."
                ) from None

    def _control(self, operation: Operation, scope: Scope) -> None:
        g, inside = self.writer, _reads(each for block in operation.blocks for each in block)
        written = dict.fromkeys(name for each in walk([operation]) for name in each.writes)
        live = [n for n in written if n in self._variables and (self._reads[n] > inside[n] or n in scope)]
        if not live:
            return

        def state(inner: Scope) -> list[Value]:
            """A variable that is not set on this path is not read on it either."""
            values = []
            for name in live:
                declared = self._variables[name]
                if declared.is_array:
                    values.append(self._read(name, inner))
                else:
                    unset = np.zeros([0] * len(declared.shape))
                    values.append(g.value(inner.get(name, unset), declared.element).cast(declared.element))
            return values

        def side(block: list[Operation], inner: Scope) -> Scope:
            self._block(block, inner)
            return inner

        def turn(*values: Value) -> list[Value]:
            inner = side(operation.blocks[0], scope | dict(zip(live, values, strict=True)))
            return [inner[operation.reads[0]], *state(inner)]

        condition = self._read(operation.reads[0], scope)
        if operation.kind == WHILE:
            results = g.loop(condition, state(scope), turn)
        else:
            first, second = operation.blocks
            results = g.branch(
                condition, lambda: state(side(first, dict(scope))), lambda: state(side(second, dict(scope)))
            )
        scope.update(zip(live, results, strict=True))

    def _operation(self, operation: Operation, signature: Signature, scope: Scope) -> None:
        bound = bind(operation, signature, self.program.suffix)
        arguments = self._arguments(bound, signature, scope)
        for form in [*bound.unknown, *self._unverified(signature, arguments)]:
            self.doubts.append(Doubt(operation, f"with {form}"))
        if (
            signature.key == "array_write_" and arguments["array"] is None
        ):  # A .pdmodel names it as the output.
            arguments["array"] = self._read(bound.outputs[0][0], scope)
        declared = [[self._variables.get(name) for name in names] for names in bound.outputs]
        readers = {kind for name in operation.writes for kind in self._readers[name]}
        made = LOWERINGS[signature.key](self.writer, Call(signature.key, arguments, declared, readers))
        shared = (
            scope[next(iter(bound.tensors.values()))[0]].lod
            if signature.shares_lod and not _reads_array(arguments)
            else None
        )
        for names, values in zip(bound.outputs, made if isinstance(made, tuple) else [made], strict=True):
            if names and values is not None:
                for name, value in zip(names, values if isinstance(values, list) else [values], strict=True):
                    scope[name] = value if shared is None else value.with_lod(shared)

    def _arguments(self, bound: Bound, signature: Signature, scope: Scope) -> dict[str, Any]:
        arguments = dict(bound.constants)
        for name, variables in bound.tensors.items():
            argument = signature.arguments[name]
            if argument.is_inert:
                continue
            values = [self._read(variable, scope) for variable in variables]
            known = [value.constant for value in values if value.constant is not None]
            if not argument.is_input and len(known) == len(values):
                numbers = [number for each in known for number in each.ravel().tolist()]
                arguments[name] = numbers if argument.is_list else numbers[0]
            else:
                arguments[name] = values if argument.is_list else values[0]
        return arguments

    def _unverified(self, signature: Signature, arguments: Mapping[str, Any]) -> list[str]:
        found, suffix = [], self.program.suffix
        for name, argument in signature.arguments.items():
            if argument.is_inert or not argument.exists_in(suffix):
                continue
            given = arguments[name]
            tensors = [
                each for each in (given if isinstance(given, list) else [given]) if isinstance(each, Value)
            ]
            value = tuple(table.Tensor(each.dtype.name) for each in tensors) or given
            spelled = name if suffix == ".json" else argument.former
            known = table.verified(signature.key, suffix).get(name, ())
            if (
                tensors
                and not argument.is_input
                and not any(isinstance(each, table.Tensor) for each in known)
            ):
                raise CannotLowerError(f"with {spelled} computed at run time")
            traits = table.unverified_traits(signature.key, suffix, name, value)
            found += [f"{spelled}={table.describe(trait)}" for trait in traits]
        return found


def probe_name(variable: str) -> str:
    return f"probe of {variable}"


def _reads_array(arguments: Mapping[str, Any]) -> bool:
    return any(isinstance(each, Value) and each.is_array for each in arguments.values())


def _reads(operations: Iterable[Operation]) -> Counter[str]:
    return Counter(name for each in walk(operations) for name in each.reads)


def _with_array_types(program: Program) -> dict[str, Variable]:
    """The variables. An array's declared type can be wrong, so it takes that of what is written into it."""
    variables, same = dict(program.variables), []
    elements: dict[str, str] = {}
    for each in walk(program.operations):
        if each.kind in ("write_to_array", "array_write_") and len(each.reads) >= 2 and each.writes:
            written = variables.get((each.inputs.get("X") or each.reads[1:])[0])
            elements |= {each.writes[0]: written.element} if written else {}
        elif each.kind in (COPY, "assign", "select_input"):
            same += list(zip(each.reads, each.writes * len(each.reads), strict=False))
    same = [pair for pair in same if all(name in variables and variables[name].is_array for name in pair)]
    for _ in same:
        elements |= {
            b: elements[a]
            for pair in same
            for a, b in (pair, pair[::-1])
            if a in elements and b not in elements
        }
    return variables | {n: replace(variables[n], element=e) for n, e in elements.items() if n in variables}


def _needed(nodes: list[onnx.NodeProto], used: set[str]) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that the names depend on, and every name that those read."""
    kept = []
    for node in reversed(nodes):
        if not used.isdisjoint(node.output):
            kept.append(node)
            used.update(node.input, *(each.input for graph in subgraphs([node]) for each in graph.node))
    return kept[::-1], used
