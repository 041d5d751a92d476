"""A predictor's model, for a caller that keeps rows of state of its own."""

from collections.abc import Callable
from typing import Any, TypeVar

from tensorbind.dtypes import Array
from tensorbind.predictor.predictor import Predictor, time_limit
from tensorbind.predictor.state.stepper import Stepper
from tensorbind.runtime.control import watchdog
from tensorbind.tensor.copying import read_array
from tensorbind.tensor.region import Region

_Result = TypeVar("_Result")


class RowStepping:
    """It takes the predictor's turn, stop switch and checks of inputs, and leaves its handles alone."""

    def __init__(self, predictor: Predictor) -> None:
        self._executor, self._timeout = predictor._executor, predictor.config().timeout
        self.inputs, self.outputs = predictor._slots.inputs, predictor._slots.outputs
        self.stepper = Stepper(self._executor.state_plan(), self._executor.runner)

    def call(self, action: Callable[[], _Result]) -> _Result:
        """Raises if another thread is in a call, or the predictor is closed."""
        return self._executor.guard.call(lambda _: action(), None)

    def run(self, work: Callable[[], _Result], timeout: float | None) -> _Result:
        """Like `call`, for work that runs the model, and can be cancelled or timed out as one run."""
        limit, executor = self._timeout if timeout is None else time_limit(timeout), self._executor
        control = executor.guard.control

        def watched() -> _Result:
            control.runs += 1
            try:
                if limit is not None:
                    watchdog.watch(control, limit)
                executor.begin_on_device()
                return work()
            finally:
                watchdog.forget(control)

        return self.call(watched)

    def on_host(self, region: Region) -> Array:
        """An array that may be the region's own memory, and must not escape. Blocks."""
        return read_array(region, self.stepper.stream) if region.place.is_cuda else region.host()

    def copy_of(self, name: str, value: Any) -> Any:
        """A result, in memory that the caller owns. Blocks."""
        return self.outputs[name].copy_of(value)

    def close(self) -> None:
        vars(self).pop("stepper", None)
