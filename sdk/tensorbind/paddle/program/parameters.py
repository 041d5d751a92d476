"""Reads a parameter file. It has no names, so its tensors are paired with the program's by position."""

import math
import struct
from collections.abc import Iterable, Iterator

import numpy as np
from google.protobuf.message import DecodeError

from tensorbind.dtypes import Array
from tensorbind.paddle.errors import ConversionError, MissingModelError
from tensorbind.paddle.program import schema
from tensorbind.paddle.program.model import Program
from tensorbind.paddle.program.source import Source

_CURE = "Use the .pdiparams file that was exported with this program."


def read_parameters(program: Program, source: Source) -> dict[str, Array]:
    """Read-only views of the source's bytes, by variable. Raises unless they fit the program."""
    where, names = source.parameters_origin, sorted(program.parameters)
    if source.parameters is None and names:
        raise MissingModelError(
            f"{where} does not exist, and {source.origin} needs {len(names)} parameters. {_CURE}"
        )
    try:
        found = list(_stored(source.parameters or b""))
    except (struct.error, DecodeError, KeyError, ValueError, OverflowError):
        raise ConversionError(
            f"{where} is not a Paddle parameter file, or is cut short. "
            f"A .pdparams checkpoint will not do. {_CURE}"
        ) from None
    mismatch = f"The parameters in {where} do not match the program {source.origin}"
    if len(found) != len(names):
        raise ConversionError(
            f"{mismatch}: it needs {len(names)} tensors, and there are {len(found)}. {_CURE}"
        )
    for name, stored in zip(names, found, strict=True):
        wanted = program.variables[program.parameters[name]]
        if -1 not in wanted.shape and _squeezed(wanted.shape) != _squeezed(stored.shape):
            problem = f"should have shape {wanted.shape}, and has {list(stored.shape)}"
        # Quantisation may change the type of the weights in only one of the two files.
        elif wanted.element != stored.dtype.name and {wanted.element, stored.dtype.name} != {
            "float32",
            "int8",
        }:
            problem = f"should be {wanted.element}, and is {stored.dtype.name}"
        else:
            continue
        raise ConversionError(f"{mismatch}: {name!r} {problem}. {_CURE}")
    return {program.parameters[name]: stored for name, stored in zip(names, found, strict=True)}


def parameter_file(arrays: Iterable[Array]) -> bytes:
    """The file that holds these tensors, which must be in the order of their names."""
    numbers = {name: number for number, (name, _) in schema.ELEMENTS.items()}
    pieces = []
    for array in arrays:
        text = schema.TensorMessage(element=numbers[array.dtype.name], sizes=array.shape).SerializeToString()
        pieces += [struct.pack("<IQII", 0, 0, 0, len(text)), text, array.tobytes()]
    return b"".join(pieces)


def _squeezed(shape: Iterable[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _stored(data: bytes) -> Iterator[Array]:
    """Each record is a version, levels of LoD, a version, a description and the elements."""
    position = 0
    while position < len(data):
        version, levels = struct.unpack_from("<IQ", data, position)
        position += 12
        if version != 0 or levels > 16:
            raise ValueError
        for _ in range(levels):
            position += 8 + struct.unpack_from("<Q", data, position)[0]
        length = struct.unpack_from("<II", data, position)[1]
        position += 8 + length
        tensor = schema.TensorMessage.FromString(data[position - length : position])
        if min(tensor.sizes, default=0) < 0 or not length:
            raise ValueError
        array = np.frombuffer(data, schema.ELEMENTS[tensor.element][0], math.prod(tensor.sizes), position)
        position += array.nbytes
        yield array.reshape(tensor.sizes)
