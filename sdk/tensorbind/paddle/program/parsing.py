"""Tells the two formats apart, and refuses what is neither."""

import re
from types import ModuleType

from google.protobuf.message import DecodeError

from tensorbind.paddle.errors import ConversionError
from tensorbind.paddle.program import pdmodel, pir
from tensorbind.paddle.program.model import MOST_DEPTH, Program, TooDeepError, walk

# A .pdmodel starts with a line feed and a length, and a byte of that length can be a brace.
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*["}]')


def parse(data: bytes, origin: str) -> Program:
    try:
        program = pir.read(data) if _JSON_START.match(data) else pdmodel.read(data)
        _check_kinds(program)
    except TooDeepError:
        raise ConversionError(
            f"{origin} nests its branches and loops over {MOST_DEPTH} deep, which is the limit. "
            "Run it on Paddle."
        ) from None
    except (DecodeError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ConversionError(
            f"{origin} is not a Paddle program, or is cut short: it has {len(data):,} bytes and starts with "
            f"{data[:24]!r}. Expected a .pdmodel or .json file first, and the .pdiparams file second."
        ) from None
    if not program.outputs:
        raise ConversionError(
            f"{origin} has no outputs, so it is not an inference program. Export it with paddle.jit.save."
        )
    return program


def format_of(program: Program) -> ModuleType:
    """The module that edits programs of this one's format."""
    return pir if program.suffix == ".json" else pdmodel


def _check_kinds(program: Program) -> None:
    """JSON can hold anything anywhere, and protobuf hands over a name that is not UTF-8 as bytes."""
    names = [*program.inputs, *program.outputs, *program.parameters, *program.variables]
    for operation in walk(program.operations):
        names += [
            operation.kind,
            *operation.attributes,
            *operation.inputs,
            *operation.reads,
            *operation.writes,
        ]
    sizes = [size for variable in program.variables.values() for size in variable.shape]
    if not all(type(name) is str for name in names) or not all(type(size) is int for size in sizes):
        raise TypeError
    if not {*program.inputs.values(), *program.outputs.values()} <= program.variables.keys():
        raise LookupError
