"""From a model's coordinates back to those of the frame that was resized for it."""

import operator
import reprlib
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from tensorbind.dtypes import Array
from tensorbind.errors import ShapeError


def boxes_to_frame(
    boxes: npt.ArrayLike, frame_size: Sequence[int], model_size: Sequence[int], *, letterbox: bool
) -> Array:
    """Undo the resizing of `Config(inputs=...)`. The result is a new array of floats, clipped to the frame.

    The last axis of `boxes` is (x, y) or (x1, y1, x2, y2), in pixels of the model's input. Both sizes are
    (height, width), and `letterbox` is that of the Config.
    """
    frame, size = _size(frame_size, "frame_size"), _size(model_size, "model_size")
    points = np.asarray(boxes, np.float64)
    if points.shape == (0,):
        return points.reshape(0, 4)
    if points.shape[-1:] not in ((2,), (4,)):
        raise ShapeError(
            f"The last axis of boxes is (x, y) or (x1, y1, x2, y2), but the shape is {list(points.shape)}. "
            "Leave out scores and classes, as in boxes[..., :4]."
        )
    inner = np.maximum(np.round(frame * (size / frame).min()), 1) if letterbox else size
    pairs = points.shape[-1] // 2
    before, ratio, limit = (
        np.tile(each[::-1], pairs) for each in ((size - inner) // 2, frame / inner, frame)
    )
    return np.asarray(np.clip((points - before) * ratio, 0, limit))


def _size(size: Sequence[int], name: str) -> Array:
    try:
        height, width = map(operator.index, size)
    except (TypeError, ValueError):
        height = width = 0
    if min(height, width) < 1:
        raise ShapeError(f"{name} is (height, width), such as frame.shape[:2], not {reprlib.repr(size)}.")
    return np.array([height, width])
