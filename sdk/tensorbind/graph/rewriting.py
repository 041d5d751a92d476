"""Applies passes. One that raises, or whose rewrite fails its check, is left out."""

import importlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import onnx

from tensorbind.graph import catalogue
from tensorbind.graph.editing import Graph, ReadTensor, Target
from tensorbind.graph.passes.cache import UnsuitableError, append_cache_in_place
from tensorbind.graph.state_plan import StatePlan
from tensorbind.graph.verification import Load
from tensorbind.graph.walking import opset_of

Pass = Callable[[Graph], object]

# Before this, operands were broadcast by attributes.
_OLDEST_OPSET = 7


@dataclass(frozen=True)
class Rewritten:
    """`applied` counts the places that each pass changed. `rejected` says why others were not."""

    model: onnx.ModelProto
    applied: dict[str, int]
    rejected: dict[str, str]


def passes_named(names: Iterable[str]) -> dict[str, Pass]:
    modules = {name: f"tensorbind.graph.passes.{catalogue.PASSES[name].module}" for name in names}
    return {name: getattr(importlib.import_module(module), name) for name, module in modules.items()}


def portable_passes() -> dict[str, Pass]:
    """Those that write only ONNX's own operators, and suit any device."""
    return passes_named(name for name, entry in catalogue.PASSES.items() if "any" in entry.devices)


def apply_passes(
    model: onnx.ModelProto, passes: Mapping[str, Pass], load: Load, read: ReadTensor, target: Target
) -> Rewritten:
    """With nothing applied, the result holds `model` itself. Blocks."""
    if opset_of(model) < _OLDEST_OPSET:
        return Rewritten(model, {}, dict.fromkeys(passes, f"the model's opset is below {_OLDEST_OPSET}"))
    graph, applied, rejected = Graph(model, load, read, target), {}, {}
    for name, step in passes.items():
        graph.begin_pass()
        try:
            step(graph)
        except Exception as error:  # What it changed before was checked, and stays.
            graph.refusals.append(_raised(error))
        if graph.changes:
            applied[name] = graph.changes
        if graph.refusals:
            rejected[name] = graph.refusals[0] + f" ({len(graph.refusals)} places)" * (
                len(graph.refusals) > 1
            )
    return Rewritten(graph.to_model() if applied else model, applied, rejected)


def with_cache_in_place(
    model: onnx.ModelProto,
    plan: StatePlan,
    load: Load,
    read: ReadTensor,
    target: Target,
    *,
    has_query_lengths: bool,
) -> tuple[Rewritten, StatePlan]:
    """Either every layer appends to its cache, or the model and the plan stay as they are. Blocks."""
    if all(piece.kind != "grows" for piece in plan.pieces):
        return Rewritten(model, {}, {}), plan
    graph = Graph(model, load, read, target)
    try:
        changed = append_cache_in_place(graph, plan, has_query_lengths=has_query_lengths)
        return Rewritten(graph.to_model(), {catalogue.IN_PLACE: len(plan.pieces) // 2}, {}), changed
    except Exception as error:
        reason = str(error) if isinstance(error, UnsuitableError) else _raised(error)
        return Rewritten(model, {}, {catalogue.IN_PLACE: reason}), plan


def _raised(error: Exception) -> str:
    return f"it raised {type(error).__name__}: {str(error)[:200]}"
