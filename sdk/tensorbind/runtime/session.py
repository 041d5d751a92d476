"""Session: a loaded model, and all else that a predictor shares with its clones."""

import ctypes
import itertools
import logging
import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from tensorbind.config import Config
from tensorbind.errors import ConfigError, DeviceError, GraphCaptureError, ModelError
from tensorbind.graph.outline import may_be_random
from tensorbind.graph.specs import spec_of
from tensorbind.graph.state_plan import Piece, StatePlan
from tensorbind.locks import SafeLock
from tensorbind.memory.cuda.allocator import trim_caches
from tensorbind.memory.cuda.stream import Stream
from tensorbind.place import CPU, Place
from tensorbind.process import after_fork
from tensorbind.runtime import loading, model_file, model_version, optimizing, options
from tensorbind.runtime.cuda import readiness
from tensorbind.runtime.cuda.graphs import CudaGraphCache
from tensorbind.runtime.diagnose.source import skeleton
from tensorbind.runtime.engine import (
    CPU_PROVIDER,
    CUDA_PROVIDER,
    TENSORRT_PROVIDER,
    cuda_problem,
    ort_device,
    prepare_cuda,
)
from tensorbind.runtime.failures import run_failure
from tensorbind.runtime.installation import warn_of_clash

if TYPE_CHECKING:
    import onnx

    from tensorbind.graph.analysis.flow import Flow

_logger = logging.getLogger("tensorbind")


def choose_place(config: Config) -> Place:
    """Where to try the model. Raises DeviceError for a GPU that was asked for and is not there."""
    if config.device == "auto":
        if problem := cuda_problem():
            _logger.info("device='auto' takes the CPU. %s", problem)
        return CPU if problem else Place("cuda")
    place = Place(config.device)
    if place.is_cuda:
        prepare_cuda(place.device_id)
    return place


class Session:
    def __init__(self, config: Config) -> None:
        warn_of_clash()
        self.config = config
        self.threads = options.thread_count(config)
        # Held while work is queued on `stream`, so that one run's copies and kernels stay together.
        self.launch_lock = SafeLock()
        self.launches = itertools.count(1)
        model_version.from_one_version(config, self._load, lambda _: self._unload())
        _sessions.add(self)

    def is_current(self) -> bool:
        """Whether the model's files are still those that were loaded."""
        return model_version.stamps(self.config) == self.version

    @cached_property
    def graph(self) -> "onnx.ModelProto | None":
        """The model before the passes, without weights. None if it is no ONNX file, or has since changed."""
        # These import onnx, which is slow.
        from tensorbind.graph.preprocessing import preprocess
        from tensorbind.runtime.rewriting import selected_graph

        try:
            if (graph := selected_graph(self.config)) is not None:
                preprocess(graph, self.config.inputs)
        except (OSError, ConfigError, ModelError, RecursionError):
            return None
        return graph if self.is_current() else None

    def may_grow(self, output: str, fed: str, axis: int) -> bool:
        """False if the graph shows that a step does not add to this axis of a state input."""
        from tensorbind.graph.analysis.state import may_grow

        return self._flow is None or may_grow(self._flow, output, fed, axis)

    def plan_for(self, pieces: list[Piece]) -> StatePlan:
        """How to step the state that the Config gives in pairs."""
        from tensorbind.graph.analysis.rows import UNREADABLE
        from tensorbind.graph.analysis.stepping import plan_pairs

        if self.graph is None:
            return StatePlan(pieces, obstacle=UNREADABLE)
        return plan_pairs(self.graph, pieces)

    @cached_property
    def _flow(self) -> "Flow | None":
        from tensorbind.graph.analysis.flow import Flow

        return None if self.graph is None else Flow(self.graph)

    def loaded_again(self) -> "Session":
        """Another load of the same model. If the files no longer hold that model, it is this one."""
        if self.is_current() and (other := Session(self.config)).version == self.version:
            return other
        _logger.warning(
            "The model's files have changed since it was loaded, so its clone shares its weights."
        )
        return self

    def _load(self, version: model_version.Stamps) -> None:
        config = self.config
        self.version, self.place = version, choose_place(config)
        self.stream: Stream | None = None
        self.unread_inputs: frozenset[str] = frozenset()
        if self.place.is_cuda:
            try:
                readiness.check_card(self.place)
                self.stream = Stream.create(self.place.device_id)
                _, prepared = optimizing.load(config, self.place, self.threads, self._load_on_gpu)
            except DeviceError as error:
                if config.device != "auto" or isinstance(error, GraphCaptureError):
                    raise
                _logger.warning("device='auto' falls back to the CPU. %s", str(error))
                self._unload()
                self.place, self.stream = CPU, None
        if not self.place.is_cuda:
            obstacle = "The model runs on the CPU." if config.cuda_graphs else "cuda_graphs is off."
            self.graphs = CudaGraphCache(config, None, obstacle)
            providers = options.providers(config, CPU, None)
            self.model, prepared = optimizing.load(
                config, CPU, self.threads, lambda c: loading.load(c, CPU, providers)
            )
        self.passes, self.state_plan = prepared.passes, prepared.state_plan
        self._read_interface(prepared)

    def _load_on_gpu(self, config: Config) -> None:
        place, self.unread_inputs = self.place, frozenset()
        obstacle: str | None = "cuda_graphs is off."
        if config.cuda_graphs:
            from tensorbind.runtime.cuda.capture_plan import plan_capture  # It imports onnx, which is slow.

            plan = plan_capture(config, place)
            config, obstacle, self.unread_inputs = plan.config, plan.obstacle, plan.unread_inputs
        self.model = loading.load(config, place, options.providers(config, place, self.stream))
        readiness.check_cudnn(self.model, can_fall_back=config.device == "auto")
        # After the load, whose own errors say more than that the model cannot be captured.
        self.graphs = CudaGraphCache(config, self.stream, obstacle)
        if not config.cuda.cpu_nodes and (nodes := self.model.cpu_nodes()):
            raise DeviceError(
                f"cuda.cpu_nodes is false, but {len(nodes)} node(s) would run on the CPU: "
                f"{', '.join(nodes[:10])}. Allow them, or export the model without them."
            )

    def _read_interface(self, prepared: optimizing.Prepared) -> None:
        session = self.model.session
        inputs, outputs = session.get_inputs(), session.get_outputs()
        shapes = prepared.output_shapes
        outputs = [
            SimpleNamespace(name=v.name, type=v.type, shape=shapes.get(v.name, v.shape)) for v in outputs
        ]
        overridable = session.get_overridable_initializers()
        in_doubt = any(not value.shape for value in (*inputs, *overridable, *outputs))
        scalars = model_file.scalar_names(prepared.config.model) if in_doubt else set()
        self.inputs = [spec_of(value, is_scalar=value.name in scalars) for value in inputs]
        self.inputs += [
            spec_of(value, is_scalar=value.name in scalars, optional=True) for value in overridable
        ]
        # Each of these outputs is bound to the memory of its input, and is no result.
        self.in_place = plan.fed_back() if (plan := self.state_plan) and plan.in_place else {}
        shown = (value for value in outputs if value.name not in self.in_place)
        self.outputs = list({v.name: spec_of(v, is_scalar=v.name in scalars) for v in shown}.values())
        # A model that can be captured is known not to be random.
        is_random = not self.graphs.enabled and may_be_random(skeleton(self.config.model))
        self.may_run_twice = not is_random and not self.config.custom_ops
        self.overridable = {value.name for value in overridable}
        self.outputs_bind = all(spec.is_bindable and not spec.optional for spec in self.outputs)

        on_gpu = self.place.is_cuda
        # Where an override is needed is not known, so it is bound on the host and onnxruntime moves it.
        host_inputs = self.model.host_inputs() | self.overridable if on_gpu else set()
        host_outputs = self.model.host_outputs() if on_gpu else set()
        self.input_places = self._places([spec.name for spec in self.inputs], host_inputs)
        self.output_places = self._places([spec.name for spec in self.outputs], host_outputs)
        self.has_other_providers = bool(set(self.model.providers()) - _PROVIDERS_THAT_ALIAS)

    def _places(self, names: list[str], on_host: set[str]) -> dict[str, Place]:
        return {name: CPU if name in on_host else self.place for name in names}

    def run_arrays(self, feeds: dict[str, Any]) -> dict[str, Any]:
        """One plain run, which no predictor counts or captures. It copies both ways, and blocks."""
        names, settings = [spec.name for spec in self.outputs], options.run_options(self.config)
        try:
            with self.launch_lock, self.on_device() if self.stream else nullcontext():
                return dict(zip(names, self.model.run_plain(names, feeds, settings), strict=True))
        except Exception as error:
            raise run_failure(error, self.place, feeds) from None

    def on_device(self) -> AbstractContextManager[None]:
        """Hold this around a call into the CUDA provider, which changes the thread's current GPU."""
        assert self.stream is not None
        return self.stream.driver.current(self.stream.device)

    def _unload(self) -> None:
        if (stream := getattr(self, "stream", None)) is not None:
            with stream.driver.device_wide, self.on_device():
                if graphs := vars(self).pop("graphs", None):
                    graphs.clear()
                vars(self).pop("model", None)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # By then the modules that this needs may be gone.
            self._unload()

    def shrink_arena(self) -> None:
        """Give onnxruntime's idle memory back. On a GPU it blocks until queued runs are done."""
        if self.stream is None:
            self._run_nothing("cpu:0")
            return
        with self.launch_lock:
            if not self.graphs:  # A graph's scratch memory looks idle to the arena.
                with self.stream.driver.device_wide, self.on_device():
                    self._run_nothing(f"cpu:0;gpu:{self.place.device_id}")

    def free_device_memory(self) -> None:
        """Give back all that a later run can make again, graphs too. Blocks until queued runs are done."""
        with self.launch_lock:
            self.graphs.clear()
            self.shrink_arena()
        trim_caches()

    def _run_nothing(self, arenas: str) -> None:
        """Arenas shrink only at the end of a run, even a run that is stopped before its first node."""
        stopped = options.run_options(self.config, {"memory.enable_memory_arena_shrinkage": arenas})
        stopped.terminate = True
        stopped.log_severity_level = 4
        binding = self.model.new_binding()
        with suppress(Exception):
            binding.bind_output(self.outputs[0].name, ort_device(CPU))
            self.model.run_bound(binding, stopped)


_PROVIDERS_THAT_ALIAS = {CPU_PROVIDER, CUDA_PROVIDER, TENSORRT_PROVIDER}
_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def _abandon_inherited_sessions() -> None:
    """A child has none of the worker threads, so destroying a session there would wait for ever."""
    for session in list(_sessions):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
    _sessions.clear()


after_fork(_abandon_inherited_sessions)
