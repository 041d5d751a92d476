"""What the user said about the inputs, matched to a model."""

import os.path
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np

from tensorbind.config import InputFormat
from tensorbind.errors import ArgumentError, UnknownNameError, suggestion
from tensorbind.graph.specs import TensorSpec
from tensorbind.predictor import Predictor
from tensorbind.tools.files.media import Sound
from tensorbind.tools.files.reading import Loaded, is_input_file, parse_json, read_arrays
from tensorbind.tools.inputs.fitting import fit_steps, pack_sequences
from tensorbind.tools.inputs.sample import Sample, naming_errors

_LITERAL = re.compile(r"""\s*([\[{"]|(-?[\d.]+(e[+-]?\d+)?|true|false)\s*$)""", re.IGNORECASE)
_RATE = re.compile(r"sr|sampl(e|ing)_?rate", re.IGNORECASE)
_AS_IT_IS = InputFormat()
_SIZES = re.compile(r"(\d{1,18}([x*,\N{MULTIPLICATION SIGN}]\d{1,18})*,?)?", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Inputs:
    """Where a tool gets its inputs. In `shapes` and `lods`, "" stands for a model's only input."""

    values: Mapping[str, Any] = field(default_factory=dict)
    """Arrays, by input name."""
    files: Sequence[str] = ()
    """Each is `NAME=FILE`, `NAME=JSON` or a `FILE` that names its arrays or fills the only input.

    A folder in place of a file gives a sample for each of its files.
    """
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """A shape for an input's name, or one size for a dimension's name."""
    lods: Mapping[str, list[list[int]]] = field(default_factory=dict)
    """Sequence offsets, by input name."""
    seed: int = 0
    """The seed of generated values."""
    bgr: bool = False
    """Whether pictures are read as blue, green, red, which is how OpenCV gives them."""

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


InputsLike: TypeAlias = Inputs | Mapping[str, Any] | Sequence[Inputs | Mapping[str, Any]] | None


def parse_options(
    files: Sequence[str] | None, shapes: Sequence[str] | None, lods: Sequence[str] | None, *, bgr: bool
) -> list[Inputs]:
    """Like `Inputs.parse`, with an Inputs for each of the shapes of a name that has several."""
    by_name: dict[str, list[str]] = {}
    for text in shapes or ():
        by_name.setdefault(text.rpartition("=")[0].strip(), []).append(text)
    count = _common_count({f"--shape {name}": len(texts) for name, texts in by_name.items()}, "shapes")
    chosen = ([texts[index % len(texts)] for texts in by_name.values()] for index in range(count))
    return [replace(Inputs.parse(files, each, lods), bgr=bgr) for each in chosen]


class Request:
    """An Inputs whose names have been checked against a model."""

    def __init__(self, predictor: Predictor, inputs: Inputs) -> None:
        self.specs = specs = {spec.name: spec for spec in predictor.input_specs()}
        self.formats, self.seed, self._inputs = predictor.config().inputs, inputs.seed, inputs
        self.state = set(predictor.state_pairs().values())
        dimensions = [dim for spec in specs.values() for dim in spec.shape or () if isinstance(dim, str)]
        self.shapes: dict[str, list[int]] = {}
        self.sizes: dict[str, int] = {}
        for name, shape in inputs.shapes.items():
            if name in dimensions and name not in specs:
                if len(shape) != 1:
                    raise ArgumentError(f"{name!r} is a dimension, so it takes one size, not {list(shape)}.")
                self.sizes[name] = shape[0]
            else:
                self.shapes[_input_name(name, specs)] = list(shape)
        self._lods = {_input_name(name, specs): lod for name, lod in inputs.lods.items()}

    def samples(self) -> Iterator[Sample]:
        """What was given, which may lack inputs. A folder's files are read one at a time."""
        specs, folders = self.specs, []
        found = [(_input_name(name, specs), value) for name, value in self._inputs.values.items()]
        for name, source in (_split(text, specs) for text in self._inputs.files):
            # The shell leaves a "~" alone after "NAME=".
            if source != "-" and os.path.isdir(path := os.path.expanduser(source)):  # noqa: PTH111, PTH112
                folders.append((name, files_in(Path(path))))
            else:
                found += _read(name, source, specs)
        constant = self._fitted(found, _Given())
        if len(counts := {len(files) for _, files in folders}) > 1:
            listed = ", ".join(f"{files[0].parent} has {len(files)}" for _, files in folders)
            raise ArgumentError(f"The files of folders are paired in order, but {listed}. Match them.")
        for index in range(max(counts, default=1)):
            paths = [(name, str(files[index])) for name, files in folders]
            origin = ", ".join(path for _, path in paths)
            with naming_errors(origin):
                pairs = [pair for name, path in paths for pair in _read(name, path, specs)]
                given = self._fitted(pairs, constant)
                _check_rate(given)
                samples = list(self._steps(given, origin))
            if index and samples[0].follows:  # A state for the whole folder is only where its stream starts.
                samples = [samples[0].without(self.state & constant.steps.keys())]
            yield from samples

    def _fitted(self, found: list[tuple[str, Any]], before: "_Given") -> "_Given":
        given = _Given(dict(before.steps), self._lods | before.lods, dict(before.rates))
        for name, value in found:
            spec = self.specs[name]
            if name in given.steps:
                raise ArgumentError(f"Input {name!r} is given twice. Keep one of them.")
            if name not in given.lods and (packed := pack_sequences(value, spec)):
                value, given.lods[name] = packed
            has_state = bool(self.state) and name not in self.state
            shape, declared = self.shapes.get(name), self.formats.get(name, _AS_IT_IS)
            steps = fit_steps(value, spec, shape, declared, has_state=has_state, bgr=self._inputs.bgr)
            given.steps[name] = steps
            if isinstance(value, Sound):
                given.rates[value.subject] = value.rate
                given.lods |= {name: [[0, len(steps[0])]]} if spec.ragged and name not in given.lods else {}
        return given

    def _steps(self, given: "_Given", origin: str) -> Iterator[Sample]:
        """Files of one step each are one stream. A file of several is a stream of its own."""
        count = _common_count({repr(name): len(steps) for name, steps in given.steps.items()}, "steps")
        for step in range(count):
            values = {name: steps[step % len(steps)] for name, steps in given.steps.items()}
            where = ", ".join(filter(None, (origin, f"step {step + 1}" * (count > 1))))
            sample = Sample(values, given.lods, follows=step > 0 or count == 1, origin=where)
            yield sample.without(self.state) if step else sample


@dataclass
class _Given:
    steps: dict[str, Sequence[Any]] = field(default_factory=dict)
    lods: dict[str, list[list[int]]] = field(default_factory=dict)
    rates: dict[str, int] = field(default_factory=dict)
    """Of each recording."""


def files_in(folder: Path) -> list[Path]:
    """Those that can be inputs and are not hidden, with 2.png before 10.png."""

    def natural(path: Path) -> list[str]:
        return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path.name)]

    try:
        files = [path for path in folder.iterdir() if is_input_file(path) and not path.name.startswith(".")]
    except OSError as error:
        raise ArgumentError(f"Cannot read {folder}: {error.strerror}.") from None
    if not files:
        raise ArgumentError(f"The folder {folder} has no arrays, tables, pictures or sounds. Name another.")
    return sorted(files, key=lambda path: (natural(path), path.name))


def _common_count(counts: Mapping[str, int], noun: str) -> int:
    if len(set(counts.values()) - {1}) > 1:
        listed = ", ".join(f"{name} has {count}" for name, count in counts.items() if count > 1)
        raise ArgumentError(f"The {noun} are paired in order, but {listed}. Give each as many, or one.")
    return max(counts.values(), default=1)


def _check_rate(given: _Given) -> None:
    for name in filter(_RATE.fullmatch, given.steps):
        stated = np.ravel(given.steps[name][0])
        for recording, rate in given.rates.items():
            if stated.size == 1 and stated[0] != rate:
                raise ArgumentError(
                    f"{recording} has {rate} samples a second, but {name!r} is {stated[0]}. Resample it."
                )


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


def _split(text: str, specs: Mapping[str, TensorSpec]) -> tuple[str, str]:
    """The input's name, if there is one, and the rest. Both may hold "=", so the model's names decide."""
    name = max((name for name in specs if text.startswith(f"{name}=")), key=len, default="")
    if not name and "=" in text and not os.path.lexists(text) and not _LITERAL.match(text):
        name = _input_name(text.partition("=")[0], specs)
    source = text.removeprefix(f"{name}=") if name else text
    if not source:
        raise ArgumentError(f"{text!r} names no file. Write --input {name or 'NAME'}=FILE.")
    return name, source


def _read(name: str, source: str, specs: Mapping[str, TensorSpec]) -> list[tuple[str, Any]]:
    loaded: Loaded
    if _LITERAL.match(source) and not os.path.lexists(source):
        value = parse_json(source, f"The value {source[:40]!r}")
        loaded = dict(value) if isinstance(value, dict) else {None: value}
    else:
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
