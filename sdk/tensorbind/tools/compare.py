"""Compare the outputs of two devices, Configs, models or saved files."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from tensorbind.config import Config
from tensorbind.dtypes import Array, DataType
from tensorbind.errors import ArgumentError
from tensorbind.graph.comparison import Difference, difference, merged
from tensorbind.predictor import Predictor, create_predictor
from tensorbind.tools.by_hand import ByHand
from tensorbind.tools.evidence import Evidence
from tensorbind.tools.files import Loaded, flatten, is_array_file, read_arrays
from tensorbind.tools.files.non_finite import restored
from tensorbind.tools.files.reading import TABLE_SUFFIXES
from tensorbind.tools.files.tables import Table
from tensorbind.tools.inputs import STEPS, Inputs, InputsLike, Sample, samples_for
from tensorbind.tools.run import check_names, joined, saved_outputs
from tensorbind.tools.sources import Source, config_of

RTOL = 1e-4
ATOL = 1e-5

_MODEL_SETTING = re.compile(rb"""\bmodel["']?\s*:\s*["']""")
# What `saved_outputs` adds to the name of a sequence, a map or an output with a LoD.
_PART = re.compile(r"\.(\d+(\.keys|\.values)?|keys|values|lod\d+)$")


@dataclass(frozen=True)
class Comparison:
    """`match` is whether every output is on both sides and within the tolerances, on some evidence."""

    match: bool
    reference: str
    other: str
    rtol: float
    atol: float
    generated: tuple[str, ...]
    outputs: list[Difference]
    """Each over all the samples."""
    samples: int = 1
    """How many sets of inputs, or steps, were run."""
    inconclusive: str | None = None
    """Why outputs that do not differ are still no match."""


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
    unless a side is a saved file. A model with state runs for at least 16 steps.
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
    if not any(isinstance(side, Config) for side in sides) and (
        devices or inputs not in (None, {}, Inputs(), [Inputs()])
    ):
        raise ArgumentError(
            f"{reference} and {other} are both saved outputs, so no device or input would be used. "
            "Leave those out, or name a model."
        )

    # A wide tolerance is the caller's choice, and makes no output less telling.
    tally = _Tally(rtol, atol, only, Evidence(min(rtol, RTOL), min(atol, ATOL)))
    with ExitStack() as loaded:
        opened = [loaded.enter_context(create_predictor(s)) if isinstance(s, Config) else s for s in sides]
        labels = [
            _label(source) + (f" on {side.place()}" if isinstance(side, Predictor) else "")
            for source, side in zip(sources, opened, strict=True)
        ]
        models = [side for side in opened if isinstance(side, Predictor)]
        if all_models:
            gap = _compare_models(tally, models[0], models[1], inputs)
        else:
            gap = _compare_saved(tally, sources, opened, inputs)
    if not tally.outputs:
        raise ArgumentError(f"Neither {labels[0]} nor {labels[1]} has any output to compare.")
    generated, outputs = tuple(tally.generated), list(tally.outputs.values())
    match = tally.agrees() and gap is None
    return Comparison(match, labels[0], labels[1], rtol, atol, generated, outputs, tally.samples or 1, gap)


@dataclass
class _Tally:
    rtol: float
    atol: float
    only: Sequence[str]
    evidence: Evidence
    outputs: dict[str, Difference] = field(default_factory=dict)
    generated: dict[str, None] = field(default_factory=dict)
    samples: int = 0

    def add(self, name: str, expected: Array | None, actual: Array | None, origin: str = "") -> None:
        found = difference(name, expected, actual, self.rtol, self.atol)
        if origin and found.problem:
            found = replace(found, problem=f"{origin}: {found.problem}")
        self.outputs[name] = merged(self.outputs[name], found) if name in self.outputs else found

    def run(self, predictor: Predictor, sample: Sample) -> dict[str, Array]:
        """The outputs of the side that the evidence is taken from."""
        results = saved_outputs(predictor, sample)
        self.evidence.add(self._chosen(results))
        self.generated |= dict.fromkeys(sample.generated)
        self.samples += 1
        return results

    def agrees(self) -> bool:
        return all(one.match for one in self.outputs.values())

    def gap(self, predictor: Predictor, sample: Sample, check: Callable[[Sample], object]) -> str | None:
        def run(variation: Sample) -> dict[str, Array]:
            return self._chosen(saved_outputs(predictor, variation))

        return self.evidence.gap(predictor, sample, run, check) if self.agrees() else None

    def _chosen(self, results: dict[str, Array]) -> dict[str, Array]:
        chosen = {
            name: array for name, array in results.items() if {name, _PART.sub("", name)} & {*self.only}
        }
        return chosen or results


def _compare_models(tally: _Tally, reference: Predictor, other: Predictor, inputs: InputsLike) -> str | None:
    # The inputs are made for the side that keeps more of its state, and the other is stepped by hand.
    follower, leader = sorted((other, reference), key=_statefulness)
    by_hand = None
    if _statefulness(leader) > _statefulness(follower):
        by_hand = ByHand(leader, {*follower.get_input_names()} - {*follower.state_pairs().values()})

    def check(sample: Sample) -> None:
        led = tally.run(leader, sample)
        followed = saved_outputs(
            follower, _adapted(by_hand.completed(sample) if by_hand else sample, follower)
        )
        if by_hand:
            by_hand.feed_back(followed)
        hidden = leader.state_pairs().keys() - led.keys() if by_hand else set()
        sides = (led, followed) if leader is reference else (followed, led)
        shown = ({name: array for name, array in side.items() if name not in hidden} for side in sides)
        for name, expected, actual in _paired(*shown, only=tally.only):
            tally.add(name, expected, actual, sample.origin)

    first = None
    for sample in samples_for(leader, inputs, generate=True, steps=STEPS if leader.state_pairs() else 1):
        first = first or sample
        check(sample)
    return tally.gap(leader, first, check) if first else None


def _statefulness(predictor: Predictor) -> int:
    return bool(predictor.state_pairs()) + (predictor.config().state == "auto")


def _compare_saved(
    tally: _Tally, sources: Sequence[Source], sides: Sequence[Predictor | Loaded], inputs: InputsLike
) -> str | None:
    model = next((side for side in sides if isinstance(side, Predictor)), None)
    first, computed = None, []
    for sample in samples_for(model, inputs, generate=False) if model else ():
        first = first or sample
        computed += [tally.run(model, sample)] if model else []
    results = joined(computed) if computed else {}
    chosen = [array for name, array in results.items() if not tally.only or name in tally.only]
    arrays = [
        results if isinstance(side, Predictor) else _arrays(side, source, chosen[0] if chosen else None)
        for side, source in zip(sides, sources, strict=True)
    ]
    pairs = _paired(*arrays, only=tally.only)
    for name, expected, actual in pairs:
        tally.add(name, _shaped(expected, sources[0], actual), _shaped(actual, sources[1], expected))
    if not tally.agrees():
        return None
    if model is None or first is None:
        tally.evidence.add({name: expected for name, expected, _ in pairs if expected is not None})
        return tally.evidence.gap_in_files()
    if model.state_pairs() and len(computed) == 1:
        return (
            "the saved outputs are of one step, in which no state is carried. "
            "Save those of a stream with `tensorbind run`."
        )
    return tally.gap(model, first, lambda _: None)  # A file has no outputs for other inputs.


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
    return replace(sample, values=values, lods=lods)


def _label(source: Source) -> str:
    if isinstance(source, Config):
        return "a model in bytes" if isinstance(source.model, bytes) else str(source.model)
    return str(source)


def _open(source: Source, device: str | None) -> Config | Loaded:
    if isinstance(source, Config) or not is_array_file(Path(source)) or _is_json_config(Path(source)):
        return config_of(source, device=device)
    return read_arrays(source)


def _arrays(loaded: Loaded, source: Source, like: Array | None) -> dict[str, Array]:
    """`like` is the model's output, which tells whether a table holds strings."""
    return flatten({name or "": _as_array(value, source, like) for name, value in loaded.items()})


def _is_json_config(path: Path) -> bool:
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    # A Config may have comments, so it need not parse as arrays do. Without NULs, UTF-16 reads as ASCII.
    with path.open("rb") as file:
        return _MODEL_SETTING.search(file.read(1 << 20).replace(b"\0", b"")) is not None


def _as_array(value: Any, source: Source, like: Array | None) -> Array:
    if isinstance(value, Table):
        if like is None or like.dtype.kind != "U":
            return value.numbers(None, str(source))
        strings = np.array(value.strings(has_columns=like.ndim == 2 and like.shape[1] > 1), str)
        return strings.reshape(len(strings), -1)
    if isinstance(value, bytes):
        raise ArgumentError(f"{source} holds raw bytes of no stated type. Save the outputs as .npy or .npz.")
    try:
        array = np.asarray(restored(value))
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
