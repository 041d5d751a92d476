"""`tensorbind inspect`."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

import typer

from tensorbind.cli.failures import CHECK_FAILED
from tensorbind.cli.options import Device, Json, Model
from tensorbind.cli.output import note, progress, show, table
from tensorbind.cli.wording import counted, passes_lines

if TYPE_CHECKING:
    from rich.console import RenderableType

    from tensorbind.graph.specs import TensorSpec
    from tensorbind.tools.inspection import Inspection

_LISTED = 12


def inspect(model: Model, device: Device = None, as_json: Json = False) -> None:
    """Show a model's inputs, outputs and size, and how it would run."""
    from tensorbind.tools import inspect_model
    from tensorbind.tools.sources import config_of

    with progress("Loading the model"):
        result = inspect_model(config_of(model, device=device))
    show(result, _view(result), as_json=as_json)
    if result.load_error:
        note(f"Error: {result.load_error}")
        raise typer.Exit(CHECK_FAILED)


def _view(result: "Inspection") -> Iterator["RenderableType"]:
    from rich.filesize import decimal

    external = (
        f" with {counted(len(result.external_files), 'external file')}" if result.external_files else ""
    )
    opsets = ", ".join(f"{domain} {version}" for domain, version in result.opsets.items())
    yield str(result.model)
    yield f"Size: {decimal(result.size_bytes)}{external}, {counted(result.parameters, 'parameter')}"
    yield f"Opsets: {opsets} (IR version {result.ir_version})"
    if result.producer:
        yield f"Producer: {result.producer}"
    operators = [f"{name} {count}" for name, count in result.operators.items()]
    yield f"Nodes: {result.nodes:,} ({_some(operators)})"
    if result.metadata:
        yield f"Metadata: {_some([f'{key}={value[:40]!r}' for key, value in result.metadata.items()])}"
    yield from passes_lines(result.passes.applied, result.passes.left_out)
    if result.passes.unpads or result.passes.unpad_obstacle:
        yield "Padding: " + (
            "dropped" if result.passes.unpads else f"kept, because {result.passes.unpad_obstacle}"
        )
    sides = {"Input": result.inputs, "Overridable": result.overridable, "Output": result.outputs}
    for side, specs in sides.items():
        if specs:
            yield ""
            yield table([side, "Type", "Shape"], ([one.name, _type(one), one.shape_text] for one in specs))

    cuda = result.cuda
    yield ""
    yield f"On {cuda.measured_on}:" if cuda.measured_on else "On CUDA (estimated from the operators):"
    yield f"  Nodes on the CPU: {_some(cuda.cpu_nodes)}"
    yield f"  CUDA graphs: {'apply' if cuda.graphs_apply else f'do not apply: {cuda.graphs_reason}'}"
    for setting, value in result.suggested.items():
        yield ""
        yield f"The model seems to want this {setting} setting in its Config file:"
        if isinstance(value, dict):
            yield f"  [{setting}]"
        items = value.items() if isinstance(value, dict) else [(setting, value)]
        yield from (f"  {_toml_key(key)} = {_toml(item)}" for key, item in items)
    for setting, reason in result.not_suggested.items():
        yield ""
        yield f"A {setting} setting seemed to fit, but is not suggested. {reason}"


def _some(items: list[str]) -> str:
    more = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return f"{', '.join(items[:_LISTED])}{more}" or "none"


def _type(spec: "TensorSpec") -> str:
    elements = "" if spec.dtype is None else str(spec.dtype)
    text = elements if spec.kind == "tensor" else f"{spec.kind} of {elements}".removesuffix(" of ")
    return f"optional {text}" if spec.optional else text


def _toml_key(key: str) -> str:
    return key if key.isascii() and key.isidentifier() else _toml(key)


def _toml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
