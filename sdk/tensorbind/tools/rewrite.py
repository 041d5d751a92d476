"""The passes, for a model that is in memory."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

import onnx

from tensorbind.graph.rewriting import Pass, Rewritten, portable_passes
from tensorbind.graph.sampling import first_mismatch, run_all
from tensorbind.graph.verification import Sample
from tensorbind.runtime.plain import load_on_cpu
from tensorbind.runtime.rewriting import rewrite_in_memory

__all__ = ["Rewritten", "rewrite"]

_PORTABLE: Mapping[str, Pass] = MappingProxyType(portable_passes())


def rewrite(
    model: onnx.ModelProto,
    samples: Sequence[Sample] | None = None,
    *,
    rewrites: Mapping[str, Pass] = _PORTABLE,
    tolerance: float = 1e-4,
) -> Rewritten:
    """A faster model of ONNX's own operators, with the same inputs, outputs and results. Blocks.

    Each rewrite is checked on the nodes that it replaces. With `samples`, both whole models also run on
    those, and nothing is applied if an output moves by more than `tolerance`. `model` is not changed, and
    with nothing applied the result holds it. The weights must be loaded and under 2 GiB.
    """
    result = rewrite_in_memory(model, rewrites)
    if not result.applied or not samples:
        return result
    expected, found = (run_all(load_on_cpu, each, samples) for each in (model, result.model))
    fault = first_mismatch(expected, found, tolerance)
    return Rewritten(model, {}, result.rejected | dict.fromkeys(result.applied, fault)) if fault else result
