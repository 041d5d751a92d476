"""What it costs to keep external weights private, the default, beside mapping their file.

The model is 16 matrix products with 256 MiB of external float32 weights, or a lookup table of that size.
onnxruntime repacks the first kind into its own memory in any case, and reads the second in place. Each load
is in a new process, with the file in the page cache, and the sides take turns. Memory is the growth of the
resident set after one run, and at its peak. Each figure is the median of five loads.
"""

import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnx

import tensorbind as tb
from scripts.benchmarks.measure import Report, resident_mib
from tests.support.graphs import NEGATE, model

WIDTH, LAYERS, ROUNDS = 2048, 16, 5
SIDES = {"private": True, "mapped": False}
MEASURES = {"load time": "ms", "resident memory": "MiB", "peak memory": "MiB"}


def run(report: Report) -> None:
    square = np.random.default_rng(0).random((WIDTH, WIDTH), np.float32) / WIDTH
    steps = " ".join(f"x{n + 1} = MatMul(x{n}, w{n})" for n in range(LAYERS))
    products = model(
        f"(float[n, {WIDTH}] x0) => (float[n, {WIDTH}] x{LAYERS}) {{ {steps} }}",
        **{f"w{n}": square * (1 + n / 100) for n in range(LAYERS)},
    )
    _compare(report, "Matrix products", products, np.ones((1, WIDTH), np.float32))
    table = model(
        f"(int64[n] x0) => (float[n, {WIDTH}] y) {{ y = Gather(w, x0) }}", w=square.repeat(LAYERS, 0)
    )
    _compare(report, "Lookup table", table, np.arange(8))


def _compare(report: Report, name: str, data: bytes, feed: np.ndarray) -> None:
    samples: dict[str, list[tuple[float, ...]]] = {side: [] for side in SIDES}
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh,
    ):
        path = Path(folder, "model.onnx")
        onnx.save(onnx.load_from_string(data), path, save_as_external_data=True, location="weights.bin")
        for _ in range(ROUNDS):
            for side, private in SIDES.items():
                samples[side].append(fresh.submit(_load, path, private, feed).result())
    for index, (measure, unit) in enumerate(MEASURES.items()):
        readings = {side: statistics.median(row[index] for row in rows) for side, rows in samples.items()}
        extra = readings["private"] - readings["mapped"]
        report.add(f"{name}, 256 MiB", f"{measure} added, in {unit}", extra, unit=unit, readings=readings)


def _load(path: Path, private: bool, feed: np.ndarray) -> tuple[float, ...]:
    tb.create_predictor(NEGATE).close()  # Pays for the imports.
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before, start = resident_mib(), time.perf_counter()
    with tb.create_predictor(tb.Config(path, private_weights=private)) as predictor:
        seconds = time.perf_counter() - start
        predictor.predict({"x0": feed})
        peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
        return 1000 * seconds, resident_mib() - before, peak - before
