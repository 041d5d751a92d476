"""What the examples' command lines share."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from tensorbind import TensorbindError


def parser_for(description: str | None, model: str = "an ONNX file") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", type=Path, help=f"{model} to use instead of the download")
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda, cuda:N or auto")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"should be at least 1, but it is {text}")
    return int(text)


def run(main: Callable[[], None]) -> None:
    """Call `main`, and report bad input in a line instead of a traceback."""
    try:
        main()
    except (TensorbindError, OSError) as error:
        sys.exit(f"error: {error}")
