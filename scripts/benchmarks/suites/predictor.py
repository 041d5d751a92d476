"""The Predictor on the CPU beside `session.run` and hand-written IOBinding.

The small model is a MatMul on [n, 64]. Every side has one thread, but for Relu, and otherwise its own
defaults. Results are checked against `session.run` before anything is timed. Unless the row says otherwise,
tensorbind's loop is `copy_from_cpu`, `run`, `copy_to_cpu`. The classifier goes through `predict`, and Relu's
input is shared and its output viewed. Sharing goes round five arrays. "Bound once" binds fixed NumPy arrays
and calls `run_with_iobinding`; "usual recipe" binds afresh and copies out on each call. Unseen shapes come
in random order, on a model that was just loaded and has run on a larger one. The real models' shapes come
from a seeded list; the sides take turns every few shapes, and each shape's time is its median over the
passes. Memory is the process's resident set. The rows on growth compare 1,000 outputs, pieces of state or
views with 100: loading and three runs for the first two, and for views taking them all and ending them.
"""

import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tensorbind as tb
from models import public
from scripts.benchmarks.measure import Report, in_short_turns, in_turns, resident_mib, scaled
from tensorbind.runtime.plain import plain_session
from tests.support.graphs import NEGATE, handles, model

Feed = dict[str, np.ndarray]
rng = np.random.default_rng(0)


def run(report: Report) -> None:
    small = _tiny_model, _other_loops, _unseen_shapes
    for measure in *small, _large_tensor, _changing_shapes, _growth, _flat_memory, _import_time:
        measure(report)


def _bound_once(session: Any, source: np.ndarray, target: np.ndarray) -> Any:
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, source.dtype, source.shape, source.ctypes.data)
    binding.bind_output("y", "cpu", 0, target.dtype, target.shape, target.ctypes.data)
    return binding


def _usual_recipe(session: Any, data: np.ndarray) -> np.ndarray:
    binding = session.io_binding()
    binding.bind_cpu_input("x", data)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()[0]


def _agreeing(contenders: dict[str, Callable[[], Any]]) -> dict[str, Callable[[], Any]]:
    for work in contenders.values():
        np.testing.assert_array_equal(work(), contenders["session.run"]())
    return contenders


def _tiny_model(report: Report) -> None:
    config = _small_config()
    predictor, session = tb.create_predictor(config), plain_session(config)
    x, y = handles(predictor, "x", "y")
    data, source, target = (rng.random((1, 64), np.float32) for _ in range(3))
    binding = _bound_once(session, source, target)

    def with_handles() -> np.ndarray:
        x.copy_from_cpu(data)
        predictor.run()
        return y.copy_to_cpu()

    def by_hand() -> np.ndarray:
        source[...] = data
        session.run_with_iobinding(binding)
        return target.copy()

    contenders = {
        "tensorbind": with_handles,
        "session.run": lambda: session.run(None, {"x": data})[0],
        "IOBinding, usual recipe": lambda: _usual_recipe(session, data),
        "IOBinding, bound once": by_hand,
    }
    _add(report, "Small model: copy, run, copy", in_turns(_agreeing(contenders), rounds=101, calls=500), 0.65)


def _small_config(**settings: Any) -> tb.Config:
    text = "(float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }"
    return tb.Config(
        model(text, w=np.random.default_rng(0).random((64, 64), np.float32)), threads=1, **settings
    )


def _add(report: Report, work: str, seconds: dict[str, float], target: float) -> None:
    ratio, readings = seconds["tensorbind"] / seconds["session.run"], scaled(seconds, "µs")
    report.add(work, "time over session.run's", ratio, at_most=target, unit="µs", readings=readings)


def _copying(predictor: tb.Predictor, arrays: list[np.ndarray]) -> Any:
    x, y = predictor.get_input_handle("x"), predictor.get_output_handle("y")
    for data in arrays:
        x.copy_from_cpu(data)
        predictor.run()
        result = y.copy_to_cpu()
    return result


def _reshaping(predictor: tb.Predictor, arrays: list[np.ndarray]) -> Any:
    x, y = predictor.get_input_handle("x"), predictor.get_output_handle("y")
    for data in arrays:
        x.reshape(data.shape)
        x.copy_from_cpu(data)
        predictor.run()
        result = y.copy_to_cpu()
    return result


def _sharing(predictor: tb.Predictor, arrays: list[np.ndarray]) -> Any:
    x, y = predictor.get_input_handle("x"), predictor.get_output_handle("y")
    for data in arrays:
        x.share_external_data(data)
        predictor.run()
        result = y.data()
    return result


def _predicting(predictor: tb.Predictor, arrays: list[np.ndarray]) -> Any:
    for data in arrays:
        results = predictor.predict({"x": data})
    return results["y"]


def _session_loop(session: Any, arrays: list[np.ndarray]) -> Any:
    for data in arrays:
        results = session.run(None, {"x": data})
    return results[0]


def _other_loops(report: Report) -> None:
    ones = [rng.random((1, 64), np.float32) for _ in range(5)] * 100
    mixed = [rng.random((rows, 64), np.float32) for rows in range(1, 6)] * 100
    texts = [np.array(["the", "quick", "brown", "fox"], object)] * 500
    strings = tb.Config(model("(string[n] x) => (string[n] y) { y = Identity(x) }"), threads=1)
    for work, config, loop, arrays, target in (
        ("Small model: reshape first", _small_config(), _reshaping, ones, 0.8),
        ("Small model: five shapes in turn", _small_config(), _copying, mixed, 0.9),
        ("Small model: share on every call, then data()", _small_config(), _sharing, ones, 1.0),
        ("Small model: with a timeout", _small_config(timeout=10), _copying, ones, 1.0),
        ("Small model: predict()", _small_config(), _predicting, ones, 0.9),
        ("A string tensor", strings, _copying, texts, 1.5),
        ("A scikit-learn classifier", _classifier(), _predicting, ones, 1.5),
    ):
        contenders = {
            "tensorbind": partial(loop, tb.create_predictor(config), arrays),
            "session.run": partial(_session_loop, plain_session(config), arrays),
        }
        seconds = in_turns(_agreeing(contenders), rounds=101)
        _add(report, work, {name: each / len(arrays) for name, each in seconds.items()}, target)


def _classifier() -> tb.Config:
    """What skl2onnx writes for a logistic regression: labels, and a dict of probabilities for each row."""
    weights = ", ".join(map(str, rng.random(3 * 64).round(3)))
    text = f"""(float[n, 64] x) => (int64[n] y, seq(map(int64, float)) probabilities) {{
        label, scores = ai.onnx.ml.LinearClassifier<classlabels_ints = [0, 1, 2], coefficients = [{weights}],
            intercepts = [0.0, 0.0, 0.0], multi_class = 1, post_transform = "SOFTMAX">(x)
        y = Cast<to = 7>(label)
        normalised = ai.onnx.ml.Normalizer<norm = "L1">(scores)
        probabilities = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1, 2]>(normalised)
    }}"""
    return tb.Config(model(text), threads=1)


def _unseen_shapes(report: Report) -> None:
    """Each round loads the model afresh on both sides, so that neither has seen any of the shapes."""
    for most, rounds in (32, 200), (1000, 30):
        _compare_unseen(report, most, rounds)


def _compare_unseen(report: Report, most: int, rounds: int) -> None:
    config, first = _small_config(), [rng.random((most + 1, 64), np.float32)] * 3
    arrays = [first[0][:rows] for rows in rng.permutation(range(1, most + 1))]
    sides = {"tensorbind": (tb.create_predictor, _copying), "session.run": (plain_session, _session_loop)}
    samples: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(rounds):
        for name in sorted(sides, reverse=bool(turn % 2)):
            load, loop = sides[name]
            loaded = load(config)
            loop(loaded, first)
            start = time.perf_counter()
            loop(loaded, arrays)
            samples[name].append((time.perf_counter() - start) / len(arrays))
    seconds = {name: statistics.median(times) for name, times in samples.items()}
    _add(report, f"Small model: a shape never seen before, up to {most:,} rows", seconds, 2.0)


def _large_tensor(report: Report) -> None:
    config = tb.Config(model("(float[n] x) => (float[n] y) { y = Relu(x) }"))
    predictor, session = tb.create_predictor(config), plain_session(config)
    data = rng.standard_normal(16 << 20, np.float32)
    target = np.empty_like(data)
    binding = _bound_once(session, data, target)
    predictor.get_input_handle("x").share_external_data(data)
    y = predictor.get_output_handle("y")
    contenders = {
        "tensorbind": lambda: predictor.run() and y.data(),
        "IOBinding, bound once": lambda: session.run_with_iobinding(binding) or target,
        "IOBinding, usual recipe": lambda: _usual_recipe(session, data),
        "session.run": lambda: session.run(None, {"x": data})[0],
    }
    seconds = in_turns(_agreeing(contenders), rounds=41, calls=4, pause=0.05)
    ratio = seconds["tensorbind"] / seconds["IOBinding, bound once"]
    measure = "time over IOBinding bound once"
    report.add("Relu on 64 MiB", measure, ratio, at_most=1.1, unit="ms", readings=scaled(seconds, "ms"))


def _changing_shapes(report: Report) -> None:
    shapes = rng.permutation(list(itertools.product(range(1, 5), range(4, 74))))
    sentences = [
        {
            "input_ids": rng.integers(1000, 20_000, shape),
            "attention_mask": np.ones(shape, np.int64),
            "token_type_ids": np.zeros(shape, np.int64),
        }
        for shape in shapes
    ]
    _compare_on(report, "MiniLM, a new shape each call", public.minilm(), sentences, turn=14, passes=7)
    sides = rng.permutation(list(itertools.product(range(256, 513, 64), repeat=2)))
    pictures = [{"x": rng.random((1, 3, *side), np.float32)} for side in sides]
    _compare_on(
        report,
        "PP-OCR detection, a new shape each call",
        public.ppocr_detector(),
        pictures,
        turn=5,
        passes=15,
    )


def _compare_on(report: Report, work: str, path: Path, feeds: list[Feed], turn: int, passes: int) -> None:
    config = tb.Config(path, threads=1)
    predictor, session = tb.create_predictor(config), plain_session(config)
    inputs = {name: predictor.get_input_handle(name) for name in predictor.get_input_names()}
    output = predictor.get_output_handle(predictor.get_output_names()[0])

    def with_handles(feed: Feed) -> np.ndarray:
        for name, data in feed.items():
            inputs[name].copy_from_cpu(data)
        predictor.run()
        return output.copy_to_cpu()

    for feed in feeds[:5]:
        np.testing.assert_allclose(with_handles(feed), session.run(None, feed)[0], atol=1e-5)

    contenders = {"tensorbind": with_handles, "session.run": lambda feed: session.run(None, feed)}
    seconds = in_short_turns(contenders, feeds, turn=turn, passes=passes, pause=0.05)
    ratio = seconds["tensorbind"] / seconds["session.run"]
    readings = scaled(seconds, "ms")
    report.add(work, "time over session.run's", ratio, at_most=1.02, unit="ms", readings=readings)


def _many_outputs(count: int) -> Callable[[], None]:
    outputs = ", ".join(f"float[?] y{i}" for i in range(count))
    nodes = " ".join(f"y{i} = Expand(v{i}, size)" for i in range(count))
    weights = {f"v{i}": np.float32([i]) for i in range(count)}
    config = tb.Config(model(f"(int64[1] size) => ({outputs}) {{ {nodes} }}", **weights), threads=1)

    def work() -> None:
        with tb.create_predictor(config) as predictor:
            for size in range(66_000, 66_003):
                predictor.run({"size": [size]})

    return work


def _much_state(count: int) -> Callable[[], None]:
    inputs, outputs = (", ".join(f"float[n, 4] {side}{i}" for i in range(count)) for side in "hy")
    nodes = " ".join(f"y{i} = Add(h{i}, x)" for i in range(count))
    source = model(f"(float[n, 4] x, {inputs}) => ({outputs}) {{ {nodes} }}")
    config = tb.Config(source, threads=1, state={f"y{i}": f"h{i}" for i in range(count)})

    def work() -> None:
        with tb.create_predictor(config) as predictor:
            for _ in range(3):
                predictor.predict({"x": np.ones((2, 4), np.float32)})
                predictor.set_state(predictor.get_state())

    return work


def _many_views(count: int) -> Callable[[], None]:
    x = tb.create_predictor(NEGATE).get_input_handle("x")

    def work() -> None:
        x.reshape([2, 2])
        _views = [x.mutable_data() for _ in range(count)]
        x.unset()

    return work


def _growth(report: Report) -> None:
    for what, job in ("outputs", _many_outputs), ("pieces of state", _much_state), ("views", _many_views):
        seconds = in_turns({"1,000": job(1000), "100": job(100)}, rounds=7)
        ratio, readings = seconds["1,000"] / seconds["100"], scaled(seconds, "ms")
        report.add(f"Ten times the {what}", "growth of time", ratio, at_most=12, unit="ms", readings=readings)


def _flat_memory(report: Report) -> None:
    data = rng.random((100, 110), np.float32)
    different = [(rows, columns) for columns in range(110, 0, -1) for rows in range(100, 0, -1)]
    for work, shapes in (
        ("100,000 runs of one shape", [(8, 8)] * 101_000),
        ("10,000 different shapes", different),
    ):
        predictor = tb.create_predictor(NEGATE)
        readings = {}
        for turn, (rows, columns) in enumerate(shapes):
            if turn == 1000:
                readings["after 1,000 to warm up"] = resident_mib()
            predictor.predict({"x": data[:rows, :columns]})
        readings["at the end"] = resident_mib()
        growth = readings["at the end"] - readings["after 1,000 to warm up"]
        report.add(work, "growth of memory in MiB", growth, at_most=1, unit="MiB", readings=readings)


def _import_time(report: Report) -> None:
    samples: dict[str, list[float]] = {"tensorbind": [], "onnxruntime": []}
    for _ in range(21):
        for name, times in samples.items():
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", f"import {name}"], check=True)
            times.append(time.perf_counter() - start)
    seconds = {name: statistics.median(times) for name, times in samples.items()}
    extra = seconds["tensorbind"] - seconds["onnxruntime"]
    report.add("import", "seconds more than onnxruntime", extra, at_most=0.25, unit="s", readings=seconds)
