import logging
import os
import sys

from tensorbind.launcher import launch
from tensorbind.ort.session import UNPAD_VARIABLE, install

_USAGE = """\
usage: python -m tensorbind.ort [--unpad] [--quiet] SCRIPT [ARGUMENT ...]
       python -m tensorbind.ort [--unpad] [--quiet] -m MODULE [ARGUMENT ...]

Run a program that uses onnxruntime, unchanged, with tensorbind's passes and without padding.

  --unpad  Drop padding for embedders too. Their outputs are then zero at padded positions.
  --quiet  Print no line for each model."""


def main(arguments: list[str]) -> int:
    flags = set()
    while arguments[:1] in (["--unpad"], ["--quiet"]):
        flags.add(arguments[0])
        arguments = arguments[1:]

    def prepare() -> None:
        if "--unpad" in flags:
            os.environ[UNPAD_VARIABLE] = "1"  # Child processes see it too.
        if "--quiet" not in flags:
            _show_log()
        install()

    return launch("ort", prepare, _USAGE, arguments)


def _show_log() -> None:
    """Print our lines, unless the program's own logging does."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("tensorbind: %(message)s"))
    handler.addFilter(lambda _: not logging.getLogger("tensorbind").hasHandlers())
    logger = logging.getLogger("tensorbind.ort")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
