"""Rewrites of ONNX graphs that onnxruntime does not make itself, checked against the original's results."""

from collections.abc import Mapping, Sequence

import onnx

from tensorbind.graph import rewriting
from tensorbind.graph.rewriting import PASSES, Pass, Rewritten
from tensorbind.graph.verification import Sample
from tensorbind.runtime.plain import load_on_cpu

__all__ = ["Rewritten", "rewrite"]


def rewrite(
    model: onnx.ModelProto,
    samples: Sequence[Sample] | None = None,
    *,
    rewrites: Mapping[str, Pass] = PASSES,
    tolerance: float = 1e-4,
) -> Rewritten:
    """A faster model with the same inputs, outputs and results. `model` is not changed.

    Both models run on the CPU on `samples`, or on random inputs if there are none. A rewrite that moves a
    value by more than `tolerance`, or that cannot be checked, is left out. With nothing applied, the result
    holds `model` itself. The weights must be loaded and under 2 GiB. Blocks.
    """
    return rewriting.apply_passes(load_on_cpu, model, samples, rewrites, tolerance)
