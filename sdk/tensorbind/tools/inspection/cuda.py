"""Which nodes CUDA leaves to the CPU, and whether CUDA graphs apply."""

from dataclasses import dataclass

import onnx

from tensorbind.config import Config
from tensorbind.errors import TensorbindError
from tensorbind.graph.analysis.placement import without_cuda_kernel
from tensorbind.graph.walking import operator_name
from tensorbind.place import Place
from tensorbind.predictor import create_predictor
from tensorbind.runtime.cuda.capture_plan import plan_capture
from tensorbind.runtime.engine import cuda_problem


@dataclass(frozen=True)
class CudaOutlook:
    """`measured_on` is the device that loaded the model. With None, the rest is estimated from the graph."""

    measured_on: str | None
    why_estimated: str | None
    cpu_nodes: list[str]
    graphs_apply: bool
    graphs_reason: str | None


def cuda_outlook(config: Config, model: onnx.ModelProto) -> CudaOutlook:
    """Load the model on a GPU if one works, and otherwise judge by its graph."""
    place = Place(config.device if config.device.startswith("cuda") else "cuda")
    problem = cuda_problem(place.device_id)
    if problem is None:
        try:
            with create_predictor(config.replace(device=str(place), cuda_graphs="auto")) as predictor:
                status = predictor.graph_status()
                return CudaOutlook(str(place), None, predictor.cpu_nodes(), status.enabled, status.reason)
        except TensorbindError as error:
            problem = str(error)
    try:
        obstacle = plan_capture(config, None).obstacle
    except TensorbindError as error:
        obstacle = str(error)
    left = [
        f"{node.name or ', '.join(node.output)} ({operator_name(node)})"
        for node in without_cuda_kernel(model)
    ]
    return CudaOutlook(None, problem, left, obstacle is None, obstacle)
