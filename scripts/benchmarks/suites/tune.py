"""What `tensorbind tune` gains, measured apart from its own search.

Each model is tuned for latency on a real input. The Config file that it writes is then loaded afresh and
timed through `predict`, in turns with the default Config. The default already has the passes, so there may be
nothing to gain: tune must then lose nothing. From a poor Config (no passes, basic optimisation, one thread)
it must get back to the default's speed. Both use the PP-OCRv4 detector on 640 by 640 pixels, and keep its
results. MiniLM gets 128 tokens and `--tolerance 0.15`, which lets tune choose int8 weights and so changes the
results: the cosine between the two outputs is given beside the gain.
"""

import tempfile
from pathlib import Path

import tensorbind as tb
from scripts.benchmarks.measure import Report, in_turns, scaled
from scripts.benchmarks.workloads import WORKLOADS, Workload
from tensorbind.tools import compare_outputs, tune_model

SECONDS = 10
NO_LOSS = 0.95
POOR = {"passes": False, "optimization": "basic", "threads": 1}


def run(report: Report) -> None:
    detector, minilm = WORKLOADS["detection"](), WORKLOADS["minilm"]()
    _tune(report, "PP-OCRv4 detector, from the default", detector, {}, None)
    _tune(report, "PP-OCRv4 detector, from a poor Config", detector, POOR, None)
    _tune(report, "MiniLM, int8 allowed", minilm, {}, 0.15)


def _tune(report: Report, work: str, workload: Workload, start: dict, tolerance: float | None) -> None:
    model, feed = workload.model, workload.feed
    with tempfile.TemporaryDirectory() as folder:
        written = Path(folder, "tuned.toml")
        result = tune_model(tb.Config(model, **start), written, feed, seconds=SECONDS, tolerance=tolerance)
        print(f"{work}: tune kept {', '.join(result.kept) or 'nothing'}", flush=True)
        comparison = compare_outputs(model, written, feed, atol=1e-3)
        if tolerance is None and not comparison.match:
            raise AssertionError(f"The tuned model's results differ: {comparison.outputs}")
        with tb.create_predictor(model) as default, tb.create_predictor(written) as tuned:
            contenders = {
                "tensorbind, tuned": lambda: tuned.predict(feed),
                "default": lambda: default.predict(feed),
            }
            seconds = in_turns(contenders, calls=2, pause=0.05)
    gain, readings = seconds["default"] / seconds["tensorbind, tuned"], scaled(seconds, "ms")
    report.add(work, "speed over the default Config's", gain, at_least=NO_LOSS, unit="ms", readings=readings)
    if tolerance is not None:
        report.add(work, "cosine with the original's output", comparison.outputs[0].cosine or 0.0)
