"""From uint8 frames with `Config(inputs=...)`, beside other ways to prepare them. All sides have one thread.

Preparing alone turns a frame of 960 by 736 pixels into normalised float32 planes, through a model that does
nothing else. NumPy converts, scales, subtracts, divides, transposes and packs. OpenCV's `blobFromImage` has
less to do, as it takes one deviation for all channels. OpenVINO's `PrePostProcessor` runs in a process of its
own. It and tensorbind share the frame and give a view of the result. The letterbox is of 1920 by 1080 pixels
into 640 by 640, beside OpenCV's `resize`, `copyMakeBorder` and `blobFromImage`.

PP-OCR's direction classifier gets six lines of text of 192 by 48 pixels, through `predict`. Its peer is the
same Predictor without `inputs`, after NumPy. Before any timing, the results must agree.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from numpy.testing import assert_allclose

import tensorbind as tb
from models import public
from scripts.benchmarks.measure import Report, in_turns, scaled
from scripts.benchmarks.openvino_peer import openvino_side
from scripts.benchmarks.workloads import Workload, text_frame
from tests.support import graphs

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
FRAMES = {"dtype": "uint8", "layout": "NHWC", "scale": 1 / 255, "mean": MEAN, "std": STD}
CALLS = 10


def run(report: Report) -> None:
    cv2.setNumThreads(1)
    _alone(report)
    _letterbox(report)
    _classifier(report)


def by_numpy(frames: np.ndarray, mean: np.ndarray = MEAN, std: np.ndarray = STD) -> np.ndarray:
    values = (frames.astype(np.float32) * np.float32(1 / 255) - mean) / std
    return np.ascontiguousarray(values.transpose(0, 3, 1, 2))


def _same(height: int, width: int) -> bytes:
    planes = f"float[1, 3, {height}, {width}]"
    return graphs.model(f"({planes} x) => ({planes} y) {{ y = Identity(x) }}", opset=17)


def _preparing(model: bytes, given: dict, frames: np.ndarray) -> Callable[[], np.ndarray]:
    predictor = graphs.predictor(model, threads=1, inputs={"x": given})
    x, y = graphs.handles(predictor, "x", "y")

    def prepare() -> np.ndarray:
        x.share_external_data(frames)
        predictor.run()
        return y.data()

    return prepare


def _repeated(work: Callable[[], object]) -> Callable[[], None]:
    def repeat() -> None:
        for _ in range(CALLS):
            work()

    return repeat


def _alone(report: Report) -> None:
    frames, model = text_frame(736, 960)[None], _same(736, 960)
    ours, expected = _preparing(model, FRAMES, frames), by_numpy(frames)
    assert_allclose(ours(), expected, rtol=0, atol=1e-5)
    mean = (255 * MEAN).tolist()
    contenders = {
        "tensorbind": _repeated(ours),
        "NumPy": _repeated(lambda: by_numpy(frames)),
        "OpenCV": _repeated(lambda: cv2.dnn.blobFromImage(frames[0], 1 / 255 / 0.226, mean=mean)),
    }
    with tempfile.TemporaryDirectory() as name:
        folder, work = Path(name), "Preparing 960 x 736 alone"
        (folder / "same.onnx").write_bytes(model)
        workload = Workload(work, folder / "same.onnx", {"x": frames, "mean": 255 * MEAN, "std": 255 * STD})
        with openvino_side(workload, 1, expected, folder, "openvino_frames.py") as openvino:
            contenders |= {"OpenVINO": lambda: openvino(CALLS)} if openvino else {}
            seconds = {side: turn / CALLS for side, turn in in_turns(contenders).items()}
    _add(report, work, seconds, {"NumPy": 5, "OpenCV": 1, "OpenVINO": 1})


def _letterbox(report: Report) -> None:
    frames = text_frame(1080, 1920)[None]
    given = {
        "dtype": "uint8",
        "layout": "NHWC",
        "reverse_channels": True,
        "letterbox": True,
        "scale": 1 / 255,
    }

    def by_opencv() -> np.ndarray:
        fitted = cv2.resize(frames[0], (640, 360))
        boxed = cv2.copyMakeBorder(fitted, 140, 140, 0, 0, cv2.BORDER_CONSTANT, value=(114, 114, 114))
        return cv2.dnn.blobFromImage(boxed, 1 / 255, swapRB=True)

    ours = _preparing(_same(640, 640), given, frames)
    assert_allclose(ours(), by_opencv(), rtol=0, atol=1 / 255)
    seconds = in_turns({"tensorbind": ours, "OpenCV": by_opencv}, calls=CALLS)
    _add(report, "A letterbox of 1920 x 1080 alone", seconds, {"OpenCV": None})


def _classifier(report: Report) -> None:
    frames, half = text_frame(6 * 48, 192).reshape(6, 48, 192, 3), np.float32([0.5] * 3)
    config = tb.Config(public.ppocr_classifier(), threads=1)
    raw = config.replace(inputs={"x": FRAMES | {"mean": half, "std": half}})
    with tb.create_predictor(raw) as ours, tb.create_predictor(config) as plain:
        contenders = {
            "tensorbind": lambda: ours.predict({"x": frames}),
            "NumPy": lambda: plain.predict({"x": by_numpy(frames, half, half)}),
        }
        assert_allclose(*(next(iter(side().values())) for side in contenders.values()), atol=1e-4)
        seconds = in_turns(contenders, rounds=41, calls=CALLS)
    _add(report, "PP-OCR's direction classifier", seconds, {"NumPy": 1.1})


def _add(report: Report, work: str, seconds: dict[str, float], targets: dict[str, float | None]) -> None:
    for peer in [peer for peer in targets if peer in seconds]:
        speed, readings = seconds[peer] / seconds["tensorbind"], scaled(seconds, "ms")
        report.add(work, f"speed over {peer}'s", speed, at_least=targets[peer], unit="ms", readings=readings)
