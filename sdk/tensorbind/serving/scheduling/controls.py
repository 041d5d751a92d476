"""Triton's control inputs, which tell a model where a request stands in its sequence."""

from typing import Any

import numpy as np

from tensorbind.config.base import brief
from tensorbind.dtypes import Array
from tensorbind.errors import ConfigError
from tensorbind.serving.failures import RequestError
from tensorbind.serving.interface import TYPE_NAMES
from tensorbind.serving.protocol.messages import SequenceStep
from tensorbind.serving.protocol.tensors import DATATYPES

_START, _READY, _END, _ID = range(4)
_ID_TYPES = ("INT32", "INT64", "UINT32", "UINT64", "BYTES")
_FLAG_TYPES = {"int32_false_true": np.int32, "fp32_false_true": np.float32, "bool_false_true": np.bool_}


class Controls:
    def __init__(self, declared: Any) -> None:
        self._shape = (1, 1) if declared.max_batch_size else (1,)
        self._flags: dict[str, tuple[int, Array]] = {}
        self._ids: dict[str, str] = {}
        for entry in declared.sequence_batching.control_input:
            subject = f"control_input {brief(entry.name)}"
            if len(entry.control) != 1:
                raise ConfigError(f"{subject} needs one control, but it has {len(entry.control)}.")
            (control,) = entry.control
            if control.kind == _ID:
                if control.data_type not in map(TYPE_NAMES.index, _ID_TYPES):
                    raise ConfigError(
                        f"{subject} needs a data_type: a string, or an integer of 32 or 64 bits."
                    )
                self._ids[entry.name] = TYPE_NAMES[control.data_type]
                continue
            given: list[Array] = [
                np.array(pair, kind) for name, kind in _FLAG_TYPES.items() if (pair := getattr(control, name))
            ]
            if [len(pair) for pair in given] != [2]:
                raise ConfigError(f"{subject} needs two values, as in int32_false_true: [0, 1].")
            self._flags[entry.name] = control.kind, given[0]

    def inputs(self, step: SequenceStep) -> dict[str, Array]:
        """New arrays, by name."""
        raised = {_START: step.start, _END: step.end}
        inputs = {
            name: np.full(self._shape, pair[int(raised.get(kind, True))])
            for name, (kind, pair) in self._flags.items()
        }
        for name, datatype in self._ids.items():
            if datatype == "BYTES":
                inputs[name] = np.full(self._shape, str(step.id), object)
                continue
            dtype = DATATYPES[datatype].dtype
            if isinstance(step.id, str) or step.id > np.iinfo(dtype).max:
                raise RequestError(
                    f"The model takes a sequence_id that fits {datatype}, not {brief(step.id)}."
                )
            inputs[name] = np.full(self._shape, step.id, dtype)
        return inputs
