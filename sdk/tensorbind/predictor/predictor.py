"""Predictor: a model behind named input and output tensors."""

import copy
import os
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from threading import get_ident
from typing import Any, ClassVar, Literal, NoReturn, Self, overload

import numpy as np

from tensorbind.config import Config
from tensorbind.config.base import brief
from tensorbind.config.config import CONFIG_SUFFIXES, MAX_TIMEOUT
from tensorbind.errors import ArgumentError, ConfigError, UsageError
from tensorbind.graph.specs import TensorSpec
from tensorbind.memory.cuda.allocator import trim_caches
from tensorbind.memory.cuda.stream import Stream
from tensorbind.place import Place
from tensorbind.predictor import feeding
from tensorbind.predictor import guard as refusals
from tensorbind.predictor.background import Background
from tensorbind.predictor.backoff import Backoff
from tensorbind.predictor.executor import Executor
from tensorbind.predictor.feeding import Inputs
from tensorbind.predictor.inputs import InputHandle
from tensorbind.predictor.outputs import OutputHandle
from tensorbind.predictor.warmup import warm_up
from tensorbind.runtime.cuda.graphs import GraphStatus
from tensorbind.runtime.session import Session
from tensorbind.state.saved import SavedState
from tensorbind.tensor import Tensor
from tensorbind.tensor.shapes import ShapeLike

ConfigLike = Config | str | os.PathLike[str] | bytes


def as_config(source: ConfigLike) -> Config:
    """The Config for a Config, a Config file, or a model."""
    if isinstance(source, Config):
        return source
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in CONFIG_SUFFIXES:
        return Config.from_file(source)
    return Config(source)


class Predictor:
    """Runs one model for one thread at a time. `clone()` gives another that shares the weights."""

    input_handle_type: ClassVar[type[InputHandle]] = InputHandle
    output_handle_type: ClassVar[type[OutputHandle]] = OutputHandle

    def __init__(self, config: ConfigLike, *, stream: Any = None) -> None:
        self._start(Session(as_config(config)), stream)

    def _start(self, session: Session, stream: Any) -> None:
        self._config, self._place, self._threads = session.config, session.place, session.threads
        callers = None
        if stream is not None and session.place.is_cuda:
            callers = Stream.wrap(session.place.device_id, stream)
        elif stream is not None and session.config.device != "auto":
            raise ConfigError(
                "A stream was given, but device is 'cpu'. Set device='cuda', or pass no stream."
            )
        self._executor = cycle = Executor(session, callers, self.input_handle_type, self.output_handle_type)
        self._guard, self._inputs, self._outputs = cycle.guard, cycle.inputs, cycle.outputs
        self._input_names = [name for name in cycle.inputs if name not in session.overridable]
        self._state_pairs = {pair.output: pair.input for pair in cycle.state.pairs}
        self._given_last: list[str] = []
        self._shrinks, self._clears = Backoff(), Backoff()
        self._background = Background()

    def config(self) -> Config:
        return self._config

    def place(self) -> Place:
        """Where the model runs, which settles `device="auto"`."""
        return self._place

    def threads(self) -> int:
        return self._threads

    def providers(self) -> list[str]:
        """The execution providers in use, in order of preference."""
        return self._session().model.providers()

    def cpu_nodes(self) -> list[str]:
        """The nodes that a GPU predictor runs on the CPU. onnxruntime keeps arithmetic on shapes there."""
        return self._session().model.cpu_nodes() if self._place.is_cuda else []

    def graph_status(self) -> GraphStatus:
        """How many CUDA graphs were captured and replayed, and why runs go without one."""
        return self._session().graphs.status()

    def get_input_names(self) -> list[str]:
        """The inputs in the model's order. Overridable initializers are only in `input_specs`."""
        return list(self._input_names)

    def get_output_names(self) -> list[str]:
        return list(self._outputs)

    def get_input_handle(self, name: str) -> InputHandle:
        """The input's Tensor, which is the same object for the predictor's life."""
        self._check_open()
        return feeding.find(self._inputs, name, "input")

    def get_output_handle(self, name: str) -> OutputHandle:
        """The output's Tensor, which is the same object for the predictor's life."""
        self._check_open()
        return feeding.find(self._outputs, name, "output")

    get_input_tensor = get_input_handle
    get_output_tensor = get_output_handle

    def input_specs(self) -> list[TensorSpec]:
        """What each input takes. State, optional inputs and overridable initializers are `optional`."""
        return copy.deepcopy([handle._spec for handle in self._inputs.values()])

    def output_specs(self) -> list[TensorSpec]:
        return copy.deepcopy([handle._spec for handle in self._outputs.values()])

    @overload
    def run(self, inputs: None = None, *, timeout: float | None = None) -> Literal[True]: ...
    @overload
    def run(self, inputs: Inputs, *, timeout: float | None = None) -> list[Tensor]: ...
    def run(self, inputs: Inputs | None = None, *, timeout: float | None = None) -> Any:
        """Run the model on the input handles, and block until the output handles have the results.

        `inputs`, a list in the model's order or a dict, are copied into the handles first. The results then
        come back as read-only Tensors, with no copy. `timeout` is in seconds, and overrides the Config's.
        """
        guard = self._guard
        if inputs is None and timeout is None and guard.acquire(False):
            try:
                if guard.owner_thread == get_ident() and self._executor.repeat():
                    return True
            finally:
                guard.release()
        with guard:
            self._run(inputs, timeout)
            return True if inputs is None else self._executor.results(as_arrays=False)

    def predict(self, inputs: Mapping[str, Any], *, timeout: float | None = None) -> dict[str, Any]:
        """Copy `inputs` in, run, and copy the results out to arrays that the caller owns. Blocks."""
        if not isinstance(inputs, dict | Mapping):
            raise ArgumentError(
                f"predict() takes a dict with the keys {self._input_names}, but it got a "
                f"{type(inputs).__name__}. Name the inputs, or pass a list to run()."
            )
        with self._guard:
            self._run(inputs, timeout)
            results: dict[str, Any] = self._executor.results(as_arrays=True)
            return results

    def run_async(self, inputs: Inputs | None = None, *, timeout: float | None = None) -> Future[Any]:
        """Start a run. Until its future is done, the predictor refuses other calls.

        The future gives what `predict` does if `inputs` is a dict, and otherwise the outputs as read-only
        Tensors. `inputs` are copied before this returns. Leave shared and viewed inputs alone until the end.
        """
        with self._guard:
            limit = self._time_limit(timeout)
            self._fill(inputs)
            return self._background.start(self._executor, limit, as_arrays=isinstance(inputs, Mapping))

    def cancel(self) -> None:
        """Make the run in progress, if any, raise RunCancelledError. Any thread may call it.

        It does not block. A node that has started is not interrupted, nor are kernels queued on a GPU.
        """
        self._guard.control.stop(self._guard.control.runs)

    def warmup(
        self, inputs: Inputs | None = None, *, shapes: Mapping[str, ShapeLike] | None = None, runs: int = 3
    ) -> None:
        """Pay for allocation, algorithm search and graph capture now. Handles and state stay as they are.

        An input in neither `inputs` nor `shapes` is its handle's data, or else zeros; unknown sizes are 1.
        """
        with self._guard:
            warm_up(
                self._executor,
                self._by_name({} if inputs is None else inputs),
                {} if shapes is None else shapes,
                runs,
            )

    def clone(self, *, share_weights: bool = True, stream: Any = None) -> Self:
        """A predictor with handles and state of its own. Any thread may call this, at any time.

        On a GPU, clones that share weights overlap their copies but queue their kernels on one stream.
        `share_weights=False` loads the model again, so that kernels overlap too.
        """
        session = self._session()
        other = object.__new__(type(self))
        vars(other).update(vars(self))  # For what a subclass adds.
        other._start(session if share_weights else Session(session.config), stream)
        return other

    def try_shrink_memory(self) -> int:
        """Give idle memory back, and count the bytes of our own buffers among it. Data stays as it is.

        Called after every run, it acts only every few seconds. Calling it twice always acts.
        """
        with self._guard:
            if not self._shrinks.is_due(self._guard.control.runs):
                return 0
            freed = self._executor.shrink()
            self._executor.session.shrink_arena()
            return max(freed, trim_caches()) if self._place.is_cuda else freed

    def clear_intermediate_tensor(self) -> None:
        """Give back the idle memory of the model's intermediate values, paced like `try_shrink_memory`."""
        with self._guard:
            if self._clears.is_due(self._guard.control.runs):
                self._executor.session.shrink_arena()

    def state_pairs(self) -> dict[str, str]:
        """For each output that is fed back, its input."""
        return dict(self._state_pairs)

    def get_state(self) -> SavedState:
        """A copy of the state by input name, which the caller owns and may pickle. Blocks."""
        with self._guard:
            return self._executor.state.get()

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Copy in a whole state, as from `get_state`. On an error the state stays as it was."""
        with self._guard:
            self._executor.state.set(state)

    def reset_state(self) -> None:
        """Start the next run from the initial state."""
        with self._guard:
            self._executor.state.reset()

    def end_profiling(self) -> Path:
        """Stop profiling, for clones too, and give the trace file."""
        with self._guard:
            path = self._executor.session.model.session.end_profiling() if self._config.profile else ""
        if not path:
            raise UsageError("No profile is being taken. Create the predictor with Config(profile='prefix').")
        return Path(path)

    def close(self) -> None:
        """Free the memory, and the weights with the last clone. A `run_async` is cancelled and awaited."""
        guard = self._guard
        if guard.obstacle is refusals.in_flight:
            self._background.stop()
        if guard.obstacle is not None:
            return
        with guard:
            guard.block(refusals.closed)
            for handle in (*self._inputs.values(), *self._outputs.values()):
                handle._release()
            self._background.close()
            del self._executor

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise UsageError("A predictor cannot be pickled or copied. Send its config(), or call clone().")

    def __repr__(self) -> str:
        state = ", closed" if self._guard.obstacle in (refusals.closed, refusals.forked) else ""
        return f"Predictor({self._input_names} -> {list(self._outputs)}, {self._place}{state})"

    def _check_open(self) -> None:
        if (obstacle := self._guard.obstacle) is not None and obstacle is not refusals.in_flight:
            raise obstacle()

    def _session(self) -> Session:
        cycle = self.__dict__.get("_executor")
        self._check_open()
        assert isinstance(cycle, Executor)
        return cycle.session

    def _run(self, inputs: Inputs | None, timeout: float | None) -> None:
        limit = self._config.timeout if timeout is None else self._time_limit(timeout)
        if inputs is not None:
            self._fill(inputs)
            if limit is None and self._guard.owner_thread and self._executor.repeat():
                return
        cycle = self._executor
        cycle.finish(*cycle.launch(*cycle.begin(), limit))

    def _fill(self, inputs: Inputs | None) -> None:
        if inputs is not None and not feeding.refill(self._inputs, inputs, self._given_last):
            try:
                named = inputs if type(inputs) is dict else self._by_name(inputs)
                feeding.fill(self._inputs, named, self._given_last)
            except BaseException:
                self._executor.drop_results()
                raise
            self._given_last = [name for name in named if name not in self._state_pairs.values()]

    def _by_name(self, inputs: Inputs) -> Mapping[str, Any]:
        required = [name for name, handle in self._inputs.items() if not handle._spec.optional]
        return feeding.by_name(inputs, self._input_names, required)

    def _time_limit(self, timeout: object) -> float | None:
        if timeout is None:
            return self._config.timeout
        if (
            isinstance(timeout, bool)
            or not isinstance(timeout, int | float | np.floating | np.integer)
            or not 0 < timeout <= MAX_TIMEOUT
        ):
            raise ArgumentError(
                f"timeout is None, or seconds above 0 and up to {MAX_TIMEOUT:g}, but it is {brief(timeout)}."
            )
        return float(timeout)


def create_predictor(config: ConfigLike, *, stream: Any = None) -> Predictor:
    """Load a model from a Config, a Config file, an ONNX file or its bytes.

    `stream` is a PyTorch or CuPy stream, or a handle; 0 is the default stream. Each run then waits for the
    work that is queued on it, and its later work waits for the run.
    """
    return Predictor(config, stream=stream)
