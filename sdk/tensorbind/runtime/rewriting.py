"""Gives `graph/` a model's files, and the means to run parts of it. The weights stay where they are."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from tensorbind.config import Config
from tensorbind.errors import ConfigError, ModelError, RunError
from tensorbind.graph.analysis.stepping import plan_outputs, plan_state
from tensorbind.graph.catalogue import IN_PLACE
from tensorbind.graph.editing import Target
from tensorbind.graph.outline import (
    OWN_FILE,
    Contents,
    ExternalTensor,
    is_ort_format,
    with_tensors_inside,
    without_weights,
)
from tensorbind.graph.preprocessing import preprocess
from tensorbind.graph.reading import parse_model, read_model
from tensorbind.graph.rewriting import Pass, Rewritten, apply_passes, passes_named, with_cache_in_place
from tensorbind.graph.selecting import select_outputs
from tensorbind.graph.state_plan import StatePlan
from tensorbind.graph.verification import Sample
from tensorbind.graph.walking import all_tensors, relocate, subgraphs
from tensorbind.place import CPU, Place
from tensorbind.runtime import loading, options
from tensorbind.runtime.diagnose.external_data import data_folder, external_data_problem
from tensorbind.runtime.diagnose.source import contents, skeleton
from tensorbind.runtime.engine import CPU_PROVIDER, new_session
from tensorbind.runtime.environment import ort, release
from tensorbind.runtime.failures import tidy

# The first release whose GroupQueryAttention takes `query_seqlens`.
_QUERY_LENGTHS = 1, 32


def selected_graph(config: Config) -> onnx.ModelProto | None:
    """The model without its weights, with the Config's outputs. None if it is no ONNX model."""
    model = _unweighted(config)
    if model is not None and config.outputs:
        _select(model, config, plan_state(model) if config.state == "auto" else None)
    return model


def _unweighted(config: Config) -> onnx.ModelProto | None:
    return None if is_ort_format(data := skeleton(config.model)) else read_model(data)


def _select(model: onnx.ModelProto, config: Config, plan: StatePlan | None) -> None:
    wanted, ragged = dict(config.outputs or {}), config.ragged
    state = plan.fed_back() if plan else config.state or ()
    patterns = [re.compile(".*".join(map(re.escape, each.split("*")))) for each in state]
    for name in (value.name for value in model.graph.output):
        if any(pattern.fullmatch(name) for pattern in patterns) and wanted.setdefault(name, "all") != "all":
            raise ConfigError(f"outputs: {name!r} is state, so it cannot be reduced. Use 'all'.")
    # The masks that state="auto" makes hide none of a step's own tokens.
    masks: dict[str, Any] | None = {} if plan and plan.made else None
    if ragged is not None:
        made = [(setting, name) for setting, name, _ in ragged.made()]
        masks = {name: ragged.mask_values[0] for setting, name in made if setting == "mask"}
        masks = masks or dict.fromkeys((name for setting, name in made if setting == "lengths"))
    select_outputs(model, wanted, masks)


def rewrite(
    config: Config, names: list[str], device: str, few_threads: bool, locations: Mapping[str, str]
) -> tuple[list[bytes], dict[str, Any]]:
    """The pieces of the new model's file, or none if nothing changed, and a record of what was done.

    Weights that were external stay so, under the names that `locations` gives their files.
    """
    if problem := external_data_problem(config.model, config.external_data_dir):
        raise problem
    folder = data_folder(config.model, config.external_data_dir, list(locations))
    with contents(config.model) as data:
        if (model := _unweighted(config)) is None:
            loading.load(config, CPU, [(CPU_PROVIDER, {})])  # If it is no model at all, this says why.
            raise ConfigError(
                "inputs, outputs and state='auto' need an .onnx model, not onnxruntime's own format. "
                "Use the original."
            )
        place = (
            Place(config.device if config.device.startswith("cuda") else "cuda") if device == "cuda" else CPU
        )
        plan = plan_state(model) if config.state == "auto" else None
        if config.outputs:
            _select(model, config, plan)
        if plan:
            plan_outputs(model, plan, config.outputs or {})
        means = partial(load_part, place=place), partial(_read, data, folder), Target(device, few_threads)
        first = Rewritten(model, {}, {})
        if plan and not plan.in_place and IN_PLACE in names:
            first, plan = with_cache_in_place(
                model, plan, *means, has_query_lengths=release() >= _QUERY_LENGTHS
            )
        rest = apply_passes(first.model, passes_named(name for name in names if name != IN_PLACE), *means)
        result = Rewritten(rest.model, first.applied | rest.applied, first.rejected | rest.rejected)
        record: dict[str, Any] = {"applied": result.applied, "left_out": result.rejected, "shapes": {}}
        record["state"] = plan and dataclasses.asdict(plan)
        if not result.applied and config.outputs is None and not config.inputs:
            return [], record
        if result.applied:
            record["shapes"] = _output_shapes(config, model)
            _declare(result.model, record["shapes"])
        # Last, so that the passes see the inputs that they would see without it.
        preprocess(result.model, config.inputs, device)
        relocate(result.model, locations)

        def own(tensor: ExternalTensor) -> bytes | None:
            start, length = tensor.extent
            return data[start : start + length] if tensor.location == OWN_FILE else None

        return with_tensors_inside(result.model.SerializeToString(), own), record


def rewrite_in_memory(model: onnx.ModelProto, passes: Mapping[str, Pass]) -> Rewritten:
    """For a model that holds its weights, and may run on any device. Blocks."""
    if any(tensor.external_data for tensor in all_tensors(model)):
        raise ModelError("A rewrite needs the weights, which are external. Read the model with onnx.load.")
    result = apply_passes(model, passes, load_part, lambda tensor: tensor.raw_data, Target())
    if result.applied:
        _declare(
            result.model, _output_shapes(Config(b""), parse_model(without_weights(model.SerializeToString())))
        )
    return result


def load_part(model: bytes, place: Place = CPU) -> Callable[[Sample], dict[str, Any]]:
    """The function that runs a few nodes for a check. Only a fused kernel is worth a session on a GPU."""
    settings = ort().SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level, settings.enable_cpu_mem_arena = 1, 4, False
    try:
        if (
            place.is_cuda
            and b"com.microsoft" in model
            and re.search(b"(MultiHead|GroupQuery)Attention", model)
        ):
            config = Config(model, device=str(place), threads=1, cuda={"tf32": False})
            session = loading.load(config, place, options.providers(config, place, None)).session
        else:
            session = new_session(model, settings, [CPU_PROVIDER])
    except Exception as error:
        raise ModelError(tidy(str(error))) from None
    names = [value.name for value in session.get_outputs()]

    def run(feeds: Sample) -> dict[str, Any]:
        try:
            return dict(zip(names, session.run(None, dict(feeds)), strict=True))
        except Exception as error:
            raise RunError(tidy(str(error))) from None

    return run


def _read(data: Contents, folder: Path | None, tensor: onnx.TensorProto) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    start, length = int(entries.get("offset", 0)), int(entries.get("length", 0))
    if entries["location"] == OWN_FILE:
        return data[start : start + length]
    item = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    with Path(folder or "", entries["location"]).open("rb") as file:
        file.seek(start)
        return file.read(length or item * math.prod(tensor.dims))


def _output_shapes(config: Config, model: onnx.ModelProto) -> dict[str, list[Any]]:
    """What onnxruntime infers. No shape follows from a large tensor's values, so those become inputs."""
    light = onnx.ModelProto()
    light.CopyFrom(model)
    light.ir_version = max(light.ir_version, 4)
    inputs = {value.name for value in light.graph.input}
    for graph in [light.graph, *subgraphs(light.graph.node)]:
        tensors = {t.name: t for t in graph.initializer if t.external_data}
        tensors |= {n.output[0]: n.attribute[0].t for n in graph.node if _is_large_constant(n)}
        for name, tensor in tensors.items():
            if name not in inputs:
                inputs.add(name)
                light.graph.input.append(
                    onnx.helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
                )
        for index in reversed([at for at, tensor in enumerate(graph.initializer) if tensor.external_data]):
            del graph.initializer[index]
        for index in reversed([at for at, node in enumerate(graph.node) if _is_large_constant(node)]):
            del graph.node[index]
    quiet = config.replace(threads=1, profile=None, log_level="fatal", session_options={})
    settings = options.session_options(quiet, CPU)
    session = new_session(light.SerializeToString(), settings, [CPU_PROVIDER])
    return {value.name: value.shape for value in session.get_outputs()}


def _declare(model: onnx.ModelProto, shapes: Mapping[str, list[Any]]) -> None:
    """State the outputs' shapes, which may no longer be inferred from the new nodes."""
    for value in model.graph.output:
        if shapes[value.name] and (element := value.type.tensor_type.elem_type):
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(element, shapes[value.name]))


def _is_large_constant(node: onnx.NodeProto) -> bool:
    return node.op_type == "Constant" and bool(node.attribute[0].t.external_data)
