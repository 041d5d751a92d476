"""The `state` or `ragged` setting that a model seems to want. Each is run against the plain model first."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import onnx

from tensorbind.config import Config
from tensorbind.dtypes import Array
from tensorbind.errors import ConfigError, TensorbindError
from tensorbind.graph.analysis.flow import Flow
from tensorbind.graph.analysis.state import FoundState
from tensorbind.graph.comparison import scaled_error
from tensorbind.graph.inputs import is_mask
from tensorbind.graph.specs import TensorSpec
from tensorbind.predictor import Predictor, create_predictor
from tensorbind.tools.by_hand import ByHand
from tensorbind.tools.inputs import Inputs, Sample, samples_for
from tensorbind.tools.run import saved_outputs

_Outputs: TypeAlias = Mapping[str, Array]
_Trial: TypeAlias = Callable[[Predictor, Config], Iterator[tuple[_Outputs, _Outputs]]]
"""Gives the plain model's outputs, and those under the Config."""

# Other masks, such as global_attention_mask, say something that only the caller knows.
_PADDING_WORDS = {
    *("mask", "masks", "attention", "attn", "pad", "padding", "key", "input", "inputs", "encoder"),
    *("src", "source", "seq", "sequence", "text", "token", "tokens"),
}
_LENGTHS = np.array([11, 5, 8])
_FREE_SIZE = 4
_STEPS = 3
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2
_MOST_SECONDS = 60  # On random input, a model that loops may never stop.


def advise(config: Config, model: onnx.ModelProto) -> tuple[dict[str, Any], dict[str, str]]:
    """The first setting that gives the plain model's results, or else why one that seemed to fit does not."""
    plain = Config(
        config.model,
        external_data_dir=config.external_data_dir,
        custom_ops=config.custom_ops,
        threads=config.threads,
        device="cpu",
        passes=False,
        timeout=_MOST_SECONDS,
    )
    flow, faults = Flow(model), dict[str, str]()
    candidates: list[tuple[str, Any, _Trial]] = [("state", each, _step) for each in _states(flow)]
    candidates = candidates or [("ragged", each, _pad) for each in _raggeds(list(flow.inputs.values()))]
    for setting, value, trial in candidates:
        try:
            with create_predictor(plain) as reference:
                fault = _fault(list(trial(reference, plain.replace(**{setting: value}))))
        except TensorbindError as error:
            fault = str(error)
        if fault is None:
            return {setting: value}, {}
        faults.setdefault(setting, fault)
    return {}, faults


def _states(flow: Flow) -> list[Any]:
    with suppress(ConfigError):
        if not (found := FoundState(flow)).is_guess:
            pairs = {piece.output: piece.input for piece in found.pieces}
            # "auto" leaves the state out of the results, so there must be others.
            return ["auto", pairs] if flow.outputs.keys() - pairs.keys() else [pairs]
    return []


def _raggeds(inputs: Sequence[TensorSpec]) -> Iterator[dict[str, Any]]:
    """Only the mask is made. Token types and positions carry meaning, so they are packed like the tokens."""
    for mask in inputs:
        axes = mask.shape or []
        if not is_mask(mask.name) or len(axes) != 2 or any(isinstance(dim, int) for dim in axes):
            continue
        packed = [spec.name for spec in inputs if spec is not mask and (spec.shape or [])[:2] == axes]
        own_words = {word for name in packed if not is_mask(name) for word in _words(name)}
        if packed and _words(mask.name) <= _PADDING_WORDS | own_words:
            yield {"inputs": packed, "mask": mask.name}
            yield {"inputs": packed, "mask": mask.name, "mask_values": [0, 1]}


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)}


def _step(plain: Predictor, config: Config) -> Iterator[tuple[_Outputs, _Outputs]]:
    with create_predictor(config) as predictor:
        by_hand = ByHand(predictor, plain.get_input_names())
        for sample in samples_for(predictor, None, generate=True, steps=_STEPS, steer=True):
            found = saved_outputs(predictor, sample)
            expected = saved_outputs(plain, by_hand.completed(sample))
            by_hand.feed_back(expected)
            yield expected, found


def _pad(plain: Predictor, config: Config) -> Iterator[tuple[_Outputs, _Outputs]]:
    """The plain batch is padded with noise, which shows whether the mask really hides it."""
    ragged, specs = config.ragged, {spec.name: spec for spec in plain.input_specs()}
    assert ragged is not None
    assert isinstance(ragged.mask, str)
    real = np.arange(_LENGTHS.max()) < _LENGTHS[:, None]
    shapes = {
        name: [*real.shape, *(n if isinstance(n, int) else _FREE_SIZE for n in (specs[name].shape or [])[2:])]
        for name in (*ragged.inputs, ragged.mask)
    }
    values = dict(next(samples_for(plain, Inputs(shapes=shapes), generate=True, steer=True)).values)
    mask = np.where(real, *ragged.mask_values).astype(values.pop(ragged.mask).dtype)
    expected = saved_outputs(plain, Sample(values | {ragged.mask: mask}, {}))
    lods = dict.fromkeys(ragged.inputs, [[0, *_LENGTHS.cumsum().tolist()]])  # noqa: RUF024
    with create_predictor(config) as predictor:
        found = saved_outputs(predictor, Sample(values | {name: values[name][real] for name in lods}, lods))
    for name, padded in expected.items():
        if f"{name}.lod0" in found and real.shape[1] in padded.shape[1:] and len(padded) == len(real):
            expected[name] = np.moveaxis(padded, padded.shape.index(real.shape[1], 1), 1)[real]
    yield expected, {name: found[name] for name in expected if name in found}


def _fault(runs: Sequence[tuple[_Outputs, _Outputs]]) -> str | None:
    for expected, found in runs:
        for name, array in found.items():
            tolerance = _HALF_TOLERANCE if array.itemsize < 4 else _TOLERANCE
            if name not in expected or scaled_error(expected[name], array, _TOLERANCE) > tolerance:
                return f"In a trial, it changed the output {name!r}."
    arrays = (array for _, found in runs for array in found.values())
    if not any(array.size and (array.dtype.kind != "f" or np.isfinite(array).any()) for array in arrays):
        return "In a trial, the outputs held no values to compare."
    return None
