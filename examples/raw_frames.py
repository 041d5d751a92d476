"""Find text in camera frames of any size with PP-OCRv4, locally or through a server.

The frames go in as OpenCV gives them. Resizing and normalising happen inside the model.
"""

import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import cv2
import numpy as np
from tritonclient import http

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # For `python examples/...`.

import tensorbind as tb
from examples import command, text_detection
from models import public

SIZE = 736, 960
CAMERA = {"dtype": "uint8", "layout": "HWC", "resize": SIZE, "letterbox": True}
SCALING = {"scale": 1 / 255, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def configure(model: Path, device: str = "cpu") -> tb.Config:
    return tb.Config(model, device=device, inputs={"x": CAMERA | SCALING})


def find_boxes(text_map: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """(x1, y1, x2, y2) in the frame, around the core of each line of text."""
    regions = cv2.connectedComponentsWithStats(np.uint8(text_map[0, 0] > 0.3))[2][1:]
    corners = np.hstack([regions[:, :2], regions[:, :2] + regions[:, 2:4]])
    return tb.boxes_to_frame(corners, frame.shape[:2], SIZE, letterbox=True)


def locally(config: tb.Config, frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    with tb.create_predictor(config) as predictor:
        for frame in frames:
            [text_map] = predictor.predict({"x": frame}).values()
            yield find_boxes(text_map, frame)


def served(config: tb.Config, frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        config.to_file(f"{folder}/text.toml")  # `tensorbind serve text.toml` serves the same.
        server = tb.serving.start_server(f"{folder}/text.toml", host="127.0.0.1", http_port=0, grpc_port=0)
        with server, http.InferenceServerClient(server.http_address()) as client:
            output = client.get_model_metadata("text")["outputs"][0]["name"]
            for frame in frames:
                x = http.InferInput("x", frame.shape, "UINT8").set_data_from_numpy(frame)
                yield find_boxes(client.infer("text", [x]).as_numpy(output), frame)


def sample_frames() -> list[np.ndarray]:
    frame = np.asarray(text_detection.sample_picture())[..., ::-1]
    return [cv2.resize(frame, size) for size in ((640, 400), (1920, 1080), (600, 600))]


def main(arguments: list[str] | None = None) -> None:
    parser = command.parser_for(__doc__)
    parser.add_argument("pictures", nargs="*", type=Path, help="any that Pillow opens; else samples")
    parser.add_argument("--served", action="store_true", help="send the frames to a server on loopback")
    options = parser.parse_args(arguments)
    pictures = map(text_detection.open_picture, options.pictures)
    frames = (np.asarray(each)[..., ::-1] for each in pictures) if options.pictures else sample_frames()
    config = configure(options.model or public.ppocr_detector_from_hub(), options.device)
    for boxes in (served if options.served else locally)(config, frames):
        print(boxes.round().astype(int).tolist())


if __name__ == "__main__":
    command.run(main)
