"""A detector at batch 1 on a GPU, from a uint8 frame, beside NumPy and `session.run` on the same card.

PP-OCRv4 gets a picture of text of 960 by 736 pixels. tensorbind has `Config(inputs=...)` and
`cuda_graphs="auto"`, and uses `predict`. The peer normalises and transposes in NumPy, and runs the original
file. Both end with the map of text on the host, which is first checked against the CPU's.
"""

import numpy as np

import tensorbind as tb
from models import public
from scripts.benchmarks.measure import REHEARSAL, Report, in_turns, scaled
from scripts.benchmarks.suites.frames import FRAMES, by_numpy
from scripts.benchmarks.workloads import text_frame
from tensorbind.runtime.plain import plain_session

# Of probabilities. The GPU multiplies in TF32, which moves the few at the very edge of a line.
MEAN_TOLERANCE = 1e-3


def run(report: Report) -> None:
    frames = text_frame(*((64, 96) if REHEARSAL else (736, 960)))[None]
    model = public.ppocr_detector()
    [expected] = plain_session(tb.Config(model)).run(None, {"x": by_numpy(frames)})
    config = tb.Config(model, device="cuda")
    with tb.create_predictor(config.replace(inputs={"x": FRAMES}, cuda_graphs="auto")) as predictor:
        session, [output] = plain_session(config), predictor.get_output_names()
        contenders = {
            "tensorbind": lambda: predictor.predict({"x": frames})[output],
            "NumPy and session.run": lambda: session.run(None, {"x": by_numpy(frames)})[0],
        }
        for name, side in [*contenders.items()] * 4:  # The last runs are replays.
            if not np.abs(side() - expected).mean() <= MEAN_TOLERANCE:
                raise AssertionError(f"{name} gives other results than the CPU.")
        seconds = in_turns(contenders, calls=10)
    speed, readings = seconds["NumPy and session.run"] / seconds["tensorbind"], scaled(seconds, "ms")
    work = "PP-OCRv4 from a frame of 960 x 736"
    report.add(work, "speed over NumPy and session.run's", speed, at_least=3, unit="ms", readings=readings)
