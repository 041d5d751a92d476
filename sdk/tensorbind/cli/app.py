"""The list of commands. Each imports its tool only when it runs, so that `--help` starts quickly."""

from collections.abc import Callable
from typing import Annotated

import typer

from tensorbind.cli import bench, compare, convert, demo, doctor, inspect, optimize, run, serve, tune
from tensorbind.cli.failures import PlainGroup, reporting_failures

app = typer.Typer(
    cls=PlainGroup,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"tensorbind {version('tensorbind')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version)
    ] = False,
) -> None:
    """Find out what an ONNX model is, run it, and make it faster."""


def _add(command: Callable[..., None]) -> None:
    app.command()(reporting_failures(command))


_add(demo.demo)
_add(inspect.inspect)
_add(run.run)
_add(bench.bench)
_add(compare.compare)
_add(tune.tune)
_add(optimize.optimize)
_add(doctor.doctor)
_add(convert.convert)
_add(serve.serve)
