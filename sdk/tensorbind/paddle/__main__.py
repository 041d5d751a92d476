import sys

from tensorbind.launcher import launch
from tensorbind.paddle.shim.importer import install

_USAGE = """\
usage: python -m tensorbind.paddle SCRIPT [ARGUMENT ...]
       python -m tensorbind.paddle -m MODULE [ARGUMENT ...]

Run a Paddle Inference program, unchanged, on tensorbind."""


def main(arguments: list[str]) -> int:
    return launch("paddle", install, _USAGE, arguments)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
