import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensorbind as tb
from examples import raw_frames
from models import public
from tensorbind.runtime.plain import plain_session

pytestmark = pytest.mark.slow

# The middle of each line of the sample, as shares of its width and height.
LINES = np.array([[0.38, 0.15], [0.32, 0.42], [0.22, 0.55], [0.5, 0.8]])


def test_the_same_lines_are_found_at_every_size_locally_and_served(capsys):
    for options in [], ["--served"]:
        raw_frames.main(["--model", str(public.ppocr_detector()), *options])
    found = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert found[:3] == found[3:]
    for frame, boxes in zip(raw_frames.sample_frames(), found, strict=False):
        for x, y in LINES * frame.shape[1::-1]:
            assert any(left < x < right and top < y < bottom for left, top, right, bottom in boxes)


def test_the_detector_keeps_its_passes_and_gives_the_results_of_session_run():
    model, frame = public.ppocr_detector(), raw_frames.sample_frames()[0][:384]
    given = {"dtype": "uint8", "layout": "HWC"} | raw_frames.SCALING
    prepared = np.float32((frame / 255 - given["mean"]) / given["std"]).transpose(2, 0, 1)[None]
    [expected] = plain_session(tb.Config(model)).run(None, {"x": prepared})
    with tb.create_predictor(tb.Config(model, inputs={"x": given})) as predictor:
        assert predictor.applied_passes() == tb.create_predictor(model).applied_passes()
        [found] = predictor.predict({"x": frame}).values()
    assert expected.max() > 0.9
    assert_allclose(found, expected, atol=1e-3)
