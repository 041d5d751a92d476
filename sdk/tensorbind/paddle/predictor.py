"""Paddle's Predictor and PredictorPool."""

from typing import Any

import numpy as np

from tensorbind import predictor as native
from tensorbind.config.base import brief
from tensorbind.errors import ArgumentError, IndexingError, RunError, suggestion
from tensorbind.paddle import values
from tensorbind.paddle.config import Config
from tensorbind.paddle.config.record import integer
from tensorbind.paddle.config.refused import refusal
from tensorbind.paddle.errors import OperatorError, UnknownHandleError, WrongArgumentError
from tensorbind.paddle.tensor import InputTensor, OutputTensor

_LARGEST_POOL = 1024
_NO_OPERATORS = "Paddle's operators no longer exist after conversion"


class Predictor(native.Predictor):
    """A `tensorbind.Predictor` that takes Paddle's Config. Loading blocks while the model is converted."""

    input_handle_type = InputTensor
    output_handle_type = OutputTensor

    def __init__(self, config: Config, *, stream: Any = None) -> None:
        if not isinstance(config, Config):
            raise WrongArgumentError(
                f"This predictor takes a tensorbind.paddle.Config, but it got {brief(config)}. "
                "Make one, as in Config('inference.pdmodel', 'inference.pdiparams')."
            )
        super().__init__(config.to_tensorbind_config(), stream=stream)

    def get_input_handle(self, name: str) -> Any:
        """The handle of that name. As in Paddle, an output's name will do too."""
        return self._handle(name, self._inputs, self._outputs)

    def get_output_handle(self, name: str) -> Any:
        """The handle of that name. As in Paddle, an input's name will do too."""
        return self._handle(name, self._outputs, self._inputs)

    get_input_tensor = get_input_handle
    get_output_tensor = get_output_handle

    def run(self, inputs: Any = None, *, timeout: float | None = None) -> Any:
        """Run, and block until the output handles have the results. With no inputs it returns None.

        A list of `paddle.Tensor` is copied in first, and gives a list of them that the caller owns.
        """
        try:
            if inputs is None and self._slots.workspace.input_lods:
                self._guarded(self._renew_lods)
            if isinstance(inputs, list | tuple) and any(map(values.is_paddle_tensor, inputs)):
                return self._run_paddle_tensors(list(inputs), timeout)
            results = super().run(inputs, timeout=timeout)
            return None if inputs is None else results
        except RunError as error:
            if type(error) is not RunError:
                raise
            raise OperatorError(*error.args) from None

    def zero_copy_run(self) -> bool:
        """The name of `run()` before Paddle 2. Unlike `run()`, it returns True."""
        self.run()
        return True

    register_input_hook = refusal("register_input_hook", _NO_OPERATORS)
    register_output_hook = refusal("register_output_hook", _NO_OPERATORS)

    def _renew_lods(self) -> None:
        """In Paddle a LoD outlives its data, where a ragged input wants one for each batch."""
        for slot in self._slots.inputs.values():
            if slot.spec.ragged and not slot.lod_came_with_data:
                slot.set_lod(slot.lod)

    def _handle(self, name: str, *places: Any) -> Any:
        self._check_open()
        for handles in places:
            if isinstance(name, str) and name in handles:
                return handles[name]
        known = [*places[0], *places[1]]
        raise UnknownHandleError(f"The model has no input or output {brief(name)}. {suggestion(name, known)}")

    def _run_paddle_tensors(self, tensors: list[Any], timeout: float | None) -> list[Any]:
        arrays: Any = [np.asarray(tensor) for tensor in tensors]
        names = [str(getattr(tensor, "name", "")) for tensor in tensors]
        if sorted(names) == sorted(self.get_input_names()):
            arrays = dict(zip(names, arrays, strict=True))
        else:
            names = self.get_input_names()
        example = next(filter(values.is_paddle_tensor, tensors))
        # A paddle.Tensor brings its own LoD, which is empty.
        handles = [self._inputs[name] for name in names[: len(tensors)]]
        earlier = [(handle, lod) for handle in handles if (lod := handle.lod())]
        for handle, _ in earlier:
            handle.set_lod([])
        try:
            results = super().run(arrays, timeout=timeout)
        except (TypeError, ValueError):  # The tensors were refused, so the old data is still there.
            for handle, lod in earlier:
                handle.set_lod(lod)
            raise
        return [values.like(example, result.copy_to_cpu(), result.name()) for result in results]


def create_predictor(config: Config) -> Predictor:
    """Load the model. The first load of a Paddle model converts it, and later ones find it in the cache."""
    return Predictor(config)


class PredictorPool:
    """`size` predictors that share their weights, one for each thread."""

    def __init__(self, config: Config, size: int, /) -> None:
        if not 1 <= integer(size, "The size of a pool") <= _LARGEST_POOL:
            raise ArgumentError(f"A pool holds 1 to {_LARGEST_POOL} predictors, but its size is {size}.")
        first = Predictor(config)
        self._members = [first, *(first.clone() for _ in range(size - 1))]

    def retrieve(self, index: int, /) -> Predictor:
        """The same predictor for the same index."""
        if not 0 <= integer(index, "The index of a predictor") < len(self._members):
            raise IndexingError(f"There is no predictor {index}. Choose from 0 to {len(self._members) - 1}.")
        return self._members[index]

    retrive = retrieve  # As older programs spell it.
