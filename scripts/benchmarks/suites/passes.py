"""A default Predictor beside `session.run` on the original file and OpenVINO in float32, and its loads.

The cross-encoder (ms-marco-MiniLM-L6-v2), distilgpt2, ResNet-50, ViT and Whisper are Optimum's exports.
YOLOv8n is Ultralytics' export of its architecture, with seeded weights. PP-OCRv4 gets pictures of text at
[1, 3, 640, 640] and [6, 3, 48, 320], the text models get English, Piper a sentence with its noise off, Silero
speech, and the rest one item of random values. distilgpt2 has an empty cache and
`outputs={"logits": "last"}`, where the peers give logits for every token.

The sides have the same thread count, and are timed in turns from input arrays to output arrays: tensorbind
through `predict`, and OpenVINO in a process of its own. First, their results must agree with `session.run`'s
within 0.1% of the largest value (10% in int8). OpenVINO has no reading where it cannot run a model or does
not agree.

Each load is in a new process, after the imports that any load needs, and each figure is the median of five.
A plain load has `passes=False`, a first load has an empty cache, and a warm load has what the first left.
Memory is the peak growth of the resident set. The graphs of 500 and 5,000 nodes are chains of convolutions,
each with a scale, a shift and an activation.

`BENCH_MODELS=detection,piper,nodes scripts/bench passes` measures only those.
"""

import json
import os
import statistics
import sys
import tempfile
import timeit
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np

import tensorbind as tb
from scripts.benchmarks.measure import Report, in_turns, scaled
from scripts.benchmarks.openvino_peer import PROGRAMS, agree, openvino_side
from scripts.benchmarks.workloads import WORKLOADS, Workload
from tests.models.sessions import cpu_session
from tests.paddle import peers
from tests.support import graphs

OCR = ("detection", "recognition")
# The least speed over session.run's, on one thread and on two. Any other model must not lose.
TARGETS = dict.fromkeys(OCR, (1.5, None)) | {
    "cross-encoder": (1.12, 1.12),
    "piper": (1.15, 1.15),
    "distilgpt2": (1.6, 1.6),
}
NO_LOSS = (0.98, 0.98)
# The models whose loads are measured, and whether a pass pays on each.
PAYS = {"detection": True, "recognition": True, "cross-encoder": True, "minilm": False}
TURN_SECONDS, SIDE_SECONDS, LOADS = 0.06, 5, 5


def run(report: Report) -> None:
    known = [*WORKLOADS, "nodes"]
    chosen = (os.environ.get("BENCH_MODELS") or ",".join(known)).split(",")
    if unknown := set(chosen) - set(known):
        sys.exit(f"BENCH_MODELS names {', '.join(sorted(unknown))}. Choose from: {', '.join(known)}")
    workloads = {name: make() for name, make in WORKLOADS.items() if name in chosen}
    for name, workload in workloads.items():
        for threads in (1, 2):
            _speed(report, name, workload, threads)
    for name, workload in workloads.items():
        if name in PAYS:
            _loading(report, workload, pays=PAYS[name])
    if "nodes" in chosen:
        _scaling(report)


def _speed(report: Report, name: str, workload: Workload, threads: int) -> None:
    feed, last = workload.feed, name == "distilgpt2"
    session = cpu_session(workload.model, threads)
    outputs = ["logits"] if last else [output.name for output in session.get_outputs()]
    expected = session.run(outputs, feed)
    once = timeit.timeit(lambda: session.run(outputs, feed), number=1)
    calls, rounds = max(1, round(TURN_SECONDS / once)), min(60, max(18, round(SIDE_SECONDS / once)))
    config = tb.Config(workload.model, threads=threads, **({"outputs": {"logits": "last"}} if last else {}))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # An empty cache, so that the passes are those of this checkout.
        with mock.patch.dict(os.environ, TENSORBIND_CACHE=str(folder / "cache")):
            predictor = stack.enter_context(tb.create_predictor(config))
        results = predictor.predict(feed)
        for output, values in zip(outputs, expected, strict=True):
            if not agree(results[output], values[:, -1] if last else values, workload.tolerance):
                raise AssertionError(f"{workload.title}: {output} differs from session.run's.")
        contenders = {
            "tensorbind": _repeated(lambda: predictor.predict(feed), calls),
            "session.run": _repeated(lambda: session.run(outputs, feed), calls),
        }
        if openvino := stack.enter_context(openvino_side(workload, threads, expected[0], folder)):
            contenders["OpenVINO"] = lambda: openvino(calls)
        turns = in_turns(contenders, rounds=rounds, pause=0.05 if threads > 1 else 0)
    readings = scaled({side: seconds / calls for side, seconds in turns.items()}, "ms")
    work = f"{workload.title}, {threads} thread{'s' * (threads > 1)}"
    targets = {
        "session.run": TARGETS.get(name, NO_LOSS)[threads - 1],
        "OpenVINO": 1.0 if name in OCR else None,
    }
    for peer, target in targets.items():
        if peer in turns:
            speed = turns[peer] / turns["tensorbind"]
            report.add(work, f"speed over {peer}'s", speed, at_least=target, unit="ms", readings=readings)


def _repeated(work: Callable[[], object], calls: int) -> Callable[[], None]:
    def repeat() -> None:
        for _ in range(calls):
            work()

    return repeat


def _loading(report: Report, workload: Workload, *, pays: bool) -> None:
    costs = _load_costs(workload.model, ("plain", "first", "warm"))
    seconds, peak, name = costs["seconds"], costs["peak"], workload.title.partition(",")[0]

    def add(way: str, measure: str, value: float, limit: float, unit: str) -> None:
        source = peak if unit == "MiB" else scaled(seconds, unit)
        readings = {side: source[side] for side in (way, "plain")}
        report.add(f"{name}, {way} load", measure, value, at_most=limit, unit=unit, readings=readings)

    add("warm", "time over a plain load's", seconds["warm"] / seconds["plain"], 1.1, "ms")
    add("warm", "peak memory over a plain load's", peak["warm"] / peak["plain"], 1.1, "MiB")
    report.add(f"{name}, warm load", "imports of onnx", float(costs["imported_onnx"]["warm"]), at_most=0)
    loads, limit = (5, 2.0) if pays else (1.5, 0.3)
    add(
        "first",
        f"seconds beyond {loads} plain loads",
        seconds["first"] - loads * seconds["plain"],
        limit,
        "ms",
    )
    if pays:
        sizes = (peak["first"] - peak["plain"]) / (workload.model.stat().st_size / 2**20)
        add("first", "peak memory beyond a plain load's, over the model's size", sizes, 3, "MiB")


def _scaling(report: Report) -> None:
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chain.onnx")
        for nodes in (500, 5000):
            path.write_bytes(_chain(nodes // 5))
            for way, value in _load_costs(path, ("plain", "first"))["seconds"].items():
                seconds[f"{way}, {nodes} nodes"] = value
    ratio = seconds["first, 5000 nodes"] / seconds["first, 500 nodes"]
    work, measure = "Ten times the nodes, first load", "time over the smaller graph's"
    report.add(work, measure, ratio, at_most=12, unit="ms", readings=scaled(seconds, "ms"))


def _chain(blocks: int) -> bytes:
    """Blocks of five nodes, as in PP-OCR. Their weights differ, so that nothing can be shared."""
    random, steps, weights = np.random.default_rng(0), [], {}
    for n in range(blocks):
        steps.append(
            f"c{n} = Conv(x{n}, w{n}) s{n} = Mul(c{n}, scale{n}) t{n} = Add(s{n}, shift{n}) "
            f"g{n} = HardSigmoid(t{n}) x{n + 1} = Mul(t{n}, g{n})"
        )
        weights[f"w{n}"] = random.normal(0, 0.25, (16, 16, 1, 1)).astype(np.float32)
        weights[f"scale{n}"], weights[f"shift{n}"] = random.uniform(0.5, 1, (2, 1)).astype(np.float32)
    ends = f"(float[n, 16, 32, 32] x0) => (float[n, 16, 32, 32] x{blocks})"
    return graphs.model(f"{ends} {{ {' '.join(steps)} }}", **weights)


def _load_costs(model: Path, ways: tuple[str, ...]) -> dict[str, dict[str, float]]:
    """Each cost's median for each way. The ways of one round share a cache, which starts empty."""
    samples: dict[str, list[dict[str, float]]] = {way: [] for way in ways}
    for _ in range(LOADS):
        with tempfile.TemporaryDirectory() as folder:
            tiny, cache = Path(folder, "tiny.onnx"), str(Path(folder, "cache"))
            tiny.write_bytes(graphs.NEGATE)
            for way in ways:
                arguments = (PROGRAMS / "load_once.py", model, "plain" if way == "plain" else "default", tiny)
                samples[way].append(json.loads(peers.run(sys.executable, *arguments, TENSORBIND_CACHE=cache)))
    return {
        cost: {way: statistics.median(row[cost] for row in rows) for way, rows in samples.items()}
        for cost in samples["plain"][0]
    }
