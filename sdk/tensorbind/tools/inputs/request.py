"""What the user said about the inputs, matched to a model."""

import os.path
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

from tensorbind.errors import ArgumentError, NotReadyError, UnknownNameError, suggestion
from tensorbind.graph.specs import TensorSpec
from tensorbind.predictor import Predictor
from tensorbind.tools.files.reading import Loaded, parse_json, read_arrays
from tensorbind.tools.inputs.fitting import fit, pack_sequences
from tensorbind.tools.inputs.generating import complete
from tensorbind.tools.inputs.sample import Sample

_LITERAL = re.compile(r"""\s*([\[{"]|(-?[\d.]+(e[+-]?\d+)?|true|false)\s*$)""", re.IGNORECASE)
_SIZES = re.compile(r"(\d{1,18}([x*,\N{MULTIPLICATION SIGN}]\d{1,18})*,?)?", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Inputs:
    """Where a tool gets its inputs. In `shapes` and `lods`, "" stands for a model's only input."""

    values: Mapping[str, Any] = field(default_factory=dict)
    """Arrays, by input name."""
    files: Sequence[str] = ()
    """Each is `NAME=FILE`, `NAME=JSON` or a `FILE` that names its arrays or fills the only input."""
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """A shape for an input's name, or one size for a dimension's name."""
    lods: Mapping[str, list[list[int]]] = field(default_factory=dict)
    """Sequence offsets, by input name."""
    seed: int = 0
    """The seed of generated values."""

    @classmethod
    def parse(
        cls, files: Sequence[str] | None, shapes: Sequence[str] | None, lods: Sequence[str] | None
    ) -> Self:
        """From options as typed, such as `["x=a.npy"]`, `["x=1x3x224x224"]` and `["ids=0,5,12"]`."""
        sizes: dict[str, list[int]] = {}
        for text in shapes or ():
            name, numbers = _named_sizes(text, "--shape x=1x3x224x224")
            if sizes.setdefault(name, numbers) != numbers:
                raise ArgumentError(f"{text!r} gives a second shape for one input. Keep one of them.")
        levels: dict[str, list[list[int]]] = {}
        for text in lods or ():
            name, numbers = _named_sizes(text, "--lod ids=0,5,12")
            levels.setdefault(name, []).append(numbers)
        return cls(files=tuple(files or ()), shapes=sizes, lods=levels)


InputsLike: TypeAlias = Inputs | Mapping[str, Any] | None


def sample_for(predictor: Predictor, inputs: InputsLike, *, generate: bool) -> Sample:
    """Read and check `inputs`. With `generate`, missing ones are made up, which takes trial runs."""
    if not isinstance(inputs, Inputs):
        inputs = Inputs(inputs or {})
    specs = {spec.name: spec for spec in predictor.input_specs()}
    dimensions = [dim for spec in specs.values() for dim in spec.shape or () if isinstance(dim, str)]
    shapes: dict[str, list[int]] = {}
    sizes: dict[str, int] = {}
    for name, shape in inputs.shapes.items():
        if name in dimensions and name not in specs:
            if len(shape) != 1:
                raise ArgumentError(f"{name!r} is a dimension, so it takes one size, not {list(shape)}.")
            sizes[name] = shape[0]
        else:
            shapes[_input_name(name, specs)] = list(shape)
    lods = {_input_name(name, specs): lod for name, lod in inputs.lods.items()}

    values: dict[str, Any] = {}
    found = [(_input_name(name, specs), value) for name, value in inputs.values.items()]
    for name, value in found + [pair for text in inputs.files for pair in _read(text, specs)]:
        if name in values:
            raise ArgumentError(f"Input {name!r} is given twice. Keep one of them.")
        if name not in lods and (packed := pack_sequences(value, specs[name])):
            value, lods[name] = packed
        values[name] = fit(value, specs[name], shapes.get(name))

    missing = [
        spec
        for name, spec in specs.items()
        if name not in values and (not spec.optional or name in shapes or name in lods)
    ]
    if missing and not generate:
        listed = ", ".join(f"{spec.name!r} ({spec.dtype or spec.kind} {spec.shape_text})" for spec in missing)
        raise NotReadyError(f"No data for {listed}. Give it with --input {missing[0].name}=FILE.")
    given = Sample(values, lods)
    return complete(predictor, given, missing, shapes, sizes, inputs.seed) if missing else given


def _named_sizes(text: str, example: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition("=")
    sizes = re.sub(r"\s*([^\d\s])\s*", r"\1", sizes.strip().strip("[]()").strip())
    if not _SIZES.fullmatch(sizes):
        raise ArgumentError(f"Cannot read {text!r}. Write whole numbers from 0 up, as in {example}.")
    return name.strip(), [int(size) for size in re.findall(r"\d+", sizes)]


def _input_name(name: str, specs: Mapping[str, TensorSpec]) -> str:
    if name in specs:
        return name
    if name:
        raise UnknownNameError(f"The model has no input {name!r}. {suggestion(name, specs)}")
    required = [spec.name for spec in specs.values() if not spec.optional] or list(specs)
    if len(required) != 1:
        raise ArgumentError(
            f"The model has {len(required)} inputs, so write NAME= before each value. {suggestion('', specs)}"
        )
    return required[0]


def _read(text: str, specs: Mapping[str, TensorSpec]) -> list[tuple[str, Any]]:
    # Names and paths may both hold "=", so the model's names decide where to split.
    name = max((name for name in specs if text.startswith(f"{name}=")), key=len, default="")
    if not name and "=" in text and not os.path.lexists(text) and not _LITERAL.match(text):
        name = _input_name(text.partition("=")[0], specs)
    source = text.removeprefix(f"{name}=") if name else text
    if not source:
        raise ArgumentError(f"{text!r} names no file. Write --input {name or 'NAME'}=FILE.")
    loaded: Loaded
    if _LITERAL.match(source) and not os.path.lexists(source):
        value = parse_json(source, f"The value {source[:40]!r}")
        loaded = dict(value) if isinstance(value, dict) else {None: value}
    else:
        # The shell leaves a "~" alone after "NAME=".
        loaded = read_arrays(os.path.expanduser(source))  # noqa: PTH111

    if name in loaded:
        return [(name, loaded[name])]
    if name and specs[name].kind == "map":
        return [(name, loaded)]
    if len(loaded) == 1 and next(iter(loaded)) not in specs:
        return [(_input_name(name, specs), value) for value in loaded.values()]
    if name:
        raise UnknownNameError(f"{source} has no array {name!r}. {suggestion(name, map(str, loaded))}")
    for key in loaded:
        if key not in specs:
            raise UnknownNameError(
                f"{source} holds {key!r}, which is no input. {suggestion(key, specs)} "
                f"To take one array from the file, write --input NAME={source}."
            )
    return [(str(key), value) for key, value in loaded.items()]
