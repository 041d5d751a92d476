"""A detector's operators take any batch, and any number of boxes. The table has far more cases."""

import numpy as np
import pytest

from tensorbind import paddle as inference
from tests.paddle.handmade import op, write

# The first two overlap.
BOXES = np.array([[0, 0, 10, 10], [1, 1, 11, 11], [20, 20, 30, 30]], "f")


def suppression(folder):
    variables = {"boxes": [-1, 3, 4], "scores": [-1, 1, 3], "found": [-1, 6]}
    variables |= {"counts": ("int32", [-1]), "index": ("int32", [-1, 1])}
    limits = {"background_label": -1, "score_threshold": 0.3, "nms_top_k": 9, "keep_top_k": 9}
    results = {"Out": "found", "NmsRoisNum": "counts", "Index": "index"}
    node = op("multiclass_nms3", {"BBoxes": "boxes", "Scores": "scores"}, results, **limits)
    return write(folder, variables, "boxes scores", "found counts", node)


def feed(scores):
    return {"boxes": np.tile(BOXES, (len(scores), 1, 1)), "scores": np.array(scores, "f")[:, None]}


@pytest.mark.parametrize(
    ("scores", "kept"),
    [
        ([[0.1, 0.1, 0.1]], [[]]),
        ([[0.1, 0.6, 0.1]], [[1]]),
        ([[0.7, 0.6, 0.9], [0, 0, 0], [0.4, 0.5, 0]], [[2, 0], [], [1]]),
    ],
    ids=["none", "one", "a batch"],
)
def test_each_picture_gets_its_boxes_best_first(cache, tmp_path, scores, kept):
    predictor = inference.create_predictor(inference.Config(suppression(tmp_path)))
    results = predictor.predict(feed(scores))
    rows = [[0, own[at], *BOXES[at]] for own, places in zip(scores, kept, strict=True) for at in places]
    np.testing.assert_array_equal(results["found"], np.array(rows, "f").reshape(-1, 6), strict=True)
    assert results["counts"].tolist() == list(map(len, kept))


def test_each_box_is_read_from_its_own_picture(cache, tmp_path):
    variables = {"x": [-1, 1, 8, 8], "boxes": [-1, 4], "counts": ("int32", [-1]), "y": [-1, 1, 1, 1]}
    node = op("roi_align", {"X": "x", "ROIs": "boxes", "RoisNum": "counts"}, {"Out": "y"}, aligned=True)
    predictor = inference.create_predictor(
        inference.Config(write(tmp_path, variables, "x boxes counts", "y", node))
    )
    ramps = np.tile(np.arange(8, dtype="f"), (3, 1, 8, 1)) + np.array([0, 100, 200], "f").reshape(3, 1, 1, 1)
    given = {"x": ramps, "boxes": np.array([[2, 2, 6, 6]] * 3, "f"), "counts": np.array([1, 0, 2], "i")}
    assert predictor.predict(given)["y"].ravel().tolist() == [3.5, 203.5, 203.5]
    with pytest.raises(RuntimeError, match="roi_align"):
        predictor.predict(given | {"counts": np.array([1, 0, 1], "i")})
