"""Gathers what `tensorbind inspect` shows."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from tensorbind.config import Config
from tensorbind.errors import ModelError, TensorbindError
from tensorbind.graph.reading import declared_spec, read_model
from tensorbind.graph.specs import TensorSpec
from tensorbind.graph.walking import all_graphs, all_nodes, operator_name
from tensorbind.predictor import create_predictor
from tensorbind.runtime import model_version
from tensorbind.runtime.optimizing import AppliedPasses
from tensorbind.tools.inspection.advice import advise
from tensorbind.tools.inspection.cuda import CudaOutlook, cuda_outlook
from tensorbind.tools.sources import Source, config_of


@dataclass(frozen=True)
class Inspection:
    """A model as its file declares it."""

    model: Path | None
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    overridable: list[TensorSpec]
    """Inputs that have a stored value."""
    opsets: dict[str, int]
    ir_version: int
    producer: str
    metadata: dict[str, str]
    size_bytes: int
    """The file and its external weights."""
    external_files: list[Path]
    parameters: int
    nodes: int
    operators: dict[str, int]
    passes: AppliedPasses
    cuda: CudaOutlook
    suggested: dict[str, Any]
    """Config settings that the model seems to want, and that gave its own results in a trial."""
    not_suggested: dict[str, str]
    """For a setting that seemed to fit, why its trial failed."""
    load_error: str | None
    """Why a predictor cannot be made, though the file is ONNX."""


def inspect_model(source: Source) -> Inspection:
    """Describe a model. It is loaded to prove that it can be, and run on made-up inputs alone. Blocks."""
    config = config_of(source, optimized_cache=False).replace(profile=None)
    failure, passes = None, AppliedPasses()
    try:
        with create_predictor(config) as predictor:
            passes = predictor.applied_passes()
    except TensorbindError as error:
        failure = error
    model = read_model(config.model)
    if model is None:
        raise failure or ModelError(
            "The model is in onnxruntime's own format, which runs but cannot be inspected. "
            "Inspect the .onnx file that it was made from."
        )

    stored = {tensor.name for tensor in model.graph.initializer}
    declared = [declared_spec(value) for value in model.graph.input]
    inputs = [spec for spec in declared if spec.name not in stored]
    outputs = [declared_spec(value) for value in model.graph.output]
    nodes = all_nodes(model)
    suggested, not_suggested = ({}, {}) if failure else advise(config, model)
    path = config.model if isinstance(config.model, Path) else None
    weights = [] if failure else _weight_files(config)
    own_size = len(config.model) if isinstance(config.model, bytes) else config.model.stat().st_size
    return Inspection(
        model=path,
        inputs=inputs,
        outputs=outputs,
        # Before IR version 4 every initializer had to be listed as an input.
        overridable=[spec for spec in declared if spec.name in stored and model.ir_version >= 4],
        opsets={one.domain or "ai.onnx": one.version for one in model.opset_import},
        ir_version=model.ir_version,
        producer=f"{model.producer_name} {model.producer_version}".strip(),
        metadata={entry.key: entry.value for entry in model.metadata_props},
        size_bytes=own_size + sum(file.stat().st_size for file in weights),
        external_files=weights,
        parameters=_count_parameters(model),
        nodes=len(nodes),
        operators=dict(Counter(map(operator_name, nodes)).most_common()),
        passes=passes,
        cuda=cuda_outlook(config, model),
        suggested=suggested,
        not_suggested=not_suggested,
        load_error=str(failure) if failure else None,
    )


def _count_parameters(model: onnx.ModelProto) -> int:
    """The elements of all initializers and Constant nodes, since exporters keep weights in either."""
    tensors = [tensor for graph in all_graphs(model) for tensor in graph.initializer]
    constants = [node for node in all_nodes(model) if node.op_type == "Constant"]
    tensors += [attribute.t for node in constants for attribute in node.attribute if attribute.HasField("t")]
    return sum(math.prod(tensor.dims) for tensor in tensors)


def _weight_files(config: Config) -> list[Path]:
    return [path for path in model_version.files(config) if path not in (config.model, *config.custom_ops)]
