import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorbind as tb
from tensorbind.graph.analysis.rows import Rows
from tensorbind.predictor.predictor import session_of
from tests.frames.test_formats import IMAGENET, by_numpy, predictor

RAW = {"dtype": "uint8", "layout": "NHWC"}
SIZE = 48, 64
# Larger, smaller, equal, a line, a point, and two whose fitted side is a whole number and a half.
FRAME_SIZES = (480, 641), (96, 128), (17, 5), SIZE, (1, 700), (1, 1), (41, 128), (43, 128), (1080, 1920)


def noise(height, width):
    return np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)


def by_opencv(frame, letterbox, fill=114):
    if not letterbox:
        return cv2.resize(frame, SIZE[::-1])
    ratio = min(SIZE[0] / frame.shape[0], SIZE[1] / frame.shape[1])
    height, width = (max(1, round(side * ratio)) for side in frame.shape[:2])
    top, left = (SIZE[0] - height) // 2, (SIZE[1] - width) // 2
    boxed = np.full((*SIZE, 3), fill, np.uint8)
    boxed[top : top + height, left : left + width] = cv2.resize(frame, (width, height))
    return boxed


@pytest.mark.parametrize("opset", [7, 10, 11, 13, 21])
@pytest.mark.parametrize("letterbox", [False, True])
def test_pixels_are_within_a_level_of_opencvs(opset, letterbox):
    model = predictor(RAW | {"resize": SIZE, "letterbox": letterbox}, opset=opset)
    assert model.input_specs()[0].shape == ["n", "x_frame_height", "x_frame_width", 3]
    for size in FRAME_SIZES:
        frames = np.stack([noise(*size), noise(*size)[::-1]])
        expected = [by_opencv(frame, letterbox) for frame in frames]
        assert_allclose(model.predict({"x": frames})["y"].transpose(0, 2, 3, 1), expected, rtol=0, atol=1)
    assert model.predict({"x": frames[:0]})["y"].shape == (0, 3, *SIZE)


def test_the_border_is_normalised_like_the_frame_at_the_models_own_size():
    given = IMAGENET | {"layout": "HWC", "letterbox": True, "fill": 7, "reverse_channels": True}
    found = predictor(given, "float[1, 3, 48, 64]").predict({"x": noise(30, 90)})["y"]
    assert_allclose(found, by_numpy(by_opencv(noise(30, 90), True, 7)[None, ..., ::-1]), atol=1 / 255 / 0.224)


def test_a_model_of_channels_last_bytes_gets_rounded_pixels():
    model = predictor({"model_layout": "NHWC", "resize": True}, "uint8[1, 48, 64, 3]")
    error = model.predict({"x": noise(70, 33)[None]})["y"][0].astype(int) - by_opencv(noise(70, 33), False)
    assert (np.abs(error).max(), round(error.mean())) == (1, 0)


def test_a_frame_with_no_pixels_is_refused():
    with pytest.raises(tb.ShapeError, match="has no pixels"):
        predictor(RAW | {"resize": SIZE}).predict({"x": noise(0, 5)[None]})


@pytest.mark.parametrize("letterbox", [False, True])
def test_frames_are_still_shown_to_be_independent(letterbox):
    model = predictor(IMAGENET | {"resize": SIZE, "letterbox": letterbox, "reverse_channels": True})
    assert Rows(session_of(model).graph).obstacle() is None


@pytest.mark.parametrize("letterbox", [False, True])
def test_on_cuda_it_stays_on_the_card_and_is_captured(letterbox, cuda_device):
    given = IMAGENET | {"resize": SIZE, "letterbox": letterbox, "reverse_channels": True}
    on_cpu = predictor(given)
    with predictor(given, device=cuda_device, cuda_graphs=True) as model:
        for size in [(30, 90)] * 4 + [(50, 20)] * 4:
            feed = {"x": np.random.default_rng().integers(0, 256, (1, *size, 3), np.uint8)}
            assert_allclose(model.predict(feed)["y"], on_cpu.predict(feed)["y"], atol=1e-3)
        assert model.graph_status().replays


@pytest.mark.parametrize("letterbox", [False, True])
@pytest.mark.parametrize("size", [(200, 100), (123, 384), (30, 31)])
def test_a_box_goes_back_to_where_it_was_in_the_frame(letterbox, size):
    frame, box = np.zeros((1, *size, 3), np.uint8), np.array([size[1] // 5, 6, size[1] // 2, size[0] - 9])
    frame[0, box[1] : box[3], box[0] : box[2]] = 255
    seen = predictor(RAW | {"resize": SIZE, "letterbox": letterbox}).predict({"x": frame})["y"][0, 0]
    rows, columns = np.nonzero(seen > 127)
    found = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    step = max(size[0] / SIZE[0], size[1] / SIZE[1])
    assert_allclose(tb.boxes_to_frame([found], size, SIZE, letterbox=letterbox), [box], atol=step * 0.75)


def test_corners_are_mapped_and_clipped_and_mistakes_are_named():
    corners = tb.boxes_to_frame([[[0, 0], [32, 24], [64, 48]]], (100, 400), SIZE, letterbox=True)
    assert_array_equal(corners, [[[0, 0], [200, 50], [400, 100]]])
    assert tb.boxes_to_frame([], (9, 9), SIZE, letterbox=True).shape == (0, 4)
    with pytest.raises(tb.ShapeError, match="scores and classes"):
        tb.boxes_to_frame(np.zeros((2, 6)), (9, 9), SIZE, letterbox=True)
    with pytest.raises(tb.ShapeError, match=r"frame.shape\[:2\]"):
        tb.boxes_to_frame(np.zeros((2, 4)), (9, 9, 3), SIZE, letterbox=True)
