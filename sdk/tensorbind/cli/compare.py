"""`tensorbind compare`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorbind.cli.failures import CHECK_FAILED, ERROR
from tensorbind.cli.options import Bgr, InputFiles, Json, Lods, Only, Shapes
from tensorbind.cli.output import progress, show, styled, table
from tensorbind.cli.wording import number

if TYPE_CHECKING:
    from rich.console import RenderableType

    from tensorbind.tools.compare import Comparison


def compare(
    reference: Annotated[
        Path, typer.Argument(metavar="REFERENCE", help="A model, a Config file, or saved outputs.")
    ],
    other: Annotated[
        Path | None, typer.Argument(metavar="OTHER", help="The same. Leave it out to compare two devices.")
    ] = None,
    inputs: InputFiles = None,
    shapes: Shapes = None,
    lods: Lods = None,
    devices: Annotated[
        list[str] | None,
        typer.Option("--device", metavar="DEVICE", help="Once for both sides, or twice for one side each."),
    ] = None,
    rtol: Annotated[float, typer.Option("--rtol", metavar="R", help="The relative tolerance.")] = 1e-4,
    atol: Annotated[float, typer.Option("--atol", metavar="A", help="The absolute tolerance.")] = 1e-5,
    only: Only = None,
    bgr: Bgr = False,
    as_json: Json = False,
) -> None:
    """Check that two models, devices or saved outputs agree.

    The exit status is 0 if they do, 1 if they do not, and 2 if they cannot be compared or nothing was.
    """
    from tensorbind.tools import compare_outputs
    from tensorbind.tools.inputs.request import parse_options

    with progress("Comparing"):
        request = parse_options(inputs, shapes, lods, bgr=bgr)
        result = compare_outputs(
            reference, other, request, devices=devices or (), rtol=rtol, atol=atol, only=only or ()
        )
    show(result, _view(result), as_json=as_json)
    if not result.match:
        raise typer.Exit(ERROR if result.inconclusive else CHECK_FAILED)


def _view(result: "Comparison") -> Iterator["RenderableType"]:
    yield f"Reference: {result.reference}"
    yield f"Other: {result.other}"
    if result.generated:
        yield f"Generated inputs: {', '.join(result.generated)}"
    if result.samples > 1:
        yield f"Runs: {result.samples:,}"
    verdict, style = ("no evidence", "yellow") if result.inconclusive else ("ok", "green")
    yield ""
    yield table(
        ["Output", ">Max abs", ">Max rel", ">Cosine", ">Mismatched", "Result"],
        (
            [
                one.name,
                *map(number, (one.max_abs_error, one.max_rel_error)),
                "-" if one.cosine is None else f"{one.cosine:.6f}",
                "-" if one.total is None else f"{one.mismatched:,} of {one.total:,}",
                styled(verdict, style) if one.match else styled(str(one.problem), "red"),
            ]
            for one in result.outputs
        ),
    )
    yield ""
    if result.inconclusive:
        yield f"Nothing was compared: {result.inconclusive}"
    else:
        verb = "match" if result.match else "differ"
        yield f"The outputs {verb} (rtol {result.rtol:g}, atol {result.atol:g})."
