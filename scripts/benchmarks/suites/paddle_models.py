"""A detector and two text classifiers, on the Paddle drop-in and on Paddle.

The detector is PaddleDetection's PP-YOLOE-s at [1, 3, 320, 320] with its suppression, beside paddlepaddle
3.3.1 with oneDNN. The classifiers read a LoD: a bag of words and a text CNN, with 30,000 words of width 128,
on 64 sequences of 10 to 190 words, beside paddlepaddle 2.6.2. All are .pdmodel programs with seeded weights.
Each side runs the same program in a process of its own, on one thread, timed in turns from input array to
output array. The results must agree within 1e-4 of their largest magnitude. For growth, the same sequences
are given ten times over. Memory is the rise of the process's peak from just after the load.
"""

import subprocess
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from scripts.benchmarks.measure import Report, in_turns, scaled
from scripts.benchmarks.suites.paddle import PROGRAM, ask, started
from tensorbind.graph.comparison import scaled_error
from tests.paddle import peers
from tests.paddle.files import PROGRAMS

CLASSIFIERS = {"text_cnn": "Text CNN", "bag_of_words": "Bag of words"}
WORDS = 30_000


def run(report: Report) -> None:
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        peers.run(peers.paddle_2(), PROGRAMS / "export_sequences.py", folder, str(WORDS), "128")
        peers.run(
            peers.paddle_2(),
            PROGRAMS / "architectures.py",
            folder,
            "ppyoloe",
            PYTHONPATH=str(peers.toolkits()),
        )
        picture = random.uniform(-1, 1, (1, 3, 320, 320)).astype(np.float32)
        np.savez(folder / "picture", image=picture, scale_factor=np.ones((1, 2), np.float32))
        lengths = random.integers(10, 191, 64)
        ids = random.integers(1, WORDS, (lengths.sum(), 1))
        for times in (1, 10):
            offsets = np.cumsum([0, *np.tile(lengths, times)])
            np.savez(folder / f"words{times}", ids=np.tile(ids, (times, 1)), lod=[offsets])

        with ExitStack() as stack:
            _beside_paddle(report, "PP-YOLOE-s", stack, folder / "ppyoloe.pdmodel", "picture", peers.paddle())
        for model, work in CLASSIFIERS.items():
            with ExitStack() as stack:
                program = folder / f"{model}.pdmodel"
                few = _beside_paddle(report, work, stack, program, "words1", peers.paddle_2())
                _growth(report, work, {"64": few, "640": _start(stack, None, program, "words10")[0]})


def _start(
    stack: ExitStack, paddle: Path | None, program: Path, inputs: str
) -> tuple[subprocess.Popen[str], np.ndarray]:
    """The process and its first result, on that Paddle or else on tensorbind."""
    folder, python = program.parent, [paddle] if paddle else [peers.clients(), "-m", "tensorbind.paddle"]
    command = [*python, PROGRAM, "paddle", program, "1", folder / f"{inputs}.npz", folder / "first.npy"]
    if not paddle:  # A process that has converted the model has memory to spare.
        with started(command, folder):
            pass
    return stack.enter_context(started(command, folder)), np.load(folder / "first.npy")


def _beside_paddle(
    report: Report, work: str, stack: ExitStack, program: Path, inputs: str, paddle: Path
) -> subprocess.Popen[str]:
    (ours, found), (theirs, expected) = (_start(stack, each, program, inputs) for each in (None, paddle))
    assert expected.size
    assert scaled_error(expected, found) <= 1e-4
    sides = {"tensorbind": partial(ask, ours, "run"), "Paddle": partial(ask, theirs, "run")}
    seconds = in_turns(sides, rounds=11, calls=3)
    speed = seconds["Paddle"] / seconds["tensorbind"]
    report.add(work, "speed over Paddle's", speed, at_least=1, unit="ms", readings=scaled(seconds, "ms"))
    return ours


def _growth(report: Report, work: str, processes: dict[str, subprocess.Popen[str]]) -> None:
    seconds = in_turns(
        {count: partial(ask, each, "run") for count, each in processes.items()}, rounds=7, calls=3
    )
    memory = {count: float(ask(each, "memory")) for count, each in processes.items()}
    for what, unit, readings in (("time", "ms", scaled(seconds, "ms")), ("memory", "MiB", memory)):
        measure, ratio = f"{what} for 640 sequences over 64", readings["640"] / readings["64"]
        report.add(work, measure, ratio, at_most=10, unit=unit, readings=readings)
