"""`tensorbind convert`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorbind.cli.failures import CHECK_FAILED
from tensorbind.cli.options import Bgr, InputFiles, Json, Lods, Shapes
from tensorbind.cli.output import progress, show

if TYPE_CHECKING:
    from tensorbind.paddle.conversion.store import Conversion
    from tensorbind.predictor import Predictor


def convert(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL", help="A .pdmodel or .json file, or the folder that holds it.")
    ],
    parameters: Annotated[
        str,
        typer.Argument(
            metavar="[PARAMETERS]",
            help="The .pdiparams file if it is not beside MODEL, or the model's prefix in the folder.",
        ),
    ] = "",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Also write the ONNX model here.")
    ] = None,
    optimize: Annotated[bool, typer.Option(help="Apply the portable passes to the --output file.")] = True,
    check: Annotated[bool, typer.Option("--check", help="Compare the result with Paddle itself.")] = False,
    python: Annotated[
        str | None,
        typer.Option("--python", metavar="PYTHON", help="An interpreter that has Paddle, for the check."),
    ] = None,
    inputs: InputFiles = None,
    shapes: Shapes = None,
    lods: Lods = None,
    bgr: Bgr = False,
    as_json: Json = False,
) -> None:
    """Convert a Paddle model to ONNX, and fill the cache that tensorbind.paddle reads.

    The exit status is 1 if the results differ from Paddle's, and 2 if it cannot be converted or checked.
    """
    from tensorbind.paddle.conversion import store
    from tensorbind.paddle.errors import MismatchError
    from tensorbind.tools.inputs import samples_for
    from tensorbind.tools.inputs.request import parse_options
    from tensorbind.tools.overwriting import check_not_read

    def samples(predictor: "Predictor") -> list[dict[str, Any]]:
        return [each.feed() for each in samples_for(predictor, request, generate=True)]

    request = parse_options(inputs, shapes, lods, bgr=bgr)
    if inputs:
        check_not_read(output, model, request)
    given = samples if inputs or shapes or lods else None
    try:
        with progress("Converting"):
            result = store.convert(
                model, parameters, output=output, optimize=optimize, check=check, python=python, inputs=given
            )
    except MismatchError as error:
        show(
            {"checked": False, "operator": error.operator, "problem": str(error)},
            [str(error)],
            as_json=as_json,
        )
        raise typer.Exit(CHECK_FAILED) from None
    show(result, _view(result), as_json=as_json)


def _view(result: "Conversion") -> Iterator[str]:
    yield f"{'Already converted' if result.cached else 'Converted'}: {result.model!s}"
    yield f"Inputs: {', '.join(result.inputs)}"
    yield f"Outputs: {', '.join(result.outputs)}"
    for name, shape in result.fixed_sizes.items():
        yield f"{name} must have shape {shape}: paddle2onnx built these sizes into the graph."
    if result.rewrites:
        yield "Rewrites: " + ", ".join(f"{name} ({count})" for name, count in result.rewrites.items())
    yield f"Forms outside the table: {'; '.join(result.unverified) or 'none'}"
    if result.checked:
        yield "Checked: it gives Paddle's results."
