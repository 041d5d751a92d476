"""`tensorbind tune`."""

import enum
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorbind.cli.options import Bgr, Device, InputFiles, Json, Lods, Model, Shapes
from tensorbind.cli.output import plain, progress, show, styled, table
from tensorbind.cli.wording import BUSY_MACHINE, duration, number, workload

if TYPE_CHECKING:
    from rich.console import RenderableType

    from tensorbind.tools.tune import Tuning


class Goal(enum.StrEnum):
    LATENCY = "latency"
    THROUGHPUT = "throughput"


def tune(
    model: Model,
    goal: Annotated[
        Goal, typer.Option("--goal", help="The time of one call, or a pool's calls per second.")
    ] = Goal.LATENCY,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="The Config to write. [default: NAME.tuned.toml]"
        ),
    ] = None,
    shapes: Shapes = None,
    inputs: InputFiles = None,
    lods: Lods = None,
    seconds: Annotated[float, typer.Option("--seconds", metavar="S", help="How long to measure.")] = 20.0,
    tolerance: Annotated[
        float | None,
        typer.Option(
            "--tolerance",
            metavar="T",
            help="How far an output may move, as a share of its largest value. Giving it allows int8 and "
            "float16. [default: 0.001]",
        ),
    ] = None,
    device: Device = None,
    bgr: Bgr = False,
    as_json: Json = False,
) -> None:
    """Find and write the fastest Config that gives the same results."""
    from tensorbind.tools import tune_model
    from tensorbind.tools.inputs.request import parse_options
    from tensorbind.tools.overwriting import check_not_read
    from tensorbind.tools.sources import config_of

    check_not_read(output, model)
    with progress("Loading the model") as step:
        result = tune_model(
            config_of(model, device=device),
            output or f"{model.stem}.tuned.toml",
            parse_options(inputs, shapes, lods, bgr=bgr),
            goal=goal.value,
            seconds=seconds,
            tolerance=tolerance,
            on_step=step,
            overwrite=output is not None,
        )
    settings = result.config.model_dump(mode="json", exclude_defaults=True)
    show(plain(result) | {"config": settings}, _view(result), as_json=as_json)


def _view(result: "Tuning") -> Iterator["RenderableType"]:
    yield f"Tuned for {result.goal} on {result.device}"
    yield from (workload(case.shapes, result.generated) for case in result.cases)
    if result.samples > 2:
        yield f"Results checked over {result.samples:,} runs"
    yield ""
    yield table(
        ["Candidate", ">Speed", ">Error", "Result"],
        (
            [
                trial.name,
                "-" if trial.speedup is None else f"{trial.speedup:.2f}x",
                "-" if trial.error is None else f"{trial.error:.2g}",
                styled(
                    f"{trial.verdict}: {trial.reason}" if trial.reason else trial.verdict,
                    "green" if trial.verdict == "kept" else "",
                ),
            ]
            for trial in result.trials
        ),
    )
    yield ""

    def speed(rate: float) -> str:
        return duration(1000 / rate) if result.goal == "latency" else f"{number(rate)}/s"

    if len(result.cases) > 1:
        yield table(
            ["Inputs", ">Default", ">Tuned", ">Speed"],
            (
                [
                    workload(case.shapes, ()).removeprefix("Inputs: "),
                    *map(speed, (case.default_rate, case.tuned_rate)),
                    f"{case.speedup:.2f}x",
                ]
                for case in result.cases
            ),
        )
        yield ""
    if result.default_rate and result.tuned_rate:
        change = f": from {speed(result.default_rate)} to {speed(result.tuned_rate)}"
        change = " on average" if result.cases[1:] else change
        yield f"{result.speedup:.2f} times as fast as the default{change}."
    else:
        yield "Nothing beat the default by more than the noise, so the default stands."
    for trial in result.trials:
        if trial.verdict == "needs tolerance":
            yield (
                f"{trial.name} would be {trial.speedup:.2f} times as fast again, with an error of "
                f"{trial.error:.2g}. To allow that, give real inputs and a larger --tolerance."
            )
    if result.busy_machine:
        yield BUSY_MACHINE
    yield f"Wrote {result.written}, for {result.config.model!s}"
