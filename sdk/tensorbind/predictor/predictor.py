"""Predictor: a model behind named input and output tensors."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import get_ident
from typing import Any, ClassVar, Literal, NoReturn, Self, TypeVar, overload

import numpy as np

from tensorbind.config import Config
from tensorbind.config.base import brief
from tensorbind.config.config import CONFIG_SUFFIXES, MAX_TIMEOUT
from tensorbind.dtypes import Array
from tensorbind.errors import ArgumentError, ConfigError, UsageError
from tensorbind.graph.specs import TensorSpec
from tensorbind.graph.state_plan import StatePlan
from tensorbind.memory.cuda.allocator import trim_caches
from tensorbind.memory.cuda.stream import Stream
from tensorbind.place import Place
from tensorbind.predictor import feeding
from tensorbind.predictor import guard as refusals
from tensorbind.predictor.background import Background, RunFuture
from tensorbind.predictor.backoff import Backoff
from tensorbind.predictor.executor import Executor, Read
from tensorbind.predictor.feeding import Inputs
from tensorbind.predictor.handles import InputHandle, OutputHandle
from tensorbind.predictor.unpadding import regrouper_of
from tensorbind.predictor.warmup import warm_up
from tensorbind.runtime.cuda.graphs import GraphStatus
from tensorbind.runtime.metadata import ModelMetadata, read_metadata
from tensorbind.runtime.optimizing import AppliedPasses
from tensorbind.runtime.runner import Runner
from tensorbind.runtime.session import Session
from tensorbind.state.saved import SavedState
from tensorbind.tensor import Tensor
from tensorbind.tensor.shapes import ShapeLike

_Result = TypeVar("_Result")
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
        # What `close` does instead, to a predictor that a pool has lent.
        self._give_back: Callable[[Predictor], None] | None = None
        self._config, self._place, self._threads = session.config, session.place, session.threads
        callers = None
        if stream is not None and session.place.is_cuda:
            callers = Stream.wrap(session.place.device_id, stream)
        elif stream is not None and session.config.device != "auto":
            raise ConfigError(
                "A stream was given, but device is 'cpu'. Set device='cuda', or pass no stream."
            )
        self._executor = executor = Executor(session, callers)
        self._guard, self._slots = executor.guard, executor.slots
        self._make_handles(leased=False)
        plan = session.state_plan
        unlisted = (
            session.overridable.union(plan.made, (each.input for each in plan.pieces))
            if plan
            else session.overridable
        )
        self._input_names = [name for name in self._inputs if name not in unlisted]
        # The inputs that `run` and `predict` can give for one call only. State goes on.
        self._transient = [name for name in self._inputs if name not in self._slots.state.slots]
        self._timeout = session.config.timeout
        self._shrinks, self._clears = Backoff(), Backoff()
        self._background = Background()

    def _make_handles(self, *, leased: bool) -> None:
        inputs, outputs = self._slots.inputs.items(), self._slots.outputs.items()
        self._inputs = {name: self.input_handle_type._over(slot) for name, slot in inputs}
        self._outputs = {name: self.output_handle_type._over(slot, leased=leased) for name, slot in outputs}
        self._views = {
            name: self.output_handle_type._over(slot) for name, slot in self._slots.state.views.items()
        }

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

    def applied_passes(self) -> AppliedPasses:
        """What was rewritten at load, and what was left out and why."""
        session = self._session()
        passes, found = copy.deepcopy(session.passes), regrouper_of(session)
        if isinstance(found, str):
            return replace(passes, unpad_obstacle=found)
        return replace(passes, unpads=found is not None)

    def metadata(self) -> ModelMetadata:
        """A copy of the keys and values that are stored in the model, such as the names of its classes."""
        return read_metadata(self._session().model.session)

    def stats(self) -> dict[str, int]:
        """Counts of `runs`, and of the slow steps in them: `binds`, `allocations` and `reruns`.

        In a loop over shapes that it has seen, only `runs` grows. The names may change between releases.
        """
        if self._guard.obstacle is refusals.lease_ended:
            raise refusals.lease_ended()
        counts = self._slots.workspace.counts
        return {"runs": self._guard.control.runs} | {n: counts[n] for n in ("binds", "allocations", "reruns")}

    def get_input_names(self) -> list[str]:
        """The inputs in the model's order. Overridable and made ones are only in `input_specs`."""
        return list(self._input_names)

    def get_output_names(self) -> list[str]:
        return list(self._outputs)

    def get_input_handle(self, name: str) -> InputHandle:
        """The input's Tensor, which is the same object for the predictor's life."""
        self._check_open()
        return self._view_or(self._inputs, name, "input")  # type: ignore[no-any-return]

    def get_output_handle(self, name: str) -> OutputHandle:
        """The output's Tensor, which is the same object for the predictor's life."""
        self._check_open()
        return self._view_or(self._outputs, name, "output")  # type: ignore[no-any-return]

    get_input_tensor = get_input_handle
    get_output_tensor = get_output_handle

    def input_specs(self) -> list[TensorSpec]:
        """What each input takes. State, optional inputs and overridable initializers are `optional`."""
        return copy.deepcopy([slot.spec for slot in self._slots.inputs.values()])

    def output_specs(self) -> list[TensorSpec]:
        return copy.deepcopy([slot.spec for slot in self._slots.outputs.values()])

    @overload
    def run(self, inputs: None = None, *, timeout: float | None = None) -> Literal[True]: ...
    @overload
    def run(self, inputs: Inputs, *, timeout: float | None = None) -> list[Tensor]: ...
    def run(self, inputs: Inputs | None = None, *, timeout: float | None = None) -> Any:
        """Run the model on the input handles, and block until the output handles have the results.

        `inputs`, a list in the model's order or a dict, are copied into the handles first. The results then
        come back as read-only Tensors, with no copy. `timeout` is in seconds, and overrides the Config's.
        """
        guard, me = self._guard, get_ident()
        if inputs is not None or timeout is not None or guard.owner_thread != me or guard.inside:
            limit = self._timeout if timeout is None else time_limit(timeout)
            if inputs is None:
                return guard.call(self._executor.run, limit)
            return guard.call(self._run_on, (inputs, limit, self._executor.as_tensors))
        try:  # As in `Guard.call`, which would cost a twentieth of a small run.
            guard.inside = me
            return self._executor.run(self._timeout)
        finally:
            guard.inside = 0

    def predict(self, inputs: Mapping[str, Any], *, timeout: float | None = None) -> dict[str, Any]:
        """Copy `inputs` in, run, and copy the results out to arrays that the caller owns. Blocks."""
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise ArgumentError(
                f"predict() takes a dict with the keys {self._input_names}, but it got a "
                f"{type(inputs).__name__}. Name the inputs, or pass a list to run()."
            )
        limit = self._timeout if timeout is None else time_limit(timeout)
        results: dict[str, Any] = self._guard.call(self._run_on, (inputs, limit, self._executor.as_arrays))
        return results

    def run_async(self, inputs: Inputs | None = None, *, timeout: float | None = None) -> Future[Any]:
        """Start a run. Until its future is done, the predictor refuses other calls.

        The future gives what `predict` does if `inputs` is a dict, and otherwise the outputs as read-only
        Tensors. `inputs` are copied before this returns. Leave shared and viewed inputs alone until the end.
        """
        limit = self._timeout if timeout is None else time_limit(timeout)
        executor, future = self._executor, RunFuture(self._guard.control)

        def start() -> None:
            if inputs is not None:
                self._run_on((inputs, None, None))
            read = executor.as_arrays if isinstance(inputs, Mapping) else executor.as_tensors
            self._background.start(future, executor, limit, read)

        try:
            self._guarded(start)
        except BaseException:
            self._background.stop(only=future)  # Nobody has its future to wait for.
            raise
        return future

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
        named = self._by_name({} if inputs is None else inputs)
        self._guarded(partial(warm_up, self._executor, named, {} if shapes is None else shapes, runs))

    def clone(self, *, share_weights: bool = True, stream: Any = None) -> Self:
        """A predictor with handles and state of its own. Any thread may call this, at any time.

        On a GPU, clones that share weights overlap their copies but queue their kernels on one stream.
        `share_weights=False` loads the model again, so that kernels overlap too, if its files are unchanged.
        """
        session = self._session()
        other = object.__new__(type(self))
        vars(other).update(vars(self))  # For what a subclass adds.
        other._start(session if share_weights else session.loaded_again(), stream)
        return other

    def try_shrink_memory(self) -> int:
        """Give idle memory back, and count the bytes of our own buffers among it. Data stays as it is.

        Called after every run, it acts only every few seconds. Calling it twice always acts.
        """

        def shrink() -> int:
            if not self._shrinks.is_due(self._guard.control.runs):
                return 0
            freed = self._executor.shrink()
            self._session().shrink_arena()
            return max(freed, trim_caches()) if self._place.is_cuda else freed

        return self._guarded(shrink)

    def clear_intermediate_tensor(self) -> None:
        """Give back the idle memory of the model's intermediate values, paced like `try_shrink_memory`."""

        def clear() -> None:
            if self._clears.is_due(self._guard.control.runs):
                self._session().shrink_arena()

        self._guarded(clear)

    def state_pairs(self) -> dict[str, str]:
        """For each output that is fed back, its input."""
        return dict(self._executor.fed_back)

    def get_state(self) -> SavedState:
        """A copy of the state by input name, which the caller owns and may pickle. Blocks."""
        return self._guarded(self._slots.state.get)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Copy in a whole state, as from `get_state`. On an error the state stays as it was."""
        self._guard.call(self._slots.state.set, state)

    def reset_state(self) -> None:
        """Start the next run from the initial state."""
        self._guarded(self._slots.state.reset)

    def reorder_state(self, rows: Sequence[int] | Array) -> None:
        """Make row `i` of the state what row `rows[i]` was. Rows may repeat or go. It stays in its place."""
        self._change_state(lambda: self._slots.state.reorder(rows, self._executor.state_plan))

    def truncate_state(self, length: int | Sequence[int] | Array) -> None:
        """Keep the first `length` tokens of each row's cache. With state="auto", rows may differ."""
        self._change_state(partial(self._slots.state.truncate, length))

    def state_lengths(self) -> list[int]:
        """The tokens in each row's cache. There are no rows before the first run."""
        return self._guarded(partial(self._slots.state.lengths, self._executor.state_plan))

    def end_profiling(self) -> Path:
        """Stop profiling, for clones too, and give the trace file."""
        path = self._guarded(lambda: self._config.profile and self._session().model.session.end_profiling())
        if not path:
            raise UsageError("No profile is being taken. Create the predictor with Config(profile='prefix').")
        return Path(path)

    def close(self) -> None:
        """Free the memory, and the weights with the last clone. A `run_async` is cancelled and awaited."""
        guard = self._guard
        if guard.obstacle is refusals.in_flight:
            self._background.stop()
        if self._give_back is not None:
            self._give_back(self)
            return
        if guard.obstacle is None:
            guard.call(guard.block, refusals.closed)
        if guard.obstacle is refusals.closed:
            self._background.close()
            self._executor.close()

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise UsageError("A predictor cannot be pickled or copied. Send its config(), or call clone().")

    def __repr__(self) -> str:
        state = "" if self._guard.obstacle in (None, refusals.in_flight) else ", closed"
        return f"Predictor({self._input_names} -> {list(self._outputs)}, {self._place}{state})"

    def _check_open(self) -> None:
        if (obstacle := self._guard.obstacle) is not None and obstacle is not refusals.in_flight:
            raise obstacle()

    def _view_or(self, handles: Mapping[str, Any], name: str, role: str) -> Any:
        return feeding.find(
            self._views if isinstance(name, str) and name in self._views else handles, name, role
        )

    def _change_state(self, change: Callable[[], None]) -> None:
        if not self._executor.fed_back:
            raise UsageError("This predictor has no state. Create it with Config(model, state='auto').")
        self._guarded(change)

    def _session(self) -> Session:
        runner = vars(self._executor).get("runner")  # First, since another thread may be closing it.
        self._check_open()
        assert isinstance(runner, Runner)
        return runner.session

    def _guarded(self, action: Callable[[], _Result]) -> _Result:
        return self._guard.call(lambda _: action(), None)

    def _run_on(self, request: tuple[Inputs, float | None, Read | None]) -> Any:
        """Fill the slots, and then run unless there is no way to read."""
        inputs, timeout, read = request
        slots = self._slots
        try:
            named = inputs if type(inputs) is dict else self._by_name(inputs)
            feeding.fill(slots.inputs, named, slots.workspace, self._transient)
        except BaseException:
            slots.workspace.outputs = None
            raise
        return None if read is None else self._executor.run(timeout, read)

    def _by_name(self, inputs: Inputs) -> Mapping[str, Any]:
        required = [name for name, slot in self._slots.inputs.items() if not slot.spec.optional]
        return feeding.by_name(inputs, self._input_names, required)


def time_limit(timeout: object) -> float:
    is_number = type(timeout) in (float, int) or isinstance(timeout, np.floating | np.integer)
    if not is_number or not 0 < timeout <= MAX_TIMEOUT:  # type: ignore[operator]
        raise ArgumentError(
            f"timeout is None, or seconds above 0 and up to {MAX_TIMEOUT:g}, but it is {brief(timeout)}."
        )
    return float(timeout)  # type: ignore[arg-type]


def session_of(predictor: Predictor) -> Session:
    """The loaded model, for the layers above."""
    return predictor._session()


def plan_of(predictor: Predictor) -> StatePlan:
    """How its state is stepped, for the layers above."""
    return predictor._executor.state_plan()


def create_predictor(config: ConfigLike, *, stream: Any = None) -> Predictor:
    """Load a model from a Config, a Config file, an ONNX file or its bytes.

    `stream` is a PyTorch or CuPy stream, or a handle; 0 is the default stream. Each run then waits for the
    work that is queued on it, and its later work waits for the run.
    """
    return Predictor(config, stream=stream)
