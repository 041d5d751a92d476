"""Arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Model = Annotated[
    Path, typer.Argument(metavar="MODEL", help="An ONNX file, or a Config file (TOML, JSON or YAML).")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Device = Annotated[
    str | None,
    typer.Option("--device", metavar="DEVICE", help="cpu, cuda, cuda:N or auto. Overrides a Config file."),
]
Threads = Annotated[
    int | None, typer.Option("--threads", metavar="N", help="Threads for one run. Overrides a Config file.")
]
InputFiles = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="NAME=FILE",
        help="An input: a .npy, .npz, .json, .csv, .txt, .pb or .bin file, a picture, a sound, a folder of "
        "those, or a JSON value. Repeatable.",
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="NAME=AxBxC",
        help="An input's shape, or a named dimension's size. Repeat a name for several shapes.",
    ),
]
Lods = Annotated[
    list[str] | None,
    typer.Option("--lod", metavar="NAME=0,A,B", help="An input's sequence offsets. Repeat for inner levels."),
]
Bgr = Annotated[bool, typer.Option("--bgr", help="Read pictures as BGR, as OpenCV does, and not as RGB.")]
Only = Annotated[
    list[str] | None, typer.Option("--only", metavar="NAME", help="Use this output alone. Repeatable.")
]
