"""Adds the input's name to those of onnxruntime's errors that lack it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorbind.config.base import brief
from tensorbind.graph.specs import spec_of

_MOST_LISTED = 8
_ALREADY_NAMED = re.compile(r"for input[: ]|input name|output name|Required inputs|terminate flag")


def name_inputs(error: Exception, declared: Sequence[Any], feeds: object) -> None:
    """Extend the message in place, so that the error keeps its type."""
    match error.args:
        case [str(message)] if isinstance(feeds, Mapping) and feeds and not _ALREADY_NAMED.search(message):
            given = [(value, feeds[value.name]) for value in declared or () if value.name in feeds]
            # A kernel's failure does not tell which of the inputs was to blame.
            suspects = [pair for pair in given if _is_of_another_type(*pair)] or given
            sentences = [
                f" Input {value.name!r} takes {value.type} {value.shape}, and got {_described(fed)}."
                for value, fed in suspects[:_MOST_LISTED]
            ]
            error.args = (message.rstrip() + "".join(sentences),)


def _is_of_another_type(declared: Any, value: object) -> bool:
    spec = spec_of(declared, is_scalar=False)
    if spec.dtype is None or not spec.is_bindable:
        return False
    if isinstance(value, list):
        try:
            np.asarray(value, spec.dtype.dtype)
        except (TypeError, ValueError, OverflowError):
            return True
        return False
    return not isinstance(value, np.ndarray) or value.dtype != spec.dtype.dtype


def _described(value: object) -> str:
    """Never the values, which may be private."""
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {list(value.shape)}"
    return f"a value of type {brief(type(value).__name__)}"
