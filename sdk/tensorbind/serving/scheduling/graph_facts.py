"""What a model's graph says about how it may be scheduled."""

from dataclasses import dataclass
from pathlib import Path

from tensorbind.graph.analysis.rows import row_obstacle
from tensorbind.graph.reading import read_model
from tensorbind.graph.walking import names

_SIZED_BY_VALUES = names(
    "AffineGrid BlackmanWindow CenterCropPad Col2Im ConstantOfShape DFT Expand HammingWindow HannWindow If "
    "ImageDecoder Loop MaxUnpool MelWeightMatrix NonMaxSuppression OneHot Pad Range RegexFullMatch Resize "
    "Scan SequenceMap STFT Tile Upsample"
)


@dataclass(frozen=True)
class GraphFacts:
    obstacle: str | None
    """Why rows are not known to be independent, or None if they are."""
    steady_cost: bool = False
    """Whether the shapes of the inputs bound the time of a run."""
    quantizes_dynamically: bool = False
    """Whether activations are scaled by their range over the whole batch."""


def examine(source: Path | bytes) -> GraphFacts:
    """Read the graph, without its external weights."""
    model = read_model(source)
    if model is None:
        return GraphFacts("the file is not in the ONNX format")
    nodes = model.graph.node
    return GraphFacts(
        row_obstacle(model),
        all(node.domain in ("", "ai.onnx.ml") and node.op_type not in _SIZED_BY_VALUES for node in nodes),
        any(node.op_type.startswith("DynamicQuantize") for node in nodes),
    )
