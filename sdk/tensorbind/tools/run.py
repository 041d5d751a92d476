"""Run a model, and save its outputs."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import UnknownNameError, suggestion
from tensorbind.predictor import Predictor, create_predictor
from tensorbind.tools.files import check_destination, flatten, write_arrays
from tensorbind.tools.inputs import InputsLike, Sample, samples_for
from tensorbind.tools.overwriting import check_not_read
from tensorbind.tools.sources import Source, config_of

MAX_LISTED_VALUES = 1000


@dataclass(frozen=True)
class OutputSummary:
    """One array. The statistics are of its finite numbers, and `values` is None for a large one."""

    name: str
    dtype: str
    shape: list[int]
    min: float | None
    max: float | None
    mean: float | None
    not_finite: int
    values: Any


@dataclass(frozen=True)
class RunResult:
    """`arrays` are the outputs as they are saved, and the caller owns them."""

    device: str
    generated: tuple[str, ...]
    arrays: dict[str, Array]
    written: Path | None

    def summaries(self) -> list[OutputSummary]:
        return [_summarize(name, array) for name, array in self.arrays.items()]


def run_model(
    source: Source,
    inputs: InputsLike = None,
    *,
    output: str | os.PathLike[str] | None = None,
    only: Sequence[str] = (),
    generate: bool = False,
) -> RunResult:
    """Run once for each sample, and save the outputs (or `only` some). `generate` makes up missing inputs."""
    path = None if output is None else Path(output)
    if path is not None:
        check_destination(path)
        check_not_read(path, source, inputs)
    with create_predictor(config_of(source)) as predictor:
        check_names(only, predictor.get_output_names())
        results, generated = [], dict[str, None]()
        for sample in samples_for(predictor, inputs, generate=generate):
            results.append(saved_outputs(predictor, sample, only))
            generated |= dict.fromkeys(sample.generated)
        arrays = joined(results)
        device = str(predictor.place())
    if path is not None:
        write_arrays(path, arrays)
    return RunResult(device, tuple(generated), arrays, path)


def saved_outputs(predictor: Predictor, sample: Sample, only: Sequence[str] = ()) -> dict[str, Array]:
    """One run's outputs as plain arrays, with each level of a LoD as `name.lod0`, `name.lod1`, ..."""
    outputs = {name: value for name, value in sample.run(predictor).items() if not only or name in only}
    for name in list(outputs) if sample.lods else ():
        if isinstance(outputs[name], np.ndarray):
            for level, offsets in enumerate(predictor.get_output_handle(name).lod()):
                outputs[f"{name}.lod{level}"] = np.array(offsets, np.int64)
    return flatten(outputs)


def joined(results: Sequence[dict[str, Array]]) -> dict[str, Array]:
    """The outputs of several runs: copied along a new first axis, or `name.0`, ... where shapes differ."""
    if len(results) == 1:
        return results[0]
    arrays = {}
    for name in dict.fromkeys(name for result in results for name in result):
        found = {index: result[name] for index, result in enumerate(results) if name in result}
        if len(found) == len(results) and len({array.shape for array in found.values()}) == 1:
            arrays[name] = np.stack(list(found.values()))
        else:
            arrays |= {f"{name}.{index}": array for index, array in found.items()}
    return arrays


def check_names(wanted: Iterable[str], outputs: Sequence[str]) -> None:
    for name in wanted:
        if name not in outputs:
            raise UnknownNameError(f"There is no output {name!r}. {suggestion(name, outputs)}")


def _summarize(name: str, array: Array) -> OutputSummary:
    low = high = mean = None
    not_finite = 0
    if array.dtype.kind in "biuf":
        finite = array[np.isfinite(array)]
        not_finite = array.size - finite.size
        if finite.size:
            with np.errstate(over="ignore"):
                low, high, mean = finite.min().item(), finite.max().item(), finite.mean(dtype=float).item()
    values = array.tolist() if array.size <= MAX_LISTED_VALUES else None
    dtype = str(DataType.of(array.dtype))
    return OutputSummary(name, dtype, list(array.shape), low, high, mean, not_finite, values)
