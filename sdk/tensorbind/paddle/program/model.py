"""What a program holds. Both formats are read into the same variables, operations and blocks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

MOST_DEPTH = 16

# Operations that the readers write for control flow, whatever the format calls it.
COPY, IF, WHILE = "copy", "if", "while"


@dataclass(frozen=True)
class Variable:
    """As declared, with -1 for a free size. Paddle enforces neither the sizes nor the levels of LoD."""

    element: str
    shape: list[int]
    lod_levels: int = 0
    is_array: bool = False

    @property
    def unsized(self) -> list[int]:
        """The shape with its sizes forgotten, unless the value may be a shape, whose length matters."""
        may_hold_sizes = "float" not in self.element and len(self.shape) <= 1
        return self.shape if may_hold_sizes else [-1] * len(self.shape)


@dataclass(frozen=True)
class Operation:
    """One use of an operator. A .json program numbers its slots, where a .pdmodel names them.

    A variable may be written many times, and an inner block may write those of the blocks around it.
    """

    kind: str
    inputs: dict[str, list[str]]
    outputs: dict[str, list[str]]
    attributes: dict[str, Any] = field(default_factory=dict)
    blocks: list[list["Operation"]] = field(default_factory=list)
    stored: Any = field(default=None, compare=False, repr=False)
    """The operation as the file has it."""

    @property
    def reads(self) -> list[str]:
        return [name for names in self.inputs.values() for name in names]

    @property
    def writes(self) -> list[str]:
        return [name for names in self.outputs.values() for name in names]


@dataclass(frozen=True)
class Program:
    suffix: str
    inputs: dict[str, str]
    """The variable of each input, by the name that users know. So too `outputs` and `parameters`."""
    outputs: dict[str, str]
    parameters: dict[str, str]
    variables: dict[str, Variable]
    operations: list[Operation]
    data: bytes


def walk(operations: Iterable[Operation]) -> Iterator[Operation]:
    """The operations, and those in their blocks at any depth."""
    for operation in operations:
        yield operation
        for block in operation.blocks:
            yield from walk(block)


def free_inputs(program: Program, operations: Iterable[Operation]) -> list[str]:
    """The variables that the operations read before any of them writes it, other than parameters."""
    known, found = set(program.parameters.values()), []
    for operation in operations:
        found += [name for name in dict.fromkeys(operation.reads) if name not in known]
        known.update(operation.reads, operation.writes)
    return found


class TooDeepError(Exception):
    """Blocks nest beyond MOST_DEPTH."""
