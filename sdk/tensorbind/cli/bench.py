"""`tensorbind bench`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from tensorbind.cli.options import Bgr, Device, InputFiles, Json, Lods, Model, Shapes, Threads
from tensorbind.cli.output import progress, show, table
from tensorbind.cli.wording import BUSY_MACHINE, counted, duration, number, workload

if TYPE_CHECKING:
    from rich.console import RenderableType

    from tensorbind.tools.bench import Benchmark, Case

_OPERATORS_SHOWN = 10


def bench(
    model: Model,
    shapes: Shapes = None,
    inputs: InputFiles = None,
    lods: Lods = None,
    seconds: Annotated[float, typer.Option("--seconds", metavar="S", help="How long to measure.")] = 5.0,
    clients: Annotated[
        int | None,
        typer.Option("--clients", metavar="N", min=1, help="Callers at once. [default: pool_size, or 1]"),
    ] = None,
    profile: Annotated[bool, typer.Option("--profile", help="List the costliest operators.")] = False,
    device: Device = None,
    threads: Threads = None,
    bgr: Bgr = False,
    as_json: Json = False,
) -> None:
    """Measure latency and throughput beside plain session.run."""
    from tensorbind.tools import bench_model
    from tensorbind.tools.inputs.request import parse_options
    from tensorbind.tools.sources import config_of

    with progress("Loading the model") as step:
        result = bench_model(
            config_of(model, device=device, threads=threads),
            parse_options(inputs, shapes, lods, bgr=bgr),
            seconds=seconds,
            clients=clients,
            profile=profile,
            on_step=step,
        )
    show(result, _view(result), as_json=as_json)


def _view(result: "Benchmark") -> Iterator["RenderableType"]:
    clients = counted(result.clients, "client")
    yield f"On {result.device}: {clients}, {counted(result.threads, 'thread')} each"
    for index, case in enumerate(result.cases):
        yield from [""] * (index > 0)
        yield from _case_view(case)
    if result.busy_machine:
        yield BUSY_MACHINE


def _case_view(result: "Case") -> Iterator["RenderableType"]:
    yield workload(result.shapes, result.generated)
    yield ""
    speeds = {"tensorbind": result.tensorbind, "session.run": result.session_run}
    yield table(
        ["", ">p50", ">p90", ">p99", ">Mean", ">Calls/s", ">Calls"],
        (
            [
                name,
                *map(duration, (speed.p50_ms, speed.p90_ms, speed.p99_ms, speed.mean_ms)),
                *map(number, (speed.throughput, speed.calls)),
            ]
            for name, speed in speeds.items()
            if speed
        ),
    )
    yield ""
    yield result.no_session_run or f"tensorbind runs at {result.speedup:.2f} times the speed of session.run."
    phases = result.phases
    yield (
        f"Through the handles: copy in {duration(phases.copy_in_ms)}, compute {duration(phases.compute_ms)}, "
        f"copy out {duration(phases.copy_out_ms)}"
    )
    if result.operators is not None:
        yield ""
        yield table(
            ["Operator", "On", ">Calls", ">Time", ">Share", "Costliest node"],
            (
                [
                    one.operator,
                    one.provider,
                    f"{one.calls:g}",
                    duration(one.ms),
                    f"{one.share:.1%}",
                    one.costliest_node,
                ]
                for one in result.operators[:_OPERATORS_SHOWN]
            ),
        )
