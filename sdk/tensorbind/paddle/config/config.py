"""Config, and the calls that decide where and how the model runs."""

import copy
import warnings
from pathlib import Path
from typing import Any, Self

from tensorbind import config as native
from tensorbind.config.config import MAX_THREADS
from tensorbind.paddle.config.ignored import IgnoredCalls
from tensorbind.paddle.config.model import ModelCalls
from tensorbind.paddle.config.record import PathLike, Record, integer, precision
from tensorbind.paddle.config.refused import RefusedCalls
from tensorbind.paddle.enums import PrecisionType
from tensorbind.paddle.errors import UnsupportedError, WrongArgumentError
from tensorbind.runtime import engine
from tensorbind.runtime.cores import usable_cores

_PROFILE_PREFIX = "tensorbind_profile"


class Config(ModelCalls, IgnoredCalls, RefusedCalls):
    """Paddle's Config: `Config()`, `Config(other)`, or `Config(...)` with the arguments of `set_model`.

    Unlike Paddle's, it may make any number of predictors.
    """

    Precision = PrecisionType
    Float32, Int8, Half, Bfloat16 = tuple(PrecisionType)

    def __init__(self, model: "PathLike | Config | None" = None, second: PathLike | None = None, /) -> None:
        if isinstance(model, Config) and second is None:
            self._record = copy.deepcopy(model._record)
            return
        self._record = Record()
        if model is not None or second is not None:
            self.set_model(model, second)  # type: ignore[arg-type]  # It refuses what is no path.

    def __copy__(self) -> Self:
        return type(self)(self)

    def enable_use_gpu(
        self,
        memory_pool_init_size_mb: int,
        device_id: int = 0,
        precision_mode: PrecisionType = PrecisionType.Float32,
    ) -> None:
        """Run on a CUDA device. Where there is none this warns and stays on the CPU, as Paddle does."""
        megabytes = integer(memory_pool_init_size_mb, "memory_pool_init_size_mb")
        device_id, mode = integer(device_id, "device_id"), precision(precision_mode)
        if device_id < 0:
            raise WrongArgumentError(f"device_id is {device_id}, and devices are numbered from 0.")
        record = self._record
        if problem := engine.cuda_problem(0):
            record.ignored["enable_use_gpu"] = "CUDA does not work here"
            message = f"enable_use_gpu() has no effect, and the model will run on the CPU. {problem}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return
        record.gpu, record.gpu_id, record.pool_megabytes, record.gpu_precision = (
            True,
            device_id,
            megabytes,
            mode,
        )
        self._note_precision("enable_use_gpu", mode)

    def disable_gpu(self) -> None:
        self._record.gpu = self._record.tensorrt = self._record.cuda_graphs = False

    def use_gpu(self) -> bool:
        return self._record.gpu

    def gpu_device_id(self) -> int:
        return self._record.gpu_id

    def memory_pool_init_size_mb(self) -> int:
        return self._record.pool_megabytes

    def fraction_of_gpu_memory_for_pool(self) -> float:
        """Always 0: no memory is reserved ahead of need."""
        return 0.0

    def enable_tensorrt_engine(
        self,
        workspace_size: int = 1 << 30,
        max_batch_size: int = 1,
        min_subgraph_size: int = 3,
        precision_mode: PrecisionType = PrecisionType.Float32,
        use_static: bool = False,
        use_calib_mode: bool = True,
        use_cuda_graph: bool = False,
    ) -> None:
        """Use onnxruntime's TensorRT provider. It chooses its own workspace, batch and subgraph sizes."""
        record, mode = self._record, precision(precision_mode)
        if not record.gpu:
            raise UnsupportedError(
                "enable_tensorrt_engine() needs a GPU. Call enable_use_gpu() first, where CUDA works."
            )
        record.tensorrt, record.tensorrt_precision, record.cuda_graphs = True, mode, bool(use_cuda_graph)
        self._note_precision("enable_tensorrt_engine", mode)

    def tensorrt_engine_enabled(self) -> bool:
        return self._record.tensorrt

    def tensorrt_precision_mode(self) -> PrecisionType:
        return self._record.tensorrt_precision

    def set_cpu_math_library_num_threads(self, threads: int, /) -> None:
        """Set the threads of one run. No more are started than the process has cores."""
        self._record.threads = integer(threads, "The number of threads")

    def cpu_math_library_num_threads(self) -> int:
        return self._record.threads

    def switch_ir_optim(self, x: bool = True) -> None:
        """False leaves out tensorbind's rewrites and all but onnxruntime's basic ones."""
        self._record.ir_optim = bool(x)

    def ir_optim(self) -> bool:
        return self._record.ir_optim

    def set_optimization_level(self, opt_level: int = 2) -> None:
        """0 is as `switch_ir_optim(False)`, 1 adds onnxruntime's fusions, and 2 or more is everything."""
        self._record.optimization_level = integer(opt_level, "opt_level")

    def enable_save_optim_model(self, save_optimized_model: bool = False) -> None:
        """Keep onnxruntime's optimised graph in the cache, and load it next time."""
        self._record.keep_optimized = bool(save_optimized_model)

    def use_optimized_model(self, x: bool = True) -> None:
        self.enable_save_optim_model(x)

    def enable_onnxruntime(self) -> None:
        """Every model runs on onnxruntime already."""
        self._record.onnxruntime = True

    def disable_onnxruntime(self) -> None:
        self._record.onnxruntime = False
        self._record.ignored["disable_onnxruntime"] = "every model runs on onnxruntime"

    def onnxruntime_enabled(self) -> bool:
        return self._record.onnxruntime

    def enable_ort_optimization(self) -> None:
        self.switch_ir_optim(True)

    def enable_profile(self) -> None:
        """Write onnxruntime's profile to `tensorbind_profile*.json` in the working folder."""
        self._record.profile = True

    def summary(self) -> str:
        """A table of the settings in effect, and of the calls that were made and have no meaning here."""
        record, settings = self._record, self._settings()
        model = "in memory" if record.buffers else record.program or record.folder
        applied = {"model": model, "params_file": record.parameters, **settings.pop("cuda", {}), **settings}
        rows = [(name, str(value)) for name, value in applied.items() if value]
        ignored = [(name, f"ignored: {reason}") for name, reason in record.ignored.items()]
        return _table([("Option", "Value")], rows, ignored)

    def to_tensorbind_config(self) -> native.Config:
        """The same as a `tensorbind.Config`. Blocks while the model is converted, unless it is cached."""
        settings = self._settings()
        model = self._onnx_model()
        record = self._record
        if record.gpu or record.profile or record.keep_optimized:
            return native.Config(model, **settings)
        # What is left needs no checking, and building pydantic's validators would take a tenth of a start.
        model = model.absolute() if isinstance(model, Path) else model
        return native.Config.model_construct(
            model=model, cuda=native.CudaOptions.model_construct(), **settings
        )

    def _settings(self) -> dict[str, Any]:
        record = self._record
        level = min(max(record.optimization_level, 0), 2) if record.ir_optim else 0
        cache = Path(record.cache_folder) if record.cache_folder else None
        settings: dict[str, Any] = {
            "device": f"cuda:{record.gpu_id}" if record.gpu else "cpu",
            # Clients ask for 10 whatever the machine, and threads that share a core spin against each other.
            "threads": min(max(record.threads, 1), usable_cores(), MAX_THREADS),
            "optimization": ("basic", "extended", "all")[level],
            "optimized_cache": record.keep_optimized and (cache or True),
            "profile": _PROFILE_PREFIX if record.profile else None,
        }
        if record.gpu:
            mode = record.tensorrt_precision if record.tensorrt else record.gpu_precision
            settings["cuda_graphs"] = record.cuda_graphs and "auto"
            settings["cuda"] = {
                "float16": mode is PrecisionType.Half,
                "tensorrt": record.tensorrt,
                "engine_cache": cache if record.tensorrt else None,
            }
        return settings

    def _note_precision(self, call: str, mode: PrecisionType) -> None:
        if mode in (PrecisionType.Int8, PrecisionType.Bfloat16):
            self._record.ignored[f"{call}({mode.name})"] = "the model keeps its own precision"


def _table(*sections: list[tuple[str, str]]) -> str:
    left, right = (max(len(row[side]) for rows in sections for row in rows) for side in (0, 1))
    rule = f"+-{'-' * left}-+-{'-' * right}-+"
    lines = ["", rule]
    for rows in filter(None, sections):
        lines += [*(f"| {name:{left}} | {value:{right}} |" for name, value in rows), rule]
    return "\n".join(lines) + "\n"
