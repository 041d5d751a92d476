"""Compare the outputs of two devices, Configs, models or saved files."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tensorbind.config import Config
from tensorbind.dtypes import Array, DataType
from tensorbind.errors import ArgumentError
from tensorbind.graph.comparison import Difference, difference
from tensorbind.predictor import Predictor, create_predictor
from tensorbind.tools.files import flatten, is_array_file, read_arrays
from tensorbind.tools.files.non_finite import restored
from tensorbind.tools.files.reading import TABLE_SUFFIXES
from tensorbind.tools.files.tables import Table
from tensorbind.tools.inputs import Inputs, InputsLike, Sample, sample_for
from tensorbind.tools.run import check_names, saved_outputs
from tensorbind.tools.sources import Source, config_of

RTOL = 1e-4
ATOL = 1e-5

_MODEL_SETTING = re.compile(rb"""\bmodel["']?\s*:\s*["']""")
# What `saved_outputs` adds to the name of a sequence, a map or an output with a LoD.
_PART = re.compile(r"\.(\d+(\.keys|\.values)?|keys|values|lod\d+)$")


@dataclass(frozen=True)
class Comparison:
    """`match` is whether every output is on both sides and within the tolerances."""

    match: bool
    reference: str
    other: str
    rtol: float
    atol: float
    generated: tuple[str, ...]
    outputs: list[Difference]


def compare_outputs(
    reference: Source,
    other: Source | None = None,
    inputs: InputsLike = None,
    *,
    devices: Sequence[str] = (),
    rtol: float = RTOL,
    atol: float = ATOL,
    only: Sequence[str] = (),
) -> Comparison:
    """Run each side that is a model on the same inputs. A value may be off by `atol + rtol * |reference|`.

    One device is for both sides, and two are for one side each. Inputs that are not given are generated,
    unless a side is a saved file.
    """
    for name, value in (("rtol", rtol), ("atol", atol)):
        if not 0 <= value < math.inf:
            raise ArgumentError(f"{name} must be a finite number from 0 up, but it is {value}.")
    if len(devices) > 2 or (other is None and len(devices) != 2):
        raise ArgumentError(
            "There must be two things to compare: two files, or one model with --device cpu --device cuda."
        )
    sources = (reference, reference if other is None else other)
    sides = [
        _open(source, device)
        for source, device in zip(sources, [*devices, *devices, None, None], strict=False)
    ]
    all_models = all(isinstance(side, Config) for side in sides)
    if other is None and not all_models:
        raise ArgumentError(
            f"{reference} is not a model, so it has no device. Name a second file to compare."
        )
    if not any(isinstance(side, Config) for side in sides) and (devices or (inputs and inputs != Inputs())):
        raise ArgumentError(
            f"{reference} and {other} are both saved outputs, so no device or input would be used. "
            "Leave those out, or name a model."
        )

    sample: Sample | None = None
    results, labels = [], []
    for source, side in zip(sources, sides, strict=True):
        label = _label(source)
        if isinstance(side, Config):
            with create_predictor(side) as predictor:
                sample = (
                    _adapted(sample, predictor)
                    if sample
                    else sample_for(predictor, inputs, generate=all_models)
                )
                results.append(saved_outputs(predictor, sample))
                label += f" on {predictor.place()}"
        else:
            results.append(side)
        labels.append(label)

    outputs = [
        difference(
            name, _shaped(expected, sources[0], actual), _shaped(actual, sources[1], expected), rtol, atol
        )
        for name, expected, actual in _paired(*results, only=only)
    ]
    if not outputs:
        raise ArgumentError(f"Neither {labels[0]} nor {labels[1]} has any output to compare.")
    generated = sample.generated if sample else ()
    return Comparison(all(one.match for one in outputs), labels[0], labels[1], rtol, atol, generated, outputs)


def _adapted(sample: Sample, predictor: Predictor) -> Sample:
    """The reference's inputs for a model that renamed its only input, or takes floats of another width."""
    specs = {spec.name: spec for spec in predictor.input_specs()}
    required = [name for name, spec in specs.items() if not spec.optional]
    values, lods = dict(sample.values), sample.lods
    if len(values) == len(required) == 1:
        values = dict(zip(required, values.values(), strict=True))
        lods = dict(zip(required, lods.values(), strict=False))
    for name, value in values.items():
        wanted = specs[name].dtype if name in specs and isinstance(value, np.ndarray) else None
        if wanted is not None and wanted.kind == DataType.of(value.dtype).kind == "float":
            with np.errstate(over="ignore"):
                values[name] = value.astype(wanted.dtype, copy=False)
    return Sample(values, lods, sample.generated)


def _label(source: Source) -> str:
    if isinstance(source, Config):
        return "a model in bytes" if isinstance(source.model, bytes) else str(source.model)
    return str(source)


def _open(source: Source, device: str | None) -> Config | dict[str, Array]:
    if isinstance(source, Config) or not is_array_file(Path(source)) or _is_json_config(Path(source)):
        return config_of(source, device=device)
    return flatten({name or "": _as_array(value, source) for name, value in read_arrays(source).items()})


def _is_json_config(path: Path) -> bool:
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    # A Config may have comments, so it need not parse as arrays do. Without NULs, UTF-16 reads as ASCII.
    with path.open("rb") as file:
        return _MODEL_SETTING.search(file.read(1 << 20).replace(b"\0", b"")) is not None


def _as_array(value: Any, source: Source) -> Array:
    if isinstance(value, bytes):
        raise ArgumentError(f"{source} holds raw bytes of no stated type. Save the outputs as .npy or .npz.")
    try:
        array = np.asarray(value.numbers() if isinstance(value, Table) else restored(value))
    except ArgumentError:
        raise
    except ValueError:
        array = np.empty(0, object)
    if array.dtype.kind not in "biufcUS":
        raise ArgumentError(f"{source} holds something that is no rectangular array of numbers or text.")
    return array


def _shaped(array: Array | None, source: Source, other: Array | None) -> Array | None:
    """`array` with the axes that its file lost: a table has two, and JSON stops at an empty one."""
    if array is None or other is None or isinstance(source, Config) or array.size != other.size:
        return array
    suffix = Path(source).suffix.lower()
    is_vector = suffix in TABLE_SUFFIXES and other.ndim < 2 and 1 in array.shape
    is_empty = suffix == ".json" and not array.size and other.shape[: array.ndim] == array.shape
    return array.reshape(other.shape) if is_vector or is_empty else array


def _paired(
    expected: Mapping[str, Array], actual: Mapping[str, Array], *, only: Sequence[str]
) -> list[tuple[str, Array | None, Array | None]]:
    names = [name for name in {**expected, **actual} if name]
    check_names(only, list(dict.fromkeys([*names, *(_PART.sub("", name) for name in names)])))
    if only:
        # A file of one unnamed array cannot hold an output's other parts.
        whole = "" not in expected and "" not in actual
        parts = {name for name in names if whole and _PART.sub("", name) in only}
        expected, actual = (
            {name: array for name, array in side.items() if name in only or name in parts or not name}
            for side in (expected, actual)
        )
    if len(expected) == len(actual) == 1:
        [(name, before)], [(other_name, after)] = expected.items(), actual.items()
        return [(name or other_name or "output", before, after)]
    if "" in expected or "" in actual:
        raise ArgumentError(
            "One side is a single array with no name. Say which output it is with --only NAME."
        )
    return [(name, expected.get(name), actual.get(name)) for name in {**expected, **actual}]
