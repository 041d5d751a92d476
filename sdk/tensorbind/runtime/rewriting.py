"""Gives `graph/` a model's files, and the means to run parts of it. The weights stay where they are."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from tensorbind.config import Config
from tensorbind.errors import ConfigError, ModelError, RunError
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
from tensorbind.graph.rewriting import Pass, Rewritten, apply_passes, passes_named
from tensorbind.graph.selecting import select_outputs
from tensorbind.graph.verification import Sample
from tensorbind.graph.walking import all_tensors, relocate, subgraphs
from tensorbind.place import CPU, Place
from tensorbind.runtime import loading, options
from tensorbind.runtime.diagnose.external_data import data_folder, external_data_problem
from tensorbind.runtime.diagnose.source import contents, skeleton
from tensorbind.runtime.engine import CPU_PROVIDER
from tensorbind.runtime.environment import ort
from tensorbind.runtime.failures import tidy


def selected_graph(config: Config) -> onnx.ModelProto | None:
    """The model without its weights, with the Config's outputs. None if it is no ONNX model."""
    model = None if is_ort_format(data := skeleton(config.model)) else read_model(data)
    if model is None or config.outputs is None:
        return model
    wanted, ragged = dict(config.outputs), config.ragged
    patterns = [re.compile(".*".join(map(re.escape, each.split("*")))) for each in config.state or ()]
    for name in (value.name for value in model.graph.output):
        if any(pattern.fullmatch(name) for pattern in patterns) and wanted.setdefault(name, "all") != "all":
            raise ConfigError(f"outputs: {name!r} is state, so it cannot be reduced. Use 'all'.")
    masks: dict[str, Any] | None = None
    if ragged is not None:
        made = [(setting, name) for setting, name, _ in ragged.made()]
        masks = {name: ragged.mask_values[0] for setting, name in made if setting == "mask"}
        masks = masks or dict.fromkeys((name for setting, name in made if setting == "lengths"))
    select_outputs(model, wanted, masks)
    return model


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
        if (model := selected_graph(config)) is None:
            loading.load(config, CPU, [(CPU_PROVIDER, {})])  # If it is no model at all, this says why.
            raise ConfigError(
                "inputs and outputs need an .onnx model, not onnxruntime's own format. Use the original."
            )
        place = (
            Place(config.device if config.device.startswith("cuda") else "cuda") if device == "cuda" else CPU
        )
        passes, read = passes_named(names), partial(_read, data, folder)
        result = apply_passes(
            model, passes, partial(load_part, place=place), read, Target(device, few_threads)
        )
        record: dict[str, Any] = {"applied": result.applied, "left_out": result.rejected, "shapes": {}}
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
        if place.is_cuda and b"com.microsoft" in model and b"MultiHeadAttention" in model:
            config = Config(model, device=str(place), threads=1, cuda={"tf32": False})
            session = loading.load(config, place, options.providers(config, place, None)).session
        else:
            session = ort().InferenceSession(model, settings, [CPU_PROVIDER], enable_fallback=0)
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
    settings = options.session_options(config.replace(threads=1, profile=None, log_level="fatal"), CPU)
    session = ort().InferenceSession(light.SerializeToString(), settings, [CPU_PROVIDER], enable_fallback=0)
    return {value.name: value.shape for value in session.get_outputs()}


def _declare(model: onnx.ModelProto, shapes: Mapping[str, list[Any]]) -> None:
    """State the outputs' shapes, which may no longer be inferred from the new nodes."""
    for value in model.graph.output:
        if shapes[value.name] and (element := value.type.tensor_type.elem_type):
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(element, shapes[value.name]))


def _is_large_constant(node: onnx.NodeProto) -> bool:
    return node.op_type == "Constant" and bool(node.attribute[0].t.external_data)
