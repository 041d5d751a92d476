"""`tensorbind optimize`."""

from pathlib import Path
from typing import Annotated

import typer

from tensorbind.cli.options import Device, Json, Model, Threads
from tensorbind.cli.output import progress, show
from tensorbind.cli.wording import passes_lines


def optimize(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The ONNX file to write.")],
    portable: Annotated[
        bool, typer.Option(help="Write only what suits any device and runtime. Otherwise, what runs here.")
    ] = True,
    device: Device = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Write a model after the passes, as plain ONNX."""
    from tensorbind.tools import optimize_model
    from tensorbind.tools.overwriting import check_not_read
    from tensorbind.tools.sources import config_of

    check_not_read(output, model)
    with progress("Rewriting the model"):
        result = optimize_model(config_of(model, device=device, threads=threads), output, portable=portable)
    show(result, [*passes_lines(result.applied, result.left_out), f"Wrote {result.written}"], as_json=as_json)
