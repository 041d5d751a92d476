"""Guesses, from names and declared shapes, at the ragged and state settings that a model wants."""

import re
from collections.abc import Sequence
from typing import Any

from tensorbind.graph.specs import TensorSpec

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]|\d+")
_SIDE_WORDS = {"in", "input", "out", "output", "new", "next", "prev", "old", "init", "initial", "final", "n"}
_STATE_WORDS = {"state", "states", "hidden", "cache", "memory", "mem", "carry", "cell", "h", "c", "past"}
_RECURRENT = {"h0": "h", "hn": "h", "c0": "c", "cn": "c"}
_PATTERNS = {"present.*": ("past_key_values.*", "past.*"), "present_*": ("past_*",)}


def state_hint(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> dict[str, str] | None:
    """Outputs that look like the next value of an input, as `Config.state` takes them."""
    by_stem = {stem: spec for spec in inputs if (stem := _stem(spec.name))}
    pairs = {
        output.name: spec.name
        for output in outputs
        if (spec := by_stem.get(_stem(output.name))) and _could_feed(output, spec)
    }
    names = [output.name for output in outputs]
    for pattern, targets in _PATTERNS.items():
        matching = [name for name in names if name.startswith(pattern[:-1])]
        for target in targets:
            wanted = {name: target[:-1] + name.removeprefix(pattern[:-1]) for name in matching}
            if len(wanted) > 1 and wanted.items() <= pairs.items():
                pairs = {pattern: target} | {name: pairs[name] for name in pairs if name not in wanted}
    return pairs or None


def ragged_hint(inputs: Sequence[TensorSpec]) -> dict[str, Any] | None:
    """For a model that takes a padded batch with a mask, the arguments of `Ragged`."""
    for mask in inputs:
        axes = mask.shape or []
        if "mask" not in mask.name.lower() or len(axes) != 2 or any(isinstance(dim, int) for dim in axes):
            continue
        alike = [spec.name for spec in inputs if spec is not mask and (spec.shape or [])[:2] == axes]
        fill = {name: 0 for name in alike if re.search("token_type|segment", name)}
        positions = next((name for name in alike if name == "position_ids"), None)
        if packed := [name for name in alike if name not in fill and name != positions]:
            settings = {"inputs": packed, "mask": mask.name, "positions": positions, "fill": fill}
            return {setting: value for setting, value in settings.items() if value}
    return None


def _stem(name: str) -> tuple[str, ...]:
    """What is left of a state's name without the words that say which side it is on."""
    name = name.replace("past_key_values", "past").replace("present", "past")
    words = [word.lower() for word in _WORD.findall(_RECURRENT.get(name.replace("_", ""), name))]
    return tuple(word for word in words if word not in _SIDE_WORDS) if _STATE_WORDS & set(words) else ()


def _could_feed(output: TensorSpec, target: TensorSpec) -> bool:
    if output.name == target.name or output.dtype is not target.dtype:
        return False
    if output.shape is None or target.shape is None:
        return True
    return len(output.shape) == len(target.shape) and all(
        ours == theirs or not (isinstance(ours, int) and isinstance(theirs, int))
        for ours, theirs in zip(output.shape, target.shape, strict=True)
    )
