"""`tensorbind run`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorbind.cli.options import Bgr, Device, InputFiles, Json, Lods, Model, Only, Shapes, Threads
from tensorbind.cli.output import progress, show, table
from tensorbind.cli.wording import number

if TYPE_CHECKING:
    from rich.console import RenderableType

    from tensorbind.tools.run import OutputSummary, RunResult

_MOST_SHOWN = 40


def run(
    model: Model,
    inputs: InputFiles = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Save the outputs as .npz, .npy, .json or .csv."),
    ] = None,
    only: Only = None,
    shapes: Shapes = None,
    lods: Lods = None,
    random: Annotated[bool, typer.Option("--random", help="Generate the inputs that are not given.")] = False,
    device: Device = None,
    threads: Threads = None,
    bgr: Bgr = False,
    as_json: Json = False,
) -> None:
    """Run a model on inputs from files."""
    from tensorbind.tools import run_model
    from tensorbind.tools.inputs.request import parse_options
    from tensorbind.tools.overwriting import check_not_read
    from tensorbind.tools.sources import config_of

    check_not_read(output, model)
    with progress("Running the model"):
        result = run_model(
            config_of(model, device=device, threads=threads),
            parse_options(inputs, shapes, lods, bgr=bgr),
            output=output,
            only=only or (),
            generate=random,
        )
    outputs = result.summaries()
    data = {"device": result.device, "generated": result.generated, "outputs": outputs, "written": output}
    show(data, _view(result, outputs), as_json=as_json)


def _view(result: "RunResult", outputs: list["OutputSummary"]) -> Iterator["RenderableType"]:
    yield table(
        ["Output", "Type", "Shape", ">Min", ">Max", ">Mean"],
        ([one.name, one.dtype, one.shape, *map(number, (one.min, one.max, one.mean))] for one in outputs),
    )
    for one in outputs:
        if one.not_finite:
            yield f"{one.name} holds NaN or infinity in {one.not_finite:,} places."
    if result.written:
        yield f"Wrote {result.written}"
        return
    for name, array in result.arrays.items():
        if array.size <= _MOST_SHOWN:
            yield f"\n{name}:\n{array}"
