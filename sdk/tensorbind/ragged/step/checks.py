"""What padded and packed models both check: settings against the model, and sequences against limits."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tensorbind.config.ragged import Ragged
from tensorbind.dtypes import Array, DataType
from tensorbind.errors import ConfigError, DataTypeError, LoDError, ShapeError, about_sequence, suggestion
from tensorbind.graph.specs import TensorSpec
from tensorbind.tensor.convert import to_array

Specs: TypeAlias = Mapping[str, TensorSpec]

# The largest count up to which a float holds every integer.
_EXACT_UP_TO = {"float64": 2**53, "float32": 2**24, "float16": 2**11, "bfloat16": 2**8}


def check_names(ragged: Ragged, inputs: Specs, outputs: Specs) -> None:
    """Refuse a setting that names no tensor of the model, or one of a kind that cannot serve."""
    made = [(setting, name) for setting, name, _ in ragged.made()] + [("fill", n) for n in ragged.fill]
    uses = [(setting, name, "input", inputs) for setting, name in made]
    uses += [(s, name, "input", inputs) for s in ("inputs", "shared") for name in getattr(ragged, s)]
    uses += [
        (s, n, "output", outputs) for s in ("outputs", "output_lengths", "drop") for n in getattr(ragged, s)
    ]
    uses += [("output_lengths", name, "output", outputs) for name in ragged.output_lengths.values()]
    uses += [("per_sequence", name, "input or output", {**inputs, **outputs}) for name in ragged.per_sequence]
    for setting, name, side, specs in uses:
        if name not in specs:
            raise ConfigError(
                f"ragged.{setting} names {name!r}, which is not an {side} of the model. "
                f"{suggestion(name, specs)}"
            )
        spec = specs[name]
        if setting not in ("shared", "drop") and spec.kind != "tensor":
            raise ConfigError(f"ragged.{setting} names {name!r}, which is a {spec.kind}. Name a tensor.")
        if (setting, name) in made and not spec.is_bindable:
            raise ConfigError(
                f"ragged.{setting} makes numbers, but {name!r} takes strings. Name another input."
            )
    if set(outputs) <= set(ragged.drop):
        raise ConfigError("ragged.drop names every output of the model. Keep at least one.")


def element_type(spec: TensorSpec) -> DataType:
    return spec.dtype or DataType.FLOAT32


def constant(value: float, spec: TensorSpec, setting: str) -> Array:
    """`value` in the input's element type, which must hold it."""
    if spec.dtype is DataType.STRING:
        return np.array("", object)
    try:
        return to_array(value, spec.dtype, spec.name)
    except DataTypeError:
        raise ConfigError(
            f"ragged.{setting} puts {value} in {spec.name!r}, whose type, {spec.dtype}, cannot hold it. "
            "Give another value."
        ) from None


def largest_count(spec: TensorSpec, setting: str) -> int:
    """The largest length, position or offset that the input can hold."""
    dtype = element_type(spec)
    if dtype.kind == "int" and not dtype.is_extended:
        return int(np.iinfo(dtype.dtype).max)
    if str(dtype) in _EXACT_UP_TO:
        return _EXACT_UP_TO[str(dtype)]
    raise ConfigError(
        f"ragged.{setting} names {spec.name!r}, whose type, {dtype}, cannot count elements. "
        "Name an input that takes integers."
    )


def length_limit(ragged: Ragged, names: Sequence[str], inputs: Specs) -> int | None:
    """The longest sequence that the settings and the made inputs' types allow in these packed inputs."""
    by_name = ragged.max_length
    limits = [by_name.get(name) for name in names] if isinstance(by_name, dict) else [by_name]
    for setting, name, source in ragged.made():
        if source in names and setting != "mask":
            spare = 1 - ragged.first_position if setting == "positions" else 0
            limits.append(largest_count(inputs[name], setting) + spare)
    return min((limit for limit in limits if limit is not None), default=None)


def check_lengths(name: str, lengths: Array, limit: int | None) -> None:
    """Refuse sequences beyond `limit`, naming the first by its index."""
    if limit is not None and lengths.max() > limit:
        over = np.flatnonzero(lengths > limit)
        others = f" So are {len(over) - 1:,} later ones." if len(over) > 1 else ""
        raise about_sequence(
            ShapeError,
            over[0],
            f" of input {name!r} is too long: it has {lengths[over[0]]} elements, and the "
            f"model takes at most {limit}.{others} Truncate or split long sequences.",
        )


def check_counts(offsets: Mapping[str, Array]) -> int:
    """The number of sequences, on which all packed inputs must agree."""
    (first, expected), *others = offsets.items()
    for name, found in others:
        if len(found) != len(expected):
            raise LoDError(
                f"Input {first!r} has {len(expected) - 1} sequences, but {name!r} has {len(found) - 1}. "
                "Give every packed input the same number."
            )
    return len(expected) - 1


def check_same_lengths(names: Sequence[str], offsets: Mapping[str, Array]) -> None:
    """Refuse differing lengths in inputs that share an axis of the model."""
    first = names[0]
    for name in names[1:]:
        if not np.array_equal(offsets[name], offsets[first]):
            expected, found = np.diff(offsets[first]), np.diff(offsets[name])
            index = np.flatnonzero(expected != found)[0]
            raise about_sequence(
                LoDError,
                index,
                f" has {expected[index]} elements in input {first!r} and {found[index]} in "
                f"{name!r}, but the two share an axis of the model. Give them the same LoD. If they are "
                "independent, give each a mask, lengths or offsets of its own in Ragged.",
            )
