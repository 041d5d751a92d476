"""Finds out what a caller's options and providers come to, since SessionOptions shows only some of them."""

import base64
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tensorbind.config import Config
from tensorbind.errors import TensorbindError
from tensorbind.graph.outline import RANDOM_OPERATORS, may_be_random
from tensorbind.place import CPU, Place
from tensorbind.runtime.diagnose import external_files
from tensorbind.runtime.diagnose.source import skeleton
from tensorbind.runtime.engine import CPU_PROVIDER, CUDA_PROVIDER, new_session
from tensorbind.runtime.environment import ort
from tensorbind.runtime.failures import tidy
from tensorbind.runtime.model_cache import remembered
from tensorbind.runtime.model_version import Stamps
from tensorbind.runtime.weights import FOLDER_ENTRY

Providers: TypeAlias = tuple[Any, Any]
"""`providers` and `provider_options`, as InferenceSession takes them."""

# Raise it when the probe changes, so that cached ones are made again.
_VERSION = 1
# The CPU's build lists Azure's provider first. It runs only operators of its own.
ON_THE_CPU = {CPU_PROVIDER, "AzureExecutionProvider"}
_KNOWN_DOMAINS = {"", "ai.onnx", "ai.onnx.ml", "com.microsoft"}
# These go by the model's own file, or by its nodes.
_UNUSUAL_ENTRIES = (
    FOLDER_ENTRY,
    "ep.context_enable",
    "optimization.disable_specified_optimizers",
    "session.collect_node_memory_stats_to_file",
    "session.layer_assignment_settings",
    "session.load_model_format",
    "session.record_ep_graph_assignment_info",
    "session.resource_cuda_partitioning_settings",
)
_PROBE_DATA = "tensorbind-probe.bin"


class LeftAloneError(TensorbindError):
    """Says why a model goes to onnxruntime as it is."""


def check_readable_options(options: Any) -> None:
    """Raises LeftAloneError for what the options show."""
    if options.graph_optimization_level != ort().GraphOptimizationLevel.ORT_ENABLE_ALL:
        raise LeftAloneError("its graph_optimization_level is lowered")
    if options.enable_profiling or options.optimized_model_filepath:
        raise LeftAloneError("its options write a profile or an optimised model")
    if options.has_providers():
        raise LeftAloneError("its options bring their own providers")
    for key in _UNUSUAL_ENTRIES:
        with suppress(RuntimeError):  # It is not set.
            if options.get_session_config_entry(key) not in ("", "0", "ONNX"):
                raise LeftAloneError(f"its options set {key}")


@dataclass
class Probe:
    """A session with the caller's options and providers, on a tiny model with the real one's names."""

    session: Any
    survey: dict[str, Any]

    @classmethod
    def load(cls, config: Config, version: Stamps, options: Any, providers: Providers) -> "Probe":
        """Raises LeftAloneError. It imports `onnx` unless the model's survey is cached."""
        survey = remembered(config, version, ("probe", _VERSION), lambda: _survey(config))
        if "obstacle" in survey:
            raise LeftAloneError(survey["obstacle"])
        source: str | bytes = (data := base64.b64decode(survey["probe"]))
        with ExitStack() as stack:
            if survey["is_external"]:  # Options that give such files in memory then refuse it.
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
                (folder / _PROBE_DATA).write_bytes(bytes(4))
                Path(source := str(folder / "probe.onnx")).write_bytes(data)
            try:
                return cls(new_session(source, options, providers[0], provider_options=providers[1]), survey)
            except Exception as error:
                reason = tidy(str(error))[:200].rstrip(".")
                raise LeftAloneError(f"what its options do cannot be known ({reason})") from None

    def started(self, asked: Providers) -> Providers:
        """Without those that failed to start, so that onnxruntime complains of each only once."""
        providers, options = asked
        names = [each if isinstance(each, str) else each[0] for each in providers or ()]
        kept = [names.index(name) for name in self.session.get_providers() if name in names]
        if len(kept) == len(names):
            return asked
        return [providers[at] for at in kept], options and [options[at] for at in kept]

    def place(self) -> Place:
        """Where the session really runs. Raises LeftAloneError for a provider that the passes do not know."""
        providers = [name for name in self.session.get_providers() if name not in ON_THE_CPU]
        if others := [name for name in providers if name != CUDA_PROVIDER]:
            raise LeftAloneError(f"{others[0]} runs it")
        if not providers or self.session.get_providers()[0] == CPU_PROVIDER:
            if providers:
                raise LeftAloneError("it is divided between the CPU's provider and CUDA's")
            return CPU
        options = self.session.get_provider_options()[CUDA_PROVIDER]
        if options.get("enable_cuda_graph", "0") != "0":
            raise LeftAloneError("it runs as a CUDA graph")
        return Place(f"cuda:{options.get('device_id', 0)}")

    def check_overrides(self) -> None:
        """Raises LeftAloneError if the options replace a weight, or fix a free axis."""
        first, *inputs = self.session.get_inputs()
        if _fixed_axes(value.shape for value in inputs) != self.survey["fixed_axes"]:
            raise LeftAloneError("its options fix the size of a free axis")
        expected, quiet = np.arange(1 - self.survey["length"], 1, dtype=np.float32), ort().RunOptions()
        quiet.log_severity_level = 4
        try:  # Below the Python class, which would ask for the inputs that are not read.
            (found,) = self.session._sess.run(
                [self.session.get_outputs()[0].name], {first.name: expected[:1]}, quiet
            )
        except Exception:  # A weight of another type or rank.
            found = None
        if found is None or not np.array_equal(found, expected):
            raise LeftAloneError("its options replace some of its weights")

    def copy_of_options(self) -> Any:
        return self.session._sess.session_options


def _fixed_axes(shapes: Iterable[Any]) -> int:
    return sum(isinstance(dim, int) and dim >= 0 for shape in shapes for dim in shape or ())


def _survey(config: Config) -> dict[str, Any]:
    from tensorbind.graph.probe import probe_of
    from tensorbind.graph.reading import read_model, required_inputs
    from tensorbind.graph.walking import all_nodes

    is_external = bool(external_files(config.model))
    if (model := read_model(data := skeleton(config.model))) is None:
        return {"obstacle": "it cannot be read as an ONNX model"}
    if is_external and isinstance(config.model, bytes):
        return {"obstacle": "it is in bytes, with weights in other files"}
    domains = _KNOWN_DOMAINS | {function.domain for function in model.functions}
    is_random = may_be_random(data)
    for node in all_nodes(model):
        if node.domain not in domains:
            return {"obstacle": "it has a custom operator"}
        # Under `set_seed`, such a node's numbers follow from its place in the graph.
        draws = is_random and node.op_type in (*RANDOM_OPERATORS, "Dropout")
        if draws and all(attribute.name != "seed" for attribute in node.attribute):
            return {
                "obstacle": f"its {node.op_type} node has no seed of its own, and would draw other numbers"
            }
    probe, length = probe_of(model, _PROBE_DATA if is_external else None)
    fixed_axes = _fixed_axes(spec.shape for spec in required_inputs(model))
    text = base64.b64encode(probe).decode()
    return {"probe": text, "length": length, "is_external": is_external, "fixed_axes": fixed_axes}
