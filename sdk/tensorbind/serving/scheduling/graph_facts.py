"""What a model's graph says about how it may be scheduled."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from tensorbind.graph.analysis.rows import UNREADABLE, Rows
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
    uncounted: tuple[str, ...] = ()
    """The outputs whose first axis is not known to be the batch."""


def examine(model: onnx.ModelProto | None, outputs: Sequence[str]) -> GraphFacts:
    """`outputs` are those that clients can get."""
    if model is None:
        return GraphFacts(UNREADABLE, uncounted=tuple(outputs))
    nodes, rows = model.graph.node, Rows(model)
    return GraphFacts(
        rows.obstacle(dict.fromkeys(outputs, 0)),
        all(node.domain in ("", "ai.onnx.ml") and node.op_type not in _SIZED_BY_VALUES for node in nodes),
        tuple(name for name in outputs if not rows.count_matches(name)),
    )
